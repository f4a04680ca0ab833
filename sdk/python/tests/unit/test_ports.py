import gzip
import json

import pytest

import coppice
from coppice import Sandbox

from .mock_gateway import ID, MockGateway, error_body, hang_up, refuse, reply, stall, stream

TOKEN = reply({"token": "first"})


def lines(*objects: object) -> bytes:
    return b"".join(json.dumps(it).encode() + b"\n" for it in objects)


def test_a_port_gets_a_token_and_never_the_key(gateway: MockGateway, box: Sandbox) -> None:
    gateway.expect(TOKEN, reply(b"a"), refuse("unauthorized"), reply({"token": "new"}), reply(b"b"))
    assert [box.request(8000, "/x?y=1").text for _ in range(2)] == ["a", "b"]
    assert gateway.headers("Coppice-Port-Token") == [None, "first", "first", None, "new"]
    assert [bool(it) for it in gateway.headers("Authorization")] == [
        True,
        False,
        False,
        True,
        False,
    ]
    assert (gateway.lines()[1], gateway.headers("Coppice-Sandbox-Id")[1]) == ("GET /x?y=1", ID)


def test_a_post_to_a_port_is_sent_once(gateway: MockGateway, box: Sandbox) -> None:
    gateway.expect(TOKEN, reply(b"who are you?", 401), hang_up)
    assert box.request(8000, method="post", json=[{"a_": 1}]).status_code == 401
    assert gateway.requests[1].json() == [{"a_": 1}]
    assert gateway.requests[1].headers["Content-Type"] == "application/json"
    with pytest.raises(coppice.TransportError):
        box.request(8000, method="POST", content="x")


def test_the_guests_errors_are_answers_and_the_gateways_are_raised(
    gateway: MockGateway, box: Sandbox
) -> None:
    lookalike = reply(error_body("unavailable"), 503, {"X-Request-Id": "other"})
    gateway.expect(TOKEN, lookalike, refuse("port_closed"))
    assert box.request(8000).status_code == 503
    with pytest.raises(coppice.PortClosedError):
        box.request(8000)


def test_a_guests_answer_is_bounded(gateway: MockGateway, box: Sandbox) -> None:
    compressed = gzip.compress(bytes(1 << 20))
    gateway.expect(TOKEN, reply(compressed, 200, {"Content-Encoding": "gzip"}), reply(bytes(11)))
    assert box.request(8000).content == compressed
    with pytest.raises(coppice.ProtocolError, match="over 10 bytes"):
        box.request(8000, max_bytes=10)


def test_a_cell_is_collected_within_its_limit(gateway: MockGateway, box: Sandbox) -> None:
    output = lines(
        {"type": "number_of_executions", "execution_count": 4},
        {"type": "keepalive"},
        {"type": "stdout", "text": "hi\n"},
        {"type": "result", "is_main_result": True, "text": "42", "png": "AQI="},
        {"type": "result", "text": "x" * 100},
        {"type": "error", "name": "ValueError", "value": "bad"},
    )
    gateway.expect(TOKEN, stream(output[:70], output[70:]))
    cell = box.run_code("f()", max_output_bytes=100)
    assert (cell.text, cell.stdout, cell.execution_count, cell.truncated) == ("42", "hi\n", 4, True)
    assert [it.png for it in cell.results] == [b"\1\2"] and cell.error
    assert (cell.error.name, cell.error.value) == ("ValueError", "bad")


def test_a_cell_times_out_and_is_never_repeated(gateway: MockGateway, box: Sandbox) -> None:
    running = reply({"id": ID, "state": "running"})
    gateway.expect(TOKEN, stream(then=stall()), hang_up, stream(then=hang_up), running)
    with pytest.raises(TimeoutError):
        box.run_code("while True: pass", timeout_s=0.01)
    for _ in range(2):
        with pytest.raises(coppice.TransportError):
            box.run_code("charge()")


@pytest.mark.parametrize("error", [coppice.RateLimitedError, coppice.UnauthorizedError])
def test_a_callbacks_error_does_not_repeat_the_cell(
    gateway: MockGateway, box: Sandbox, error: type[coppice.ApiError]
) -> None:
    def fail(_: str) -> None:
        raise error("from the callback's own call")

    output = stream(lines({"type": "stdout", "text": "charged"}))
    gateway.expect(TOKEN, output, output)
    box.run_code("charge()")
    with pytest.raises(error):
        box.run_code("charge()", on_stdout=fail)
    assert gateway.lines().count("POST /execute") == 2


def test_a_cell_that_dies_with_its_guest_says_so(gateway: MockGateway, box: Sandbox) -> None:
    gateway.expect(TOKEN, stream(then=hang_up), reply({"id": ID, "state": "failed"}))
    with pytest.raises(coppice.GuestError):
        box.run_code("crash()")
