"""Chooses among the Firecracker releases on a worker."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any


def numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", version)]


def series(version: str) -> str:
    return ".".join(map(str, numbers(version)[:2]))


def formats(version: str, printed: str) -> list[str]:
    """The formats by which classes name a release's snapshots, such as `8.0+1.14` and `8.0`.

    Releases that print one format may not restore each other's snapshots, so the first has the
    series too. The second is in the classes of snapshots from the first release of Coppice.
    """
    return [f"{series(printed)}+{series(version)}", series(printed)]


def choice(
    lines: Iterable[str], current: str, needed: Collection[str]
) -> dict[str, list[str]]:
    """Each line holds a version, and what that prints for `--snapshot-version`."""
    releases = {
        version: formats(version, printed)
        for version, _, printed in (line.partition(" ") for line in lines)
    }
    best: dict[str, str] = {}
    for version in sorted(
        releases, key=lambda it: (it == current, numbers(it)), reverse=True
    ):
        best.setdefault(releases[version][0], version)
    usable = list(best.values())
    # As in the worker, a format with no series goes to the last release that has it.
    restorers = {it: version for version in usable for it in releases[version]}
    wanted = {current, *(restorers.get(it) for it in needed)}
    kept = [version for version in usable if version in wanted]
    return {
        "usable": usable,
        "kept": kept,
        "spare": sorted(set(releases) - set(kept)),
        "lacking": sorted(set(needed) - set(restorers)),
    }


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {
            "coppice_firecracker_choice": choice,
            "coppice_firecracker_formats": formats,
        }
