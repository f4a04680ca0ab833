use coppice_proto::cluster::Empty;

use super::*;

impl Bench {
    fn checkpointed(id: &str) -> Self {
        let mut bench = Self { tracks_changes: true, ..Self::new() };
        bench.running(id, Lifetime { checkpoint_s: Some(300), ..Lifetime::default() });
        bench
    }

    /// Lets time pass, and says whether a checkpoint began.
    fn checkpoints_after(&mut self, id: &str, seconds: u64) -> bool {
        self.pass(seconds);
        self.get(id).operation().is_some()
    }
}

#[test]
fn a_sandbox_is_checkpointed_only_when_its_worker_says_that_it_has_changed() {
    let mut bench = Bench::checkpointed("a");
    assert!(!bench.checkpoints_after("a", 3600));
    bench.apply(Command::Pause("a".into())).unwrap();
    bench.succeed("a");
    bench.tell("a", News::CheckpointDue(Empty {})).unwrap();
    assert!(bench.checkpoints_after("a", 0), "a paused sandbox has work to lose too");
    bench.succeed("a");
    assert_eq!(bench.state("a"), State::Paused);
    assert!(!bench.checkpoints_after("a", 3600));
}

#[test]
fn checkpoints_that_keep_failing_show_in_the_record_and_make_an_event_each_way() {
    let mut bench = Bench::checkpointed("a");
    let (mut follower, replayed) = (Ledger::load(bench.ledger.dump()).unwrap(), bench.log.len());
    bench.tell("a", News::CheckpointDue(Empty {})).unwrap();
    let mut shown = Vec::new();
    for _ in 0..4 {
        assert!(bench.checkpoints_after("a", 300));
        bench.fail("a", Code::StoreUnavailable);
        shown.push(bench.ledger.failing_checkpoints());
    }
    assert_eq!(shown, [0, 0, 1, 1]);
    let view = bench.ledger.route(&bench.get("a")).sandbox.unwrap();
    assert_eq!(view.checkpoint_error.unwrap().code, "store_unavailable");

    assert!(bench.checkpoints_after("a", 300));
    bench.succeed("a");
    assert_eq!((bench.ledger.failing_checkpoints(), bench.get("a").checkpoint_error()), (0, None));
    let events = bench.log.drain(replayed..).map(|entry| follower.apply(entry).1.transitions.len());
    assert_eq!(events.sum::<usize>(), 2);
}

#[test]
fn the_upgrade_gives_checkpoints_to_older_sandboxes_and_spreads_the_first_ones() {
    let mut bench = Bench::at_format(3);
    for id in ["a", "b", "c"] {
        bench.running(id, Lifetime::default());
    }
    bench.running("chosen", Lifetime { checkpoint_s: Some(9000), ..Lifetime::default() });
    bench.pass(3600);
    bench.apply(Command::EnableCheckpoints(300)).unwrap();
    assert_eq!(bench.get("chosen").settings.lifetime.checkpoint_s, Some(9000));
    let due = ["a", "b", "c"].map(|id| bench.get(id).alarm().unwrap().0 - bench.now_ms);
    assert!(due[0] != due[1] && due[1] != due[2] && due.iter().all(|ms| *ms < 300_000), "{due:?}");
    assert!(bench.checkpoints_after("a", 300));
}
