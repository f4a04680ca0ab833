"""Egress to the mock internet's servers. `topics/e2b.rs` checks what they received."""

import pytest
from conftest import Create
from e2b import Sandbox, Secret, SecretException

A, B = "a.example.test", "b.example.test"


def get(sandbox: Sandbox, host: str) -> str:
    return sandbox.commands.run(
        f"curl -sf https://{host}/ || echo refused"
    ).stdout.strip()


def test_one_allowed_name_wins_and_gets_its_secret(create: Create) -> None:
    secret = Secret.create("Token", "one", metadata={"for": "a"})
    with pytest.raises(SecretException, match="exists"):
        Secret.create("token", "again")
    header = {
        "transform": {"headers": {"Authorization": f"Bearer {secret.placeholder}"}}
    }
    sandbox = create(
        network={"deny_out": ["0.0.0.0/0"], "allow_out": [A], "rules": {A: [header]}}
    )
    assert [get(sandbox, A), get(sandbox, B)] == ["hello", "refused"]
    network = sandbox.get_info().network
    assert network and (network["allow_out"], network["deny_out"]) == (
        [A],
        ["0.0.0.0/0"],
    )

    updated = Secret.update(secret.secret_id, "two")
    assert (updated.version, updated.metadata) == (2, {"for": "a"})
    assert get(sandbox, A) == "hello"

    # With no rules the internet is open. TLS is then relayed unread, and the guest
    # does not know the mock internet's CA.
    sandbox.update_network({})
    assert sandbox.commands.run(f"curl -sf http://{B}/").stdout == "hello"
    assert [it.name for it in Secret.list().next_items()] == ["token"]
    assert [Secret.destroy("token"), Secret.exists("token")] == [True, False]
