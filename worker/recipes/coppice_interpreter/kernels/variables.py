"""The environment variables that come with a cell, in its request's metadata."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Changes:
    # What has changed in the sandbox's variables. `None` removes one.
    lasting: dict[str, str | None]
    # For this cell alone.
    passing: dict[str, str]


class Variables:
    """Passes on only the sandbox's changes, so what a cell has set itself stays."""

    def __init__(self) -> None:
        self._sandbox: dict[str, str] = {}

    def changes(self, request: dict[str, Any]) -> Changes:
        env = request["metadata"].get("env", {})
        # Only a request that came without the gateway's header has none.
        before, now = self._sandbox, env.get("sandbox") or self._sandbox
        self._sandbox = now
        changed = [it for it in before | now if before.get(it) != now.get(it)]
        return Changes({name: now.get(name) for name in changed}, env.get("own", {}))
