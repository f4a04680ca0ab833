import asyncio

from agents.testing import ScriptedModel, assistant_message, function_call
from e2b import Sandbox
from recipe import solve

COMMAND = "awk '{ sum += $1 } END { print \"sum=\" sum }' numbers"


def test_the_agents_command_runs_on_its_files() -> None:
    before = {it.sandbox_id for it in Sandbox.list().next_items()}
    arguments = {"cmd": COMMAND, "yield_time_ms": 120_000}
    call = function_call("exec_command", arguments, call_id="1")
    model = ScriptedModel([[call], [assistant_message("42")]])

    assert asyncio.run(solve(model)) == "42"
    assert "sum=42" in model.calls[-1].input[-1]["output"]
    assert {it.sandbox_id for it in Sandbox.list().next_items()} <= before
