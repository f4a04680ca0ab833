"""Keys, events, usage and the routes of an operator."""

from datetime import datetime, timedelta, timezone

import pytest

import coppice
from coppice import Client, Sandbox

from .support import LABELS, eventually, small, unique


def test_a_narrow_key_is_made_used_and_revoked(box: Sandbox, client: Client) -> None:
    key = client.keys.create(scopes=["use"], sandbox=box.id, ttl_s=600)
    assert key.secret not in repr(key)
    with Client(api_key=key.secret) as visitor:
        (same,) = Sandbox.list(client=visitor)
        assert same.run("echo $FROM").stdout == "sandbox\n"
        with pytest.raises(coppice.ForbiddenError):
            same.delete()
        client.keys.revoke(key.id)
        with pytest.raises(coppice.UnauthorizedError):
            same.refresh()


def test_a_share_link_signs_in_with_no_key(box: Sandbox, client: Client) -> None:
    share = client.sandboxes.share(box.id, ttl_s=600)
    with Client(api_key="") as anonymous:
        key = anonymous.keys.sign_in(code=share.code)
    with Client(api_key=key.secret) as colleague:
        assert colleague.keys.current().sandbox == box.id
        assert colleague.sandboxes.lineage(box.id).items[0].id == box.id
    assert [it.id for it in client.sandboxes.shares(box.id)] == [share.id]
    client.keys.revoke(share.id)


def test_events_are_followed_and_listed_in_pages(client: Client) -> None:
    labels = {**LABELS, "watched": unique("yes")}
    with client.events.follow(labels=labels) as changes:
        with small(labels=labels) as box:
            pass
        states = [next(changes).sandbox.state for _ in range(3)]
    assert states == ["starting", "running", "deleted"]

    since = datetime.now(timezone.utc) - timedelta(hours=1)
    history = client.events.list(labels=labels, from_=since, page_size=1)
    eventually(lambda: any(it.sandbox and it.sandbox.state == "deleted" for it in history))
    assert len(list(history.pages())) > 1
    assert {it.sandbox.id for it in history if it.sandbox} == {box.id}


def test_usage_is_summed_over_pages(box: Sandbox, client: Client) -> None:
    eventually(
        lambda: box.id in [it.group for it in client.usage.get(by="sandbox", page_size=1).items]
    )


def test_an_operator_sees_the_cluster(box: Sandbox, client: Client) -> None:
    client.ready()
    assert box.info.worker in [it.name for it in client.cluster.workers.list()]
    assert client.cluster.get().leader
    assert client.tenant.get().usage.sandboxes >= 1


def test_bad_input_names_its_cause(box: Sandbox) -> None:
    with pytest.raises(coppice.InvalidRequestError, match="vcpus"):
        small(vcpus=0)
    with pytest.raises(coppice.InvalidRequestError, match="ttl"):
        box.update(ttl=5)  # type: ignore[call-arg]
    with pytest.raises(coppice.PortClosedError, match="code-interpreter-v1"):
        box.run_code("1")
