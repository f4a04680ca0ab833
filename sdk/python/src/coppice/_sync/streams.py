# Generated from _async/streams.py by scripts/generate.py. Do not edit.
"""Server-sent events, as one stream over however many connections it takes.

No event is lost or repeated, because `last_event_id` moves only when a whole event is handed to the
caller, and a new connection drops all that the old one had buffered and begins after that id.
"""

from __future__ import annotations

import contextlib
import time
from collections import deque
from typing import Generic, TypeVar

from typing_extensions import Self

from .. import errors
from .._call import LONGEST_DELAY_S, Backoff, Call, parse_object, segment
from .._events import Message, MessageParser, StreamFormat
from .._model import Json
from . import runtime
from .closing import Closeable
from .http import Http, Response

T = TypeVar("T")

# The gateway sends a comment every 15 seconds, so a connection that is silent this long is dead.
SILENCE_TIMEOUT_S = 45
# A stream is given this many times a call's `retry_s`, since its sandbox may have to move.
RECONNECT_FACTOR = 2


class _AsyncConnection:
    def __init__(self, response: Response) -> None:
        self.response, self.opened_at = response, time.monotonic()
        self._parser = MessageParser()
        self._messages: deque[Message] = deque()

    def next_message(self) -> Message:
        while not self._messages:
            if not (chunk := self.response.receive()):
                raise errors.TransportError("an event stream ended before its last event")
            self._messages.extend(self._parser.feed(chunk))
        message = self._messages.popleft()
        if message.event == "error":
            raise errors.ApiError.from_body(parse_object(message.data))
        return message


class EventStream(Closeable, Generic[T]):
    """An iterator of events that reconnects by itself. Close it, or use it in a `with` block.

    After an error, iterating again goes on from the same place.
    """

    def __init__(
        self,
        http: Http,
        call: Call,
        format: StreamFormat[T],
        connection: _AsyncConnection,
        start: Message,
    ) -> None:
        self.start: Json = parse_object(start.data)
        """The data of the `start` event: the command or the build, as it was then."""
        self.last_event_id = start.id or ""
        """Pass this as `after` to go on from here in another stream."""
        self.error: errors.CoppiceError | None = None
        """The latest error that reconnecting did not cure."""
        if call.method == "POST":
            path = f"{call.path}/{segment(self.start['id'])}/events"
            call = _accept_events(Call("GET", path, repeatable=True))
        self._http, self._reconnect, self._format = http, call, format
        self._connection: _AsyncConnection | None = connection
        self._has_ended = False

    @staticmethod
    def open(http: Http, call: Call, format: StreamFormat[T]) -> EventStream[T]:
        def read_start(response: Response) -> EventStream[T]:
            connection = _AsyncConnection(response)
            if (start := connection.next_message()).event != "start":
                raise errors.ProtocolError(f"the events of {call} have no start")
            return EventStream(http, call, format, connection, start)

        return http.perform(_accept_events(call), read_start)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        while True:
            message = self._next_message()
            if message.event == self._format.last_event:
                self._finish()
            if message.id is not None:
                self.last_event_id = message.id
            if decode := self._format.decoders.get(message.event):
                return decode(parse_object(message.data))

    def close(self) -> None:
        self._has_ended = True
        self._disconnect()

    def _next_message(self) -> Message:
        budget_s = RECONNECT_FACTOR * self._http.retry_s
        backoff = Backoff(budget_s)
        # Another task may close the stream meanwhile.
        while not self._has_ended:
            try:
                if self._connection is None:
                    self._reconnect.headers["Last-Event-ID"] = self.last_event_id
                    self._connection = _AsyncConnection(self._http.attempt(self._reconnect))
                if (message := self._connection.next_message()).event != "start":
                    return message
            except errors.CoppiceError as error:
                if self._has_ended:
                    break
                is_broken = isinstance(error, errors.TransportError)
                age_s = time.monotonic() - self._connection.opened_at if self._connection else 0
                if is_broken and age_s > LONGEST_DELAY_S:
                    # The connection was healthy but quiet, so this is a new failure.
                    backoff = Backoff(budget_s)
                self._disconnect()
                may_clear = is_broken or (isinstance(error, errors.ApiError) and error.retryable)
                if not may_clear or (delay_s := backoff.next_delay(error)) is None:
                    self.error = error
                    raise
                runtime.sleep(delay_s)
        self._disconnect()
        raise StopIteration

    def _finish(self) -> None:
        """Reads the end of the response, so that its connection can serve another call."""
        if self._connection:
            with contextlib.suppress(errors.TransportError):
                self._connection.response.receive()
        self.close()

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.response.close()


def _accept_events(call: Call) -> Call:
    call.headers["Accept"] = "text/event-stream"
    call.body_timeout_s = SILENCE_TIMEOUT_S
    return call
