"""The `code-interpreter-v1` template, through its own SDK."""

import base64
import os
from collections.abc import Iterator

import httpx
import pytest
from conftest import PATIENCE_S, eventually
from e2b import NotFoundException, SandboxException
from e2b_code_interpreter import OutputMessage, Sandbox
from e2b_code_interpreter.charts import BarChart, LineChart, SuperChart

# A new kernel is slow to start under emulation.
OPTIONS = {"timeout": 3600, "request_timeout": 3 * PATIENCE_S}
DRAW = "import random, numpy; [random.random(), numpy.random.random()]"


@pytest.fixture(scope="module")
def sandbox() -> Iterator[Sandbox]:
    with Sandbox.create(envs={"FROM": "sandbox"}, **OPTIONS) as shared:
        yield shared


class HangUp(Exception):
    pass


def hang_up(_: OutputMessage) -> None:
    raise HangUp


def test_it_starts_warm_and_with_random_numbers_of_its_own(sandbox: Sandbox) -> None:
    with Sandbox.create(**OPTIONS) as other:
        first = other.run_code("import sys; 'matplotlib.pyplot' in sys.modules")
        assert (first.text, first.execution_count) == ("True", 1)
        ours, theirs = (it.run_code(DRAW).results[0].json for it in (sandbox, other))
    assert sandbox.commands.list() == []
    assert len({*ours, *theirs}) == 4


def test_variables_last_between_cells_and_past_an_error(sandbox: Sandbox) -> None:
    assert sandbox.run_code("x = 20").results == []
    error = sandbox.run_code("x += 1\nx / 0").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "x / 0" in error.traceback and "\x1b" not in error.traceback
    assert sandbox.run_code("exit()").error.name == "SystemExit"
    assert sandbox.run_code("x * 2").text == "42"


def test_output_arrives_while_the_cell_runs(sandbox: Sandbox) -> None:
    code = """
import pathlib, sys, time
print("é\\u2028", flush=True)
while not pathlib.Path("heard").exists(): time.sleep(0.05)
print("then", file=sys.stderr)
"""
    logs = sandbox.run_code(
        code, on_stdout=lambda _: sandbox.files.write("heard", "")
    ).logs
    assert ("".join(logs.stdout), "".join(logs.stderr)) == ("é\u2028\n", "then\n")


def test_a_table_comes_as_html_and_as_data(sandbox: Sandbox) -> None:
    (table,) = sandbox.run_code("""
import pandas
pandas.DataFrame({"n": [1.5, None], "day": pandas.to_datetime(["2024-02-29", None])})
""").results
    assert table.is_main_result and "<table" in table.html
    assert table.data == {"n": [1.5, None], "day": ["2024-02-29T00:00:00", None]}


def test_a_figure_comes_as_a_picture_and_as_data(sandbox: Sandbox) -> None:
    (figure,) = sandbox.run_code("""
from matplotlib import pyplot
_, (left, right, pie, box) = pyplot.subplots(1, 4)
left.plot([1, 2], [3, 4], label="rise")
left.set(title="Left", xlabel="Time (s)")
right.barh(["a", "b"], [5, 6])
pie.pie([3, 1], labels=["most", "rest"])
box.boxplot([1, 2, 3, 4, 50])
pyplot.show()
""").results
    assert base64.b64decode(figure.png, validate=True).startswith(b"\x89PNG")
    assert isinstance(figure.chart, SuperChart)
    left, right, pie, box = figure.chart.elements
    assert isinstance(left, LineChart) and isinstance(right, BarChart)
    assert (left.title, left.x_unit, left.elements[0].label) == ("Left", "s", "rise")
    assert left.elements[0].points == [(1, 3), (2, 4)]
    assert [(it.label, it.value) for it in right.elements] == [("a", 5), ("b", 6)]
    assert [(it.label, it.angle) for it in pie.elements] == [
        ("most", 270),
        ("rest", 90),
    ]
    assert [(it.median, it.max, it.outliers) for it in box.elements] == [(3, 4, [50])]


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "import os; print(os.getenv('FROM'), os.getenv('OWN', '-'))"),
        ("bash", 'echo "$FROM" "${OWN:--}"'),
        ("js", "console.log(process.env.FROM, process.env.OWN ?? '-')"),
    ],
)
def test_a_cells_own_variables_end_with_it(
    sandbox: Sandbox, language: str, code: str
) -> None:
    def said(**envs: str) -> str:
        return "".join(sandbox.run_code(code, language=language, envs=envs).logs.stdout)

    assert said(FROM="cell", OWN="'\"$(x)\n") == "cell '\"$(x)\n\n"
    assert said() == "sandbox -\n"


@pytest.mark.parametrize(
    ("language", "endless", "after"),
    [
        ("python", "kept = 7; print(flush=True)\nwhile True: pass", "print(kept)"),
        ("bash", "kept=7; echo; while :; do :; done", "echo $kept"),
        (
            "js",
            "let kept = await 7; console.log(); await new Promise(() => {})",
            "console.log(kept)",
        ),
        ("js", "var too = 7; console.log(); for (;;);", "console.log(too)"),
    ],
)
def test_hanging_up_interrupts_the_cell_and_keeps_its_variables(
    sandbox: Sandbox, language: str, endless: str, after: str
) -> None:
    with pytest.raises(HangUp):
        sandbox.run_code(endless, language=language, on_stdout=hang_up)
    assert "".join(sandbox.run_code(after, language=language).logs.stdout) == "7\n"


def test_long_output_stays_with_its_cell(sandbox: Sandbox) -> None:
    logs = sandbox.run_code("console.log('x'.repeat(3e5))", language="js").logs
    assert len("".join(logs.stdout)) == 300_001


def test_a_shell_outlives_its_settings_and_its_jobs_go_on(sandbox: Sandbox) -> None:
    def bash(code: str) -> str:
        return "".join(sandbox.run_code(code, language="bash").logs.stdout)

    bash("kept=8; PROMPT_COMMAND=true; set -e; [ -f absent ] && echo no")
    bash("false")
    bash("(until [ -f go ]; do sleep 0.1; done; seq 99999; touch went) &")
    sandbox.files.write("go", "")
    eventually(lambda: sandbox.files.exists("went"))
    assert bash("echo $kept").endswith("8\n")


def test_other_languages_report_their_failures(sandbox: Sandbox) -> None:
    status = sandbox.run_code("(exit 3)", language="bash").error
    thrown = sandbox.run_code("throw new RangeError('far')", language="js").error
    assert [(it.name, it.value) for it in (status, thrown)] == [
        ("ExitStatus", "3"),
        ("RangeError", "far"),
    ]


def test_a_context_has_its_own_folder_and_variables(sandbox: Sandbox) -> None:
    sandbox.run_code("secret = 1")
    context = sandbox.create_code_context(cwd="/tmp")
    assert context.id in [it.id for it in sandbox.list_code_contexts()]
    seen = "import os; [os.getcwd(), 'secret' in dir()]"
    assert sandbox.run_code(seen, context=context).results[0].json == ["/tmp", False]

    sandbox.run_code("secret = 2", context=context)
    sandbox.restart_code_context(context)
    assert sandbox.run_code(seen, context=context).results[0].json == ["/tmp", False]

    error = sandbox.run_code("os._exit(3)", context=context).error
    assert error.name == "KernelEnded" and "status 3" in error.value
    assert sandbox.run_code("1 + 1", context=context).text == "2"

    sandbox.remove_code_context(context)
    with pytest.raises(NotFoundException):
        sandbox.run_code("1", context=context)
    assert sandbox.run_code("secret").text == "1"


def test_what_cannot_run_is_refused_with_its_cause(sandbox: Sandbox) -> None:
    with pytest.raises(SandboxException, match="no kernel for the language 'java'"):
        sandbox.run_code("1", language="java")
    with pytest.raises(SandboxException, match="no folder '/absent'"):
        sandbox.create_code_context(cwd="/absent")
    with pytest.raises(SandboxException, match="env_vars"):
        sandbox.run_code("1", envs={"A=B": "c"})


def test_no_code_runs_and_no_context_restarts_without_a_token(sandbox: Sandbox) -> None:
    headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "49999"}
    url = f"{os.environ['E2B_SANDBOX_URL']}/execute"
    assert httpx.post(url, headers=headers, json={"code": "1"}).status_code == 401
    context = sandbox.list_code_contexts()[0].id
    url = f"{os.environ['E2B_SANDBOX_URL']}/contexts/{context}/restart"
    assert httpx.post(url, headers=headers).status_code == 401


def test_a_fork_keeps_the_variables_and_goes_its_own_way(sandbox: Sandbox) -> None:
    sandbox.run_code("import os; notes = ['shared']")
    (fork,) = sandbox.fork(**OPTIONS)
    with fork:
        fork.run_code("notes.append(os.environ['E2B_SANDBOX_ID'])")
        fork.pause()
        fork.connect()
        assert fork.run_code("notes").results[0].json == ["shared", fork.sandbox_id]
    assert sandbox.run_code("notes").results[0].json == ["shared"]
