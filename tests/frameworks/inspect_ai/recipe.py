from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


@task
def add_up() -> Task:
    sample = Sample(
        input="Add up the file /tmp/numbers.",
        target="42",
        files={"/tmp/numbers": "19\n23\n"},
    )
    return Task(
        dataset=[sample],
        solver=[use_tools(bash()), generate()],
        scorer=includes(),
        sandbox="e2b",
    )
