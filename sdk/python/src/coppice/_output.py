"""Collects a guest's output in bounded memory."""

from __future__ import annotations

MAX_OUTPUT_BYTES = 16 << 20


class OutputBuffer:
    """Keeps at most `max_bytes`, half from the start of the output and half from its end."""

    def __init__(self, max_bytes: int) -> None:
        if max_bytes < 0:
            raise ValueError("max_output_bytes cannot be negative")
        self._max_bytes = max_bytes
        self._head, self._tail = bytearray(), bytearray()
        self.truncated = False

    def append(self, data: bytes) -> None:
        room = self._max_bytes // 2 - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._head) + len(self._tail) - self._max_bytes) > 0:
            del self._tail[:excess]
            self.truncated = True

    def value(self) -> bytes:
        return b"".join((self._head, self._tail))
