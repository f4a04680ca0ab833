"""What the operator's flags and the key keep a model from doing."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from conftest import User, eventually, sandbox_ids


def test_a_model_cannot_widen_the_network_policy(user: User) -> None:
    key = user.key()
    users_own = user.sandbox(network={"allow": ["a.example.test"]})
    snapshot = user.api("POST", f"/sandboxes/{users_own}/snapshots", ttl_s=600)["id"]
    wide = user.stdio("--allow=a.example.test", key=key)
    created = wide.call("create_sandbox")
    assert "Network: only a.example.test" in created
    model = user.stdio("--no-network", key=key)
    box = model.create()

    policy = {"allow": ["a.example.test"]}
    [copy] = user.api("POST", f"/sandboxes/{box}/branch", network=policy)["items"]
    assert sandbox_ids(model.call("list_sandboxes")) == [box]

    required = {"command": "true", "command_id": "cm1", "path": "/a", "port": 80}
    required |= {"content": "", "old_text": "a", "new_text": "b"}
    for foreign in [users_own, copy["id"], *sandbox_ids(created), snapshot]:
        required["sandbox"] = foreign
        for name, tool in model.tools().items():
            if names := tool.input_schema.get("required"):
                arguments = {name: required[name] for name in names}
                assert "no sandbox" in model.error(name, **arguments), name
        assert "no sandbox" in model.error("diff", sandbox=box, against=foreign)
    for sandbox in [users_own, copy["id"]]:
        user.api("DELETE", f"/sandboxes/{sandbox}")
    model.error("create_sandbox", template=snapshot)
    user.api("DELETE", f"/snapshots/{snapshot}")
    for extra in ["network", "snapshot", "labels", "env", "volumes"]:
        assert "unknown field" in model.error("create_sandbox", **{extra: "x"})
        assert "unknown" in model.error("branch_sandbox", sandbox=box, **{extra: "x"})
    refused = model.run(box, "getent hosts a.example.test")
    assert "The network policy refused a.example.test" in refused

    # Going back to a step does not bring back the policy of that time.
    [tightened] = sandbox_ids(created)
    wide.run(tightened, "true")
    user.api("PUT", f"/sandboxes/{tightened}/network", allow=[])
    step = int(wide.call("list_steps", sandbox=tightened).split()[0])
    assert "Network: none" in wide.call("branch_sandbox", sandbox=tightened, step=step)
    wide.call("undo", sandbox=tightened)
    assert user.api("GET", f"/sandboxes/{tightened}")["network"]["allow"] == []


def test_flags_bound_templates_tools_and_numbers(user: User) -> None:
    flags = ["--template=base", "--disable-tool=undo", "--max-sandboxes=2", "-eA=1"]
    key = user.key()
    model = user.stdio(*flags, key=key)
    assert "templates: base" in model.error("create_sandbox", template="interpreter")
    assert "undo" not in model.tools()
    box = model.create()
    assert "turned off" in model.error("undo", sandbox=box)
    assert "limit of 2" in model.error("branch_sandbox", sandbox=box, count=2)

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(model.attempt, ["create_sandbox"] * 2))
    assert sorted(succeeded for succeeded, _ in results) == [False, True]
    restarted = user.stdio(*flags, key=key)
    assert len(sandbox_ids(restarted.call("list_sandboxes"))) == 2
    assert restarted.run(box, "echo $A").startswith("1\n")


def test_what_a_model_forgets_expires(user: User) -> None:
    original = user.sandbox()
    model = user.stdio("--ttl=3", "--retain=1", f"--sandbox={original}")
    made = [
        model.create(),
        *sandbox_ids(model.call("branch_sandbox", sandbox=original)),
    ]

    def state(sandbox: str) -> str:
        return user.api("GET", f"/sandboxes/{sandbox}")["state"]

    eventually(lambda: [state(sandbox) for sandbox in made] == ["deleted"] * 2)
    assert "was deleted" in model.error("list_steps", sandbox=made[0])
    assert state(original) == "running"


def test_a_model_makes_no_copy_of_a_volume(user: User) -> None:
    volume = user.api("POST", "/volumes", name=f"mcp-{os.urandom(4).hex()}")["id"]
    box = user.sandbox(volumes=[{"volume": volume, "path": "/v", "on_branch": "copy"}])
    model = user.stdio(f"--sandbox={box}", key=os.environ["COPPICE_API_KEY"])
    assert "would copy a volume" in model.error("branch_sandbox", sandbox=box)
    user.api("DELETE", f"/sandboxes/{box}")
    user.api("DELETE", f"/volumes/{volume}")


def test_a_suspended_sandbox_wakes_with_its_files(user: User) -> None:
    model = user.stdio()
    box = model.create()
    model.call("write_file", sandbox=box, path="/dev/shm/a", content="kept\n")
    user.api("PATCH", f"/sandboxes/{box}", ttl_s=1)
    eventually(lambda: "suspended" in model.call("list_sandboxes"))
    user.api("PATCH", f"/sandboxes/{box}", ttl_s=600)
    assert model.run(box, "cat /dev/shm/a").startswith("kept\n")


def test_a_tenants_maxima_shorten_the_timers(user: User) -> None:
    tenant = f"mcp{os.urandom(4).hex()}"
    key = user.api("POST", "/cluster/keys", tenant=tenant)
    user.stack.callback(user.api, "DELETE", f"/cluster/keys/{key['id']}")
    user.api("PUT", f"/cluster/tenants/{tenant}/maxima", ttl_s=600, retain_s=900)
    with ExitStack() as stack:
        member = User(stack, key["secret"])
        model = member.stdio()
        box = model.create()
        for sandbox in [box, *sandbox_ids(model.call("branch_sandbox", sandbox=box))]:
            record = member.api("GET", f"/sandboxes/{sandbox}")
            assert (record["ttl_s"], record["retain_s"]) == (600, 900)


def test_a_mistake_in_the_setup_stops_the_server_at_once() -> None:
    for flags, variables, message in [
        (["--ttl=never"], {}, "whole seconds"),
        (["--retain=0"], {}, "at least a second"),
        (["--volume=a:/a:copy"], {}, "never expire"),
        (["--disable-tool=rm"], {}, "delete_sandbox"),
        (["--sandbox=absent"], {}, "absent"),
        ([], {"COPPICE_API_KEY": "wrong"}, "key"),
    ]:
        ended = subprocess.run(
            [os.environ["COPPICE_TEST_BINARY"], "mcp", *flags],
            env=os.environ | variables,
            input="",
            capture_output=True,
            text=True,
        )
        assert ended.returncode != 0 and ended.stdout == ""
        assert message in ended.stderr
