"""HTTP requests to the servers in a sandbox.

They go to the API's address and name the port in headers, so they need no DNS. They carry a port's
token, and never the API key.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import httpx

from .. import errors
from .._call import Call, response_error
from .client import AsyncClient
from .http import MAX_ERROR_BYTES, AsyncResponse

T = TypeVar("T")

TOKEN_TTL_S = 3600
MAX_BODY_BYTES = 64 << 20


class AsyncPorts:
    def __init__(self, client: AsyncClient, sandbox: str) -> None:
        self._client, self._sandbox = client, sandbox
        self._tokens: dict[int, tuple[str, float]] = {}

    async def fetch(self, port: int, call: Call, max_bytes: int = MAX_BODY_BYTES) -> httpx.Response:
        async def read(response: AsyncResponse) -> httpx.Response:
            return await read_response(response, max_bytes)

        response = await self.perform(port, call, read)
        response.request = httpx.Request(call.method, f"http://localhost:{port}{call.target()}")
        return response

    async def perform(
        self, port: int, call: Call, consume: Callable[[AsyncResponse], Awaitable[T]]
    ) -> T:
        """Like `Http.perform`. `consume` passes a response that is an error to `read_response`."""
        token, renew_at = self._tokens.get(port, ("", 0))
        if token and time.monotonic() < renew_at:
            try:
                return await self._send(port, token, call, consume)
            except errors.UnauthorizedError:
                # The token was revoked, and the gateway has passed nothing on.
                if call.upload and not call.upload.can_restart():
                    del self._tokens[port]
                    raise
        issued = await self._client.sandboxes.port_url(self._sandbox, port, ttl_s=TOKEN_TTL_S)
        self._tokens[port] = issued.token, time.monotonic() + TOKEN_TTL_S / 2
        return await self._send(port, issued.token, call, consume)

    async def _send(
        self, port: int, token: str, call: Call, consume: Callable[[AsyncResponse], Awaitable[T]]
    ) -> T:
        call.authorize = False
        call.headers["Coppice-Sandbox-Id"], call.headers["Coppice-Port"] = self._sandbox, str(port)
        call.headers["Coppice-Port-Token"] = token
        return await self._client._http.perform(call, consume, check=False)


async def read_response(
    response: AsyncResponse, max_bytes: int = MAX_ERROR_BYTES
) -> httpx.Response:
    """Returns what the sandbox's server answered, and raises what the gateway answered for it."""
    status, headers = response.raw.status_code, response.raw.headers
    body = await response.read(max_bytes if status < 400 else max(max_bytes, MAX_ERROR_BYTES))
    if status >= 400:
        error = response_error(status, headers, body)
        # The gateway sets this header on all responses, but only its own errors repeat the value.
        if error.request_id and error.request_id == headers.get("x-request-id"):
            raise error
    result = httpx.Response(status, content=body)
    # Setting these last keeps httpx from expanding a compressed body, which could be of any size.
    result.headers = headers
    return result
