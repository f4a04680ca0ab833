"""Open streams, on a fleet whose gateways are killed and whose sandbox is moved."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from coppice import AsyncSandbox, Client

from .support import LABELS, PATIENCE_S, fault, small

# Counts without a pause in its output, until it gets a line of input.
COUNTER = "n=0; until read -t 0.05; do echo $((n += 1)); done; echo end $n"


def test_streams_lose_and_repeat_nothing(client: Client) -> None:
    with ThreadPoolExecutor() as threads, small() as box:
        counter, first_worker = box.start(COUNTER, stdin_open=True), box.info.worker
        sync_output, async_output = threading.Event(), threading.Event()

        async def follow_async() -> str:
            async with AsyncSandbox.get(box.id) as same:
                command = await same.command(counter.id)
                return (await command.wait(on_stdout=lambda _: async_output.set())).stdout

        def wait_for_output() -> None:
            for output in (sync_output, async_output):
                output.clear()
                assert output.wait(PATIENCE_S), [it.exception(0) for it in followers if it.done()]

        followers = [
            threads.submit(lambda: counter.wait(on_stdout=lambda _: sync_output.set()).stdout),
            threads.submit(asyncio.run, follow_async()),
        ]
        with client.events.follow(labels=LABELS) as changes, box.files.watch("/srv") as watch:
            for path in ("/gateways/restart", f"/sandboxes/{box.id}/move"):
                wait_for_output()
                fault(path)
            wait_for_output()
            box.files.mkdir("/srv/after")
            assert next(watch).path == "after"
            assert any(it.sandbox.worker not in (first_worker, None) for it in changes)

        counter.write("\n")
        for follower in followers:
            *numbers, last = follower.result(PATIENCE_S).splitlines()
            assert numbers == [str(it + 1) for it in range(int(last.removeprefix("end ")))]
