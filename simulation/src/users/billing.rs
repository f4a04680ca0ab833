//! Checks the cluster's usage against the run's own history.

use std::collections::BTreeMap;

use coppice_proto::cluster::{
    EventRecord, ListEventsRequest, Sandbox, State, UsageItem, UsageRequest,
    event_log_client::EventLogClient, metering_client::MeteringClient,
};

use super::{
    api::{Api, rpc},
    user::STAMP,
};
use crate::{
    history::{CoveragePoint, cover, require},
    system::FIRST_DATE,
};

const DAY_MS: u64 = 86_400_000;

/// Milliseconds of vCPUs, by group.
type Reserved = BTreeMap<Option<String>, u64>;

/// A time for which a sandbox had a VM, and one stamp.
struct Span {
    sandbox: String,
    stamp: Option<String>,
    vcpu_ms: u64,
}

/// With every sandbox deleted, checks that reserved time is exactly what the events add up to, and
/// that no work was counted twice.
pub async fn check(api: &Api) {
    let spans = spans_of(&events(api).await);
    let by_sandbox = usage(api, "sandbox".into()).await;
    compare(&by_sandbox, spans.iter().map(|it| (Some(it.sandbox.clone()), it.vcpu_ms)));
    let by_stamp = usage(api, format!("label:{STAMP}")).await;
    compare(&by_stamp, spans.iter().map(|it| (it.stamp.clone(), it.vcpu_ms)));

    for item in &by_sandbox {
        let (id, counted) = (item.group(), item.egress_bytes);
        // A worker that is killed takes with it what it had not reported.
        let sent = api.env.hosts.sent_bytes(id);
        require!(counted <= sent, ExactUsage, "{id} sent {sent} bytes, and {counted} were counted");
        if counted == sent && sent > 0 {
            cover(CoveragePoint::EgressCounted);
        }
    }
}

fn compare(items: &[UsageItem], spans: impl Iterator<Item = (Option<String>, u64)>) {
    let mut expected = Reserved::new();
    spans.for_each(|(group, vcpu_ms)| *expected.entry(group).or_default() += vcpu_ms);
    for UsageItem { group, vcpu_s, .. } in items {
        let due_s = expected.remove(group).unwrap_or(0) as f64 / 1000.0;
        require!(*vcpu_s == due_s, ExactUsage, "{group:?} is billed {vcpu_s} s, for {due_s} s");
    }
    expected.retain(|_, vcpu_ms| *vcpu_ms > 0);
    require!(expected.is_empty(), ExactUsage, "these are not billed at all: {expected:?}");
}

fn spans_of(events: &[EventRecord]) -> Vec<Span> {
    let (mut spans, mut open) = (Vec::new(), BTreeMap::<&String, (u64, &Sandbox)>::new());
    for event in events {
        let Some(sandbox) = event.sandbox.as_ref().filter(|it| it.state() != State::Unreachable)
        else {
            continue;
        };
        let has_vm = match sandbox.state() {
            State::Running | State::Paused => true,
            // A failed sandbox can be suspended too.
            State::Suspending => open.contains_key(&sandbox.id),
            _ => false,
        };
        let mut now_ms = event.at_unix_ms;
        if let Some(&(since_ms, before)) = open.get(&sandbox.id) {
            if has_vm && before.labels == sandbox.labels {
                continue;
            }
            // A new leader's clock may be behind the last one's.
            now_ms = now_ms.max(since_ms);
            let vcpu_ms = (now_ms - since_ms) * u64::from(before.size.unwrap_or_default().vcpus);
            let stamp = before.labels.get(STAMP).cloned();
            spans.push(Span { sandbox: sandbox.id.clone(), stamp, vcpu_ms });
            open.remove(&sandbox.id);
        }
        if has_vm {
            open.insert(&sandbox.id, (now_ms, sandbox));
        }
    }
    require!(open.is_empty(), ExactUsage, "no event ends {:?}", open.keys());
    spans
}

async fn events(api: &Api) -> Vec<EventRecord> {
    let (mut events, mut request) =
        (Vec::new(), ListEventsRequest { limit: 100, ..Default::default() });
    loop {
        let page = rpc!(api, EventLogClient::list_events, request.clone()).await;
        let page = page.expect("events can be listed");
        events.extend(page.items);
        request.cursor = page.next_cursor;
        if request.cursor.is_none() {
            return events;
        }
    }
}

async fn usage(api: &Api, by: String) -> Vec<UsageItem> {
    let first_ms = FIRST_DATE.as_secs() * 1000;
    let (from_unix_ms, to_unix_ms) = (Some(first_ms - DAY_MS), Some(first_ms + DAY_MS));
    let request = UsageRequest { from_unix_ms, to_unix_ms, by, ..UsageRequest::default() };
    rpc!(api, MeteringClient::get_usage, request).await.expect("usage can be summed").items
}
