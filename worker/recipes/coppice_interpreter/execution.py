"""One cell's output, on its way from the kernel to a client."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from . import lines

# A kernel does not wait for its reader, so what a slow client has yet to take piles up here.
BACKLOG_BYTES = 64 << 20


class Execution:
    def __init__(self, request_id: str) -> None:
        self.request_id = request_id
        # A kernel ignores an interrupt that comes before this.
        self.begun = asyncio.Event()
        self.ended = asyncio.Event()
        self._backlog: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._backlog_bytes = 0
        self._is_cut = False

    def take(self, kind: str, content: dict[str, Any]) -> None:
        """Takes a message that the kernel published for this cell."""
        if kind == "status" and content["execution_state"] == "idle":
            self.end()
        elif line := lines.translate(kind, content):
            self.begun.set()
            self._add(line)

    def end(self, last: bytes | None = None) -> None:
        self._cut(last)
        self.begun.set()
        self.ended.set()

    async def output(self) -> AsyncIterator[bytes]:
        while line := await self._backlog.get():
            self._backlog_bytes -= len(line)
            yield line

    def _add(self, line: bytes) -> None:
        if self._backlog_bytes + len(line) > BACKLOG_BYTES:
            why = f"more than {BACKLOG_BYTES >> 20} MiB of output waited to be read"
            self._cut(lines.error("OutputOverflow", f"{why}; write it to a file"))
        elif not self._is_cut:
            self._backlog_bytes += len(line)
            self._backlog.put_nowait(line)

    def _cut(self, last: bytes | None) -> None:
        if self._is_cut:
            return
        self._is_cut = True
        if last:
            self._backlog.put_nowait(last)
        self._backlog.put_nowait(None)
