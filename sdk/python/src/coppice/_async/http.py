"""Sends calls, and sends them again as far as `Call` allows."""

from __future__ import annotations

import math
import ssl
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping
from typing import TypeVar, cast

import httpx

from .. import errors
from .._call import HAD_NO_EFFECT, Backoff, Call, parse_object, response_error
from .._config import Config
from .._model import Json
from .._version import __version__
from . import runtime
from .pool import AsyncPool

T = TypeVar("T")

CONNECT_TIMEOUT_S = 10
# Longer than the gateway waits for a guest to take a chunk.
WRITE_TIMEOUT_S = 330
# Until a gateway has answered once, a refused connection most likely means a wrong URL.
FIRST_CONTACT_S = 3
MAX_ERROR_BYTES = 1 << 20
MAX_JSON_BYTES = 512 << 20

_NOT_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError)


class AsyncResponse:
    """A response whose body has yet to be read. Reading it to its end closes it."""

    def __init__(
        self, call: Call, raw: httpx.Response, pool: AsyncPool, transport: httpx.AsyncHTTPTransport
    ) -> None:
        self.raw = raw
        self._call, self._pool, self._transport = call, pool, transport
        self._chunks = aiter(cast(AsyncIterable[bytes], raw.stream))
        self._is_closed = self._is_complete = False

    async def receive(self) -> bytes:
        """The next chunk, which is empty only at the end."""
        if self._is_closed and not self._is_complete:
            raise errors.TransportError(f"the answer to {self._call} was closed before its end")
        try:
            async for chunk in self._chunks:
                if chunk:
                    return chunk
        except BaseException as error:
            await self.close()
            if isinstance(error, httpx.TransportError):
                raise _broke_off(self._call, error) from error
            raise
        self._is_complete = True
        await self.close()
        return b""

    async def read(self, max_bytes: float = MAX_JSON_BYTES) -> bytes:
        chunks, size = [], 0
        while chunk := await self.receive():
            chunks.append(chunk)
            if (size := size + len(chunk)) > max_bytes:
                await self.close()
                raise errors.ProtocolError(f"the answer to {self._call} is over {max_bytes} bytes")
        return b"".join(chunks)

    async def error(self) -> errors.ApiError:
        """Reads the body as an error."""
        body = await self.read(MAX_ERROR_BYTES)
        return response_error(self.raw.status_code, self.raw.headers, body)

    async def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            await self.raw.aclose()
            if self._is_complete:
                await self._pool.release(self._transport)


class AsyncHttp:
    def __init__(
        self, config: Config, retry_s: float, timeout_s: float | None, headers: Mapping[str, str]
    ) -> None:
        self.url = str(config.url).rstrip("/")
        self.retry_s = retry_s
        self._timeout_s = timeout_s
        self._headers = {"User-Agent": f"coppice-python/{__version__}", **headers}
        self._authorization = f"Bearer {config.api_key}" if config.api_key else None
        self._pool = AsyncPool(config)
        self._has_had_answer = False

    async def json(self, call: Call) -> Json:
        return parse_object(await self.perform(call, AsyncResponse.read))

    async def send(self, call: Call) -> None:
        try:
            await self.perform(call, AsyncResponse.read)
        except errors.NotFoundError:
            # An earlier attempt, whose answer was lost, has deleted it.
            if not (call.method == "DELETE" and call.unresolved):
                raise

    async def perform(
        self, call: Call, consume: Callable[[AsyncResponse], Awaitable[T]], *, check: bool = True
    ) -> T:
        """Sends a call and consumes its response, and retries a failure of either.

        Without `check`, it is for `consume` to raise the error that a response's status stands for.
        """
        backoff = Backoff(self.retry_s)
        while True:
            response = None
            try:
                response = await self.attempt(call, check=check)
                return await consume(response)
            except BaseException as error:
                if response:
                    await response.close()
                if not isinstance(error, errors.CoppiceError):
                    raise
                delay_s = self._retry_delay(call, error, backoff)
            await runtime.sleep(delay_s)

    def _retry_delay(self, call: Call, error: errors.CoppiceError, backoff: Backoff) -> float:
        """Raises the error if the call is not to be retried."""
        is_unheard = not self._has_had_answer and not call.unresolved
        is_unreached = is_unheard and isinstance(error, errors.ConnectError)
        limit_s = FIRST_CONTACT_S if is_unreached else math.inf
        if call.prepare_retry(error) and (delay_s := backoff.next_delay(error, limit_s)):
            return delay_s
        # Such an error would promise that the call had no effect.
        if call.unresolved and isinstance(error, HAD_NO_EFFECT):
            raise call.unresolved
        raise error

    async def attempt(self, call: Call, *, check: bool = True) -> AsyncResponse:
        """Sends a call once."""
        request, transport = self._request(call), self._pool.acquire()
        call.begin_attempt()
        try:
            raw = await transport.handle_async_request(request)
        except _NOT_SENT as error:
            raise _not_connected(self.url, error) from error
        except httpx.LocalProtocolError as error:
            raise ValueError(f"cannot send {call}: {error}") from error
        except httpx.TransportError as error:
            raise _broke_off(call, error) from error
        self._has_had_answer = True
        if call.body_timeout_s:
            # The transport looks this up again when it begins to read the body.
            request.extensions["timeout"]["read"] = call.body_timeout_s
        response = AsyncResponse(call, raw, self._pool, transport)
        if check and raw.status_code >= 300:
            raise await response.error()
        return response

    def _request(self, call: Call) -> httpx.Request:
        headers = {**self._headers, **call.headers}
        if call.authorize and self._authorization:
            headers["Authorization"] = self._authorization
        timeouts = {"connect": CONNECT_TIMEOUT_S, "read": self._timeout_s, "write": WRITE_TIMEOUT_S}
        return httpx.Request(
            call.method,
            self.url + call.target(),
            headers=headers,
            content=runtime.request_body(call.upload) if call.upload else None,
            extensions={"timeout": timeouts},
        )

    async def close(self) -> None:
        await self._pool.close_idle(since=math.inf)


def _broke_off(call: Call, error: Exception) -> errors.TransportError:
    return errors.TransportError(f"{call} broke off: {str(error) or type(error).__name__}")


def _not_connected(url: str, error: Exception) -> errors.CoppiceError:
    message = f"cannot connect to Coppice at {url} ({str(error) or type(error).__name__})"
    cause: BaseException | None = error
    while cause := cause and (cause.__cause__ or cause.__context__):
        if isinstance(cause, ssl.SSLCertVerificationError):
            advice = "if its certificate is from a private CA, name that in COPPICE_CA_FILE"
            return errors.ConfigError(f"{message}; {advice}")
    return errors.ConnectError(f"{message}; check the URL, and that it is running")
