# Generated from _async/downloads.py by scripts/generate.py. Do not edit.
"""A response's body, as a stream of bytes."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import IO

from .. import errors
from .._call import Backoff, Call
from . import runtime
from .closing import Closeable
from .http import Http, Response


class Download(Closeable):
    """Iterate over its chunks, or take them all with `read` or `save`.

    The file may have changed by the time a broken connection is made again. So `read` and `save`
    start over rather than join two versions, and iteration raises `TransportError`.
    """

    def __init__(self, http: Http, call: Call, response: Response) -> None:
        self._http, self._call, self._response = http, call, response
        self._is_partly_read = False

    @staticmethod
    def open(http: Http, call: Call) -> Download:
        def wrap(response: Response) -> Download:
            return Download(http, call, response)

        return http.perform(call, wrap)

    @property
    def size(self) -> int | None:
        """Its length in bytes, if the server knows it."""
        length = self._response.raw.headers.get("content-length")
        return int(length) if length else None

    @property
    def mode(self) -> int | None:
        """The permissions of the file or directory."""
        mode = self._response.raw.headers.get("coppice-mode")
        return int(mode, 8) if mode else None

    @property
    def may_be_behind(self) -> bool:
        """Whether it comes from a stored disk that may lack its last writes."""
        return bool(self._response.raw.headers.get("coppice-may-be-behind") == "true")

    def __iter__(self) -> Iterator[bytes]:
        self._is_partly_read = True
        while chunk := self._response.receive():
            yield chunk

    def read(self) -> bytes:
        """Returns all of it, in memory."""
        buffer = io.BytesIO()
        self.save(buffer)
        return buffer.getvalue()

    def save(self, file: IO[bytes]) -> None:
        """Writes it to a binary file. It can start over only if the file is seekable."""
        offset = file.tell() if file.seekable() and not self._is_partly_read else None
        backoff = Backoff(self._http.retry_s)
        try:
            while True:
                try:
                    return self._copy_to(file)
                except errors.TransportError as error:
                    if offset is None or (delay_s := backoff.next_delay(error)) is None:
                        raise
                runtime.sleep(delay_s)
                self._response = (self.open(self._http, self._call))._response
                file.seek(offset)
                file.truncate()
        finally:
            self.close()

    def _copy_to(self, file: IO[bytes]) -> None:
        while chunk := self._response.receive():
            if isinstance(file, io.BytesIO):
                file.write(chunk)
            else:
                runtime.run_blocking(file.write, chunk)

    def close(self) -> None:
        self._response.close()
