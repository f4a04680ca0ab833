//! Event streams: their form, their replay, and how they end.

use coppice_client::{EventKind, Events};
use coppice_proto::{
    Code,
    agent::{Event, FollowRequest, event::Kind},
    api::{ExitReason, RunCommand},
    cluster::{Route, State},
    limits::CHUNK_BYTES,
};
use futures::TryStreamExt;
use tokio::join;

use super::{harness::*, mock_server::ReplyStream};
use crate::limits::Limits;

const FOLLOW: &str = "GET /v1/sandboxes/web/commands/cm1/events";

async fn streaming(harness: &Harness) -> (Events, ReplyStream<Event>) {
    let request = RunCommand::shell("make");
    let (events, agent) = join!(harness.client.stream(ID, &request), harness.expect_run());
    (events.unwrap(), agent)
}

/// The text of a stream in which the agent says this after `started`.
async fn wire(harness: &Harness, events: Vec<Event>) -> String {
    let (response, _) = join!(harness.request(FOLLOW).send(), async {
        harness
            .worker
            .expect::<()>("Follow")
            .await
            .reply_all([vec![started("cm1")], events].concat())
    });
    response.unwrap().text().await.unwrap()
}

fn rolled_back(harness: &Harness) -> Route {
    let mut route = harness.route(State::Running, 2);
    route.sandbox.as_mut().unwrap().generation = 2;
    route
}

#[tokio::test]
async fn events_are_text_where_they_can_be_and_exact_where_not() {
    let harness = Harness::new().await;
    let binary = event(20, Kind::Stderr(vec![0xff].into()));
    let text =
        wire(&harness, vec![stdout(3, "é\n"), event(19, Kind::Gap(16)), binary, exited(21, 0)]);
    let text = text.await;
    let (start, rest) = text.split_once("\n\n").unwrap();
    assert_contains(start, "event: start\nid: 1-0\n", r#""id":"cm1","state":"running""#);
    let expected = r#"event: stdout
id: 1-3
data: {"text":"é\n"}

event: gap
id: 1-13
data: {"bytes":16}

event: stderr
id: 1-14
data: {"base64":"/w=="}

event: exit
id: 1-15
data: {"exit_code":0,"signal":null,"reason":"exited"}

"#;
    assert_eq!(rest, expected);
}

#[tokio::test]
async fn a_quiet_stream_carries_comments() {
    let harness = Harness::with_limits(Limits { keep_alive: SHORT, ..Limits::DEFAULT }).await;
    let request =
        harness.request("POST /v1/sandboxes/web/commands").header("accept", "text/event-stream");
    let (response, _agent) =
        join!(request.json(&RunCommand::shell("cat")).send(), harness.expect_run());
    let (mut response, mut text) = (response.unwrap(), Vec::new());
    while !text.ends_with(b"\n\n:\n\n") {
        text.extend(response.chunk().await.unwrap().unwrap());
    }
    assert!(text.starts_with(b"event: start"));
}

#[tokio::test]
async fn the_client_resumes_after_a_break_with_no_byte_lost_or_repeated() {
    let harness = Harness::with_limits(Limits { wake_timeout: SHORT, ..Limits::DEFAULT }).await;
    let (events, agent) = streaming(&harness).await;
    let id = events.command().id.clone();
    let (finished, ()) = join!(events.finish(), async {
        agent.send(stdout(3, &b"on\xff"[..])).await;
        agent.fail(Code::WorkerUnreachable).await;
        // The ingress gives up on this one, and the next is the client's own.
        let _unanswered = harness.worker.expect::<()>("Follow").await;
        let follow = harness.worker.expect::<FollowRequest>("Follow").await;
        let (_, request) = follow.reply_all(vec![started(&id), stdout(6, "two"), exited(7, 0)]);
        assert_eq!(request, FollowRequest { id: id.clone(), position: 3 });
    });
    assert_eq!(finished.unwrap().stdout, b"on\xfftwo");
}

#[tokio::test]
async fn a_suspend_ends_the_stream_with_an_error_and_an_id_to_resume_from() {
    let harness = Harness::new().await;
    let (mut events, agent) = streaming(&harness).await;
    agent.send(stdout(3, "one")).await;
    harness.apply_update(route_update(harness.route(State::Suspended, 2))).await;
    agent.fail(Code::SandboxSuspended).await;
    harness.scheduler.expect::<()>("GetSandbox").await.reply(harness.route(State::Suspended, 2));
    assert_eq!(events.try_next().await.unwrap().unwrap().kind, EventKind::Stdout("one".into()));
    assert_eq!(events.try_next().await.unwrap_err().code(), Some(Code::SandboxSuspended));

    harness.apply_update(route_update(harness.route(State::Running, 3))).await;
    let (resumed, (_, request)) =
        join!(harness.client.events_after(ID, "cm1", events.last_event_id()), async {
            harness.worker.expect::<FollowRequest>("Follow").await.reply(started("cm1"))
        });
    assert_eq!((resumed.unwrap().last_event_id(), request.position), (events.last_event_id(), 3));
}

#[tokio::test]
async fn a_command_is_lost_when_its_sandbox_dies_is_deleted_or_is_rolled_back() {
    let fates: [fn(&Harness) -> Route; 3] = [
        |harness| harness.route(State::Failed, 2),
        |harness| harness.route(State::Deleted, 2),
        rolled_back,
    ];
    for fate in fates {
        let harness = Harness::new().await;
        let (events, _agent) = streaming(&harness).await;
        harness.worker.crash();
        let (finished, ()) = join!(events.finish(), async {
            // The record lags behind the break.
            let route = fate(&harness);
            harness.apply_update(route_update(route.clone())).await;
            if route.endpoint.is_empty() {
                harness.scheduler.expect::<()>("GetSandbox").await.reply(route);
            }
        });
        assert_eq!(finished.unwrap().exit.reason, ExitReason::Lost);
    }
}

#[tokio::test]
async fn an_id_from_another_generation_is_refused() {
    let harness = Harness::new().await;
    let after = |id| harness.request(FOLLOW).header("last-event-id", id);
    assert_contains(&error_of(after("junk")).await, "400 invalid_request", "junk");

    // This id is ahead of the copy of the routes, and right.
    let (response, _) = join!(after("2-0").send(), async {
        harness.scheduler.expect::<()>("GetSandbox").await.reply(rolled_back(&harness));
        harness.worker.expect::<()>("Follow").await.reply_all(vec![started("cm1"), exited(1, 0)])
    });
    assert_eq!(response.unwrap().status(), 200);
    assert_contains(&error_of(after("1-3")).await, "409 history_changed", "generation 2");
}

#[tokio::test]
async fn a_malformed_event_ends_the_stream_with_an_error_event() {
    let harness =
        Harness::with_limits(Limits { failure_cause_timeout: SHORT, ..Limits::DEFAULT }).await;
    for events in [
        vec![],
        vec![started("cm1")],
        vec![Event::default()],
        vec![stdout(5, "a"), stdout(4, "b")],
        vec![stdout(1, vec![0; 3 * CHUNK_BYTES])],
        vec![exited(1, 999)],
    ] {
        let text = wire(&harness, events).await;
        let last = text.trim_end().rsplit("\n\n").next().unwrap();
        assert_contains(last, "event: error", "agent_unresponsive");
    }
}
