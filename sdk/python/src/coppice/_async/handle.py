"""What all handles share, and the rule that a `with` block deletes only what it created.

A handle deletes its resource only if the call that returned it created that resource, and only by
id. A create that is interrupted is sent again under its idempotency key. That gives the id of what
the first request made, which is then deleted too.
"""

from __future__ import annotations

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from typing_extensions import Self

from .. import errors
from .._call import GeneratedKey
from .._model import Model
from . import runtime
from .client import AsyncClient

T = TypeVar("T")
Record = TypeVar("Record", bound=Model)

logger = logging.getLogger("coppice")


async def create_or_undo(
    create: Callable[[str], Awaitable[T]], undo: Callable[[T], Awaitable[object]]
) -> T:
    """Calls `create` with an idempotency key, and leaves nothing behind if it is interrupted."""
    key = GeneratedKey.random()

    async def find_and_undo() -> None:
        await undo(await create(key))

    try:
        return await create(key)
    except runtime.INTERRUPTS:
        if key.may_have_taken_effect:
            await clean_up(find_and_undo, "what an interrupted call created", is_unwinding=True)
        raise


async def clean_up(
    cleanup: Callable[[], Awaitable[None]], subject: object, *, is_unwinding: bool
) -> None:
    """Runs a cleanup despite Ctrl-C. Its failure never hides an exception that is on its way."""
    try:
        await runtime.uninterrupted(cleanup)
    except errors.CoppiceError as error:
        if not is_unwinding:
            raise
        logger.warning("could not clean up %s: %s", subject, error)


class AsyncHandle(ABC, Generic[Record]):
    def __init__(
        self, client: AsyncClient, info: Record, *, created: bool = False, own_client: bool = False
    ) -> None:
        self.client = client
        self.info = info
        """The record, as this handle last saw it."""
        self.id: str = info.raw["id"]
        self._should_discard, self._has_own_client = created, own_client

    def keep(self) -> Self:
        """Makes a `with` block leave this in place."""
        self._should_discard = False
        return self

    async def refresh(self) -> Record:
        """Fetches the record, and updates `info`."""
        self.info = await self._fetch()
        return self.info

    @abstractmethod
    async def _fetch(self) -> Record: ...

    @abstractmethod
    async def _discard(self) -> None:
        """Gets rid of the resource. It may be called again after an interruption."""

    async def _release(self) -> None:
        try:
            if self._should_discard:
                with contextlib.suppress(errors.NotFoundError):
                    await self._discard()
        finally:
            if self._has_own_client:
                await self.client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await clean_up(self._release, self, is_unwinding=exception[0] is not None)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"
