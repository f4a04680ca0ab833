from pathlib import Path
from typing import Any

import inspect_ai
from inspect_ai.model import ChatMessage, ModelOutput, ModelUsage, get_model
from recipe import add_up

MODEL = "mockllm/model"
COMMAND = "awk '{ sum += $1 } END { print sum }' /tmp/numbers"


def respond(messages: list[ChatMessage], *_: Any) -> ModelOutput:
    """Runs the command, and then answers with its output."""
    if messages[-1].role == "tool":
        output = ModelOutput.from_content(MODEL, messages[-1].text)
    else:
        output = ModelOutput.for_tool_call(MODEL, "bash", {"command": COMMAND})
    # Without this, the mock would download a tokenizer to count with.
    output.usage = ModelUsage()
    return output


def test_a_sample_is_solved_in_its_sandbox(tmp_path: Path) -> None:
    model = get_model(MODEL, custom_outputs=respond)
    [log] = inspect_ai.eval(add_up(), model, log_dir=str(tmp_path), display="none")
    assert log.status == "success", log.error
    assert log.results.scores[0].metrics["accuracy"].value == 1
