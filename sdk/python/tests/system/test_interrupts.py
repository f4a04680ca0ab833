"""Real programs get a real SIGINT, or lose an answer, and must leave nothing behind."""

import signal
import subprocess
import sys
from collections.abc import Iterator

import httpx
import pytest

import coppice
from coppice import Client, Sandbox

from .support import LABELS, PATIENCE_S, eventually, live_ids, small, unique

PRELUDE = """
import asyncio, signal
from coppice import AsyncSandbox, Sandbox
signal.signal(signal.SIGINT, signal.default_int_handler)
"""

# Each is interrupted as soon as the cluster has this many sandboxes for it, in whatever state.
PROGRAMS = {
    "create": (1, "with Sandbox.create(**options) as box: box.run('sleep 999')"),
    "map": (3, "with Sandbox.create(**options) as box: box.map('sleep 999', 2)"),
    "async map": (
        3,
        "async def main():\n"
        "    async with AsyncSandbox.create(**options) as box: await box.map('sleep 999', 2)\n"
        "asyncio.run(main())",
    ),
}


@pytest.mark.parametrize(("count", "program"), PROGRAMS.values(), ids=PROGRAMS.keys())
def test_ctrl_c_leaves_no_sandbox(client: Client, count: int, program: str) -> None:
    labels = {**LABELS, "program": unique("interrupted")}
    source = f"{PRELUDE}options = dict(memory_mib=256, labels={labels})\n{program}"
    process = subprocess.Popen([sys.executable, "-c", source], stderr=subprocess.PIPE, text=True)
    try:
        eventually(lambda: len(live_ids(client, labels)) == count or process.poll() is not None)
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=PATIENCE_S)
    finally:
        process.kill()
    assert "KeyboardInterrupt" in stderr and live_ids(client, labels) == [], stderr


@pytest.fixture
def lose_first_answers(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """The real gateway serves each POST and DELETE, but the first answer never arrives."""
    send, seen = httpx.HTTPTransport.handle_request, set()

    def lose(transport: httpx.HTTPTransport, request: httpx.Request) -> httpx.Response:
        response = send(transport, request)
        identity = (request.method, request.url, request.headers.get("Idempotency-Key"))
        if request.method == "GET" or identity in seen:
            return response
        seen.add(identity)
        response.close()
        raise httpx.ReadError("the answer is lost")

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lose)
    yield
    assert seen


@pytest.mark.usefixtures("lose_first_answers")
def test_lost_answers_have_one_effect(client: Client) -> None:
    labels = {**LABELS, "program": unique("lossy")}
    with small(labels=labels) as box:
        assert box.run("echo once >> /count; cat /count").stdout == "once\n"
        with box.start("cat", stdin_open=True) as cat:
            cat.write("once")
            cat.close_stdin()
            assert cat.wait().stdout == "once"
        with box.branch(1) as branches:
            assert live_ids(client, labels) == [box.id, branches[0].id]

        # This handle does not learn of the rollback, so it cannot know that a repeat is safe.
        with box.snapshot() as snapshot:
            Sandbox.get(box.id, client=client).rollback(snapshot)
        with pytest.raises(coppice.HistoryChangedError):
            box.run("true")
        assert box.run("true").ok
    assert live_ids(client, labels) == []
