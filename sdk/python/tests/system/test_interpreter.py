import asyncio
from collections.abc import Iterator

import pytest

import coppice
from coppice import AsyncSandbox, Sandbox

from .support import LABELS


@pytest.fixture(scope="module")
def box() -> Iterator[Sandbox]:
    with Sandbox.create(template="code-interpreter-v1", labels=LABELS, env={"A": "1"}) as shared:
        yield shared


def test_cells_share_variables_and_give_rich_results(box: Sandbox) -> None:
    seen: list[str] = []
    code = "import os; print(os.environ['A'], os.environ['B'])"
    assert (
        box.run_code(code, env={"B": "2"}, on_stdout=seen.append).stdout == "".join(seen) == "1 2\n"
    )
    table = box.run_code("import pandas; table = pandas.DataFrame({'n': [1, 4]}); table")
    assert table.results[0].data == {"n": [1, 4]}
    picture = box.run_code("table.plot();").results[0].png
    assert picture and picture.startswith(b"\x89PNG")
    failure = box.run_code("1 / 0").error
    assert failure and failure.name == "ZeroDivisionError"


def test_a_cell_that_times_out_is_interrupted(box: Sandbox) -> None:
    box.run_code("kept = 42")
    with pytest.raises(TimeoutError):
        box.run_code("while True: pass", timeout_s=1)

    async def main() -> str | None:
        async with AsyncSandbox.get(box.id) as same:
            with pytest.raises(TimeoutError):
                await same.run_code("while True: pass", timeout_s=1)
            return (await same.run_code("kept")).text

    assert asyncio.run(main()) == "42"


def test_a_context_has_variables_of_its_own(box: Sandbox) -> None:
    context = box.contexts.create(language="bash", cwd="/tmp")
    assert context in box.contexts.list()
    assert box.run_code("x=1; pwd", context=context).stdout == "/tmp\n"
    box.contexts.restart(context)
    assert box.run_code("echo ${x:-unset}", context=context).stdout == "unset\n"
    box.contexts.delete(context)
    with pytest.raises(coppice.NotFoundError):
        box.run_code("pwd", context=context)
