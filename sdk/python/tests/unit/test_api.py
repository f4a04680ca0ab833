"""The generated methods and models, and lists."""

import json
import pickle
import re
import subprocess
import sys
from datetime import date, datetime, timezone
from pathlib import Path

import pytest

import coppice
from coppice import ApiError, Client, GuestError, NotFoundError, ProtocolError, models

from .mock_gateway import ID, MockGateway, record, refuse, reply

PROJECT = Path(__file__).parents[2]
CHECKOUT = PROJECT.parents[1]


def test_a_route_with_no_method_fails_the_generator() -> None:
    spec = json.loads((CHECKOUT / "docs/openapi.json").read_bytes())
    spec["paths"]["/v1/new"] = {"get": {"operationId": "get_new"}}
    program = "import json, routes, sys; routes.render_api(json.load(sys.stdin))"
    command, scripts = [sys.executable, "-Bc", program], PROJECT / "scripts"
    ran = subprocess.run(
        command, input=json.dumps(spec), cwd=scripts, capture_output=True, text=True
    )
    assert ran.returncode == 1 and re.search("no method.*get_new", ran.stderr)


def test_the_version_is_the_servers() -> None:
    assert f'\nversion = "{coppice.__version__}"' in (CHECKOUT / "Cargo.toml").read_text("utf-8")


def test_every_documented_code_has_an_exported_class() -> None:
    manual = (CHECKOUT / "docs/api.md").read_text("utf-8")
    documented = re.findall(r"^\| (\d{3}) \| `(\w+)` \| (?:yes|no) ", manual, re.MULTILINE)
    classes = ApiError._by_code.values()
    assert sorted(documented) == sorted((str(it.status), it.code) for it in classes)
    assert all(getattr(coppice, it.__name__) is it for it in classes)


def test_errors_are_typed_by_code(gateway: MockGateway, client: Client) -> None:
    new_code = {"code": "new", "message": "m", "request_id": "r", "retryable": False}
    gateway.expect(refuse("not_found"), refuse("agent_unresponsive"), reply(new_code, 418))
    with pytest.raises(NotFoundError, match=r"refused \(not_found, request r1\)") as missing:
        client.sandboxes.get("web")
    with pytest.raises(GuestError):
        client.sandboxes.metrics("web")
    with pytest.raises(ApiError) as unknown:
        client.sandboxes.get("web")
    assert (type(unknown.value), unknown.value.code, unknown.value.status) == (ApiError, "new", 418)
    assert str(pickle.loads(pickle.dumps(missing.value))) == str(missing.value)


def test_an_answer_that_is_not_the_apis_is_an_error(gateway: MockGateway, client: Client) -> None:
    gateway.expect(reply(b"<html>"), reply(b"", 302, {"Location": "/elsewhere"}))
    with pytest.raises(ProtocolError, match="<html>"):
        client.tenant.get()
    with pytest.raises(ApiError, match="302"):
        client.tenant.get()


def test_a_model_decodes_its_fields_and_keeps_new_ones() -> None:
    network = {"allow": ["a.test", {"host": "b.test"}]}
    at, env = "2026-01-02T03:04:05.123456789Z", {"TOKEN": "hunter2"}
    info = models.Sandbox(record(created_at=at, network=network, env=env, state="new", later=1))
    assert info.created_at == datetime(2026, 1, 2, 3, 4, 5, 123456, timezone.utc)
    assert info.network.allow == ["a.test", models.HostRule({"host": "b.test"})]
    assert (info.state, info.raw["later"], info.name, info.volumes) == ("new", 1, None, [])
    assert "hunter2" not in repr(info) and ID in repr(info)
    assert pickle.loads(pickle.dumps(info)) == info
    with pytest.raises(AttributeError, match="read-only"):
        info.name = "renamed"


def test_none_is_null_and_a_field_left_out_is_not_sent(
    gateway: MockGateway, client: Client
) -> None:
    gateway.expect(reply(record()), reply({}))
    client.sandboxes.update(ID, ttl_s=None, labels={"a_": None})
    client.volumes.create(name="copy", from_="data@v1")
    bodies = [{"ttl_s": None, "labels": {"a_": None}}, {"name": "copy", "from": "data@v1"}]
    assert [it.json() for it in gateway.requests] == bodies


def test_names_and_paths_stay_text(gateway: MockGateway, client: Client) -> None:
    gateway.expect(reply({}))
    client.files.stat("a/../b?", "/x y&user=root+é")
    query = "path=%2Fx%20y%26user%3Droot%2B%C3%A9"
    assert gateway.lines() == [f"GET /v1/sandboxes/a%2F..%2Fb%3F/files/stat?{query}"]
    for name in ("", ".", ".."):
        with pytest.raises(ValueError, match="neither"):
            client.sandboxes.delete(name)


def test_a_list_fetches_pages_as_it_needs_them(gateway: MockGateway, client: Client) -> None:
    pages = [([record("a")], "1"), ([], "2"), ([record("b")], None)]
    gateway.expect(*(reply({"items": items, "next_cursor": cursor}) for items, cursor in pages))
    listed = iter(client.sandboxes.list(labels={"k": "v"}))
    assert (next(listed).id, len(gateway.requests)) == ("a", 1)
    assert [it.id for it in listed] == ["b"]
    assert gateway.lines()[-1] == "GET /v1/sandboxes?label=k%3Dv&cursor=2"
    assert len({it.client_port for it in gateway.requests}) == 1


def test_usage_joins_pages_of_one_range(gateway: MockGateway, client: Client) -> None:
    first = {"from": "A", "to": "B", "items": [{"group": "x"}], "next_cursor": "1"}
    gateway.expect(reply(first), reply({"items": [{"group": "y"}]}))
    assert [it.group for it in client.usage.get(from_=date(2026, 1, 2)).items] == ["x", "y"]
    assert gateway.lines() == [
        "GET /v1/usage?from=2026-01-02",
        "GET /v1/usage?from=A&to=B&cursor=1",
    ]
