import base64

import pytest

import coppice
from coppice import Client, CommandFailedError, CommandLostError, GuestError, ProtocolError, Sandbox
from coppice._events import MAX_EVENT_BYTES, MessageParser
from coppice._output import OutputBuffer
from coppice._sync import streams

from .mock_gateway import (
    COMMAND,
    EXIT,
    ID,
    START,
    Answer,
    Handler,
    MockGateway,
    error_body,
    event,
    hang_up,
    record,
    refuse,
    reply,
    stall,
    stream,
)

EVENTS = {
    "1-0": START,
    "1-1": event("stdout", "1-1", {"text": "é\u2028\n"}),
    "1-2": b": keep-alive\n\n" + event("later", "1-2", {}),
    "1-3": event("stderr", "1-3", {"base64": base64.b64encode(b"\xff\0").decode()}),
    "1-99": EXIT,
}
WHOLE = b"".join(EVENTS.values())


def resume(handler: Handler) -> None:
    after = handler.received.headers["Last-Event-ID"]
    rest = list(EVENTS.values())[list(EVENTS).index(after) + 1 :]
    stream(event("start", after, COMMAND), *rest)(handler)


def test_a_stream_cut_at_any_byte_loses_and_repeats_nothing(
    gateway: MockGateway, box: Sandbox
) -> None:
    for cut in range(len(START), len(WHOLE)):
        gateway.expect(stream(WHOLE[:cut], then=hang_up if cut % 2 else None), resume)
        result = box.run("make")
        assert (result.stdout, result.stderr_bytes) == ("é\u2028\n", b"\xff\0"), cut
        assert gateway.lines()[1] == f"GET /v1/sandboxes/{ID}/commands/cm1/events"


def test_framing_does_not_depend_on_chunks_or_line_endings() -> None:
    parser, windows = MessageParser(), WHOLE.replace(b"\n", b"\r\n")
    bytewise = [it for byte in windows for it in parser.feed(bytes([byte]))]
    assert bytewise == MessageParser().feed(WHOLE) and len(bytewise) == len(EVENTS)


@pytest.mark.parametrize("chunk", [b"x" * (1 << 20), b"data: %b\n" % (b"x" * (4 << 20))], ids="lm")
def test_an_endless_event_is_refused(chunk: bytes) -> None:
    parser = MessageParser()
    with pytest.raises(ProtocolError, match="MiB"):
        for _ in range(MAX_EVENT_BYTES // len(chunk) + 2):
            parser.feed(chunk)


def test_a_stream_outlasts_silence_and_errors_that_may_clear(
    gateway: MockGateway, box: Sandbox, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(streams, "SILENCE_TIMEOUT_S", 0.5)
    moving = stream(START, event("error", "", error_body("worker_unreachable")))
    gateway.expect(stream(START, then=stall()), moving, reply(b"", 503), hang_up, resume)
    assert box.run("make").stdout == "é\u2028\n"


def test_a_finished_command_leaves_its_connection_for_the_next(
    gateway: MockGateway, box: Sandbox
) -> None:
    gateway.expect(stream(WHOLE), stream(WHOLE))
    box.run("make")
    box.run(["make", "test"], cwd="/work")
    first, second = gateway.requests
    assert first.client_port == second.client_port
    assert second.json() == {"argv": ["make", "test"], "cwd": "/work"}


@pytest.mark.parametrize("ending", ["lost", "sandbox_failed", "history_changed", "not_found"])
def test_a_lost_command_is_a_dead_guest(gateway: MockGateway, box: Sandbox, ending: str) -> None:
    begun = START + EVENTS["1-1"]
    answers: list[Answer] = [stream(begun, then=hang_up)]
    if ending == "lost":
        answers.append(stream(START, event("exit", "1-1", {"reason": "lost"})))
    else:
        answers.append(refuse(ending))
    gateway.expect(*answers)
    with pytest.raises(CommandLostError) as caught:
        box.run("make")
    assert isinstance(caught.value, GuestError) and caught.value.result.stdout == "é\u2028\n"


def test_a_stream_that_stays_broken_is_a_dead_network(gateway: MockGateway) -> None:
    gateway.expect(reply(record()), stream(START, then=hang_up))
    gateway.fallback = hang_up
    with Client(retry_s=0.02) as client, pytest.raises(coppice.TransportError, match="cm1"):
        Sandbox.get(ID, client=client).run("make")
    assert not any("signal" in it for it in gateway.lines())


def test_iteration_goes_on_after_a_suspend(gateway: MockGateway, client: Client) -> None:
    suspended = event("error", "", error_body("sandbox_suspended"))
    gateway.expect(stream(START, EVENTS["1-1"], suspended), resume)
    with client.commands.events(ID, "cm1") as events:
        next(events)
        with pytest.raises(coppice.SandboxSuspendedError):
            next(events)
        assert [type(it) for it in events] == [coppice.Output, coppice.Exit]


def test_a_mark_advances_the_position(gateway: MockGateway, client: Client) -> None:
    change = event("sandbox", "9", {"id": "9", "sandbox": record()})
    start = event("start", "1", {})
    gateway.expect(stream(start, event("mark", "5", {})), stream(start, change, then=stall()))
    with client.events.follow(labels={"a": "b"}) as changes:
        assert (next(changes).sandbox.id, changes.last_event_id) == (ID, "9")
    assert gateway.headers("Last-Event-ID") == [None, "5"]
    assert gateway.lines() == ["GET /v1/events?label=a%3Db"] * 2


def test_missing_output_is_reported(gateway: MockGateway, box: Sandbox) -> None:
    digits = [event("stdout", "1-1", {"text": it}) for it in ("012", "3456", "789")]
    gateway.expect(
        stream(START, *digits, EXIT), stream(START, event("gap", "1", {"bytes": 5}), EXIT)
    )
    seen: list[str] = []
    result = box.run("seq", max_output_bytes=4, on_stdout=seen.append)
    assert (result.stdout, result.truncated, "".join(seen)) == ("0189", True, "0123456789")
    assert box.run("seq").truncated


@pytest.mark.parametrize("limit", range(12))
def test_output_keeps_its_start_and_its_end(limit: int) -> None:
    buffer, data = OutputBuffer(limit), b"0123456789"
    for start in range(0, 10, 3):
        buffer.append(data[start : start + 3])
    expected = data if limit >= 10 else data[: limit // 2] + data[10 - (limit + 1) // 2 :]
    assert (buffer.value(), buffer.truncated) == (expected, limit < 10)


def test_a_failed_check_quotes_the_output_as_text(gateway: MockGateway, box: Sandbox) -> None:
    failure = event("exit", "1-2", {"reason": "exited", "exit_code": 3})
    gateway.expect(stream(START, event("stderr", "1-1", {"text": "\x1b[2Jboom"}), failure))
    with pytest.raises(CommandFailedError, match=r"exited with 3.*boom") as caught:
        box.run("make", check=True)
    assert "\x1b" not in str(caught.value)
