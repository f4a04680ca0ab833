"""Fills memory, writes a file, or reads the template's files.

Its arguments are `memory`, `file` or `template`, and a size in MiB that is a multiple of 4. It
prints a line when it has done that, and exits when its input ends.
"""

import mmap
import os
import sys
from collections.abc import Iterator

PAGE = 4096
BLOCK = 4 << 20
WORDS_PER_PAGE = PAGE // 8


def blocks(size: int) -> Iterator[bytearray]:
    """Yields data that does not compress, and in which no two pages are equal.

    An emulated guest makes random bytes slowly, so only the first word of each page is new in each
    block. A block is as large as a chunk, so no compressor sees a repeat.
    """
    block = bytearray(os.urandom(BLOCK))
    first_words = memoryview(block).cast("Q")[::WORDS_PER_PAGE]
    for _ in range(size // BLOCK):
        first_words[:] = memoryview(os.urandom(first_words.nbytes)).cast("Q")
        yield block


def files(directory: str) -> Iterator[str]:
    """Yields the regular files below a directory, but none that has a second name."""
    for entry in os.scandir(directory):
        if entry.is_dir(follow_symlinks=False):
            yield from files(entry.path)
        elif entry.is_file(follow_symlinks=False) and entry.stat().st_nlink == 1:
            yield entry.path


def read_template(size: int) -> None:
    buffer = bytearray(64 << 10)
    for path in files("/usr"):
        with open(path, "rb", buffering=0) as source:
            while count := source.readinto(buffer):
                size -= count
                if size <= 0:
                    return
    sys.exit(f"the template is {size} bytes too small")


kind, size = sys.argv[1], int(sys.argv[2]) << 20
if kind == "memory":
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    for block in blocks(size):
        memory.write(block)
elif kind == "file":
    with open("/root/data", "wb") as file:
        file.writelines(blocks(size))
        file.flush()
        os.fsync(file)
else:
    read_template(size)
print("done", flush=True)
sys.stdin.read()
