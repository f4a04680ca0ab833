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
