"""Edits the tree /work at random, and then lists all of it.

The arguments are a seed and a number of edits. Each line of the listing is a path in hex, and then
all that a diff compares of it. The edits end up in the journal, but the filesystem is not synced.
"""

import errno
import mmap
import os
import random
import stat
import sys
import zlib
from collections.abc import Iterator

TOP = b"/work"
NAMES = [
    b"a",
    b"a.b",
    b"a0",
    b"b c",
    b"line\nbreak",
    b"\x1b[0m",
    b"\xff\xfe",
    b"n" * 255,
]
SIZES = [0, 1, 50, 4096, 9000, 70000]
# An edit whose paths do not suit it is skipped.
UNSUITABLE = {
    errno.EEXIST,
    errno.EINVAL,
    errno.EISDIR,
    errno.ENAMETOOLONG,
    errno.ENOTDIR,
    errno.ENOTEMPTY,
}


def walk(path: bytes) -> Iterator[tuple[bytes, os.stat_result]]:
    status = os.lstat(path)
    yield path, status
    if stat.S_ISDIR(status.st_mode):
        for name in sorted(os.listdir(path)):
            yield from walk(path + b"/" + name)


def read(path: bytes) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def write(path: bytes, content: bytes, mode: str) -> None:
    with open(path, mode) as file:
        file.write(content)


def overwrite(path: bytes) -> None:
    """Changes one byte through a mapping, and puts the file's times back."""
    status = os.stat(path)
    if status.st_size:
        with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as content:
            content[random.randrange(status.st_size)] ^= 1
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def remove(path: bytes) -> None:
    for inner, status in reversed(list(walk(path))):
        (os.rmdir if stat.S_ISDIR(status.st_mode) else os.unlink)(inner)


def edit() -> None:
    entries = list(walk(TOP))
    folders = [path for path, status in entries if stat.S_ISDIR(status.st_mode)]
    files = [path for path, status in entries if stat.S_ISREG(status.st_mode)]
    folder = random.choice([path for path in folders if len(path) < 1000])
    new = folder + b"/" + random.choice(NAMES)
    content = random.randbytes(random.choice(SIZES))
    if len(files) < 5:
        write(new, content, "xb")
        return
    file, path = random.choice(files), random.choice(entries[1:])[0]
    match random.randrange(20):
        case 0 | 1 | 2:
            write(new, content, "xb")
        case 3 | 4 | 5:
            os.mkdir(new)
        case 6:
            os.symlink(random.choice(NAMES), new)
        case 7:
            os.link(file, new)
        case 8:
            os.mkfifo(new)
        case 9 | 10:
            os.rename(path, new)
        case 11:
            remove(path)
        case 12:
            # The folder is likely to get the file's inode number.
            os.unlink(file)
            os.mkdir(file)
        case 13:
            os.chmod(
                random.choice([file, folder]), random.choice([0o644, 0o755, 0o4711])
            )
        case 14:
            os.lchown(path, random.choice([0, 70000]), random.choice([0, 5]))
        case 15:
            os.truncate(file, random.choice(SIZES))
        case 16:
            write(file, read(file), "wb")
        case 17:
            write(file, content, "ab")
        case _:
            overwrite(file)


def flush(path: bytes) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)


def main() -> None:
    seed, edits = map(int, sys.argv[1:])
    random.seed(seed)
    os.makedirs(TOP, exist_ok=True)
    for _ in range(edits):
        try:
            edit()
        except OSError as error:
            if error.errno not in UNSUITABLE:
                raise
    for path, status in walk(TOP):
        content = b""
        if stat.S_ISREG(status.st_mode):
            flush(path)
            content = read(path)
        elif stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        owner = (status.st_uid, status.st_gid)
        print(path.hex(), status.st_mode, *owner, len(content), zlib.crc32(content))
    # Flushing the latest change commits all that were made before it.
    os.utime(TOP)
    flush(TOP)


main()
