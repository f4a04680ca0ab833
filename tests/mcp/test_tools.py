"""Each tool in depth, over both transports."""

import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx2
import pytest
from conftest import URL, Model, User, command_id, eventually, sandbox_ids

# The limit on content, and room for the notes around it.
REPLY_CHARACTERS = 17 << 10


@pytest.fixture(params=["stdio", "gateway"])
def session(request: pytest.FixtureRequest, user: User) -> tuple[Model, str]:
    if request.param == "stdio":
        model = user.stdio()
        return model, model.create()
    sandbox = user.sandbox(timeline=50)
    return user.gateway(key=user.key(sandbox=sandbox)), sandbox


def next_offset(reply: str) -> int:
    return int(re.findall(r"offset=(\d+)", reply)[0])


def test_commands(session: tuple[Model, str]) -> None:
    model, box = session
    failed = model.run(box, r"printf '\e[31mred\e[0m\n' >&2; exit 3")
    assert re.fullmatch(r"red\n\[Command \w+: exit code 3\]", failed)

    whole = "".join(f"{number}\n" for number in range(1, 20_001))
    long = model.run(box, "seq 20000")
    assert len(long) < REPLY_CHARACTERS and f"{len(whole) - 16384} bytes cut" in long
    assert long.startswith(whole[:8192]) and whole[-8192:] in long
    offset = next_offset(long)
    middle = model.call(
        "read_output", sandbox=box, command_id=command_id(long), offset=offset, wait_s=0
    )
    assert middle.startswith(whole[offset : offset + 8192])

    script = "echo first; until [ -e /tmp/go ]; do sleep 0.1; done; echo second"
    started = model.call("run_command", sandbox=box, command=script, wait_s=0)
    waiting = {"sandbox": box, "command_id": command_id(started)}
    assert "Still running" in started
    eventually(lambda: "offset=6" in model.call("read_output", **waiting, wait_s=0))
    model.run(box, "touch /tmp/go")
    rest = model.call("read_output", **waiting, offset=6, wait_s=300)
    assert rest.startswith("second\n") and rest.endswith("exit code 0]")

    endless = model.call("run_command", sandbox=box, command="yes", wait_s=2)
    assert len(endless) < REPLY_CHARACTERS and "Still running" in endless
    stopped = model.call("stop_command", sandbox=box, command_id=command_id(endless))
    assert "signal 9" in stopped
    assert "0 to 600" in model.error("run_command", sandbox=box, command="", wait_s=601)


def test_files(session: tuple[Model, str]) -> None:
    model, box = session
    model.run(
        box,
        "mkdir /w; cd /w; seq 9000 >long; echo a b c d >tool; chmod 750 tool;"
        "chown 1234:99 tool; ln -s tool link; head -c 9 /dev/zero >$'odd\\nname'",
    )
    assert model.call("read_file", sandbox=box, path="/w").splitlines() == [
        "link -> tool",
        "long  (43893 bytes)",
        r"odd\nname  (9 bytes)",
        "tool  (8 bytes)",
    ]
    start = model.call("read_file", sandbox=box, path="/w/long")
    [line] = re.findall(r"start_line=(\d+)", start)
    assert len(start) < REPLY_CHARACTERS
    more = model.call("read_file", sandbox=box, path="/w/long", start_line=int(line))
    assert more.startswith(f"{line}\t{line}\n")
    assert "not text" in model.error("read_file", sandbox=box, path="/w/odd\nname")
    assert "lists a directory" in model.error("read_file", sandbox=box, path="/w/no")

    def edit(word: str) -> str:
        change = {"old_text": word, "new_text": word.upper()}
        return model.call("edit_file", sandbox=box, path="/w/tool", **change)

    with ThreadPoolExecutor() as pool:
        list(pool.map(edit, "abc"))
    model.call("edit_file", sandbox=box, path="/w/link", old_text="d", new_text="D")
    after = model.run(box, "cd /w; cat tool; stat -c '%a %u:%g' tool; readlink link")
    assert after.startswith("A B C D\n750 1234:99\ntool\n")

    vague = {"sandbox": box, "path": "/w/tool", "old_text": " ", "new_text": ""}
    assert "replace_all" in model.error("edit_file", **vague)
    assert "3 occurrences" in model.call("edit_file", **vague, replace_all=True)
    model.error("write_file", sandbox=box, path="/w", content="")
    assert "exit code 1" in model.call("list_steps", sandbox=box).splitlines()[0]


def test_a_preview_opens_the_server(session: tuple[Model, str]) -> None:
    model, box = session
    assert "Nothing listens" in model.call("preview_port", sandbox=box, port=8000)
    model.call("write_file", sandbox=box, path="/site/index.html", content="hello")
    server = "python3 -m http.server 8000 --bind 127.0.0.1"
    model.call("run_command", sandbox=box, command=server, cwd="/site", wait_s=0)

    def preview() -> str:
        return model.call("preview_port", sandbox=box, port=8000)

    eventually(lambda: "Nothing listens" not in preview())
    link = urlsplit(preview().splitlines()[0])
    page = httpx2.get(f"{URL}/?{link.query}", headers={"host": link.netloc}, timeout=60)
    assert page.text == "hello"


def test_steps_can_be_compared_branched_and_undone(user: User) -> None:
    model = user.stdio()
    box = model.create(purpose="the original")
    model.call("write_file", sandbox=box, path="/w/a", content="1\n")
    model.run(box, "cd /w; mkdir many .git; touch many/{1..400}; seq 9000 >long")
    steps = model.call("list_steps", sandbox=box).splitlines()
    second, first = (int(line.split()[0]) for line in steps)

    def diff(**arguments: object) -> str:
        return model.call("diff", **{"sandbox": box, "path": "/w"} | arguments)

    assert "added     /w/a\n" in diff(step=first) and "long" not in diff(step=first)
    listed = diff(step=second)
    assert listed.endswith("Narrow it with path or exclude.]\n")
    assert ".git" not in listed and "/w/.git/" in diff(exclude=["many"])
    patch = diff(patch=True)
    assert len(patch) < REPLY_CHARACTERS and "Do not apply" in patch

    made = model.call("branch_sandbox", sandbox=box, step=first, count=2)
    left, right = sandbox_ids(made)
    assert diff(sandbox=left, against=right) == "No files differ."
    model.run(left, "echo 2 >/w/a")
    assert diff(sandbox=left, against=right) == "modified  /w/a\n"
    model.run(left, r"printf '\xe9\n' >/w/a")
    assert "not UTF-8" in diff(sandbox=left, patch=True)
    assert "the original" in model.call("list_sandboxes")
    assert "list_steps" in model.error("diff", sandbox=box, step=99)

    undone = model.call("undo", sandbox=box)
    assert model.call("read_file", sandbox=box, path="/w") == "a  (2 bytes)\n"
    [snapshot] = re.findall(r"coppice rollback \w+ (\w+)", undone)
    user.api("POST", f"/sandboxes/{box}/rollback", snapshot=snapshot)
    assert "many/" in model.call("read_file", sandbox=box, path="/w")

    user.api("POST", f"/sandboxes/{box}/pause")
    assert "coppice resume" in model.error("run_command", sandbox=box, command="true")
