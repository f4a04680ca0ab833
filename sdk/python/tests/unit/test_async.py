"""What only the asynchronous SDK has. The synchronous one is translated from it, and tests the rest."""

import asyncio
import io
import threading
from collections.abc import AsyncIterator

import anyio
import pytest

from coppice import AsyncClient, AsyncSandbox, models

from .mock_gateway import (
    EXIT,
    ID,
    PATIENCE_S,
    START,
    Handler,
    MockGateway,
    event,
    hang_up,
    record,
    reply,
    stall,
    stream,
)
from .test_cleanup import BRANCHES, deleted

OUTPUT = event("stdout", "1-1", {"text": "hi"})


def handle(client: AsyncClient) -> AsyncSandbox:
    return AsyncSandbox(client, models.Sandbox(record()))


def test_a_create_can_be_entered_awaited_or_made_a_task(gateway: MockGateway) -> None:
    async def main() -> None:
        async with AsyncSandbox.create():
            pass
        async with await AsyncSandbox.create():
            pass
        async with await asyncio.create_task(AsyncSandbox.create()):
            pass

    gateway.expect(*[reply(record()), reply()] * 3)
    asyncio.run(main())
    assert deleted(gateway) == [ID] * 3


def test_a_cancelled_create_leaves_no_sandbox(gateway: MockGateway) -> None:
    async def main() -> None:
        loop, creating = asyncio.get_running_loop(), asyncio.create_task(AsyncSandbox.create())
        cancel = stall(lambda: loop.call_soon_threadsafe(creating.cancel))
        gateway.expect(cancel, reply(record()), reply())
        with pytest.raises(asyncio.CancelledError):
            await creating

    asyncio.run(main())
    assert deleted(gateway) == [ID] and len(set(gateway.headers("Idempotency-Key")[:2])) == 1


def test_a_cancel_scope_does_not_stop_the_cleanup(gateway: MockGateway) -> None:
    async def main() -> None:
        with anyio.CancelScope() as scope:
            async with AsyncSandbox.create() as box:
                await box.run("sleep 99", on_stdout=lambda _: scope.cancel())
        assert scope.cancelled_caught

    gateway.expect(reply(record()), stream(START, OUTPUT, then=stall()), reply(), reply())
    asyncio.run(main())
    assert gateway.lines()[2].endswith("/signal") and deleted(gateway) == [ID]


def test_a_cancelled_map_deletes_its_branches(gateway: MockGateway) -> None:
    async def main() -> None:
        async def work(branch: AsyncSandbox, index: int) -> None:
            if index == 2:
                mapping.cancel()
            await asyncio.Event().wait()

        async with AsyncClient() as client:
            mapping = asyncio.create_task(handle(client).map(work, 3))
            with pytest.raises(asyncio.CancelledError):
                await mapping

    gateway.expect(reply(BRANCHES), *[reply()] * 3)
    asyncio.run(main())
    assert deleted(gateway) == ["sb1", "sb2", "sb3"]


def test_more_commands_run_at_once_than_httpx_would_allow(gateway: MockGateway) -> None:
    count = 150
    all_running = threading.Barrier(count, timeout=PATIENCE_S)

    def answer(handler: Handler) -> None:
        all_running.wait()
        stream(START, OUTPUT, EXIT)(handler)

    async def main() -> None:
        async with AsyncClient() as client:
            for _ in range(2):
                results = await asyncio.gather(*(handle(client).run("x") for _ in range(count)))
                assert [it.stdout for it in results] == ["hi"] * count

    gateway.fallback = answer
    asyncio.run(main())
    assert len({it.client_port for it in gateway.requests}) == count


def test_a_stream_resumes_and_awaits_its_callback(gateway: MockGateway) -> None:
    seen: list[str] = []

    async def note(text: str) -> None:
        await asyncio.sleep(0)
        seen.append(text)

    async def main() -> None:
        async with AsyncClient() as client:
            assert (await handle(client).run("x", on_stdout=note)).stdout == "hi"

    gateway.expect(stream(START, OUTPUT, EXIT[:9], then=hang_up), stream(START, EXIT))
    asyncio.run(main())
    assert seen == ["hi"] and gateway.headers("Last-Event-ID") == [None, "1-1"]


def test_another_task_can_close_a_stream(gateway: MockGateway) -> None:
    async def main() -> None:
        async with AsyncClient() as client:
            events = await client.commands.events(ID, "cm1")
            reading = asyncio.ensure_future(anext(events, None))
            await asyncio.sleep(0)
            await events.close()
            assert await reading is None

    gateway.expect(stream(START, then=stall()))
    asyncio.run(main())
    assert len(gateway.requests) == 1


def test_content_may_be_a_file_or_an_asynchronous_iterable(gateway: MockGateway) -> None:
    async def chunks() -> AsyncIterator[bytes]:
        yield b"con"
        yield b"tent"

    async def main() -> None:
        async with AsyncClient() as client:
            await handle(client).files.write("a", io.BytesIO(b"content"))
            await handle(client).files.write("a", chunks())

    gateway.expect(hang_up, reply(), reply())
    asyncio.run(main())
    assert [it.body for it in gateway.requests] == [b"content"] * 3


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_client_outlives_its_event_loop(gateway: MockGateway) -> None:
    client = AsyncClient(retry_s=0)
    gateway.expect(reply(record()), reply(record()))
    assert [asyncio.run(client.sandboxes.get(ID)).id for _ in range(2)] == [ID, ID]
