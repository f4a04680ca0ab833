use super::*;
use crate::stored::{Pool, Update};

const LEFT: &str = WORKERS[0];
const RIGHT: &str = WORKERS[1];

fn failover(failover: bool) -> Lifetime {
    Lifetime { failover, ..Lifetime::default() }
}

impl Harness {
    fn switch_failover(&mut self, id: &str, on: bool) {
        let settings = Settings { lifetime: failover(on), ..Settings::default() };
        let update = Update {
            sandbox: id.into(),
            version: self.get(id).version,
            settings,
            restart_ttl: false,
        };
        self.apply(Command::Update(update)).unwrap();
    }

    fn fails_over(&self, id: &str) -> bool {
        let mut copy = Ledger::load(self.ledger.dump()).unwrap();
        _ = copy.apply(Entry { command: Some(Command::FailOver(LEFT.into())), ..Entry::default() });
        copy.sandboxes.get(id).unwrap().placement().is_none()
    }
}

#[test]
fn only_an_operation_begun_since_failover_was_last_switched_on_confirms_it() {
    let mut harness = Harness::new();
    harness.running("a", failover(true));
    assert!(harness.fails_over("a"));
    harness.snapshot("a", None).unwrap();
    harness.switch_failover("a", false);
    harness.switch_failover("a", true);
    harness.succeed("a");
    assert!(!harness.fails_over("a"));
    harness.advance(0);
    harness.succeed("a");
    assert!(harness.fails_over("a"));
    assert_eq!(harness.apply(Command::DeclareLost(LEFT.into())), Err(Refusal::Outdated));
    harness.kill("a");
    assert!(!harness.fails_over("a"), "its disk is newer than its checkpoint");
}

#[test]
fn a_move_whose_capacity_was_taken_leaves_the_sandbox_running() {
    let mut harness = Harness::new();
    harness.running("a", failover(false));
    harness.set_admin_state(LEFT, AdminState::Draining).unwrap();
    let call = harness.evacuate("a", LEFT, Some(RIGHT));
    harness.set_admin_state(RIGHT, AdminState::Cordoned).unwrap();
    harness.succeed("a");
    assert_eq!(harness.answer(&call), Some(Err(Code::NoCapacity)));
    let sandbox = harness.get("a");
    assert_eq!((sandbox.state(), sandbox.worker(), sandbox.epoch), (State::Running, Some(LEFT), 1));
}

#[test]
fn a_sandbox_that_starts_nowhere_is_left_suspended_in_the_end() {
    let mut harness = Harness::new();
    harness.running("a", Lifetime { retain_s: Some(1), ..failover(true) });
    harness.apply(Command::FailOver(LEFT.into())).unwrap();
    harness.advance(60);
    let mut waits = Vec::new();
    while let Some(reschedule) = harness.get("a").reschedule {
        waits.push(reschedule.retry_ms.saturating_sub(harness.now_ms));
        harness.wake("a", RIGHT).unwrap();
        harness.fail("a", Code::StartFailed);
    }
    assert_eq!(waits, [0, 0, 500, 1500, 3500, 7500, 15_500, 31_500]);
    assert_eq!((harness.state("a"), harness.get("a").generation), (State::Suspended, 2));
    assert_eq!(harness.ledger.usage_of(TENANT).vcpus, 0);
}

#[test]
fn a_pools_machine_outlasts_any_number_of_others() {
    let mut harness = Harness::new();
    harness
        .apply(Command::SetPool(Pool {
            template: "base".into(),
            size: SIZE,
            target: 1,
            max_target: None,
            tenant: None,
        }))
        .unwrap();
    for vcpus in 2..40 {
        harness.advance(60);
        harness.warm(Size { vcpus, ..SIZE });
    }
    assert!(harness.ledger.warm.contains(&flavor(SIZE).key()));
}

#[test]
fn old_events_give_way_to_new_ones() {
    let (mut harness, feed) = (Harness::new(), crate::feed::Feed::default());
    let labels = [("A".to_owned(), "x".repeat(1 << 20))].into();
    let settings = Settings { labels, ..Settings::default() };
    let mut follower = Ledger::load(harness.ledger.dump()).unwrap();
    harness.log.clear();
    let mut marks = Vec::new();
    for id in (0..20).map(|n| format!("s{n}")) {
        marks.push(crate::stored::Position::after(follower.header.revision));
        harness.create(&id, settings.clone()).unwrap();
        harness.delete(&id).unwrap();
        harness.log.drain(..).for_each(|entry| feed.publish(follower.apply(entry).1));
    }
    let kept =
        |cursor| feed.events_after(cursor, &follower, TENANT).map(|(events, _)| events.len());
    assert_eq!(kept(marks[0]).unwrap_err().code, Code::HistoryChanged);
    assert_eq!(kept(marks[10]), Ok(20));
}

#[test]
fn a_lost_worker_costs_a_sandbox_only_what_it_did_since_it_was_last_saved() {
    let mut harness = Harness::new();
    harness.running("saved", Lifetime::default());
    harness.advance(10);
    harness.snapshot("saved", None).unwrap();
    harness.succeed("saved");
    let snapshot = harness.get("saved").parent.unwrap();
    harness.advance(10);
    harness.create_on("child", LEFT, Settings::default(), Source::Snapshot(snapshot)).unwrap();
    harness.succeed("child");
    harness.running("fresh", Lifetime::default());
    let create = harness.create("starting", Settings::default());
    harness.advance(10);
    harness.apply(Command::DeclareLost(LEFT.into())).unwrap();

    for (id, saved_ms) in [("saved", 10_000), ("child", 20_000), ("fresh", 20_000)] {
        let Sandbox { reschedule, generation, last_recovery, .. } = harness.get(id);
        let recovery = last_recovery.unwrap();
        assert_eq!((reschedule.is_some(), generation), (true, 2), "{id}");
        assert_eq!((recovery.saved_unix_ms, recovery.at_unix_ms), (saved_ms, 30_000), "{id}");
    }
    assert_eq!(harness.get("child").head, harness.get("saved").head);
    assert_eq!(harness.answer(&create), Some(Err(Code::WorkerUnreachable)));
    assert!(Code::WorkerUnreachable.retryable());
}

#[test]
fn a_loss_in_an_older_log_is_replayed_as_it_happened() {
    let mut harness = Harness::at_format(3);
    harness.running("a", Lifetime::default());
    harness.apply(Command::DeclareLost(LEFT.into())).unwrap();
    assert_eq!(harness.state("a"), State::Deleted);
}

#[test]
fn an_eviction_keeps_the_expiry_the_quota_and_the_pause_and_is_never_given_up() {
    let mut harness = Harness::new();
    harness.running("a", Lifetime { ttl_s: Some(9000), retain_s: Some(1), ..Lifetime::default() });
    harness.apply(Command::Pause("a".into())).unwrap();
    harness.succeed("a");
    let (before, usage) = (harness.get("a"), harness.ledger.usage_of(TENANT));
    assert!(before.expires_ms.is_some());
    assert_eq!(usage, Usage { sandboxes: 1, vcpus: 1, memory_mib: 512, snapshots: 0 });
    harness.evict("a").unwrap();
    harness.succeed("a");
    for _ in 0..20 {
        harness.advance(200);
        assert_eq!(
            (harness.state("a"), harness.ledger.usage_of(TENANT)),
            (State::Suspended, usage)
        );
        harness.wake("a", RIGHT).unwrap();
        harness.fail("a", Code::StoreUnavailable);
    }
    harness.set_admin_state(LEFT, AdminState::Cordoned).unwrap();
    harness.wake("a", LEFT).unwrap();
    harness.succeed("a");
    let after = harness.get("a");
    assert_eq!((after.state(), after.generation), (State::Paused, 1));
    assert_eq!(after.expires_ms, before.expires_ms);
}

#[test]
fn a_resume_or_a_rollback_that_finds_no_capacity_starts_no_retention() {
    let mut harness = Harness::new();
    for id in ["resumed", "rolled-back"] {
        harness.running(id, Lifetime { retain_s: Some(1), ..Lifetime::default() });
    }
    harness.evict("resumed").unwrap();
    harness.succeed("resumed");
    harness.resume("resumed", None).unwrap();
    harness.rollback("rolled-back", &harness.get("resumed").parent.unwrap()).unwrap();
    for id in ["resumed", "rolled-back"] {
        harness.fail(id, Code::NoCapacity);
        harness.advance(60);
        assert!(harness.get(id).reschedule.is_some(), "{id}");
    }
}
