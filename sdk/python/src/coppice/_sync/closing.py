# Generated from _async/closing.py by scripts/generate.py. Do not edit.
"""The base of whatever holds a connection."""

from __future__ import annotations

from abc import ABC, abstractmethod

from typing_extensions import Self


class Closeable(ABC):
    """Closes itself at the end of a `with` block."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
