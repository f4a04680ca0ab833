"""The control plane."""

import os
from datetime import timedelta
from typing import Any

import httpx
import pytest
from conftest import MEMORY_MB, Create, eventually
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

BOOT_ID = "/proc/sys/kernel/random/boot_id"


def ids(limit: int = 100, **query: Any) -> list[str]:
    pages, found = Sandbox.list(SandboxQuery(**query), limit=limit), []
    while pages.has_next:
        found += [it.sandbox_id for it in pages.next_items()]
    return found


def test_a_pause_keeps_memory_and_tokens_and_shows_in_lists(create: Create) -> None:
    metadata = {"a key": "a b&c=%20+", "long": "x" * 300, "lines": "one\ntwo"}
    first, second = create(metadata=metadata), create(metadata=metadata)
    sleeper = first.commands.run("sleep 600", background=True, timeout=0)
    assert [first.pause(), first.pause(), first.is_running()] == [True, False, False]
    assert ids(1, metadata=metadata) == [second.sandbox_id, first.sandbox_id]
    assert ids(metadata=metadata, state=[SandboxState.PAUSED]) == [first.sandbox_id]
    assert first.get_info().metadata == metadata
    assert ids(metadata=metadata, template="other") == []

    Sandbox.connect(first.sandbox_id, timeout=900)
    assert [it.pid for it in first.commands.list()] == [sleeper.pid]
    end = first.get_info().end_at
    first.connect(timeout=1)
    assert first.get_info().end_at == end
    assert first.get_metrics()[0].mem_total > 0


def test_a_timeout_kills_and_open_streams_say_so(create: Create) -> None:
    sandbox = create()
    sleeper = sandbox.commands.run("sleep 600", background=True, timeout=0)
    sandbox.set_timeout(1)
    with pytest.raises(TimeoutException, match="killed or reached its end of life"):
        sleeper.wait()
    assert [sandbox.is_running(), sandbox.kill()] == [False, False]
    with pytest.raises(SandboxNotFoundException):
        sandbox.get_info()


def test_a_request_wakes_a_sandbox_that_resumes_by_itself(create: Create) -> None:
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    boot = sandbox.files.read(BOOT_ID)
    sandbox.set_timeout(0)
    eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)
    assert sandbox.files.read(BOOT_ID) == boot


def test_forks_and_snapshots_carry_files_and_a_name_passes_on(create: Create) -> None:
    source = create()
    source.files.write("state", "one")
    source.create_snapshot(name="team/saved")
    source.files.write("state", "two")
    saved = source.create_snapshot(name="team/saved")
    newer, older = source.list_snapshots().next_items()
    assert [newer.snapshot_id, older.names] == [saved.snapshot_id, []]
    assert create(template=older.snapshot_id).files.read("state") == "one"
    assert create(template="team/saved").files.read("state") == "two"
    assert [Sandbox.delete_snapshot(saved.snapshot_id) for _ in range(2)] == [
        True,
        False,
    ]

    [fork] = source.fork(timeout=600)
    assert isinstance(fork, Sandbox)
    with fork:
        assert fork.files.read("state") == "two"
        assert fork.download_url("state") != source.download_url("state")


def test_what_is_not_served_is_refused_by_name(create: Create) -> None:
    identity = {"tokens": {"aws": {"audience": "a", "token_type": "JWT-SVID"}}}
    for options, cause in [
        ({"mcp": {"any": {}}}, "MCP"),
        ({"iam": identity}, "identity tokens"),
        ({"network": {"egress_proxy": {"address": "a.example.test:1080"}}}, "SOCKS"),
        ({"template": "no-such"}, "no-such"),
    ]:
        with pytest.raises(SandboxException, match=cause):
            create(**options)
    with pytest.raises(AuthenticationException):
        create(api_key="e2b_" + "0" * 40)


def test_metrics_are_a_series_and_they_and_logs_outlast_a_pause(create: Create) -> None:
    sandbox = create()
    sandbox.commands.run("echo remembered")
    eventually(lambda: len(sandbox.get_metrics()) > 1)
    sandbox.pause()

    series = sandbox.get_metrics()
    first, last = series[0], series[-1]
    assert first.timestamp < last.timestamp
    assert last.cpu_count == sandbox.get_info().cpu_count
    assert last.mem_total == MEMORY_MB << 20
    assert 0 < last.mem_used <= last.mem_total
    assert 0 < last.disk_used <= last.disk_total
    assert 0 <= last.cpu_used_pct <= 100
    assert sandbox.get_metrics(start=last.timestamp + timedelta(seconds=2)) == []
    assert sandbox.get_metrics(end=first.timestamp - timedelta(minutes=1)) == []

    url = f"{os.environ['E2B_API_URL']}/v2/sandboxes/{sandbox.sandbox_id}/logs"
    answer = httpx.get(url, headers={"X-API-Key": os.environ["E2B_API_KEY"]})
    logs = answer.json()["logs"]
    assert logs[-1]["message"].endswith("echo remembered")
    assert logs[-1]["fields"]["exit_code"] == "0"
    assert sandbox.get_info().state == SandboxState.PAUSED
