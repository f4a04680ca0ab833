import sys

from deepagents import create_deep_agent
from e2b import Sandbox
from langchain_core.language_models import BaseChatModel
from langchain_e2b import E2BSandbox


def solve(model: BaseChatModel | str) -> str:
    with Sandbox.create(timeout=900) as sandbox:
        agent = create_deep_agent(model, backend=E2BSandbox(sandbox=sandbox))
        task = "Write a Python script that prints 6 * 7, and run it."
        return str(agent.invoke({"messages": task})["messages"][-1].text)


if __name__ == "__main__":
    print(solve(sys.argv[1]))  # PROVIDER:MODEL
