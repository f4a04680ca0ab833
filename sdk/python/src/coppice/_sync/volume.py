# Generated from _async/volume.py by scripts/generate.py. Do not edit.
"""A volume: files that outlive sandboxes, and that many can mount."""

from __future__ import annotations

from typing_extensions import Unpack

from .. import models, params
from .client import Client
from .files import Files, ReadOnlyFiles
from .handle import Handle, create_or_undo
from .paging import Pager


class Volume(Handle[models.Volume]):
    """Mount it with `Sandbox.create(volumes=[{"volume": it.id, "path": "/data"}])`."""

    @classmethod
    def create(
        cls,
        name: str,
        *,
        client: Client | None = None,
        **options: Unpack[params.VolumeOptions],
    ) -> Volume:
        """Makes an empty volume, a copy (`from_`), or one that stands for a `bucket`."""
        api = client or Client()

        def create(key: str) -> Volume:
            info = api.volumes.create(name=name, idempotency_key=key, **options)
            return cls(api, info, created=True, own_client=client is None)

        return create_or_undo(create, cls._release)

    @classmethod
    def get(cls, volume: str, *, client: Client | None = None) -> Volume:
        """Finds a volume by its id or name. A `with` block does not delete it."""
        api = client or Client()
        return cls(api, api.volumes.get(volume), own_client=client is None)

    @property
    def files(self) -> Files:
        """Its files, which need no sandbox. Paths start at its root."""
        return Files(self.client.volumes.files, self.id)

    def at(self, version: str) -> ReadOnlyFiles:
        """Its files as they are in a version."""
        return ReadOnlyFiles(self.client.volumes.files, f"{self.id}@{version}")

    def create_version(self, name: str) -> models.VolumeVersion:
        """Names its present content. Mount that as `VOLUME@NAME`."""
        return self.client.volumes.versions.create(self.id, name=name)

    def versions(self) -> Pager[models.VolumeVersion]:
        return self.client.volumes.versions.list(self.id)

    def rollback(self, version: str) -> None:
        """Discards what came after a version, for every sandbox that mounts the volume."""
        self.info = self.client.volumes.rollback(self.id, version=version)

    def delete(self) -> None:
        """Deletes it with its versions. This fails while a sandbox mounts it."""
        self.client.volumes.delete(self.id)

    def _fetch(self) -> models.Volume:
        return self.client.volumes.get(self.id)

    def _discard(self) -> None:
        self.delete()
