"""Tokens and signed URLs end with their key, and when their sandbox's are revoked."""

import os
from typing import Any

import httpx
import pytest
from conftest import PATIENCE_S, Create
from e2b import AuthenticationException, Sandbox


def native(method: str, path: str, **body: Any) -> httpx.Response:
    headers = {"Authorization": f"Bearer {os.environ['COPPICE_API_KEY']}"}
    url = f"{os.environ['COPPICE_URL']}/v1{path}"
    answer = httpx.request(method, url, headers=headers, json=body, timeout=PATIENCE_S)
    return answer.raise_for_status()


def assert_void(sandbox: Sandbox) -> None:
    with pytest.raises(AuthenticationException):
        sandbox.commands.run("true", user="root")
    assert httpx.get(sandbox.download_url("/etc/passwd")).status_code == 401


def assert_works(sandbox: Sandbox) -> None:
    sandbox.commands.run("true", user="root")
    assert httpx.get(sandbox.download_url("/etc/passwd")).status_code == 200


def test_tokens_end_with_their_key_and_then_all_together(create: Create) -> None:
    owner = create()
    path = f"/sandboxes/{owner.sandbox_id}"
    key = native("POST", "/cluster/keys").json()
    borrowed = Sandbox.connect(owner.sandbox_id, api_key=key["secret"])
    assert_works(borrowed)
    before = native("POST", f"{path}/snapshots").json()["id"]
    sleeper = borrowed.commands.run("sleep 600", background=True, timeout=0)

    native("DELETE", f"/cluster/keys/{key['id']}")
    with pytest.raises(AuthenticationException, match="revoked"):
        sleeper.wait()
    native("POST", f"{path}/rollback", snapshot=before)
    assert_void(borrowed)
    assert_works(owner)

    owner.pause()
    native("POST", f"{path}/tokens/revoke")
    assert_void(owner)
    assert_works(Sandbox.connect(owner.sandbox_id))
    assert_void(owner)
