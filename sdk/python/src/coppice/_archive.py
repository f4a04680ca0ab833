"""Packs a directory as a tar, and unpacks a tar that a hostile guest wrote.

Unpacking writes nothing outside its target, because it never follows a symlink: each step of a path
must be a real directory, a directory is never replaced, and a file is always made anew.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

from ._dockerignore import DockerIgnore
from .errors import ProtocolError

CHUNK_BYTES = 256 << 10
MAX_ENTRIES = 1_000_000
MAX_DEPTH = 256
# `tarfile` holds an entry's long names and attributes in memory.
MAX_HEADER_BYTES = 1 << 20


class DirectoryTar:
    """A directory's contents as the chunks of a tar, without sockets, devices and pipes."""

    def __init__(self, root: Path, ignore: DockerIgnore | None = None) -> None:
        self._root, self._ignore = root, ignore or DockerIgnore("")

    def __iter__(self) -> Iterator[bytes]:
        buffer = bytearray()
        for piece in self._pieces(self._root, ""):
            buffer += piece
            if len(buffer) >= CHUNK_BYTES:
                yield bytes(buffer)
                buffer.clear()
        yield bytes(buffer) + bytes(2 * tarfile.BLOCKSIZE)

    def _pieces(self, directory: Path, prefix: str) -> Iterator[bytes]:
        for path in sorted(directory.iterdir()):
            name, status = prefix + path.name, path.lstat()
            is_included = not self._ignore.excludes(name)
            if is_included:
                yield from _pack_entry(path, name, status)
            if stat.S_ISDIR(status.st_mode) and (is_included or self._ignore.may_include(name)):
                yield from self._pieces(path, f"{name}/")


def _pack_entry(path: Path, name: str, status: os.stat_result) -> Iterator[bytes]:
    entry = tarfile.TarInfo(name)
    entry.mode, entry.mtime = stat.S_IMODE(status.st_mode), max(0, int(status.st_mtime))
    if stat.S_ISDIR(status.st_mode):
        entry.type = tarfile.DIRTYPE
    elif stat.S_ISLNK(status.st_mode):
        entry.type, entry.linkname = tarfile.SYMTYPE, os.readlink(path)
    elif stat.S_ISREG(status.st_mode):
        entry.size = status.st_size
    else:
        return
    yield entry.tobuf(tarfile.GNU_FORMAT)
    if remaining := entry.size:
        with path.open("rb") as file:
            while remaining:
                if not (chunk := file.read(min(remaining, CHUNK_BYTES))):
                    raise OSError(f"{path} shrank while it was being read")
                remaining -= len(chunk)
                yield chunk
        yield bytes(-entry.size % tarfile.BLOCKSIZE)


def create_file(path: Path, mode: int) -> IO[bytes]:
    """Makes a file that does not exist yet. The umask applies, and setuid bits are dropped."""
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode & 0o777))


def unpack(tar: IO[bytes], target: Path) -> None:
    """Unpacks a seekable tar into a directory that exists. Devices and pipes are left out."""
    new_directories: list[tuple[Path, int]] = []
    try:
        for entry, content in _entries(tar):
            path = _locate(target, entry.name)
            if not entry.isdir():
                _write_entry(target, path, entry, content)
            elif path != target and _make_directory(path, entry.mode):
                new_directories.append((path, entry.mode))
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"cannot unpack the guest's archive: {error}") from error
    # The owner loses access last and deepest first, as a directory has to be filled before that.
    for path, mode in reversed(new_directories):
        path.chmod(path.stat().st_mode & (mode | 0o7077))


def _entries(tar: IO[bytes]) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    limited = _LimitedFile(tar)
    with tarfile.open(fileobj=cast(IO[bytes], limited), mode="r:") as archive:
        for _ in range(MAX_ENTRIES + 1):
            if (entry := archive.next()) is None:
                return
            # It would otherwise remember every entry, and add up every global header.
            cast(Any, archive).members.clear()
            archive.pax_headers = {}
            limited.remaining = None
            yield entry, archive.extractfile(entry) if entry.isreg() else None
            limited.remaining = MAX_HEADER_BYTES
    raise ValueError(f"it has over {MAX_ENTRIES} entries; download it in parts")


def _locate(root: Path, name: str) -> Path:
    """Where an entry belongs. All above that are real directories on return."""
    steps = [it for it in name.split("/") if it not in ("", ".")]
    # On Windows, a step could also hold a drive or a backslash.
    if name.startswith("/") or any(it == ".." or Path(it).name != it for it in steps):
        raise ValueError(f"{name[:200]!r} leads outside the target")
    if len(steps) > MAX_DEPTH:
        raise ValueError(f"{name[:200]!r} is over {MAX_DEPTH} directories deep")
    path = root
    for step in steps:
        if path != root:
            _make_directory(path)
        path /= step
    return path


def _make_directory(path: Path, mode: int = 0o755) -> bool:
    """Says whether the directory is new."""
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(path.lstat().st_mode):
            return False
        raise ValueError(f"{str(path)!r} is a link or a file, where a directory is needed")
    path.mkdir(mode & 0o755 | 0o700)
    return True


def _write_entry(root: Path, path: Path, entry: tarfile.TarInfo, content: IO[bytes] | None) -> None:
    if path == root:
        raise ValueError("an entry would replace the target")
    if entry.sparse is not None:
        raise ValueError(f"{entry.name[:200]!r} is sparse, so a few bytes could fill the disk")
    if content:
        path.unlink(missing_ok=True)
        with create_file(path, entry.mode) as file:
            shutil.copyfileobj(content, file)
    elif entry.issym():
        path.unlink(missing_ok=True)
        path.symlink_to(entry.linkname)
    elif entry.islnk():
        original = _locate(root, entry.linkname)
        if not stat.S_ISREG(original.lstat().st_mode):
            raise ValueError(f"{entry.name[:200]!r} is a hard link to something other than a file")
        path.unlink(missing_ok=True)
        os.link(original, path)


class _LimitedFile:
    """A file that refuses to read more than `remaining` bytes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.seek, self.tell, self.seekable = file.seek, file.tell, file.seekable
        self.remaining: int | None = MAX_HEADER_BYTES

    def read(self, size: int) -> bytes:
        if self.remaining is not None:
            if not 0 <= size <= self.remaining:
                raise ValueError(f"a header is over {MAX_HEADER_BYTES >> 20} MiB")
            self.remaining -= size
        return self._file.read(size)
