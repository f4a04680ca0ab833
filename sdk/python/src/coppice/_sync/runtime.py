"""All that the synchronous SDK does differently from the asynchronous one."""

from __future__ import annotations

import contextlib
import contextvars
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO, ParamSpec, TypeVar

import httpx

from .._upload import Upload

P = ParamSpec("P")
T = TypeVar("T")

Content = str | bytes | IO[bytes] | Iterable[bytes]
INTERRUPTS = (KeyboardInterrupt, SystemExit)
Lock = threading.Lock
sleep = time.sleep


def run_blocking(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    return function(*args, **kwargs)


def connection_owner() -> object:
    """A process that was forked must not use its parent's connections."""
    return os.getpid()


def request_body(upload: Upload) -> bytes | Iterator[bytes]:
    source = upload.open()
    if not isinstance(source, Iterable):
        raise TypeError("only the asynchronous SDK can send an asynchronous iterable")
    return source if isinstance(source, bytes) else _chunks(upload, source)


def _chunks(upload: Upload, source: Iterable[bytes]) -> Iterator[bytes]:
    upload.has_started = True
    yield from source


def notify(callback: Callable[[T], object] | None, value: T) -> None:
    if callback:
        callback(value)


def gather(tasks: Iterable[Callable[[], T]]) -> list[tuple[T] | BaseException]:
    """Runs the tasks at once, to their ends. A value comes in a tuple, unlike an exception."""
    outcomes: dict[int, tuple[T] | BaseException] = {}

    def run(index: int, task: Callable[[], T]) -> None:
        try:
            outcomes[index] = (task(),)
        except BaseException as error:
            outcomes[index] = error

    # A thread cannot be interrupted. As daemons, these do not keep a program alive after Ctrl-C.
    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=(run, *it), daemon=True)
        for it in enumerate(tasks)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [outcomes[index] for index in range(len(threads))]


def uninterrupted(cleanup: Callable[[], None]) -> None:
    """Runs an idempotent cleanup to its end, unless it is interrupted twice."""
    try:
        cleanup()
    except INTERRUPTS:
        cleanup()
        raise


@contextlib.contextmanager
def time_limit(seconds: float | None, response: httpx.Response) -> Iterator[None]:
    """Raises `TimeoutError` if the block, which reads the response, takes longer."""
    if seconds is None:
        yield
        return
    expired = threading.Event()

    def break_connection() -> None:
        expired.set()
        with contextlib.suppress(OSError):
            connection = response.extensions["network_stream"].get_extra_info("socket")
            connection.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(seconds, break_connection)
    timer.start()
    try:
        yield
    except Exception:
        if expired.is_set():
            raise TimeoutError from None
        raise
    finally:
        timer.cancel()
        timer.join()
