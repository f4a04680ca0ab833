"""Writes the SDK's generated files. With `--check`, it fails if any of them is stale.

The models, the request types and a method for each route come from `docs/openapi.json`. The
synchronous package is then translated from the asynchronous one, so each behaviour is written once.
It needs ruff, on the PATH or named by `$RUFF`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from pathlib import Path

from routes import render_api
from schemas import render_models, render_params

PROJECT = Path(__file__).resolve().parent.parent
PACKAGE = PROJECT / "src/coppice"
OPENAPI = PROJECT.parent.parent / "docs/openapi.json"

# Each package has its own version of these.
WRITTEN_BY_HAND = {"__init__.py", "runtime.py"}

TO_SYNC = [
    (r" *@runtime\.awaitable_context\n", ""),
    (r"\basync (def|for|with)\b", r"\1"),
    (r"\bawait ", ""),
    (r"\bAwaitable\[(\w+)\]", r"\1"),
    (r"\bAsync(?=[A-Z])", ""),
    (r"\bStopAsyncIteration\b", "StopIteration"),
    (r"\bhandle_async_request\b", "handle_request"),
    (r"\b(__)?a(close|enter|exit|iter|next)(__)?\b", r"\1\2\3"),
]


def to_sync(source: str) -> str:
    for pattern, replacement in TO_SYNC:
        source = re.sub(pattern, replacement, source)
    return source


def finish(path: Path, origin: str, source: str) -> str:
    """Marks the source as generated, drops its unused imports, and formats it."""
    source = f"# Generated from {origin} by scripts/generate.py. Do not edit.\n{source}"
    ruff = os.environ.get("RUFF", "ruff")
    for step in (["check", "--select=F401,F811,I", "--fix-only"], ["format"]):
        command = [ruff, *step, "--quiet", "--no-cache", "--stdin-filename", str(path)]
        source = subprocess.check_output(command, input=source, cwd=PROJECT, encoding="utf-8")
    return source


def generate() -> dict[Path, str]:
    spec = json.loads(OPENAPI.read_bytes())
    api = render_api(spec)
    from_spec = {
        "models.py": render_models(spec),
        "params.py": render_params(spec),
        "_async/api.py": api,
        "_sync/api.py": to_sync(api),
    }
    files = {
        PACKAGE / name: finish(PACKAGE / name, "docs/openapi.json", source)
        for name, source in from_spec.items()
    }
    for source in (PACKAGE / "_async").glob("*.py"):
        target = PACKAGE / "_sync" / source.name
        if source.name not in WRITTEN_BY_HAND and target not in files:
            translated = to_sync(source.read_text("utf-8"))
            files[target] = finish(target, f"_async/{source.name}", translated)
    return files


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing")
    check = parser.parse_args().check

    files = generate()
    stale = [it for it in files if not it.exists() or it.read_text("utf-8") != files[it]]
    synchronous = (PACKAGE / "_sync").glob("*.py")
    orphans = [it for it in synchronous if it not in files and it.name not in WRITTEN_BY_HAND]
    if check and (stale or orphans):
        names = ", ".join(str(it.relative_to(PACKAGE)) for it in sorted(stale + orphans))
        sys.exit(f"stale: {names}; run sdk/python/scripts/generate.py")
    for path in stale:
        path.write_text(files[path], "utf-8")
    for path in orphans:
        path.unlink()


if __name__ == "__main__":
    main()
