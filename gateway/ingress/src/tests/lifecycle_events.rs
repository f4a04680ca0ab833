//! `/v1/events`

use coppice_client::Changes;
use coppice_proto::{
    Code,
    api::SandboxState,
    cluster::{LifecycleEvent, State, WatchEventsRequest},
};
use futures::TryStreamExt;
use tokio::join;

use super::{harness::*, mock_server::ReplyStream};

fn mark(id: &str) -> LifecycleEvent {
    LifecycleEvent { id: id.into(), ..LifecycleEvent::default() }
}

fn change(harness: &Harness, id: &str, state: State) -> LifecycleEvent {
    LifecycleEvent { sandbox: harness.route(state, 1).sandbox, ..mark(id) }
}

/// Accepts a watch, which must be of the key's own tenant and begin here.
async fn watches(harness: &Harness, after: Option<&str>) -> ReplyStream<LifecycleEvent> {
    let watch = harness.scheduler.expect::<WatchEventsRequest>("WatchEvents").await;
    let expected = WatchEventsRequest { after: after.map(Into::into), labels: map([("a", "b")]) };
    assert_eq!((&*watch.call.tenant, &watch.request), ("x", &expected));
    let (leader, _) = watch.accept();
    leader.send(mark(after.unwrap_or("1"))).await;
    leader
}

async fn following(harness: &Harness) -> (Changes, ReplyStream<LifecycleEvent>) {
    let (client, labels) = (harness.client_with(OTHER_TENANT_KEY), map([("a", "b")]));
    let (changes, leader) = join!(client.changes(&labels), watches(harness, None));
    (changes.unwrap(), leader)
}

#[tokio::test]
async fn events_survive_a_leader_change_with_none_lost_or_repeated() {
    let harness = Harness::new().await;
    let request = harness.anonymous("GET /v1/events?label=a=b").bearer_auth(OTHER_TENANT_KEY);
    let (text, ()) = join!(async { request.send().await.unwrap().text().await.unwrap() }, async {
        let leader = watches(&harness, None).await;
        leader.send(change(&harness, "2", State::Running)).await;
        leader.send(mark("5")).await;
        drop(leader);
        harness.scheduler.expect::<()>("WatchEvents").await.refuse(Code::NoLeader, "electing");
        let leader = watches(&harness, Some("5")).await;
        leader.send(change(&harness, "6", State::Deleted)).await;
        drop(leader);
        harness.scheduler.expect::<()>("WatchEvents").await.refuse(Code::HistoryChanged, "too old");
    });
    let heads =
        text.lines().filter_map(|it| it.strip_prefix("event: ").or(it.strip_prefix("id: ")));
    assert_eq!(Vec::from_iter(heads).join(" "), "start 1 sandbox 2 mark 5 sandbox 6 error 6");
    assert!(text.contains("history_changed"));
}

#[tokio::test]
async fn another_gateway_resumes_from_the_last_id() {
    let (first, second) = (Harness::new().await, Harness::new().await);
    let (mut changes, leader) = following(&first).await;
    assert_eq!(changes.last_event_id(), "1");
    leader.send(mark("2")).await;
    leader.send(change(&first, "3", State::Paused)).await;
    let seen = changes.try_next().await.unwrap().unwrap();
    assert_eq!((&*seen.id, seen.sandbox.state), ("3", SandboxState::Paused));

    let (client, labels) = (second.client_with(OTHER_TENANT_KEY), map([("a", "b")]));
    let (rest, leader) =
        join!(client.changes_after(&labels, changes.last_event_id()), watches(&second, Some("3")));
    leader.send(change(&second, "4", State::Running)).await;
    assert_eq!(rest.unwrap().try_next().await.unwrap().unwrap().id, "4");
}

#[tokio::test]
async fn the_client_reconnects_from_where_it_was() {
    let harness = Harness::new().await;
    let (mut changes, leader) = following(&harness).await;
    let (next, _leader) = join!(changes.try_next(), async {
        leader.send(mark("2")).await;
        leader.fail(Code::LimitExceeded).await;
        let leader = watches(&harness, Some("2")).await;
        leader.send(change(&harness, "3", State::Running)).await;
        leader
    });
    assert_eq!(next.unwrap().unwrap().id, "3");
}

#[tokio::test]
async fn an_id_that_is_too_old_or_too_long_is_refused_before_the_stream_begins() {
    let harness = Harness::new().await;
    let after = |id: &str| error_of(harness.request("GET /v1/events").header("last-event-id", id));
    let (answer, ()) = join!(after("1"), async {
        harness.scheduler.expect::<()>("WatchEvents").await.refuse(Code::HistoryChanged, "too old");
    });
    assert_contains(&answer, "409 history_changed", "too old");
    assert_contains(&after(&"9".repeat(200)).await, "400 invalid_request", "Last-Event-ID");
}
