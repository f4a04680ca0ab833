use coppice_proto::cluster::Empty;

use super::*;

impl Harness {
    fn checkpointed(id: &str) -> Self {
        let mut harness = Self { tracks_changes: true, ..Self::new() };
        harness.running(id, Lifetime { checkpoint_s: Some(300), ..Lifetime::default() });
        harness
    }

    /// Lets time pass, and says whether a checkpoint began.
    fn checkpoints_after(&mut self, id: &str, seconds: u64) -> bool {
        self.advance(seconds);
        self.get(id).operation().is_some()
    }
}

#[test]
fn a_sandbox_is_checkpointed_only_when_its_worker_says_that_it_has_changed() {
    let mut harness = Harness::checkpointed("a");
    assert!(!harness.checkpoints_after("a", 3600));
    harness.apply(Command::Pause("a".into())).unwrap();
    harness.succeed("a");
    harness.report("a", Payload::CheckpointDue(Empty {})).unwrap();
    assert!(harness.checkpoints_after("a", 0), "a paused sandbox has work to lose too");
    harness.succeed("a");
    assert_eq!(harness.state("a"), State::Paused);
    assert!(!harness.checkpoints_after("a", 3600));
}

#[test]
fn checkpoints_that_keep_failing_show_in_the_record_and_make_an_event_each_way() {
    let mut harness = Harness::checkpointed("a");
    let (mut follower, replayed) =
        (Ledger::load(harness.ledger.dump()).unwrap(), harness.log.len());
    harness.report("a", Payload::CheckpointDue(Empty {})).unwrap();
    let mut shown = Vec::new();
    for _ in 0..4 {
        assert!(harness.checkpoints_after("a", 300));
        harness.fail("a", Code::StoreUnavailable);
        shown.push(harness.ledger.failing_checkpoints());
    }
    assert_eq!(shown, [0, 0, 1, 1]);
    let view = harness.ledger.route(&harness.get("a")).sandbox.unwrap();
    assert_eq!(view.checkpoint_error.unwrap().code, "store_unavailable");

    assert!(harness.checkpoints_after("a", 300));
    harness.succeed("a");
    assert_eq!(
        (harness.ledger.failing_checkpoints(), harness.get("a").checkpoint_error()),
        (0, None)
    );
    let events =
        harness.log.drain(replayed..).map(|entry| follower.apply(entry).1.transitions.len());
    assert_eq!(events.sum::<usize>(), 2);
}

#[test]
fn a_suspend_that_keeps_failing_in_place_of_a_checkpoint_shows_too() {
    let mut harness = Harness { tracks_changes: true, ..Harness::new() };
    let (checkpoint_s, ttl_s) = (Some(300), Some(10));
    harness.running(
        "a",
        Lifetime { checkpoint_s, ttl_s, suspend_on_ttl: true, ..Lifetime::default() },
    );
    harness.advance(10);
    harness.report("a", Payload::CheckpointDue(Empty {})).unwrap();
    for _ in 0..3 {
        assert_eq!(harness.state("a"), State::Suspending);
        harness.fail("a", Code::StoreUnavailable);
        harness.advance(300);
    }
    assert_eq!(harness.ledger.failing_checkpoints(), 1);
}

#[test]
fn a_checkpoint_is_dated_by_its_start_and_not_by_the_end_of_its_upload() {
    let mut harness = Harness::checkpointed("a");
    harness.report("a", Payload::CheckpointDue(Empty {})).unwrap();
    assert!(harness.checkpoints_after("a", 10));
    harness.advance(60);
    harness.succeed("a");
    let worker = harness.get("a").worker().unwrap().to_owned();
    harness.apply(Command::DeclareLost(worker)).unwrap();
    let Sandbox { last_checkpoint_ms, last_recovery, .. } = harness.get("a");
    assert_eq!((last_checkpoint_ms, last_recovery.unwrap().saved_unix_ms), (Some(10_000), 10_000));
}

#[test]
fn the_upgrade_gives_checkpoints_to_older_sandboxes_and_spreads_the_first_ones() {
    let mut harness = Harness::at_format(3);
    for id in ["a", "b", "c"] {
        harness.running(id, Lifetime::default());
    }
    harness.running("chosen", Lifetime { checkpoint_s: Some(9000), ..Lifetime::default() });
    harness.advance(3600);
    harness.apply(Command::EnableCheckpoints(300)).unwrap();
    assert_eq!(harness.get("chosen").settings.lifetime.checkpoint_s, Some(9000));
    let due = ["a", "b", "c"].map(|id| harness.get(id).timer().unwrap().0 - harness.now_ms);
    assert!(due[0] != due[1] && due[1] != due[2] && due.iter().all(|ms| *ms < 300_000), "{due:?}");
    assert!(harness.checkpoints_after("a", 300));
}
