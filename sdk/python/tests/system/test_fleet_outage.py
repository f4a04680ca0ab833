"""Calls, on a fleet that has no gateway for a while."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import coppice
from coppice import Client, Sandbox

from .support import LABELS, PATIENCE_S, SMALL, fault, live_ids


def test_calls_wait_out_an_outage_and_take_effect_once() -> None:
    client, content = Client(retry_s=PATIENCE_S), os.urandom(1 << 20)
    with ThreadPoolExecutor() as threads, Sandbox.create(client=client, **SMALL) as box:
        fault("/gateways/kill")
        run = threads.submit(box.run, "echo once >> /count; cat /count")
        write = threads.submit(box.files.write, "/data", content)
        create = threads.submit(lambda: Sandbox.create(client=client, **SMALL))
        try:
            with pytest.raises(coppice.CoppiceError) as caught:
                Client(retry_s=0).sandboxes.get(box.id)
            assert not isinstance(caught.value, coppice.GuestError)
        finally:
            fault("/gateways/start")
        with create.result() as other:
            assert live_ids(client, LABELS) == [box.id, other.id]
        write.result()
        assert run.result().stdout == "once\n" and box.files.read("/data") == content


def test_a_dead_guest_is_named() -> None:
    with Sandbox.create(**SMALL) as box:
        with pytest.raises(coppice.GuestError):
            box.run("echo o > /proc/sysrq-trigger; sleep 999")
        with pytest.raises(coppice.GuestError):
            box.run("true")
