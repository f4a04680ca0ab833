"""All that the asynchronous SDK does differently from the synchronous one."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import itertools
import os
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
)
from typing import IO, Any, ParamSpec, Protocol, TypeVar

import anyio
import httpx

from .._upload import Upload

P = ParamSpec("P")
T = TypeVar("T")

Content = str | bytes | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]
INTERRUPTS = (asyncio.CancelledError, KeyboardInterrupt, SystemExit)
Lock = asyncio.Lock
sleep = asyncio.sleep
run_blocking = asyncio.to_thread


def connection_owner() -> object:
    """A connection works only in the process and the event loop that made it."""
    return os.getpid(), asyncio.get_running_loop()


def request_body(upload: Upload) -> bytes | AsyncIterator[bytes]:
    source = upload.open()
    return source if isinstance(source, bytes) else _chunks(upload, source)


async def _chunks(
    upload: Upload, source: Iterable[bytes] | AsyncIterable[bytes]
) -> AsyncIterator[bytes]:
    upload.has_started = True
    if isinstance(source, AsyncIterable):
        async for chunk in source:
            yield chunk
    else:
        chunks = iter(source)
        while taken := await run_blocking(lambda: list(itertools.islice(chunks, 1))):
            yield taken[0]


async def notify(callback: Callable[[T], object] | None, value: T) -> None:
    """Calls a callback, which may be a coroutine function."""
    if callback and inspect.isawaitable(result := callback(value)):
        await result


async def gather(tasks: Iterable[Callable[[], Awaitable[T]]]) -> list[tuple[T] | BaseException]:
    """Runs the tasks at once, to their ends. A value comes in a tuple, unlike an exception."""

    async def run(task: Callable[[], Awaitable[T]]) -> tuple[T]:
        return (await task(),)

    return await asyncio.gather(*map(run, tasks), return_exceptions=True)


async def uninterrupted(cleanup: Callable[[], Awaitable[None]]) -> None:
    """Runs an idempotent cleanup to its end, unless it is interrupted twice."""
    # A cancel scope of anyio would otherwise interrupt every `await`.
    with anyio.CancelScope(shield=True):
        try:
            await cleanup()
        except INTERRUPTS:
            await cleanup()
            raise


@contextlib.contextmanager
def time_limit(seconds: float | None, response: httpx.Response) -> Iterator[None]:
    """Raises `TimeoutError` if the block, which reads the response, takes longer."""
    with anyio.fail_after(seconds):
        yield


class _Resource(Protocol):
    async def __aenter__(self) -> object: ...
    async def __aexit__(self, *exception: Any) -> None: ...


R = TypeVar("R", bound=_Resource)


class AwaitableContext(Coroutine[Any, Any, R]):
    """A coroutine that can also be given to `async with`, which then enters its result."""

    def __init__(self, coroutine: Coroutine[Any, Any, R]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, R]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> R:
        self._resource = await self._coroutine
        await self._resource.__aenter__()
        return self._resource

    async def __aexit__(self, *exception: Any) -> None:
        await self._resource.__aexit__(*exception)


def awaitable_context(
    function: Callable[P, Coroutine[Any, Any, R]],
) -> Callable[P, AwaitableContext[R]]:
    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> AwaitableContext[R]:
        return AwaitableContext(function(*args, **kwargs))

    return wrapper
