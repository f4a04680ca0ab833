"""A `with` block deletes what it created, and nothing else."""

import signal
import threading
from collections.abc import Callable
from pathlib import Path

import pytest

from coppice import BranchError, ForbiddenError, Sandbox, Snapshot, Template, TransportError, Volume
from coppice._sync import runtime

from .mock_gateway import (
    ID,
    OTHER_ID,
    PATIENCE_S,
    START,
    Handler,
    MockGateway,
    event,
    hang_up,
    record,
    refuse,
    reply,
    stall,
    stream,
)

BRANCHES = {"snapshot": {"id": "sn1"}, "items": [record("sb1"), record("sb2"), record("sb3")]}


def press_ctrl_c() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def interrupt(handler: Handler) -> None:
    """Ctrl-C comes after the request has arrived, and before its answer."""
    press_ctrl_c()
    hang_up(handler)


@pytest.fixture(autouse=True)
def default_interrupt_handler() -> None:
    """A program that a shell starts in the background ignores SIGINT."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def deleted(gateway: MockGateway) -> list[str]:
    return sorted(it.rpartition("/")[2] for it in gateway.lines() if it.startswith("DELETE"))


def test_a_block_deletes_by_id_after_an_exception(gateway: MockGateway) -> None:
    gateway.expect(reply(record(name="web")), reply())
    with pytest.raises(ZeroDivisionError), Sandbox.create(name="web"):
        raise ZeroDivisionError
    assert deleted(gateway) == [ID]


def test_a_block_leaves_what_it_found_or_was_told_to_keep(gateway: MockGateway) -> None:
    gateway.expect(*[reply(record())] * 4, reply({"items": [record()]}))
    with Sandbox.connect("a"), Snapshot.get("b"), Volume.get("c"), Sandbox.create() as box:
        box.keep()
    with Sandbox.list(client=box.client).all()[0], box.client:
        pass
    assert deleted(gateway) == []


def test_a_failed_cleanup_hides_no_exception(
    gateway: MockGateway, caplog: pytest.LogCaptureFixture
) -> None:
    gateway.expect(
        *[reply(record()), refuse("forbidden")] * 2, reply(record()), refuse("not_found")
    )
    with pytest.raises(ZeroDivisionError), Sandbox.create():
        raise ZeroDivisionError
    assert ID in caplog.text
    with pytest.raises(ForbiddenError), Sandbox.create():
        pass
    with Sandbox.create():
        pass


CREATES: dict[str, Callable[[Sandbox], object]] = {
    "sandbox": lambda box: Sandbox.create(),
    "snapshot": lambda box: box.snapshot(),
    "volume": lambda box: Volume.create("data"),
    "build": lambda box: Template.build("web", image="busybox"),
}


@pytest.mark.parametrize("create", CREATES.values(), ids=CREATES.keys())
def test_ctrl_c_during_a_create_finds_and_removes_it(
    gateway: MockGateway, box: Sandbox, create: Callable[[Sandbox], object]
) -> None:
    gateway.expect(interrupt, reply(record(OTHER_ID)), reply({}))
    with pytest.raises(KeyboardInterrupt):
        create(box)
    first, repeat, _ = gateway.headers("Idempotency-Key")
    assert first == repeat and OTHER_ID in gateway.lines()[2]


def test_ctrl_c_during_a_branch_deletes_the_branches(gateway: MockGateway, box: Sandbox) -> None:
    gateway.expect(interrupt, reply(BRANCHES), *[reply()] * 3)
    with pytest.raises(KeyboardInterrupt):
        box.branch(3)
    assert deleted(gateway) == ["sb1", "sb2", "sb3"]


def test_ctrl_c_during_the_delete_does_not_stop_it(gateway: MockGateway) -> None:
    gateway.expect(reply(record()), interrupt, reply())
    with pytest.raises(KeyboardInterrupt), Sandbox.create():
        pass
    assert deleted(gateway) == [ID, ID]


def test_ctrl_c_kills_the_command_that_run_waits_for(gateway: MockGateway, box: Sandbox) -> None:
    gateway.expect(stream(START, event("stdout", "1-1", {"text": "x"}), then=stall()), reply())
    with pytest.raises(KeyboardInterrupt):
        box.run("sleep 99", on_stdout=lambda _: press_ctrl_c())
    assert gateway.lines()[1].endswith("/cm1/signal")


def test_ctrl_c_before_a_command_has_an_id_still_kills_it(
    gateway: MockGateway, box: Sandbox
) -> None:
    gateway.expect(interrupt, stream(START, then=stall()), reply())
    with pytest.raises(KeyboardInterrupt):
        box.run("sleep 99")
    assert gateway.headers("Coppice-Generation")[:2] == [None, "1"]
    assert gateway.lines()[2].endswith("/cm1/signal")


def test_ctrl_c_repeats_no_create_that_had_no_effect(
    gateway: MockGateway, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(runtime, "sleep", lambda _: press_ctrl_c())
    gateway.expect(refuse("no_leader"))
    with pytest.raises(KeyboardInterrupt):
        Sandbox.create()
    assert len(gateway.requests) == 1


def test_a_callbacks_error_ends_the_command_or_the_build(
    gateway: MockGateway, box: Sandbox
) -> None:
    def fail(_: object) -> None:
        raise TransportError("from the callback's own call")

    output, line = event("stdout", "1-1", {"text": "x"}), event("line", "1", {"text": "x"})
    gateway.expect(stream(START, output, then=stall()), reply())
    with pytest.raises(TransportError):
        box.run("sleep 99", on_stdout=fail)
    assert gateway.lines()[-1].endswith("/signal")

    gateway.expect(reply(record("bd1")), stream(START, line, then=stall()), reply({}))
    with pytest.raises(TransportError):
        Template.build("web", image="busybox", on_log=fail)
    assert gateway.lines()[-1].endswith("/cancel")


def test_branches_are_deleted_but_for_the_one_that_is_kept(
    gateway: MockGateway, box: Sandbox
) -> None:
    gateway.expect(reply(BRANCHES), reply(), reply())
    with box.branch(3) as branches:
        assert isinstance(branches, list) and branches.snapshot.id == "sn1"
        branches[1].keep()
        branches.append(box)
    assert deleted(gateway) == ["sb1", "sb3"]


def test_a_branch_takes_only_its_own_volume_copies_with_it(
    gateway: MockGateway, box: Sandbox
) -> None:
    mounts = {"shared": "share", "copied": "copy", "foreign": "copy"}
    branch = record("sb1", volumes=[{"volume": id, "on_branch": it} for id, it in mounts.items()])
    copy, foreign = reply({"made_for": "sb1"}), reply({"made_for": ID})
    gateway.expect(reply({**BRANCHES, "items": [branch]}), reply(), copy, reply(), foreign)
    with box.branch():
        pass
    assert deleted(gateway) == ["copied", "sb1"]


def test_map_runs_all_at_once_and_keeps_every_outcome(gateway: MockGateway, box: Sandbox) -> None:
    all_running = threading.Barrier(3, timeout=PATIENCE_S)

    def divide(branch: Sandbox, divisor: int) -> tuple[str, int]:
        all_running.wait()
        return branch.id, 6 // divisor

    gateway.expect(*[reply(BRANCHES), reply(), reply(), reply()] * 2)
    assert box.map(divide, [1, 2, 3]) == [("sb1", 6), ("sb2", 3), ("sb3", 2)]
    with pytest.raises(BranchError, match="1 of 3") as caught:
        box.map(divide, 3)
    assert caught.value.results == [caught.value.__cause__, ("sb2", 6), ("sb3", 3)]
    assert len(deleted(gateway)) == 6 and box.map(divide, []) == []


def test_a_missing_dockerfile_fails_before_any_request(
    gateway: MockGateway, tmp_path: Path
) -> None:
    with pytest.raises(FileNotFoundError, match="Dockerfile"):
        Template.build("web", tmp_path)
    assert gateway.lines() == []
