"""A request's body, which is read in chunks, and again from its start for a retry."""

from __future__ import annotations

import io
from collections.abc import AsyncIterable, Iterable, Iterator
from typing import Any

from ._archive import CHUNK_BYTES, DirectoryTar


class Upload:
    def __init__(self, content: Any) -> None:
        if isinstance(content, str):
            content = content.encode()
        elif isinstance(content, bytearray | memoryview):
            content = bytes(content)
        elif isinstance(content, io.TextIOBase):
            raise TypeError("open the file in binary mode")
        elif not isinstance(content, Iterable | AsyncIterable) and not hasattr(content, "read"):
            kind = type(content).__name__
            raise TypeError(f"content is text, bytes, a file or an iterable of bytes, not {kind}")
        if isinstance(content, bytes) and len(content) > CHUNK_BYTES:
            content = io.BytesIO(content)
        self._content = content
        self._is_file = hasattr(content, "read") and not isinstance(content, AsyncIterable)
        is_seekable = self._is_file and hasattr(content, "seekable") and content.seekable()
        self._offset: int | None = content.tell() if is_seekable else None
        self.has_started = False
        """Whoever takes the first chunk sets this."""

    def can_restart(self) -> bool:
        """Any other iterable might go on from where it stopped, and the start would be lost."""
        rereadable = isinstance(self._content, bytes | list | tuple | DirectoryTar)
        return rereadable or self._offset is not None or not self.has_started

    def open(self) -> bytes | Iterable[bytes] | AsyncIterable[bytes]:
        return self._read_file() if self._is_file else self._content

    def _read_file(self) -> Iterator[bytes]:
        if self._offset is not None:
            self._content.seek(self._offset)
        while chunk := self._content.read(CHUNK_BYTES):
            yield chunk
