import io
import socket
from collections.abc import Callable

import pytest

import coppice
from coppice import ApiError, Client, ConnectError, GuestError, Sandbox, TransportError
from coppice._sync import http, runtime

from .mock_gateway import (
    COMMAND,
    EXIT,
    ID,
    START,
    Handler,
    MockGateway,
    hang_up,
    record,
    refuse,
    reply,
    stream,
)

Action = Callable[[Client], object]


def test_a_post_is_repeated_under_one_key(gateway: MockGateway, client: Client) -> None:
    cut_short = stream(b'{"id":', then=hang_up)
    faults = [hang_up, cut_short, refuse("unavailable"), reply(b"<html>", 502)]
    gateway.expect(*faults, reply(record()), reply(record()))
    assert client.sandboxes.create().id == ID
    client.sandboxes.create()
    *repeats, second = gateway.headers("Idempotency-Key")
    assert len(repeats) == 5 and len(set(repeats)) == 1 and second not in (*repeats, None)


def test_retry_after_is_honoured_within_the_budget(
    gateway: MockGateway, client: Client, monkeypatch: pytest.MonkeyPatch
) -> None:
    waits: list[float] = []
    monkeypatch.setattr(runtime, "sleep", waits.append)
    gateway.expect(*(refuse("rate_limited", {"Retry-After": it}) for it in ("7", "3600")))
    with pytest.raises(coppice.RateLimitedError) as caught:
        client.tenant.get()
    assert len(waits) == 1 and 7 <= waits[0] < 8 and caught.value.retry_after == 3600


UNREPEATABLE: dict[str, Action] = {
    "delete by name": lambda it: it.sandboxes.delete("web"),
    "delete by filter": lambda it: it.sandboxes.delete_many(labels={"a": "b"}),
    "rename by name": lambda it: it.sandboxes.update("web", name="other"),
    "delete a secret": lambda it: it.secrets.delete("TOKEN"),
    "remove a file": lambda it: it.files.remove(ID, "/a"),
    "move a file": lambda it: it.files.move(ID, source="a", destination="b"),
    "make a key": lambda it: it.keys.create(),
    "a command of no known generation": lambda it: it.commands.start(ID, command="true"),
}


@pytest.mark.parametrize("action", UNREPEATABLE.values(), ids=UNREPEATABLE.keys())
def test_what_could_take_effect_twice_is_repeated_only_if_it_had_none(
    gateway: MockGateway, client: Client, action: Action
) -> None:
    gateway.expect(refuse("no_leader"), refuse("rate_limited"), hang_up, refuse("unavailable"))
    with pytest.raises(TransportError):
        action(client)
    assert len(gateway.requests) == 3
    with pytest.raises(coppice.UnavailableError):
        action(client)


@pytest.mark.parametrize(
    "code", ["no_capacity", "quota_exceeded", "limit_exceeded", "start_failed"]
)
def test_what_waiting_does_not_cure_is_raised_at_once(
    gateway: MockGateway, client: Client, code: str
) -> None:
    gateway.expect(refuse(code))
    with pytest.raises(ApiError) as caught:
        client.sandboxes.create()
    assert (caught.value.code, caught.value.retryable) == (code, True)


def test_a_delete_by_id_whose_answer_was_lost_succeeds(
    gateway: MockGateway, client: Client
) -> None:
    gateway.expect(hang_up, refuse("not_found"), refuse("no_leader"), refuse("not_found"))
    client.sandboxes.delete(ID)
    with pytest.raises(coppice.NotFoundError):
        client.sandboxes.delete(ID)


def test_a_command_is_repeated_only_within_its_generation(
    gateway: MockGateway, box: Sandbox
) -> None:
    gateway.expect(hang_up, refuse("history_changed"), reply(record(generation=2)))
    with pytest.raises(coppice.HistoryChangedError):
        box.run("make")
    assert gateway.headers("Coppice-Generation") == [None, "1", None]

    gateway.expect(stream(then=hang_up), stream(START, EXIT))
    assert box.run("make").ok
    assert gateway.headers("Coppice-Generation") == [None, "2"]
    assert len(set(gateway.headers("Idempotency-Key"))) == 1


def test_a_guest_that_is_full_of_keys_gets_the_command_without_one(
    gateway: MockGateway, box: Sandbox
) -> None:
    gateway.expect(refuse("limit_exceeded"), hang_up)
    with pytest.raises(TransportError):
        box.run("make")
    assert [bool(it) for it in gateway.headers("Idempotency-Key")] == [True, False]

    gateway.expect(hang_up, refuse("limit_exceeded"))
    with pytest.raises(coppice.LimitExceededError):
        box.run("make")


def test_long_input_goes_in_pieces_with_keys_of_their_own(
    gateway: MockGateway, box: Sandbox
) -> None:
    gateway.expect(reply(COMMAND), reply(), hang_up, reply())
    box.start("cat").write(bytes((1 << 20) + 1))
    assert [len(it.body) for it in gateway.requests[1:]] == [1 << 20, 1, 1]
    _, first, second, repeat = gateway.headers("Idempotency-Key")
    assert first != second == repeat


def test_input_waits_for_room_under_its_key(gateway: MockGateway, box: Sandbox) -> None:
    gateway.expect(reply(COMMAND), refuse("limit_exceeded"), refuse("limit_exceeded"), reply())
    cat = box.start("cat")
    cat.write("x")
    keys = gateway.headers("Idempotency-Key")[1:]
    assert len(keys) == 3 and len(set(keys)) == 1 and None not in keys

    gateway.expect(reply(), refuse("limit_exceeded", {"Retry-After": "3600"}))
    with pytest.raises(coppice.LimitExceededError, match=f"first {1 << 20} bytes"):
        cat.write(bytes(3 << 20))


def test_an_upload_is_repeated_only_from_its_start(gateway: MockGateway, box: Sandbox) -> None:
    file = io.BytesIO(b"skipped|content")
    file.seek(8)
    gateway.expect(hang_up, reply(), refuse("rate_limited"))
    box.files.write("a", file)
    with pytest.raises(coppice.RateLimitedError):
        box.files.write("a", iter([b"con", b"tent"]))
    assert [it.body for it in gateway.requests] == [b"content"] * 3


def test_a_dead_network_is_not_a_dead_guest(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(http, "FIRST_CONTACT_S", 0.01)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        with pytest.raises(ConnectError, match=url) as caught:
            Client(url, retry_s=3600).sandboxes.create()
    assert not isinstance(caught.value, GuestError | ApiError)


def test_a_lost_answer_is_never_reported_as_having_had_no_effect(gateway: MockGateway) -> None:
    def die(handler: Handler) -> None:
        gateway.shutdown()
        gateway.socket.close()
        hang_up(handler)

    gateway.expect(die)
    with pytest.raises(TransportError) as caught:
        Client(retry_s=0.05).sandboxes.create()
    assert not isinstance(caught.value, ConnectError)
    assert [caught.value.idempotency_key] == gateway.headers("Idempotency-Key")
