"""A pool of connections in which a request costs the same, however many are open.

httpx's own pool scans all its connections for every request, which takes minutes with a thousand
streams. So each connection here has a transport of its own, and the idle ones are on a stack.
"""

from __future__ import annotations

import contextlib
import socket
import time
from collections import deque

import httpx

from .._config import Config
from . import runtime

# Shorter than the server's wait for a next request, so that the two never race to close.
IDLE_TIMEOUT_S = 20
# The kernel probes a silent connection, so that a call that waits notices a dead network.
_PROBES = {"TCP_KEEPIDLE": 15, "TCP_KEEPALIVE": 15, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_SOCKET_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in _PROBES.items()
    if hasattr(socket, name)
]


class AsyncPool:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._owner: object = None
        self._idle: deque[tuple[float, httpx.AsyncHTTPTransport]] = deque()

    def acquire(self) -> httpx.AsyncHTTPTransport:
        """The caller gives the transport back with `release`, or closes its response."""
        try:
            return self._own_idle().pop()[1]
        except IndexError:
            return httpx.AsyncHTTPTransport(
                verify=self._config.tls,
                proxy=self._config.proxy,
                limits=httpx.Limits(keepalive_expiry=IDLE_TIMEOUT_S),
                socket_options=_SOCKET_OPTIONS,
            )

    async def release(self, transport: httpx.AsyncHTTPTransport) -> None:
        now = time.monotonic()
        self._own_idle().append((now, transport))
        await self.close_idle(since=now - IDLE_TIMEOUT_S)

    async def close_idle(self, since: float) -> None:
        idle = self._own_idle()
        # Another thread may take the last one at any moment.
        with contextlib.suppress(IndexError):
            while idle[0][0] <= since:
                await idle.popleft()[1].aclose()

    def _own_idle(self) -> deque[tuple[float, httpx.AsyncHTTPTransport]]:
        if (owner := runtime.connection_owner()) != self._owner:
            self._idle, self._owner = deque(), owner
        return self._idle
