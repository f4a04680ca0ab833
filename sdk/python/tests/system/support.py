"""What the tests against real VMs share. `topics/python_sdk.rs` runs them."""

import contextlib
import os
import time
from collections.abc import Callable

import httpx
from typing_extensions import Unpack

from coppice import Client, CommandEvent, CoppiceError, EventStream, Output, Sandbox, params

PATIENCE_S = 90 * float(os.environ.get("COPPICE_TEST_PATIENCE", 1))
LABELS = {"test": os.environ.get("COPPICE_TEST_LABEL", "python-sdk")}
# The size that the other system tests have booted already.
SMALL = params.CreateSandbox(memory_mib=256, labels=LABELS)


def small(**options: Unpack[params.CreateSandbox]) -> Sandbox:
    merged = SMALL.copy()
    merged.update(options)
    return Sandbox.create(**merged)


def unique(prefix: str) -> str:
    """A name for something in a cluster that other tests use too."""
    return f"{prefix}-{os.urandom(4).hex()}"


def eventually(condition: Callable[[], object], *despite: type[CoppiceError]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while True:
        with contextlib.suppress(*despite):
            if condition():
                return
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


def live_ids(client: Client, labels: dict[str, str]) -> list[str]:
    return [it.id for it in client.sandboxes.list(labels=labels)]


def read_until(events: EventStream[CommandEvent], ending: bytes) -> bytes:
    """Returns a command's output, up to the first event after which it holds `ending`."""
    output = b""
    while ending not in output:
        event = next(events)
        assert isinstance(event, Output), f"got {event} after {output!r}"
        output += event.data
    return output


def fault(path: str) -> None:
    """Has the harness do something to its fleet, and waits for that."""
    url = os.environ["COPPICE_TEST_CONTROL_URL"] + path
    response = httpx.post(url, timeout=None, trust_env=False)
    assert response.is_success, response.text
