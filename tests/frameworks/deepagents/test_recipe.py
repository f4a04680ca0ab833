from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from recipe import solve

CALLS = [
    ("write_file", {"file_path": "/home/user/a.py", "content": "print(6 * 7)"}),
    ("execute", {"command": "python3 a.py"}),
]


class ScriptedModel(BaseChatModel):
    """Makes the calls in turn, and then repeats the last one's result."""

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, *_: Any, **__: Any) -> "ScriptedModel":
        return self

    def _generate(self, messages: list[BaseMessage], *_: Any, **__: Any) -> ChatResult:
        done = sum(message.type == "tool" for message in messages)
        reply = AIMessage(messages[-1].text)
        if done < len(CALLS):
            name, arguments = CALLS[done]
            call = {"name": name, "args": arguments, "id": str(done)}
            reply = AIMessage("", tool_calls=[call])
        return ChatResult(generations=[ChatGeneration(message=reply)])


def test_the_agent_writes_a_file_and_runs_it() -> None:
    assert solve(ScriptedModel()).startswith("42\n")
