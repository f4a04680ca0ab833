"""The files of a sandbox, a volume or a snapshot."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from .. import errors, models
from .._archive import DirectoryTar, create_file, unpack
from . import runtime
from .api import AsyncFilesApi, AsyncSnapshotsFilesApi, AsyncVolumesFilesApi
from .downloads import AsyncDownload
from .paging import AsyncPager
from .streams import AsyncEventStream

LocalPath = str | os.PathLike[str]


class AsyncReadOnlyFiles:
    """Reads files. `user` is the guest's user in whose home `~` and relative paths may start."""

    def __init__(
        self, api: AsyncFilesApi | AsyncSnapshotsFilesApi | AsyncVolumesFilesApi, source: str
    ) -> None:
        self._reader, self._source = api, source

    async def read(self, path: str, *, user: str | None = None) -> bytes:
        """Returns a whole file. Use `open` or `download` for one that may not fit in memory."""
        download = await self.open(path, user=user)
        return await download.read()

    async def read_text(
        self, path: str, *, encoding: str = "utf-8", user: str | None = None
    ) -> str:
        content = await self.read(path, user=user)
        return content.decode(encoding)

    @runtime.awaitable_context
    async def open(self, path: str, *, user: str | None = None) -> AsyncDownload:
        """Streams a file."""
        return await self._reader.read(self._source, path, **self._as(user))

    async def stat(self, path: str, *, user: str | None = None) -> models.Entry:
        """Describes a path, and does not follow a symlink."""
        return await self._reader.stat(self._source, path, **self._as(user))

    async def exists(self, path: str, *, user: str | None = None) -> bool:
        try:
            await self.stat(path, user=user)
        except errors.NotFoundError:
            # A sandbox that is gone gives the same error, but then for its root too.
            await self.stat("/")
            return False
        return True

    def list(
        self, path: str = ".", *, depth: int | None = None, user: str | None = None
    ) -> AsyncPager[models.Entry]:
        """Lists a directory, depth first and sorted by name."""
        return self._reader.list(self._source, path, depth=depth, page_size=1000, **self._as(user))

    async def download(self, path: str, local: LocalPath, *, user: str | None = None) -> None:
        """Copies a file to `local`, or a directory's contents into it.

        A file is replaced at once or not at all. Nothing is written outside `local`, or through a
        symlink inside it.
        """
        entry = await self.stat(path, user=user)
        if "folder" in (entry.kind, entry.target_kind):
            await self._download_directory(path, Path(local), user)
        else:
            await self._download_file(path, Path(local), user)

    async def _download_directory(self, path: str, local: Path, user: str | None) -> None:
        local.mkdir(parents=True, exist_ok=True)
        # The system's temporary directory may be in memory.
        with tempfile.TemporaryFile(dir=local) as tar:
            download = await self._reader.read_archive(self._source, path, **self._as(user))
            await download.save(tar)
            tar.seek(0)
            await runtime.run_blocking(unpack, tar, local)

    async def _download_file(self, path: str, local: Path, user: str | None) -> None:
        if local.is_dir():
            raise IsADirectoryError(f"{local} is a directory; name the file to write")
        local.parent.mkdir(parents=True, exist_ok=True)
        partial = local.with_name(f".coppice-{os.urandom(8).hex()}")
        try:
            async with self.open(path, user=user) as download:
                with create_file(partial, download.mode or 0o644) as file:
                    await download.save(file)
            if local.is_file() and not local.is_symlink():
                shutil.copymode(local, partial)
            partial.replace(local)
        finally:
            partial.unlink(missing_ok=True)

    def _as(self, user: str | None) -> dict[str, Any]:
        """In a volume, `user` matters only to whatever is created."""
        return {} if isinstance(self._reader, AsyncVolumesFilesApi) else {"user": user}


class AsyncFiles(AsyncReadOnlyFiles):
    """Reads and changes files. `user` also owns whatever is created."""

    def __init__(self, api: AsyncFilesApi | AsyncVolumesFilesApi, source: str) -> None:
        super().__init__(api, source)
        self._writer = api

    async def write(
        self,
        path: str,
        content: runtime.Content,
        *,
        mode: int | None = None,
        user: str | None = None,
    ) -> None:
        """Replaces a file atomically, and creates the directories above it.

        Args:
            content: Text, bytes, a binary file, or an iterable of bytes.
            mode: Permissions, such as `0o755`.
        """
        octal = None if mode is None else f"{mode:o}"
        await self._writer.write(self._source, path, content, mode=octal, user=user)

    async def upload(self, local: LocalPath, path: str, *, user: str | None = None) -> None:
        """Copies a file to `path`, or a directory's contents into it, with modes and symlinks."""
        local = Path(local)
        if local.is_dir():
            await self._writer.write_archive(self._source, path, DirectoryTar(local), user=user)
        else:
            with local.open("rb") as file:
                await self.write(path, file, mode=local.stat().st_mode & 0o777, user=user)

    async def mkdir(self, path: str, *, user: str | None = None) -> models.Entry:
        """Creates a directory and those above it, unless it exists."""
        return await self._writer.mkdir(self._source, path=path, user=user)

    async def move(
        self, source: str, destination: str, *, overwrite: bool = False, user: str | None = None
    ) -> models.Entry:
        return await self._writer.move(
            self._source, source=source, destination=destination, overwrite=overwrite, user=user
        )

    async def remove(self, path: str, *, user: str | None = None) -> None:
        """Removes a file, or a directory with all that it holds."""
        await self._writer.remove(self._source, path, **self._as(user))


class AsyncSandboxFiles(AsyncFiles):
    """A sandbox's files, which can also be watched."""

    def __init__(self, api: AsyncFilesApi, sandbox: str) -> None:
        super().__init__(api, sandbox)
        self._watcher = api

    @runtime.awaitable_context
    async def watch(
        self, path: str, *, recursive: bool = False, user: str | None = None
    ) -> AsyncEventStream[models.FileChange]:
        """Follows the changes in a directory, from the moment that this returns."""
        return await self._watcher.watch(self._source, path, recursive=recursive, user=user)
