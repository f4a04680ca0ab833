# Generated from _async/files.py by scripts/generate.py. Do not edit.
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
from .api import FilesApi, SnapshotsFilesApi, VolumesFilesApi
from .downloads import Download
from .paging import Pager
from .streams import EventStream

LocalPath = str | os.PathLike[str]


class ReadOnlyFiles:
    """Reads files. `user` is the guest's user in whose home `~` and relative paths may start."""

    def __init__(self, api: FilesApi | SnapshotsFilesApi | VolumesFilesApi, source: str) -> None:
        self._reader, self._source = api, source

    def read(self, path: str, *, user: str | None = None) -> bytes:
        """Returns a whole file. Use `open` or `download` for one that may not fit in memory."""
        download = self.open(path, user=user)
        return download.read()

    def read_text(self, path: str, *, encoding: str = "utf-8", user: str | None = None) -> str:
        content = self.read(path, user=user)
        return content.decode(encoding)

    def open(self, path: str, *, user: str | None = None) -> Download:
        """Streams a file."""
        return self._reader.read(self._source, path, **self._as(user))

    def stat(self, path: str, *, user: str | None = None) -> models.Entry:
        """Describes a path, and does not follow a symlink."""
        return self._reader.stat(self._source, path, **self._as(user))

    def exists(self, path: str, *, user: str | None = None) -> bool:
        try:
            self.stat(path, user=user)
        except errors.NotFoundError:
            # A sandbox that is gone gives the same error, but then for its root too.
            self.stat("/")
            return False
        return True

    def list(
        self, path: str = ".", *, depth: int | None = None, user: str | None = None
    ) -> Pager[models.Entry]:
        """Lists a directory, depth first and sorted by name."""
        return self._reader.list(self._source, path, depth=depth, page_size=1000, **self._as(user))

    def download(self, path: str, local: LocalPath, *, user: str | None = None) -> None:
        """Copies a file to `local`, or a directory's contents into it.

        A file is replaced at once or not at all. Nothing is written outside `local`, or through a
        symlink inside it.
        """
        entry = self.stat(path, user=user)
        if "folder" in (entry.kind, entry.target_kind):
            self._download_directory(path, Path(local), user)
        else:
            self._download_file(path, Path(local), user)

    def _download_directory(self, path: str, local: Path, user: str | None) -> None:
        local.mkdir(parents=True, exist_ok=True)
        # The system's temporary directory may be in memory.
        with tempfile.TemporaryFile(dir=local) as tar:
            download = self._reader.read_archive(self._source, path, **self._as(user))
            download.save(tar)
            tar.seek(0)
            runtime.run_blocking(unpack, tar, local)

    def _download_file(self, path: str, local: Path, user: str | None) -> None:
        if local.is_dir():
            raise IsADirectoryError(f"{local} is a directory; name the file to write")
        local.parent.mkdir(parents=True, exist_ok=True)
        partial = local.with_name(f".coppice-{os.urandom(8).hex()}")
        try:
            with self.open(path, user=user) as download:
                with create_file(partial, download.mode or 0o644) as file:
                    download.save(file)
            if local.is_file() and not local.is_symlink():
                shutil.copymode(local, partial)
            partial.replace(local)
        finally:
            partial.unlink(missing_ok=True)

    def _as(self, user: str | None) -> dict[str, Any]:
        """In a volume, `user` matters only to whatever is created."""
        return {} if isinstance(self._reader, VolumesFilesApi) else {"user": user}


class Files(ReadOnlyFiles):
    """Reads and changes files. `user` also owns whatever is created."""

    def __init__(self, api: FilesApi | VolumesFilesApi, source: str) -> None:
        super().__init__(api, source)
        self._writer = api

    def write(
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
        self._writer.write(self._source, path, content, mode=octal, user=user)

    def upload(self, local: LocalPath, path: str, *, user: str | None = None) -> None:
        """Copies a file to `path`, or a directory's contents into it, with modes and symlinks."""
        local = Path(local)
        if local.is_dir():
            self._writer.write_archive(self._source, path, DirectoryTar(local), user=user)
        else:
            with local.open("rb") as file:
                self.write(path, file, mode=local.stat().st_mode & 0o777, user=user)

    def mkdir(self, path: str, *, user: str | None = None) -> models.Entry:
        """Creates a directory and those above it, unless it exists."""
        return self._writer.mkdir(self._source, path=path, user=user)

    def move(
        self, source: str, destination: str, *, overwrite: bool = False, user: str | None = None
    ) -> models.Entry:
        return self._writer.move(
            self._source, source=source, destination=destination, overwrite=overwrite, user=user
        )

    def remove(self, path: str, *, user: str | None = None) -> None:
        """Removes a file, or a directory with all that it holds."""
        self._writer.remove(self._source, path, **self._as(user))


class SandboxFiles(Files):
    """A sandbox's files, which can also be watched."""

    def __init__(self, api: FilesApi, sandbox: str) -> None:
        super().__init__(api, sandbox)
        self._watcher = api

    def watch(
        self, path: str, *, recursive: bool = False, user: str | None = None
    ) -> EventStream[models.FileChange]:
        """Follows the changes in a directory, from the moment that this returns."""
        return self._watcher.watch(self._source, path, recursive=recursive, user=user)
