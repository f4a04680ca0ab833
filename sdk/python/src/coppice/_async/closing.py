"""The base of whatever holds a connection."""

from __future__ import annotations

from abc import ABC, abstractmethod

from typing_extensions import Self


class AsyncCloseable(ABC):
    """Closes itself at the end of a `with` block."""

    @abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
