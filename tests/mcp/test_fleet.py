"""`/mcp` behind a load balancer."""

import os

import httpx2
import pytest
from conftest import PATIENCE_S, User, command_id


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_session_outlives_every_gateway(user: User, mode: str) -> None:
    box = user.sandbox()
    model = user.gateway(f"?sandbox={box}", mode=mode)
    script = "until [ -e /go ]; do sleep 0.1; done; echo done"
    started = model.call("run_command", sandbox=box, command=script, wait_s=0)

    control = os.environ["COPPICE_TEST_CONTROL_URL"]
    httpx2.post(f"{control}/gateways/restart", timeout=PATIENCE_S).raise_for_status()

    model.call("write_file", sandbox=box, path="/go", content="")
    waiting = {"sandbox": box, "command_id": command_id(started), "wait_s": 300}
    assert model.call("read_output", **waiting).startswith("done\n")
