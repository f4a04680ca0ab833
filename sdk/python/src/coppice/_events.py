"""Server-sent events: their framing, and what each of the API's streams carries."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from . import models
from ._model import Json
from .errors import ProtocolError
from .results import Output

T = TypeVar("T")

MAX_EVENT_BYTES = 16 << 20

CommandEvent = Output | models.Gap | models.Exit


class LineSplitter:
    """Splits chunks of bytes at newlines, and refuses a line that grows past a limit."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        *lines, rest = chunk.split(b"\n")
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        if len(self._partial) > self._max_bytes:
            raise ProtocolError(f"a line of a stream is over {self._max_bytes >> 20} MiB")
        return lines


class Message(NamedTuple):
    event: str
    id: str | None
    data: bytes


class MessageParser:
    """Parses one connection. A message counts only once its blank line has come."""

    def __init__(self) -> None:
        self._lines = LineSplitter(MAX_EVENT_BYTES)
        self._fields: dict[bytes, bytes] = {}

    def feed(self, chunk: bytes) -> list[Message]:
        messages = []
        for line in self._lines.feed(chunk):
            if line := line.removesuffix(b"\r"):
                self._add_field(line)
                continue
            fields, self._fields = self._fields, {}
            if b"data" in fields:
                event = fields.get(b"event", b"message").decode(errors="replace")
                id = fields[b"id"].decode(errors="replace") if b"id" in fields else None
                messages.append(Message(event, id, fields[b"data"]))
        return messages

    def _add_field(self, line: bytes) -> None:
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data" and name in self._fields:
            value = self._fields[name] + b"\n" + value
            if len(value) > MAX_EVENT_BYTES:
                raise ProtocolError(f"an event is over {MAX_EVENT_BYTES >> 20} MiB")
        if name in (b"data", b"event", b"id"):
            self._fields[name] = value


@dataclass(frozen=True)
class StreamFormat(Generic[T]):
    decoders: Mapping[str, Callable[[Json], T]]
    """By the event's name. Other events only advance the stream's position."""
    last_event: str | None = None


def _output_bytes(data: Json) -> bytes:
    return str(data["text"]).encode() if "text" in data else base64.b64decode(data["base64"])


COMMAND = StreamFormat[CommandEvent](
    {
        "stdout": lambda data: Output("stdout", _output_bytes(data)),
        "stderr": lambda data: Output("stderr", _output_bytes(data)),
        "gap": models.Gap,
        "exit": models.Exit,
    },
    last_event="exit",
)
BUILD = StreamFormat[models.BuildLine | models.Build](
    {"line": models.BuildLine, "end": models.Build}, last_event="end"
)
CHANGES = StreamFormat[models.Change]({"sandbox": models.Change})
WATCH = StreamFormat[models.FileChange]({"change": models.FileChange})
