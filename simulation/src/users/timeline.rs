//! What a user does with a timeline, and with a deleted sandbox's last disk.

use coppice_proto::cluster::{
    KeepSnapshotRequest, ListStepsRequest, Route, SnapshotRequest, Step, UndoRequest,
    scheduler_client::SchedulerClient, snapshot::Kind,
};

use super::{
    api::rpc,
    expectation::Bounds,
    steps::made_by,
    user::{TrackedSandbox, User, about},
};
use crate::{
    history::{CoveragePoint, cover, require},
    random::chance,
    roles::worker_starts,
};

impl User {
    /// Runs a command and undoes it at once, when its step is not yet likely to be committed.
    pub async fn undo(&mut self, it: &mut TrackedSandbox) {
        let (line, starts) = (self.next_name(), worker_starts());
        if !self.call_guest(it, Some(line.clone())).await {
            return;
        }
        let (key, request) = (self.next_name(), UndoRequest { sandbox: it.id.clone(), steps: 1 });
        let outcome = rpc!(self.api, SchedulerClient::undo, request, &*key).await;
        let Some(route) = self.log_outcome(format!("undo {line} in {}", it.id), outcome) else {
            it.expected.undo_in_doubt = true;
            return;
        };
        let present = it.expected.now.clone();
        let is_next_generation = about(&route).generation == it.expected.generation + 1;
        let undone = self.undone_step(&route).await.filter(|_| is_next_generation);
        let Some(step) = undone.clone().filter(|step| step.command == line) else {
            // A write that had no answer may have come later, and a worker that loses power may
            // forget its last steps.
            let is_explained = undone.is_none_or(|step| self.is_uncertain(&step.command))
                || worker_starts() != starts;
            require!(is_explained, Durable, "the undo of {} skipped {line}", it.id);
            it.expected.went_back(about(&route).generation, it.expected.any_earlier_state());
            it.route = route;
            return;
        };

        cover(CoveragePoint::Undone);
        let mut before = present.clone();
        before.min.remove(&line);
        before.max.remove(&line);
        it.expected.went_back(about(&route).generation, before);
        it.route = route;
        if let Some(after) = step.after.filter(|_| chance(30)) {
            self.keep(after, present.clone()).await;
        }
        if let Some(saved) = step.undo_snapshot.filter(|_| chance(30))
            && self.ensure_running(it).await
            && self.roll_back_to(it, saved, present).await
        {
            cover(CoveragePoint::UndoReversed);
        }
    }

    /// The step that an undo's answer says it began with.
    async fn undone_step(&self, route: &Route) -> Option<Step> {
        let (sandbox, undo) = (about(route).id.clone(), about(route).last_undo.clone()?);
        let request = ListStepsRequest { sandbox, ..Default::default() };
        let page = rpc!(self.api, SchedulerClient::list_steps, request).await.ok()?;
        page.items.into_iter().find(|step| step.undo_snapshot() == undo.snapshot)
    }

    async fn keep(&mut self, snapshot: String, bounds: Bounds) {
        let key = self.next_name();
        let what = format!("keep {snapshot} {key}");
        let request = KeepSnapshotRequest { snapshot, labels: made_by(&key), ..Default::default() };
        let outcome = rpc!(self.api, SchedulerClient::keep_snapshot, request, &*key).await;
        if let Some(kept) = self.log_outcome(what, outcome) {
            cover(CoveragePoint::StepKept);
            self.made.insert(key, vec![kept.id.clone()]);
            self.snapshots.push((kept, bounds));
        }
    }

    /// Deletes a sandbox, and starts another from its last disk if `history_s` keeps that.
    pub async fn delete_and_revive(&mut self, mut it: TrackedSandbox) {
        it.route = self.delete(&it).await;
        let deleted = about(&it.route);
        if deleted.history_until_unix_ms.is_none() || !it.is_as_seen() {
            return;
        }
        let request = SnapshotRequest { snapshot: deleted.parent_snapshot().into() };
        let found = rpc!(self.api, SchedulerClient::get_snapshot, request).await;
        // The disk may not be saved yet, or a clock may have jumped past the history's end.
        if let Some(last) = found.ok().filter(|it| it.kind() == Kind::Suspend && it.class.is_none())
        {
            cover(CoveragePoint::LastDiskKept);
            let bounds = Bounds { min: it.expected.durable, max: it.expected.now.max };
            self.create(Some((last, bounds))).await;
        }
    }
}
