"""Egress to the mock internet's servers. `topics/python_sdk.rs` checks what they received."""

from coppice import Client, Sandbox, params

from .support import eventually

ALLOWED, REFUSED = "a.example.test", "b.example.test"


def test_a_secret_goes_only_to_its_host(box: Sandbox, client: Client) -> None:
    client.secrets.set("PYTHON_TOKEN", value="hunter2", hosts=[ALLOWED])
    value = "Bearer ${secret.PYTHON_TOKEN}"
    credential = params.Credential(host=ALLOWED, header="Authorization", value=value)
    box.set_network(allow=[ALLOWED], credentials=[credential])
    assert box.info.network.allow == [ALLOWED]

    assert box.run(f"curl -sf https://{ALLOWED}/").stdout == "hello"
    assert not box.run(f"curl -sf https://{REFUSED}/").ok
    eventually(lambda: {ALLOWED, REFUSED} <= {it.host for it in box.network_log()})

    box.set_network()
    client.secrets.delete("PYTHON_TOKEN")
    assert "PYTHON_TOKEN" not in [it.name for it in client.secrets.list()]
