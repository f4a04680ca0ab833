"""A volume: files that outlive sandboxes, and that many can mount."""

from __future__ import annotations

from typing_extensions import Unpack

from .. import models, params
from . import runtime
from .client import AsyncClient
from .files import AsyncFiles, AsyncReadOnlyFiles
from .handle import AsyncHandle, create_or_undo
from .paging import AsyncPager


class AsyncVolume(AsyncHandle[models.Volume]):
    """Mount it with `Sandbox.create(volumes=[{"volume": it.id, "path": "/data"}])`."""

    @classmethod
    @runtime.awaitable_context
    async def create(
        cls,
        name: str,
        *,
        client: AsyncClient | None = None,
        **options: Unpack[params.VolumeOptions],
    ) -> AsyncVolume:
        """Makes an empty volume, a copy (`from_`), or one that stands for a `bucket`."""
        api = client or AsyncClient()

        async def create(key: str) -> AsyncVolume:
            info = await api.volumes.create(name=name, idempotency_key=key, **options)
            return cls(api, info, created=True, own_client=client is None)

        return await create_or_undo(create, cls._release)

    @classmethod
    @runtime.awaitable_context
    async def get(cls, volume: str, *, client: AsyncClient | None = None) -> AsyncVolume:
        """Finds a volume by its id or name. A `with` block does not delete it."""
        api = client or AsyncClient()
        return cls(api, await api.volumes.get(volume), own_client=client is None)

    @property
    def files(self) -> AsyncFiles:
        """Its files, which need no sandbox. Paths start at its root."""
        return AsyncFiles(self.client.volumes.files, self.id)

    def at(self, version: str) -> AsyncReadOnlyFiles:
        """Its files as they are in a version."""
        return AsyncReadOnlyFiles(self.client.volumes.files, f"{self.id}@{version}")

    async def create_version(self, name: str) -> models.VolumeVersion:
        """Names its present content. Mount that as `VOLUME@NAME`."""
        return await self.client.volumes.versions.create(self.id, name=name)

    def versions(self) -> AsyncPager[models.VolumeVersion]:
        return self.client.volumes.versions.list(self.id)

    async def rollback(self, version: str) -> None:
        """Discards what came after a version, for every sandbox that mounts the volume."""
        self.info = await self.client.volumes.rollback(self.id, version=version)

    async def delete(self) -> None:
        """Deletes it with its versions. This fails while a sandbox mounts it."""
        await self.client.volumes.delete(self.id)

    async def _fetch(self) -> models.Volume:
        return await self.client.volumes.get(self.id)

    async def _discard(self) -> None:
        await self.delete()
