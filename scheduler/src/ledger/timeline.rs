//! A sandbox's timeline: its steps, which of them are undone, and their expiry.
//!
//! Each step points to the one that was the latest when it began, so the steps form a tree. The
//! sandbox points to one of them, and so does each of its snapshots. A step is *undone* unless it is
//! on the path from the sandbox's step to the root. An undo, a rollback and a failover all just move
//! that pointer.
//!
//! ```text
//! 1 ◄─ 2 ◄─ 3 ◄─ 4      undone by an undo of two steps
//!      ▲
//!      └─── 5 ◄─ 6 ◄─ the sandbox
//! ```
//!
//! A step holds no images. It names snapshots, which live while any step names them, so collection,
//! backups and verification treat them as they do every other snapshot. A batch is committed only
//! on the head that it was built on and under the placement's open upload, so a late or repeated
//! one changes nothing.

use coppice_proto::{
    Code, Result,
    cluster::{
        self, StepBatch, StepSnapshot, TimelineState, sandbox_report::Finished, snapshot::Kind,
    },
};

use super::{Index, Ledger, Row, Transaction};
use crate::stored::{Sandbox, SnapshotOptions, Step};

/// The most unfinished steps that an assignment lists.
const MAX_RUNNING_STEPS: usize = 64;

impl Ledger {
    /// A sandbox's steps, newest first.
    pub(super) fn latest_steps<'a>(&'a self, sandbox: &'a str) -> impl Iterator<Item = Step> {
        self.steps.find_down_from(Index::Timeline(sandbox), u64::MAX)
    }

    /// What a worker needs to go on with a placed sandbox's timeline.
    pub fn timeline_state(&self, sandbox: &Sandbox) -> Option<TimelineState> {
        let upload = sandbox.placement()?.step_upload.clone()?;
        let running = self.steps.find_down_from(Index::RunningSteps(&sandbox.id), u64::MAX);
        let mut running: Vec<_> = running.take(MAX_RUNNING_STEPS).map(|step| step.info).collect();
        running.reverse();
        Some(TimelineState {
            upload,
            last_number: sandbox.last_step_number(),
            running,
            stopped: sandbox.settings.lifetime.timeline.is_none(),
        })
    }

    fn step(&self, sandbox: &Sandbox, number: u64) -> Option<Step> {
        self.steps.get(&step_key(&sandbox.id, number))
    }

    /// The latest step that had begun when the first of a batch's `remaining` snapshots was taken.
    fn step_at(&self, sandbox: &Sandbox, remaining: &[StepSnapshot]) -> Option<u64> {
        let began_later = |step: &Step| match &step.info.before {
            Some(before) => remaining.iter().any(|snapshot| snapshot.id == *before),
            None => remaining.first().is_some_and(|it| step.info.started_unix_ms > it.at_unix_ms),
        };
        let mut number = sandbox.step;
        while let Some(later) = number.and_then(|it| self.step(sandbox, it)).filter(began_later) {
            number = later.parent;
        }
        number
    }
}

impl Sandbox {
    /// Whether this is the batch that the placement waits for.
    pub(super) fn expects(&self, batch: &StepBatch) -> bool {
        let upload = self.placement().and_then(|placement| placement.step_upload.as_ref());
        upload == Some(&batch.upload) && batch.base.as_ref() == Some(&self.head)
    }

    /// Whether steps may have moved the head since the capture that `finished` reports.
    pub(super) fn is_past(&self, finished: &Finished) -> bool {
        let has_steps = self.placement().is_some_and(|it| !it.step_upload().is_empty());
        has_steps && finished.captured.is_some() && finished.base.as_ref() != Some(&self.head)
    }
}

impl Transaction<'_> {
    pub(super) fn commit_steps(&mut self, mut sandbox: Sandbox, batch: StepBatch) -> Result<()> {
        let StepBatch { base, next_upload, snapshots, steps, .. } = batch;
        if let Some(taken) = snapshots.iter().find(|it| self.ledger.snapshots.contains(&it.id)) {
            return Err(Code::InvalidRequest.because(format!("snapshot {} exists", taken.id)));
        }
        // The steps go first, since a snapshot that none names is pruned once it is not the head.
        for step in steps {
            self.merge_step(&mut sandbox, step, &snapshots);
        }
        let positions: Vec<_> = (0..snapshots.len())
            .map(|at| self.ledger.step_at(&sandbox, &snapshots[at..]))
            .collect();
        let saved_ms = snapshots.last().map(|last| last.at_unix_ms.min(self.now_ms));
        let latest = sandbox.step;
        for (StepSnapshot { id, captured, .. }, step) in snapshots.into_iter().zip(positions) {
            sandbox.step = step;
            let (options, captured) = (SnapshotOptions::default(), captured.unwrap_or_default());
            self.record_snapshot(&mut sandbox, id, Kind::Step, options, captured);
        }
        sandbox.step = latest;
        sandbox.last_checkpoint_ms = sandbox.last_checkpoint_ms.max(saved_ms);
        if let Some(placement) = sandbox.placement_mut() {
            placement.step_upload = Some(next_upload);
            if let Some(saved_ms) = saved_ms {
                placement.saved_ms = placement.saved_ms.max(saved_ms);
                // The VM's disk has read from none of the batch's snapshots yet.
                placement.previous_head = base;
            }
        }
        self.save(&mut sandbox);
        self.expire_steps(&sandbox);
        Ok(())
    }

    /// Adds a step, or fills in what a known one lacks. A step that has expired is ignored.
    fn merge_step(&mut self, sandbox: &mut Sandbox, new: cluster::Step, batch: &[StepSnapshot]) {
        let is_own = |id: &String| {
            batch.iter().any(|snapshot| snapshot.id == *id)
                || self.ledger.snapshots.get(id).is_some_and(|it| it.info.sandbox == sandbox.id)
        };
        let (before, after) = (new.before.clone().filter(is_own), new.after.clone().filter(is_own));
        if new.number > sandbox.last_step_number() {
            sandbox.last_step_number = Some(new.number);
            let parent = sandbox.step.replace(new.number);
            let info = cluster::Step { before, after, undone: false, undo_snapshot: None, ..new };
            self.put_step(&Step::new(sandbox, info, parent));
        } else if let Some(mut known) = self.ledger.step(sandbox, new.number) {
            let info = &mut known.info;
            info.end = info.end.take().or(new.end);
            info.before = info.before.take().or(before);
            info.after = info.after.take().or(after);
            self.put_step(&known);
        }
    }

    /// Makes `step` the sandbox's latest, and marks as undone the steps that do not lead to it.
    pub(super) fn move_to_step(&mut self, sandbox: &mut Sandbox, step: Option<u64>) {
        (sandbox.step, sandbox.head_step) = (step, step);
        let (steps, mut next) = (Vec::from_iter(self.ledger.latest_steps(&sandbox.id)), step);
        for mut step in steps {
            let undone = next != Some(step.info.number);
            if !undone {
                next = step.parent;
            }
            if step.info.undone != undone {
                step.info.undone = undone;
                self.put_step(&step);
            }
        }
    }

    /// Reconciles a reclaimed sandbox with the backup's steps. Those that were made after the backup
    /// are not on record, and one unsaved step stands for them, so that no undo skips them unasked.
    pub(super) fn reclaim_steps(&mut self, sandbox: &mut Sandbox, known: &Sandbox) {
        let (step, head_step) = (sandbox.step, sandbox.head_step);
        if let Some(number) = step.filter(|number| *number > known.last_step_number()) {
            let info = cluster::Step {
                number,
                text: "(the steps since the restored backup)".into(),
                started_unix_ms: self.now_ms,
                end: Some(lost(self.now_ms)),
                ..Default::default()
            };
            self.put_step(&Step::new(sandbox, info, known.step));
        }
        self.move_to_step(sandbox, step);
        if head_step <= known.last_step_number {
            sandbox.head_step = head_step;
        }
    }

    /// Drops the oldest steps that a sandbox no longer keeps. Save the sandbox first.
    pub(super) fn expire_steps(&mut self, sandbox: &Sandbox) {
        let limit = sandbox.settings.lifetime.timeline.filter(|_| sandbox.has_data());
        let timeline = || self.ledger.steps.keys_from(Index::Timeline(&sandbox.id), 0);
        let excess = timeline().count().saturating_sub(limit.unwrap_or(0) as usize);
        let expired: Vec<_> = timeline().take(excess).map(|(_, key)| key.to_owned()).collect();
        for key in expired {
            let step = self.ledger.steps.remove(&key).unwrap_or_default();
            step.snapshots().for_each(|snapshot| self.prune(snapshot));
        }
    }

    /// Makes every step forget a snapshot that has been deleted.
    pub(super) fn unlink_steps(&mut self, snapshot: &str) {
        let steps: Vec<_> = self.ledger.steps.find(Index::Children(snapshot)).collect();
        for mut step in steps {
            let cluster::Step { before, after, undo_snapshot, .. } = &mut step.info;
            for link in [before, after, undo_snapshot] {
                link.take_if(|id| id == snapshot);
            }
            step.earlier_undo_snapshots.retain(|id| id != snapshot);
            self.ledger.steps.put(&step);
        }
    }

    /// Writes a step, and prunes any snapshot that it no longer names.
    pub(super) fn put_step(&mut self, step: &Step) {
        let old = self.ledger.steps.put(step).unwrap_or_default();
        old.snapshots().for_each(|snapshot| self.prune(snapshot));
    }
}

impl Step {
    fn new(sandbox: &Sandbox, info: cluster::Step, parent: Option<u64>) -> Self {
        Self { sandbox: sandbox.id.clone(), info, parent, earlier_undo_snapshots: Vec::new() }
    }

    /// What a client sees. A command that can no longer end is shown as lost, but not stored so,
    /// since a rollback may bring an undone one back to life.
    pub fn view(self, sandbox: &Sandbox) -> cluster::Step {
        let is_gone = self.info.undone || (sandbox.keeps_history() && sandbox.is_saved());
        let end = self.info.end.clone().or(is_gone.then(|| lost(self.info.started_unix_ms)));
        cluster::Step { end, ..self.info }
    }

    /// The snapshots that it keeps alive.
    pub(super) fn snapshots(&self) -> impl Iterator<Item = &str> {
        let cluster::Step { before, after, undo_snapshot, .. } = &self.info;
        let links = [before, after, undo_snapshot].into_iter().flatten();
        links.chain(&self.earlier_undo_snapshots).map(String::as_str)
    }
}

impl Row for Step {
    fn key(&self) -> String {
        step_key(&self.sandbox, self.info.number)
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        let is_running = self.info.end.is_none() && !self.info.undone;
        let mut listed = vec![Index::Timeline(&self.sandbox)];
        listed.extend(is_running.then_some(Index::RunningSteps(&self.sandbox)));
        listed.extend(self.snapshots().map(Index::Children));
        listed.into_iter().map(|index| (index, self.info.number)).collect()
    }
}

fn lost(at_unix_ms: u64) -> cluster::StepEnd {
    cluster::StepEnd { at_unix_ms, reason: "lost".into(), code: None, signal: None }
}

fn step_key(sandbox: &str, number: u64) -> String {
    format!("{sandbox}\0{number}")
}
