//! Which events an entry logs, and what a full queue does.

use coppice_proto::{api::EventType as Type, cluster::EventRecord};

use super::*;
use crate::stored::{JournalKind, Position, SetSilent, TrimOutbox, Update};

fn events_in(outbox: &Outbox) -> Vec<EventRecord> {
    outbox.iter().map(|record| record.event().unwrap()).collect()
}

/// Each event's type, and its reason's code.
fn summary(events: &[EventRecord]) -> Vec<(Type, &str)> {
    events.iter().map(|it| (it.kind(), it.reason.as_ref().map_or("", |why| &why.code))).collect()
}

impl Harness {
    /// Returns the events in the outbox, and trims it as a leader would.
    fn take_events(&mut self) -> Vec<EventRecord> {
        let events = events_in(&self.ledger.event_outbox);
        let trim = TrimOutbox { journal: JournalKind::Events.into(), through: Position::MAX };
        self.apply(Command::TrimOutbox(trim)).unwrap();
        events
    }

    fn change_settings(&mut self, id: &str, change: impl FnOnce(&mut Settings)) {
        let Sandbox { version, mut settings, .. } = self.get(id);
        change(&mut settings);
        let update = Update { sandbox: id.into(), version, settings, ..Update::default() };
        self.apply(Command::Update(update)).unwrap();
    }

    fn set_silent(&mut self, silent: bool) {
        self.apply(Command::SetSilent(SetSilent { worker: WORKERS[0].into(), silent })).unwrap();
    }
}

#[test]
fn a_life_is_logged_in_order_with_its_reasons_and_the_timers_part_is_audited() {
    let mut harness = Harness { now_ms: 5000, ..Harness::new() };
    let (ttl_s, retain_s, history_s) = (Some(10), Some(20), Some(30));
    harness.running(
        "a",
        Lifetime { ttl_s, suspend_on_ttl: true, retain_s, history_s, ..Lifetime::default() },
    );
    harness.change_settings("a", |it| it.token_keys.push("key".into()));
    harness.change_settings("a", |it| it.env = [("TOKEN".into(), "secret".into())].into());
    harness.snapshot("a", None).unwrap();
    harness.succeed("a");
    harness.advance(10);
    harness.succeed("a");
    harness.advance(20);
    harness.advance(30);
    assert!(Ledger::load(harness.ledger.dump()).unwrap() == harness.ledger);

    let events = harness.take_events();
    let expected = [
        (Type::Starting, ""),
        (Type::Running, ""),
        (Type::Updated, ""),
        (Type::Snapshotted, ""),
        (Type::Suspending, ""),
        (Type::Suspended, "ttl"),
        (Type::Deleted, "retention"),
        (Type::HistoryExpired, "retention"),
    ];
    assert_eq!(summary(&events), expected);
    assert_eq!((events[0].previous_state, events[1].previous_state()), (None, State::Starting));
    let suspended = &events[5];
    assert_eq!((suspended.placed_since_unix_ms, suspended.at_unix_ms), (Some(5000), 15_000));
    assert_eq!((suspended.worker(), &*suspended.tenant), (WORKERS[0], TENANT));
    assert!(!format!("{events:?}").contains("secret"));

    let audited = events_in(&harness.ledger.audit_outbox);
    assert_eq!(summary(&audited), expected[5..]);
    assert_eq!((&audited[0].id, audited[0].sandbox_id()), (&suspended.id, Some("a")));
}

#[test]
fn a_silent_worker_is_logged_once_and_so_is_each_of_its_sandboxes() {
    let mut harness = Harness::new();
    harness.running("a", Lifetime::default());
    harness.take_events();
    let before = harness.get("a");
    for silent in [false, true, true, false] {
        harness.set_silent(silent);
    }
    let events = harness.take_events();
    let expected = [
        (Type::WorkerUnreachable, "worker_unreachable"),
        (Type::Unreachable, "worker_unreachable"),
        (Type::WorkerReachable, ""),
        (Type::Reachable, ""),
    ];
    assert_eq!(summary(&events), expected);
    assert_eq!(Vec::from_iter(events.iter().map(|it| &*it.tenant)), ["", TENANT, "", TENANT]);
    assert_eq!(events[1].sandbox.as_ref().unwrap().state(), State::Unreachable);
    assert_eq!(harness.get("a"), before);
}

#[test]
fn an_expired_snapshot_is_logged_and_audited() {
    let mut harness = Harness::new();
    harness.running("a", Lifetime::default());
    let (sandbox, capture_ids) = ("a".into(), harness.capture_ids());
    let (id, options) =
        (capture_ids.snapshot.clone(), SnapshotOptions { ttl_s: Some(5), ..Default::default() });
    harness.apply(Command::TakeSnapshot(TakeSnapshot { sandbox, capture_ids, options })).unwrap();
    harness.succeed("a");
    harness.advance(5);
    let audited = events_in(&harness.ledger.audit_outbox);
    assert_eq!(summary(&audited), [(Type::SnapshotExpired, "ttl")]);
    assert!(audited[0].snapshot() == id && !harness.ledger.snapshots.contains(&id));
}

#[test]
fn a_full_outbox_drops_the_oldest_events_of_the_tenant_that_fills_it_and_then_says_how_many() {
    const UPDATES: usize = 70;
    let mut harness = Harness::new();
    let body = EventRecord::new(Type::Updated).encode_to_vec().into();
    harness.ledger.event_outbox.append(0, 0, "quiet", body);
    harness.running("a", Lifetime::default());
    for number in 0..UPDATES {
        let labels = [(number.to_string(), "x".repeat(1 << 20))].into();
        harness.change_settings("a", |it| it.labels = labels);
        harness.log.clear();
    }
    assert!(harness.ledger.event_outbox.bytes() <= 64 << 20);
    let kept = harness.take_events();
    let dropped = 3 + UPDATES - kept.len();
    assert_eq!((&*kept[0].tenant, kept[1].kind()), ("quiet", Type::Updated));

    let notice = harness.take_events();
    assert_eq!(summary(&notice), [(Type::Dropped, "store_unavailable")]);
    assert!(notice[0].reason.as_ref().unwrap().message.starts_with(&format!("{dropped} events")));
    assert_eq!((dropped, &*notice[0].tenant), (12, TENANT));
    assert_eq!(harness.take_events(), []);
}

#[test]
fn the_entries_of_format_3_log_nothing() {
    let mut harness = Harness::at_format(3);
    harness.running("a", Lifetime { ttl_s: Some(1), ..Lifetime::default() });
    harness.advance(1);
    assert_eq!((harness.ledger.event_outbox.len(), harness.ledger.audit_outbox.len()), (0, 0));
}
