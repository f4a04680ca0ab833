"""A native webhook and one of E2B's, each checked as its users' receivers would."""

import base64
import hashlib
import json
import os
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from conftest import Create, eventually
from standardwebhooks import Webhook, WebhookVerificationError

# The isolated network's private address that the operator has opened.
OPENED = "10.1.0.10"
CREATED, KILLED = "sandbox.lifecycle.created", "sandbox.lifecycle.killed"

received: dict[str, list[tuple[dict[str, str], bytes]]] = {"/native": [], "/e2b": []}


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        received[self.path].append((dict(self.headers), body))
        self.send_response(204)
        self.end_headers()


@pytest.fixture
def url() -> Iterator[str]:
    with ThreadingHTTPServer((OPENED, 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://{OPENED}:{server.server_port}"
        server.shutdown()


@pytest.fixture
def api() -> Iterator[httpx.Client]:
    headers = {"authorization": f"Bearer {os.environ['E2B_API_KEY']}"}
    with httpx.Client(base_url=os.environ["E2B_API_URL"], headers=headers) as client:
        yield client
        for webhook in client.get("/v1/webhooks").json()["items"]:
            client.delete(f"/v1/webhooks/{webhook['id']}")


def test_both_kinds_are_signed(api: httpx.Client, url: str, create: Create) -> None:
    native = api.post("/v1/webhooks", json={"url": f"{url}/native"}).json()
    made = api.post(
        "/events/webhooks",
        json={
            "name": "billing",
            "url": f"{url}/e2b",
            "enabled": True,
            "events": [CREATED, KILLED],
            "signatureSecret": "first",
        },
    )
    assert made.status_code == 201, made.text
    route = f"/events/webhooks/{made.json()['id']}"
    assert api.patch(route, json={"signatureSecret": "second"}).json() == made.json()
    assert api.get("/events/webhooks").json() == [api.get(route).json()]
    assert api.get(f"/events/webhooks/{native['id']}").status_code == 404

    sandbox = create(metadata={"for": "é"}, envs={"TOKEN": "hush"})
    sandbox.kill()
    eventually(lambda: any(b'"sandbox.deleted"' in it for _, it in received["/native"]))
    eventually(lambda: len(received["/e2b"]) == 2)

    verifier = Webhook(native["secret"])
    events = [verifier.verify(body, headers) for headers, body in received["/native"]]
    types = [event["type"] for event in events]
    assert types == ["sandbox.starting", "sandbox.running", "sandbox.deleted"]
    assert events[-1]["reason"]["code"] == "requested"
    assert "hush" not in json.dumps(events)
    headers, body = received["/native"][0]
    with pytest.raises(WebhookVerificationError):
        verifier.verify(body + b" ", headers)

    for (headers, body), expected in zip(received["/e2b"], [CREATED, KILLED]):
        signature = base64.b64encode(hashlib.sha256(b"second" + body).digest())
        assert headers["e2b-signature"] == signature.decode().rstrip("=")
        assert headers["e2b-webhook-id"] == made.json()["id"]
        event = json.loads(body)
        assert (event["type"], event["sandbox_id"]) == (expected, sandbox.sandbox_id)
        assert event["event_data"]["sandbox_metadata"] == {"for": "é"}
    assert [api.delete(route).status_code, api.get(route).status_code] == [200, 404]
