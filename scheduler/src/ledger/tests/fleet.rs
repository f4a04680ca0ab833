use super::*;
use crate::stored::{Pool, Update};

const LEFT: &str = WORKERS[0];
const RIGHT: &str = WORKERS[1];

fn failover(failover: bool) -> Lifetime {
    Lifetime { failover, ..Lifetime::default() }
}

impl Bench {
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
fn only_an_operation_begun_since_failover_was_last_switched_on_vouches_for_it() {
    let mut bench = Bench::new();
    bench.running("a", failover(true));
    assert!(bench.fails_over("a"));
    bench.snapshot("a", None).unwrap();
    bench.switch_failover("a", false);
    bench.switch_failover("a", true);
    bench.succeed("a");
    assert!(!bench.fails_over("a"));
    bench.pass(0);
    bench.succeed("a");
    assert!(bench.fails_over("a"));
    assert_eq!(bench.apply(Command::DeclareLost(LEFT.into())), Err(Refusal::Outdated));
    bench.kill("a");
    assert!(!bench.fails_over("a"), "its disk is newer than its checkpoint");
}

#[test]
fn a_move_whose_room_was_taken_leaves_the_sandbox_running() {
    let mut bench = Bench::new();
    bench.running("a", failover(false));
    bench.set_duty(LEFT, Duty::Draining).unwrap();
    let call = bench.evacuate("a", LEFT, Some(RIGHT));
    bench.set_duty(RIGHT, Duty::Cordoned).unwrap();
    bench.succeed("a");
    assert_eq!(bench.answer(&call), Some(Err(Code::NoCapacity)));
    let sandbox = bench.get("a");
    assert_eq!((sandbox.state(), sandbox.worker(), sandbox.epoch), (State::Running, Some(LEFT), 1));
}

#[test]
fn a_sandbox_that_starts_nowhere_is_left_suspended_in_the_end() {
    let mut bench = Bench::new();
    bench.running("a", Lifetime { retain_s: Some(1), ..failover(true) });
    bench.apply(Command::FailOver(LEFT.into())).unwrap();
    bench.pass(60);
    let mut waits = Vec::new();
    while let Some(owed) = bench.get("a").owed {
        waits.push(owed.retry_ms.saturating_sub(bench.now_ms));
        bench.wake("a", RIGHT).unwrap();
        bench.fail("a", Code::StartFailed);
    }
    assert_eq!(waits, [0, 0, 500, 1500, 3500, 7500, 15_500, 31_500]);
    assert_eq!((bench.state("a"), bench.get("a").generation), (State::Suspended, 2));
    assert_eq!(bench.ledger.usage_of(TENANT).vcpus, 0);
}

#[test]
fn a_pools_machine_outlasts_any_number_of_others() {
    let mut bench = Bench::new();
    bench
        .apply(Command::SetPool(Pool {
            template: "base".into(),
            size: SIZE,
            target: 1,
            tenant: None,
        }))
        .unwrap();
    for vcpus in 2..40 {
        bench.pass(60);
        bench.warm(Size { vcpus, ..SIZE });
    }
    assert!(bench.ledger.warm.contains(&flavor(SIZE).key()));
}

#[test]
fn old_events_give_way_to_new_ones() {
    let (mut bench, feed) = (Bench::new(), crate::feed::Feed::default());
    let env = [("A".to_owned(), "x".repeat(1 << 20))].into();
    let settings = Settings { env, ..Settings::default() };
    let mut follower = Ledger::load(bench.ledger.dump()).unwrap();
    bench.log.clear();
    let mut marks = Vec::new();
    for id in (0..20).map(|n| format!("s{n}")) {
        marks.push(crate::feed::Mark::after(follower.header.revision));
        bench.create(&id, settings.clone()).unwrap();
        bench.delete(&id).unwrap();
        bench.log.drain(..).for_each(|entry| feed.publish(follower.apply(entry).1));
    }
    let kept = |mark| feed.events_after(mark, &follower, TENANT).map(|(events, _)| events.len());
    assert_eq!(kept(marks[0]).unwrap_err().code, Code::HistoryChanged);
    assert_eq!(kept(marks[10]), Ok(20));
}

#[test]
fn a_lost_worker_costs_a_sandbox_only_what_it_did_since_it_was_last_saved() {
    let mut bench = Bench::new();
    bench.running("saved", Lifetime::default());
    bench.pass(10);
    bench.snapshot("saved", None).unwrap();
    bench.succeed("saved");
    let snapshot = bench.get("saved").parent.unwrap();
    bench.pass(10);
    bench.create_on("child", LEFT, Settings::default(), Source::Snapshot(snapshot)).unwrap();
    bench.succeed("child");
    bench.running("fresh", Lifetime::default());
    let create = bench.create("starting", Settings::default());
    bench.pass(10);
    bench.apply(Command::DeclareLost(LEFT.into())).unwrap();

    for (id, saved_ms) in [("saved", 10_000), ("child", 20_000), ("fresh", 20_000)] {
        let Sandbox { owed, generation, last_recovery, .. } = bench.get(id);
        let recovery = last_recovery.unwrap();
        assert_eq!((owed.is_some(), generation), (true, 2), "{id}");
        assert_eq!((recovery.saved_unix_ms, recovery.at_unix_ms), (saved_ms, 30_000), "{id}");
    }
    assert_eq!(bench.get("child").head, bench.get("saved").head);
    assert_eq!(bench.answer(&create), Some(Err(Code::WorkerUnreachable)));
    assert!(Code::WorkerUnreachable.retryable());
}

#[test]
fn a_loss_in_an_older_log_is_replayed_as_it_happened() {
    let mut bench = Bench::at_format(3);
    bench.running("a", Lifetime::default());
    bench.apply(Command::DeclareLost(LEFT.into())).unwrap();
    assert_eq!(bench.state("a"), State::Deleted);
}

#[test]
fn an_eviction_keeps_the_expiry_the_quota_and_the_pause_and_is_never_given_up() {
    let mut bench = Bench::new();
    bench.running("a", Lifetime { ttl_s: Some(9000), retain_s: Some(1), ..Lifetime::default() });
    bench.apply(Command::Pause("a".into())).unwrap();
    bench.succeed("a");
    let (before, usage) = (bench.get("a"), bench.ledger.usage_of(TENANT));
    bench.evict("a").unwrap();
    bench.succeed("a");
    for _ in 0..20 {
        bench.pass(200);
        assert_eq!((bench.state("a"), bench.ledger.usage_of(TENANT)), (State::Suspended, usage));
        bench.wake("a", RIGHT).unwrap();
        bench.fail("a", Code::StoreUnavailable);
    }
    bench.set_duty(LEFT, Duty::Cordoned).unwrap();
    bench.wake("a", LEFT).unwrap();
    bench.succeed("a");
    let after = bench.get("a");
    assert_eq!((after.state(), after.generation), (State::Paused, 1));
    assert_eq!(after.expires_ms, before.expires_ms);
}

#[test]
fn a_resume_or_a_rollback_that_finds_no_room_starts_no_retention() {
    let mut bench = Bench::new();
    for id in ["resumed", "rolled-back"] {
        bench.running(id, Lifetime { retain_s: Some(1), ..Lifetime::default() });
    }
    bench.evict("resumed").unwrap();
    bench.succeed("resumed");
    bench.resume("resumed", None).unwrap();
    bench.rollback("rolled-back", &bench.get("resumed").parent.unwrap()).unwrap();
    for id in ["resumed", "rolled-back"] {
        bench.fail(id, Code::NoCapacity);
        bench.pass(60);
        assert!(bench.get(id).owed.is_some(), "{id}");
    }
}
