"""Chooses among the Firecracker releases on a worker."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any


def numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def choice(
    lines: Iterable[str], current: str, needed: Iterable[str]
) -> dict[str, list[str]]:
    """Each line holds a version, and what that prints for `--snapshot-version`."""
    formats = {
        version: ".".join(map(str, numbers(printed)[:2]))
        for version, _, printed in (line.partition(" ") for line in lines)
    }
    best: dict[str, str] = {}
    for version in sorted(
        formats, key=lambda it: (it == current, numbers(it)), reverse=True
    ):
        best.setdefault(formats[version], version)
    wanted = set(needed)
    kept = [
        version for it, version in best.items() if version == current or it in wanted
    ]
    return {
        "usable": list(best.values()),
        "kept": kept,
        "spare": sorted(set(formats) - set(kept)),
        "lacking": sorted(wanted - set(best)),
    }


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {"coppice_firecracker_choice": choice}
