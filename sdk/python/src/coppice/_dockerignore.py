"""`.dockerignore`, which keeps files out of a build's context."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path
from typing import NamedTuple

_TOKEN = re.compile(r"\*\*+/?|\\.|\[[^\]]+\]|.")
_WILDCARDS = {"*": "[^/]*", "?": "[^/]"}


class _Rule(NamedTuple):
    pattern: re.Pattern[str]
    is_exception: bool
    literal_prefix: str


class DockerIgnore:
    """The last pattern that matches a path, or a directory above it, decides."""

    def __init__(self, text: str) -> None:
        lines = (it.strip() for it in text.splitlines() if not it.startswith("#"))
        self._rules = [_parse(it) for it in reversed(list(lines)) if it]

    @classmethod
    def find(cls, directory: Path, dockerfile: Path | None) -> DockerIgnore:
        """Reads `NAME.dockerignore` beside the Dockerfile, or else the directory's own."""
        beside = [Path(f"{dockerfile}.dockerignore")] if dockerfile else []
        found = next(filter(Path.exists, [*beside, directory / ".dockerignore"]), None)
        return cls(found.read_text("utf-8-sig") if found else "")

    def excludes(self, path: str) -> bool:
        return next((not it.is_exception for it in self._rules if it.pattern.match(path)), False)

    def may_include(self, directory: str) -> bool:
        """Whether an exception could bring back something in an excluded directory."""
        inside = f"{directory}/"
        prefixes = (it.literal_prefix for it in self._rules if it.is_exception)
        return any(it.startswith(inside) or inside.startswith(it) for it in prefixes)


def _parse(line: str) -> _Rule:
    pattern = posixpath.normpath("/" + line.removeprefix("!").strip()).lstrip("/")
    try:
        regex = re.compile(_TOKEN.sub(_translate, pattern) + r"(/|\Z)", re.DOTALL)
    except re.error as error:
        raise ValueError(f".dockerignore has the bad pattern {line!r}: {error}") from None
    return _Rule(regex, line.startswith("!"), re.split(r"[*?[\\]", pattern)[0])


def _translate(match: re.Match[str]) -> str:
    token = match[0]
    if token.startswith("**"):
        return "(.*/)?" if token.endswith("/") else ".*"
    if token.startswith("[") and len(token) > 1:
        return "(?!/)" + re.sub(r"^\[!", "[^", token)
    return _WILDCARDS.get(token) or re.escape(token[-1])
