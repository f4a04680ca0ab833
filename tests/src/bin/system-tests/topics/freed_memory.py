"""Holds named buffers whose every byte it can check.

Each request is a line written to /dev/shm/request, and is answered in /dev/shm/answer:
`fill NAME MIB`, `free NAME` or `check`. A check lists the buffers that are intact.
"""

import mmap
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

MIB = 1 << 20
NOISE = os.urandom(2 * MIB)


def content(name: str, mib: int) -> Iterator[bytes]:
    """No two pages are alike, and a name always has the same content."""
    for index in range(mib):
        start = zlib.crc32(name.encode()) % 1000 * 1000 + index
        yield NOISE[start : start + MIB]


def is_intact(name: str, buffer: mmap.mmap) -> bool:
    buffer.seek(0)
    return all(buffer.read(MIB) == piece for piece in content(name, len(buffer) // MIB))


def main() -> None:
    request, answer = Path("/dev/shm/request"), Path("/dev/shm/answer")
    os.mkfifo(answer)
    os.mkfifo(request)
    buffers: dict[str, mmap.mmap] = {}
    while True:
        match request.read_text().split():
            case ["fill", name, mib]:
                buffers[name] = mmap.mmap(-1, int(mib) * MIB, flags=mmap.MAP_PRIVATE)
                for piece in content(name, int(mib)):
                    buffers[name].write(piece)
                answer.write_text("")
            case ["free", name]:
                buffers.pop(name).close()
                answer.write_text("")
            case _:
                intact = (
                    name for name in sorted(buffers) if is_intact(name, buffers[name])
                )
                answer.write_text(" ".join(intact))


main()
