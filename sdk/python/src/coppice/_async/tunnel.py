"""A TCP connection to a port in a sandbox, carried by a WebSocket."""

from __future__ import annotations

import base64
import contextlib
import os
from collections.abc import Iterator

import httpcore
import wsproto.connection
import wsproto.utilities
from wsproto import events
from wsproto.frame_protocol import CloseReason

from .. import errors
from .._call import Call
from . import runtime
from .closing import AsyncCloseable
from .http import AsyncHttp, AsyncResponse

MESSAGE_BYTES = 256 << 10
END = "end"


class AsyncTunnel(AsyncCloseable):
    """One task or thread may send while another receives. A suspend or a move breaks it."""

    def __init__(self, response: AsyncResponse) -> None:
        self._response = response
        self._socket: httpcore.AsyncNetworkStream = response.raw.extensions["network_stream"]
        self._websocket = wsproto.connection.Connection(wsproto.connection.CLIENT)
        self._sending = runtime.Lock()
        self._has_ended = False

    @staticmethod
    async def open(http: AsyncHttp, call: Call) -> AsyncTunnel:
        async def upgrade(response: AsyncResponse) -> AsyncTunnel:
            if response.raw.status_code != 101:
                raise errors.ProtocolError(f"{call} did not open a WebSocket")
            return AsyncTunnel(response)

        call.headers["Connection"], call.headers["Upgrade"] = "Upgrade", "websocket"
        call.headers["Sec-WebSocket-Version"] = "13"
        call.headers["Sec-WebSocket-Key"] = base64.b64encode(os.urandom(16)).decode()
        return await http.perform(call, upgrade)

    async def send(self, data: bytes) -> None:
        for start in range(0, len(data), MESSAGE_BYTES):
            await self._send(events.BytesMessage(data[start : start + MESSAGE_BYTES]))

    async def send_eof(self) -> None:
        """Tells the server in the sandbox that nothing more will be sent."""
        await self._send(events.TextMessage(END))

    async def receive(self) -> bytes:
        """The next bytes, which are empty only once the server has sent its last."""
        while not self._has_ended:
            match next(self._websocket.events(), None):
                case None:
                    with _network_errors():
                        self._websocket.receive_data(await self._socket.read(MESSAGE_BYTES) or None)
                case events.BytesMessage(data=data) if data:
                    return bytes(data)
                case events.TextMessage() | events.CloseConnection(code=CloseReason.NORMAL_CLOSURE):
                    self._has_ended = True
                case events.CloseConnection(reason=reason):
                    raise errors.TransportError(f"the tunnel broke: {reason or 'no reason given'}")
                # Waiting for a sender that is blocked could keep both directions stuck.
                case events.Ping() as ping if not self._sending.locked():
                    await self._send(ping.response())
        return b""

    async def close(self) -> None:
        await self._response.close()

    async def _send(self, event: events.Event) -> None:
        async with self._sending:
            with _network_errors():
                await self._socket.write(self._websocket.send(event))


@contextlib.contextmanager
def _network_errors() -> Iterator[None]:
    try:
        yield
    except (httpcore.NetworkError, wsproto.utilities.ProtocolError) as error:
        raise errors.TransportError(f"the tunnel broke: {error}") from error
