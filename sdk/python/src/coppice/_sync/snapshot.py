# Generated from _async/snapshot.py by scripts/generate.py. Do not edit.
"""A snapshot: a sandbox's disk and memory at one moment."""

from __future__ import annotations

from collections.abc import Sequence

from .. import models
from .client import Client
from .files import ReadOnlyFiles
from .handle import Handle
from .paging import Pager


class Snapshot(Handle[models.Snapshot]):
    """It can be read and compared with no VM. `Sandbox.create(snapshot=it.id)` starts a copy."""

    @classmethod
    def get(cls, snapshot: str, *, client: Client | None = None) -> Snapshot:
        """Finds a snapshot by its id or name. A `with` block does not delete it."""
        api = client or Client()
        return cls(api, api.snapshots.get(snapshot), own_client=client is None)

    @property
    def files(self) -> ReadOnlyFiles:
        return ReadOnlyFiles(self.client.snapshots.files, self.id)

    def diff(
        self, from_: str | None = None, *, path: str | None = None, exclude: Sequence[str] = ()
    ) -> Pager[models.DiffEntry]:
        """Lists the paths that differ. See `Sandbox.diff`."""
        snapshots = self.client.snapshots
        return snapshots.diff(self.id, from_=from_, path=path, exclude=exclude, page_size=1000)

    def patch(
        self, from_: str | None = None, *, path: str | None = None, exclude: Sequence[str] = ()
    ) -> bytes:
        """Returns the differences as a patch for `git apply`, with names relative to `path`."""
        patch = self.client.snapshots.patch(self.id, from_=from_, path=path, exclude=exclude)
        return patch.read()

    def delete(self) -> None:
        self.client.snapshots.delete(self.id)

    def _fetch(self) -> models.Snapshot:
        return self.client.snapshots.get(self.id)

    def _discard(self) -> None:
        self.delete()
