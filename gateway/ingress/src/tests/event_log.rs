//! The lists of events on both fronts, and the events that go to the audit log.

use std::fs;

use coppice_proto::{
    api::{EventFilter, EventType, SandboxState, Timestamp},
    cluster::{
        EventPage, EventRecord, ListEventsRequest, ReasonCode, Size, State, TakeAuditEventsRequest,
    },
};
use serde_json::{Value, json};
use tokio::join;

use super::harness::*;

fn event(harness: &Harness, id: &str, previous: State, state: State) -> EventRecord {
    let mut sandbox = harness.route(state, 1).sandbox.unwrap();
    (sandbox.env, sandbox.labels, sandbox.size) =
        (map([]), map([("job", "7")]), Some(Size::DEFAULT));
    EventRecord {
        id: id.into(),
        at_unix_ms: 5000,
        tenant: "acme".into(),
        sandbox: Some(sandbox),
        previous_state: Some(previous.into()),
        worker: Some("w1".into()),
        placed_since_unix_ms: Some(2000),
        ..EventRecord::new(EventType::entering(state))
    }
}

fn expired(harness: &Harness, id: &str) -> EventRecord {
    let reason = Some(ReasonCode::Ttl.because("its ttl_s ran out"));
    EventRecord { reason, ..event(harness, id, State::Running, State::Deleted) }
}

async fn answer(
    harness: &Harness,
    items: Vec<EventRecord>,
    next: Option<&str>,
) -> ListEventsRequest {
    let page = EventPage { items, next_cursor: next.map(Into::into) };
    harness.scheduler.expect("ListEvents").await.reply(page).1
}

#[tokio::test]
async fn a_list_sends_its_filter_and_goes_on_past_an_empty_page() {
    let harness = Harness::new().await;
    let filter = EventFilter::default().from(Timestamp::from_unix_ms(1)).label("job", "7");
    let filter = filter.of_type(EventType::Failed).of_type(EventType::Deleted).sandbox("web");
    let filter = filter.newest_first();
    let (events, asked) = join!(harness.client.lifecycle_events(&filter), async {
        answer(&harness, vec![], Some("9-1")).await;
        answer(&harness, vec![expired(&harness, "7-1")], None).await
    });
    let expected = ListEventsRequest {
        from_unix_ms: Some(1),
        types: vec!["sandbox.failed".into(), "sandbox.deleted".into()],
        sandbox: Some("web".into()),
        labels: map([("job", "7")]),
        newest_first: true,
        limit: 100,
        cursor: Some("9-1".into()),
        ..ListEventsRequest::default()
    };
    assert_eq!(asked, expected);
    let [event] = &events.unwrap()[..] else { panic!("there is one event") };
    assert_eq!(
        (event.kind, event.previous_state),
        (EventType::Deleted, Some(SandboxState::Running))
    );
    assert_eq!(event.reason.as_ref().unwrap().code, "ttl");
}

#[tokio::test]
async fn a_bad_query_is_refused_by_name() {
    let harness = Harness::new().await;
    for (query, named) in [
        ("/v1/events/history?type=died", "`type`"),
        ("/v1/events/history?tenant=x", "`tenant`"),
        ("/v1/events/history?from=2026-01-02T00:00:00Z&to=2026-01-01T00:00:00Z", "`from`"),
        ("/events/sandboxes?limit=101", "`limit`"),
        ("/events/sandboxes?offset=10001", "`offset`"),
        ("/events/sandboxes?types=sandbox.deleted", "`types`"),
    ] {
        let response = harness.request(&format!("GET {query}")).send().await.unwrap();
        assert_eq!(response.status(), 400, "{query}");
        assert!(response.text().await.unwrap().contains(named), "{query}");
    }
    harness.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn e2bs_offset_counts_only_the_events_that_e2b_has() {
    let harness = Harness::new().await;
    let request = harness.request("GET /events/sandboxes/sb1?offset=1&limit=2&orderAsc=true");
    let (response, asked) = join!(request.send(), async {
        let created = event(&harness, "1-1", State::Starting, State::Running);
        let failed_suspend = event(&harness, "2-1", State::Suspending, State::Running);
        let resumed = event(&harness, "3-1", State::Resuming, State::Running);
        answer(&harness, vec![created, failed_suspend, resumed], Some("3-1")).await;
        answer(&harness, vec![expired(&harness, "4-1"), expired(&harness, "5-1")], Some("5-1"))
            .await
    });
    assert_eq!((asked.sandbox(), asked.cursor(), asked.newest_first), (ID, "3-1", false));
    let events: Vec<Value> = response.unwrap().json().await.unwrap();
    let [resumed, killed] = &events[..] else { panic!("{events:?}") };
    assert_eq!(resumed["type"], "sandbox.lifecycle.resumed");
    assert_eq!(killed["type"], "sandbox.lifecycle.killed");
    assert_eq!([&killed["sandboxId"], &killed["sandbox_id"]], [ID; 2]);
    assert_eq!(killed["sandboxExecutionId"], resumed["sandboxExecutionId"]);
    assert!(killed["id"] != resumed["id"] && killed["id"].as_str().unwrap().len() == 36);
    let execution = json!({
        "started_at": "1970-01-01T00:00:02.000Z",
        "vcpu_count": 1,
        "memory_mb": 512,
        "execution_time": 3000,
    });
    let data =
        json!({"sandbox_metadata": {"job": "7"}, "execution": execution, "kill_reason": "timeout"});
    assert_eq!([&killed["eventData"], &killed["event_data"]], [&data; 2]);
}

#[tokio::test]
async fn what_a_timer_did_is_acknowledged_only_once_it_is_in_the_audit_log() {
    let harness = Harness::new().await;
    let take = || harness.scheduler.expect::<TakeAuditEventsRequest>("TakeAuditEvents");
    let page = EventPage { items: vec![expired(&harness, "4-1")], next_cursor: Some("4-1".into()) };
    assert_eq!(take().await.reply(page).1.written, None);
    assert_eq!(take().await.request.written(), "4-1");

    let line: Value = serde_json::from_slice(&fs::read(harness.audit_log()).unwrap()).unwrap();
    let expected = json!({
        "time": "1970-01-01T00:00:05.000Z",
        "event": "4-1",
        "tenant": "acme",
        "key": null,
        "action": "sandbox.deleted",
        "target": ID,
        "reason": "ttl",
        "worker": "w1",
        "outcome": "ok",
    });
    assert_eq!(line, expected);
}
