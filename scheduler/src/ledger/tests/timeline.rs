//! Steps, undo, and what a delete keeps.

use coppice_proto::cluster::{self, StepBatch, StepEnd, StepSnapshot, snapshot::Kind};

use super::*;
use crate::stored::{
    BranchSnapshot, Checkpoint, KeepSnapshot, OutboundPolicy, PlacementRecord, SetNetwork, Undo,
    UndoOptions, Update,
};

/// What a test has a worker report of a command.
#[derive(Clone, Copy)]
pub enum Saved {
    Both,
    /// It is still running.
    Before,
    Neither,
}

impl Harness {
    fn with_timeline(steps: u32, history_s: Option<u32>) -> Self {
        let mut harness = Self::new();
        harness.running("a", Lifetime { timeline: Some(steps), history_s, ..Lifetime::default() });
        harness
    }

    /// An empty batch, which the sandbox's placement expects.
    fn batch(&mut self, id: &str) -> StepBatch {
        let sandbox = self.get(id);
        let upload = self.ledger.timeline_state(&sandbox).unwrap().upload;
        let (base, next_upload) = (Some(sandbox.head), self.id("up"));
        StepBatch { base, upload, next_upload, ..StepBatch::default() }
    }

    /// The batch of one more command. Its snapshots' disks are named for its upload.
    fn command_batch(&mut self, id: &str, saved: Saved) -> StepBatch {
        let mut batch = self.batch(id);
        if batch.upload.is_empty() {
            self.report(id, Payload::Steps(batch)).unwrap();
            batch = self.batch(id);
        }
        let number = self.get(id).last_step_number() + 1;
        let mut capture = |moment: &str| {
            let (id, tag) = (self.id("sn"), format!("{}/{moment} {number}", batch.upload));
            let (history, disk_synced) = (format!("{tag}, history").into(), true);
            let captured = Some(Captured {
                images: Some(images(&tag)),
                history,
                disk_synced,
                ..Default::default()
            });
            batch.snapshots.push(StepSnapshot { id: id.clone(), captured, at_unix_ms: 0 });
            Some(id)
        };
        let (before, after, end) = match saved {
            Saved::Both => (capture("before"), capture("after"), Some(StepEnd::default())),
            Saved::Before => (capture("before"), None, None),
            Saved::Neither => (None, None, Some(StepEnd::default())),
        };
        batch.steps.push(cluster::Step { number, before, after, end, ..Default::default() });
        batch
    }

    pub fn command(&mut self, id: &str, saved: Saved) {
        let batch = self.command_batch(id, saved);
        self.report(id, Payload::Steps(batch)).unwrap();
    }

    fn commands(&mut self, count: usize) {
        (0..count).for_each(|_| self.command("a", Saved::Both));
    }

    pub fn undo(&mut self, id: &str, steps: u32) -> ApplyResult {
        let options = UndoOptions { steps, worker: Some(WORKERS[1].into()) };
        let capture_ids = self.capture_ids();
        self.apply(Command::Undo(Undo { sandbox: id.into(), capture_ids, options }))
    }

    /// Lets the worker finish all that an undo of `a` needs.
    fn undo_fully(&mut self, steps: u32) -> Result<Answer, Code> {
        let call = self.undo("a", steps);
        self.settle();
        self.answer(&call).unwrap()
    }

    fn settle(&mut self) {
        while self.get("a").operation().is_some() {
            self.succeed("a");
        }
    }

    pub fn keep(&mut self, source: &str, name: Option<String>) -> ApplyResult {
        let (id, options) = (self.id("sn"), SnapshotOptions { name, ..Default::default() });
        self.apply(Command::KeepSnapshot(KeepSnapshot { source: source.into(), id, options }))
    }

    pub fn checkpoint(&mut self, id: &str) -> ApplyResult {
        let capture_ids = self.capture_ids();
        self.apply(Command::Checkpoint(Checkpoint { sandbox: id.into(), capture_ids }))
    }

    fn change_lifetime(&mut self, change: impl FnOnce(&mut Lifetime)) {
        let Sandbox { id: sandbox, version, mut settings, .. } = self.get("a");
        change(&mut settings.lifetime);
        let update = Update { sandbox, version, settings, restart_ttl: false };
        self.apply(Command::Update(update)).unwrap();
    }

    fn steps(&self) -> Vec<cluster::Step> {
        self.ledger.steps.find(Index::Timeline("a")).map(|step| step.info).collect()
    }

    /// The timeline of `a`, with undone steps in brackets.
    fn timeline(&self) -> String {
        let show = |cluster::Step { number, undone, .. }| match undone {
            true => format!("[{number}]"),
            false => number.to_string(),
        };
        Vec::from_iter(self.steps().into_iter().map(show)).join(" ")
    }

    /// The moment that a sandbox's head holds, such as `before 2`.
    fn moment(&self, id: &str) -> String {
        let disk = String::from_utf8(self.get(id).head.disk.into()).unwrap();
        disk.rsplit('/').next().unwrap().into()
    }

    fn is_root(&self, disk: &Bytes) -> bool {
        self.ledger.roots(Holders::First)().images.iter().any(|(_, it)| it.disk == disk)
    }
}

#[test]
fn an_undo_takes_back_the_steps_that_are_committed_while_it_saves_the_present() {
    let mut harness = Harness::with_timeline(10, None);
    harness.commands(1);
    let call = harness.undo("a", 1);
    assert_eq!(harness.state("a"), State::Suspending);
    harness.commands(1);
    harness.settle();
    assert!(harness.answer(&call).unwrap().is_ok());
    let sandbox = harness.get("a");
    assert_eq!((sandbox.state(), sandbox.generation), (State::Running, 2));
    assert_eq!(sandbox.worker(), Some(WORKERS[0]), "it stays where its chunks are cached");
    assert_eq!((harness.timeline(), harness.moment("a")), ("1 [2]".into(), "before 2".into()));
    assert!(sandbox.history.unwrap().ends_with(b"after 2, history"), "history never goes back");
}

#[test]
fn undos_go_further_back_and_a_rollback_reverses_them() {
    let mut harness = Harness::with_timeline(10, None);
    harness.commands(4);
    harness.undo_fully(2).unwrap();
    let first = harness.get("a").last_undo.unwrap().snapshot;
    assert_eq!(harness.steps()[3].undo_snapshot(), first);
    harness.commands(1);
    assert_eq!(harness.timeline(), "1 2 [3] [4] 5");
    harness.undo_fully(2).unwrap();
    assert_eq!((&*harness.timeline(), &*harness.moment("a")), ("1 [2] [3] [4] [5]", "before 2"));

    let steps = harness.steps();
    for (snapshot, timeline) in [
        (&*first, "1 2 3 4 [5]"),
        (steps[4].after(), "1 2 [3] [4] 5"),
        (steps[3].before(), "1 2 3 [4] [5]"),
    ] {
        harness.rollback("a", snapshot).unwrap();
        harness.settle();
        assert_eq!(harness.timeline(), timeline);
    }
    harness.undo_fully(1).unwrap();
    assert_eq!(harness.moment("a"), "before 3");
}

#[test]
fn an_undo_works_in_every_settled_state_and_once_for_a_key() {
    let prepare: [fn(&mut Harness); 4] = [
        |_| {},
        |it| _ = it.apply(Command::Pause("a".into())),
        |it| _ = it.suspend("a"),
        |it| it.kill("a"),
    ];
    for prepare in prepare {
        let mut harness = Harness::with_timeline(10, None);
        harness.commands(2);
        prepare(&mut harness);
        harness.settle();
        let first = harness.keyed("k", "d").undo_fully(1);
        assert_eq!(harness.keyed("k", "d").undo_fully(1), first);
        assert_eq!((harness.state("a"), &*harness.timeline()), (State::Running, "1 [2]"));
        assert!(harness.get("a").head.machine.is_some());
    }
}

#[test]
fn an_undo_whose_start_fails_has_still_happened_once() {
    let mut harness = Harness::with_timeline(10, None);
    harness.commands(2);
    let call = harness.keyed("k", "d").undo("a", 1);
    harness.succeed("a");
    harness.fail("a", Code::StartFailed);
    let answer = harness.answer(&call).unwrap().unwrap();
    assert_eq!(answer.routes[0].sandbox.as_ref().unwrap().state(), State::Suspended);
    assert_eq!(harness.keyed("k", "d").undo_fully(1), Ok(answer));
    assert!(harness.get("a").reschedule.is_some());
    assert_eq!(harness.timeline(), "1 [2]");
}

#[test]
fn a_refused_undo_leaves_the_sandbox_running() {
    let mut harness = Harness::with_timeline(10, None);
    harness.commands(1);
    harness.command("a", Saved::Neither);
    let epoch = harness.get("a").epoch;
    for (steps, code) in [(1, Code::StepUnsaved), (3, Code::Conflict)] {
        assert_eq!(harness.undo_fully(steps), Err(code));
        let sandbox = harness.get("a");
        assert_eq!(
            (sandbox.state(), sandbox.epoch, sandbox.generation),
            (State::Running, epoch, 1)
        );
    }
    let refusal = harness.ledger.undo_target(&harness.get("a"), 1).err().unwrap();
    assert!(refusal.message.starts_with("step 2 of sandbox a"), "{refusal}");
    harness.undo_fully(2).unwrap();
    assert_eq!(harness.moment("a"), "before 1");
}

#[test]
fn an_undo_of_commands_that_share_a_snapshot_undoes_both() {
    let mut harness = Harness::with_timeline(10, None);
    let mut batch = harness.command_batch("a", Saved::Before);
    batch.steps.push(cluster::Step { number: 2, ..batch.steps[0].clone() });
    harness.report("a", Payload::Steps(batch)).unwrap();
    assert_eq!(harness.ledger.timeline_state(&harness.get("a")).unwrap().running.len(), 2);
    harness.undo_fully(1).unwrap();
    assert_eq!(harness.timeline(), "[1] [2]");
    assert_eq!(harness.ledger.timeline_state(&harness.get("a")).unwrap().running, []);
    let shown = harness.ledger.latest_steps("a").next().unwrap().view(&harness.get("a"));
    assert_eq!(shown.end.unwrap().reason, "lost");
}

#[test]
fn a_late_or_repeated_report_never_takes_the_head_back() {
    let mut harness = Harness::with_timeline(10, None);
    harness.commands(1);
    let batch = harness.command_batch("a", Saved::Both);
    harness.report("a", Payload::Steps(batch.clone())).unwrap();
    assert_eq!(harness.get("a").placement().unwrap().previous_head, batch.base);
    let (before, expected) = (harness.ledger.dump(), harness.batch("a"));
    for late in [
        StepBatch { base: expected.base.clone(), ..batch.clone() },
        StepBatch { upload: expected.upload, ..batch.clone() },
    ] {
        harness.report("a", Payload::Steps(late)).unwrap();
    }
    assert_eq!(harness.ledger.dump()[1..], before[1..]);

    let call = harness.snapshot("a", None);
    let operation = harness.get("a").operation().unwrap().id;
    let captured = Some(Captured { images: Some(images("late")), ..Captured::default() });
    let finished = Finished { operation, captured, base: batch.base, ..Finished::default() };
    harness.report("a", Payload::Finished(finished)).unwrap();
    assert_eq!(harness.answer(&call), Some(Err(Code::SnapshotFailed)));
    assert_eq!(harness.moment("a"), "after 2");
}

#[test]
fn old_steps_expire_but_not_what_was_named_or_branched() {
    let mut harness = Harness::with_timeline(2, None);
    harness.set_quota(Quota { snapshots: Some(1), ..Quota::default() });
    harness.commands(2);
    let [first, second] = harness.steps().try_into().unwrap();
    harness.keep(first.after(), Some("good".into())).unwrap();
    let over_quota = harness.keep(first.after(), None);
    assert_eq!(harness.answer(&over_quota), Some(Err(Code::QuotaExceeded)));
    let targets = vec![Target { sandbox: "b".into(), worker: WORKERS[1].into() }];
    let (snapshot, copies) = (second.before().into(), Copies { targets, ..Copies::default() });
    harness.apply(Command::BranchSnapshot(BranchSnapshot { snapshot, copies })).unwrap();
    harness.succeed("b");
    assert_eq!(harness.moment("b"), "before 2");

    harness.commands(3);
    assert_eq!((&*harness.timeline(), harness.ledger.snapshots.len()), ("4 5", 6));
    harness.change_lifetime(|it| it.timeline = Some(1));
    assert_eq!((&*harness.timeline(), harness.ledger.snapshots.len()), ("5", 4));
    harness.delete("a").unwrap();
    assert_eq!((harness.ledger.steps.len(), harness.ledger.snapshots.len()), (0, 2));
    let kept = harness.ledger.snapshot(TENANT, "good").unwrap();
    assert!(kept.info.kind() == Kind::User && kept.images.disk.ends_with(b"after 1"));
}

#[test]
fn a_deleted_step_snapshot_leaves_its_step_unsaved() {
    let mut harness = Harness::with_timeline(2, None);
    harness.commands(1);
    harness.apply(Command::DeleteSnapshot(harness.steps()[0].before().into())).unwrap();
    assert_eq!(harness.undo_fully(1), Err(Code::StepUnsaved));
}

#[test]
fn a_timeline_is_turned_on_and_off_under_a_running_vm() {
    let mut harness = Harness::new();
    harness.running("a", Lifetime::default());
    assert_eq!(harness.ledger.timeline_state(&harness.get("a")), None);
    harness.change_lifetime(|it| it.timeline = Some(5));
    harness.commands(2);
    harness.change_lifetime(|it| it.timeline = None);
    assert!(harness.ledger.timeline_state(&harness.get("a")).unwrap().stopped);
    harness.commands(1);
    assert_eq!((&*harness.timeline(), &*harness.moment("a")), ("", "after 3"));
    assert_eq!(harness.ledger.snapshots.len(), 1);
}

#[test]
fn a_lost_worker_undoes_the_steps_that_the_head_lacks() {
    let mut harness = Harness::with_timeline(10, None);
    harness.commands(1);
    harness.command("a", Saved::Before);
    harness.apply(Command::DeclareLost(WORKERS[0].into())).unwrap();
    assert_eq!((&*harness.timeline(), &*harness.moment("a")), ("1 [2]", "before 2"));
}

#[test]
fn one_unsaved_step_stands_for_those_that_a_restored_backup_lacks() {
    let mut harness = Harness::with_timeline(10, None);
    harness.commands(1);
    let backup = harness.ledger.dump();
    harness.commands(2);
    let record = PlacementRecord { sandbox: harness.get("a"), tenant: Tenant::default() };
    harness.ledger = Ledger::load(backup).unwrap();
    harness.ledger.start_incarnation(1, 0);
    harness.apply(Command::Reclaim(record)).unwrap();
    assert_eq!((&*harness.timeline(), &*harness.moment("a")), ("1 3", "after 3"));
    assert_eq!(harness.undo_fully(1), Err(Code::StepUnsaved));
    harness.undo_fully(2).unwrap();
    assert_eq!(harness.moment("a"), "before 1");
}

#[test]
fn the_base_disk_outlives_the_snapshot_that_it_came_from() {
    let mut harness = Harness::with_timeline(1, None);
    harness.commands(1);
    let source = harness.steps()[0].after().to_owned();
    harness.create_on("b", WORKERS[1], Settings::default(), Source::Snapshot(source)).unwrap();
    harness.succeed("b");
    let base = harness.get("b").head.disk;
    harness.snapshot("b", Some("later")).unwrap();
    harness.succeed("b");
    harness.suspend("b").unwrap();
    harness.succeed("b");
    harness.delete("a").unwrap();
    let automatic = harness.ledger.snapshot(TENANT, harness.get("b").parent()).unwrap();
    assert_eq!(automatic.base_disk.as_ref(), Some(&base));
    assert_eq!(harness.get("b").history, None, "history is not inherited");
    harness.delete("b").unwrap();
    assert!(harness.is_root(&base));
    harness.apply(Command::DeleteSnapshot("later".into())).unwrap();
    assert!(!harness.is_root(&base));
}

#[test]
fn reading_a_sandbox_captures_it_only_if_it_can_have_changed_and_keeps_its_rollback_point() {
    let mut harness = Harness::with_timeline(1, None);
    let captures = |harness: &mut Harness| {
        let call = harness.checkpoint("a");
        harness.settle();
        assert!(harness.answer(&call).unwrap().is_ok());
        matches!(call, Ok(Outcome::Pending(_)))
    };
    harness.suspend("a").unwrap();
    harness.settle();
    harness.resume("a", None).unwrap();
    harness.settle();
    let rollback_point = harness.get("a").parent.unwrap();
    assert_eq!([captures(&mut harness), captures(&mut harness)], [true, true]);
    harness.apply(Command::Pause("a".into())).unwrap();
    harness.settle();
    assert_eq!([captures(&mut harness), captures(&mut harness)], [true, false]);
    harness.resume("a", None).unwrap();
    harness.settle();
    harness.kill("a");
    assert_eq!([captures(&mut harness), captures(&mut harness)], [true, false]);
    assert_eq!((harness.state("a"), harness.get("a").parent()), (State::Failed, &*rollback_point));
    assert!(harness.ledger.snapshot(TENANT, &rollback_point).unwrap().images.machine.is_some());
}

#[test]
fn history_s_keeps_steps_history_and_the_last_disk_for_that_long() {
    let mut harness = Harness::with_timeline(10, Some(7200));
    harness.commands(2);
    let snapshot = harness.snapshot("a", None);
    harness.delete("a").unwrap();
    assert_eq!(harness.answer(&snapshot), Some(Err(Code::NotFound)));
    let route = harness.ledger.route(&harness.get("a"));
    let view = route.sandbox.unwrap();
    assert_eq!((view.state(), view.worker), (State::Deleted, None));
    assert_eq!(view.history_until_unix_ms, Some(7_200_000));
    assert_eq!(harness.ledger.usage_of(TENANT), Usage::default());

    harness.settle();
    harness.advance(0);
    let upload =
        harness.get("a").operation().unwrap().capture().unwrap().capture_ids.upload.clone();
    harness.succeed("a");
    harness.advance(7199);
    let Sandbox { head, history, parent, .. } = harness.get("a");
    assert_eq!(head, Images { disk: upload.into(), machine: None });
    assert_eq!(harness.ledger.snapshot(TENANT, &parent.unwrap()).unwrap().images, head);
    assert_eq!(harness.ledger.hosts[WORKERS[0]].load, Load::default());
    assert_eq!(harness.timeline(), "1 2");
    assert!(harness.is_root(history.as_ref().unwrap()));

    harness.advance(1);
    assert!(!harness.is_root(&history.unwrap()) && !harness.is_root(&head.disk));
    assert_eq!((harness.ledger.steps.len(), harness.ledger.snapshots.len()), (0, 0));
    harness.advance(0);
    assert_eq!(harness.ledger.sandboxes.len(), 0);
}

#[test]
fn the_last_saved_disk_is_kept_however_the_last_capture_ends() {
    let mishaps: [fn(&mut Harness); 4] = [
        |it| it.fail("a", Code::StoreUnavailable),
        |it| it.advance(300),
        |it| _ = it.apply(Command::DeclareLost(WORKERS[0].into())).unwrap(),
        |it| it.ledger.start_incarnation(1, 0),
    ];
    for mishap in mishaps {
        let mut harness = Harness::with_timeline(10, Some(600));
        harness.commands(1);
        harness.delete("a").unwrap();
        harness.advance(0);
        mishap(&mut harness);
        let sandbox = harness.get("a");
        assert!(sandbox.keeps_history() && sandbox.placement().is_none());
        assert!(!sandbox.disk_synced, "readers are told that it may be behind");
        assert_eq!(sandbox.reason.unwrap().code, "requested");
        assert_eq!(harness.moment("a"), "after 1");
        harness.change_lifetime(|it| it.history_s = None);
        assert!(harness.ledger.sandbox_with_history(TENANT, "a").is_err());
        assert_eq!((harness.ledger.steps.len(), harness.ledger.snapshots.len()), (0, 0));
    }
}

#[test]
fn timers_delete_with_history_too_and_a_dead_vm_still_gives_its_disk() {
    let mut harness = Harness::new();
    let lifetime = Lifetime { history_s: Some(60), retain_s: Some(1), ..Lifetime::default() };
    harness.running("a", Lifetime { ttl_s: Some(1), ..lifetime });
    harness.running("b", lifetime);
    harness.suspend("b").unwrap();
    harness.succeed("b");
    let (first, suspended) = (harness.get("a").head.disk, harness.get("b").head.disk);
    harness.advance(1);
    harness.advance(0);
    harness.kill("a");
    harness.advance(0);
    harness.succeed("a");
    let [a, b] = ["a", "b"].map(|id| harness.get(id));
    assert!(a.keeps_history() && a.head.disk != first && a.reason.unwrap().code == "ttl");
    assert!(b.keeps_history() && b.head == Images { disk: suspended, machine: None });
}

#[test]
fn a_deleted_sandbox_has_no_network_while_its_last_disk_is_saved() {
    let mut harness = Harness::with_timeline(1, Some(60));
    let outbound = OutboundPolicy { secrets: vec!["KEY".into()], ..OutboundPolicy::default() };
    harness.apply(Command::SetNetwork(SetNetwork { sandbox: "a".into(), outbound })).unwrap();
    let access = |harness: &Harness| harness.get("a").assignment().unwrap().access.unwrap();
    let before = access(&harness);
    harness.delete("a").unwrap();
    let after = access(&harness);
    assert!(
        before.network.is_some() && after.network.is_none() && after.revision > before.revision
    );
    assert_eq!((harness.get("a").secrets().count(), harness.ledger.kept_histories(TENANT)), (0, 1));
}

#[test]
fn a_step_that_is_undone_again_keeps_what_its_last_undos_saved() {
    let mut harness = Harness::with_timeline(1, None);
    harness.commands(1);
    let (after, mut saved) = (harness.steps()[0].after().to_owned(), Vec::new());
    for _ in 0..9 {
        harness.undo_fully(1).unwrap();
        saved.push(harness.get("a").last_undo.unwrap().snapshot);
        harness.rollback("a", &after).unwrap();
        harness.settle();
    }
    let kept = |harness: &Harness| {
        Vec::from_iter(saved.iter().filter(|id| harness.ledger.snapshots.contains(id)).cloned())
    };
    assert_eq!(kept(&harness), saved[1..]);
    harness.commands(1);
    assert_eq!(kept(&harness), [""; 0], "they expire with the step");
}
