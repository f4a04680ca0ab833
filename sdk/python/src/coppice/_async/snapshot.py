"""A snapshot: a sandbox's disk and memory at one moment."""

from __future__ import annotations

from collections.abc import Sequence

from .. import models
from . import runtime
from .client import AsyncClient
from .files import AsyncReadOnlyFiles
from .handle import AsyncHandle
from .paging import AsyncPager


class AsyncSnapshot(AsyncHandle[models.Snapshot]):
    """It can be read and compared with no VM. `Sandbox.create(snapshot=it.id)` starts a copy."""

    @classmethod
    @runtime.awaitable_context
    async def get(cls, snapshot: str, *, client: AsyncClient | None = None) -> AsyncSnapshot:
        """Finds a snapshot by its id or name. A `with` block does not delete it."""
        api = client or AsyncClient()
        return cls(api, await api.snapshots.get(snapshot), own_client=client is None)

    @property
    def files(self) -> AsyncReadOnlyFiles:
        return AsyncReadOnlyFiles(self.client.snapshots.files, self.id)

    def diff(
        self, from_: str | None = None, *, path: str | None = None, exclude: Sequence[str] = ()
    ) -> AsyncPager[models.DiffEntry]:
        """Lists the paths that differ. See `Sandbox.diff`."""
        snapshots = self.client.snapshots
        return snapshots.diff(self.id, from_=from_, path=path, exclude=exclude, page_size=1000)

    async def patch(
        self, from_: str | None = None, *, path: str | None = None, exclude: Sequence[str] = ()
    ) -> bytes:
        """Returns the differences as a patch for `git apply`, with names relative to `path`."""
        patch = await self.client.snapshots.patch(self.id, from_=from_, path=path, exclude=exclude)
        return await patch.read()

    async def delete(self) -> None:
        await self.client.snapshots.delete(self.id)

    async def _fetch(self) -> models.Snapshot:
        return await self.client.snapshots.get(self.id)

    async def _discard(self) -> None:
        await self.delete()
