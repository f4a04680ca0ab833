"""A short session over HTTP, and what the endpoint refuses."""

import httpx2
import pytest
from conftest import URL, User, sandbox_ids

READ_ONLY = {"list_sandboxes", "read_output", "read_file", "list_steps", "diff"}
ADDITIVE = {"create_sandbox", "branch_sandbox", "preview_port"}


def test_a_model_branches_edits_compares_and_undoes(user: User) -> None:
    original = user.sandbox()
    model = user.gateway(f"?sandbox={original}")
    model.call("write_file", sandbox=original, path="/work/a", content="one\ntwo\n")
    [branch] = sandbox_ids(model.call("branch_sandbox", sandbox=original))
    file = {"sandbox": branch, "path": "/work/a"}

    model.call("edit_file", **file, old_text="two", new_text="three")
    patch = model.call("diff", sandbox=branch, path="/work", patch=True)
    assert patch.endswith(" one\n-two\n+three\n")
    assert "edit_file /work/a" in model.call("undo", sandbox=branch)
    assert model.call("read_file", **file) == "1\tone\n2\ttwo\n"

    assert "is the user's" in model.error("delete_sandbox", sandbox=original)
    model.call("delete_sandbox", sandbox=branch)
    assert "create_sandbox" in model.error("read_file", **file)
    assert sandbox_ids(model.call("list_sandboxes")) == [original]

    other = user.gateway()
    assert "no sandbox" in other.error("run_command", sandbox=original, command="true")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_tools_are_marked_and_follow_the_keys_scope(user: User, mode: str) -> None:
    tools = user.stdio(mode=mode).tools()
    assert len(tools) == 14
    for name, tool in tools.items():
        assert tool.annotations.read_only_hint == (name in READ_ONLY)
        assert tool.annotations.destructive_hint == (name not in READ_ONLY | ADDITIVE)

    reader = user.gateway(key=user.key(scopes=["read"]), mode=mode)
    assert set(reader.tools()) == READ_ONLY
    assert "lacks the scope `manage`" in reader.error("create_sandbox")


def test_a_request_needs_a_key_and_no_foreign_origin(user: User) -> None:
    key = {"authorization": f"Bearer {user.key()}"}
    for headers, query, body, status, code in [
        ({}, "", b"{}", 401, "unauthorized"),
        ({"authorization": "Bearer wrong"}, "", b"{}", 401, "unauthorized"),
        (key | {"origin": "http://page.test"}, "", b"{}", 403, "forbidden"),
        (key, "?allow=public", b"{}", 400, "invalid_request"),
        (key, "", b" " * (5 << 20), 413, "too_large"),
    ]:
        response = httpx2.post(f"{URL}/mcp{query}", headers=headers, content=body)
        assert (response.status_code, response.json()["code"]) == (status, code)
