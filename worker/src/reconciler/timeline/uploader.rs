//! Uploads and commits a timeline's captures in order, and then drops their local copies.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use coppice_proto::{
    Code, Error, UploadId,
    cluster::{Assignment, Images, State, Step, StepBatch, StepSnapshot, sandbox_report::Payload},
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use super::{
    TICK, Timeline,
    queue::{CaptureUpload, OperationUpload, UploadTask},
};
use crate::{
    error::explain,
    reconciler::{
        backend::{UploadRequest, VmSlot},
        context::Context,
        record::RecordStore,
    },
};

/// The next batch tells the scheduler of a rebase too, so a report of its own waits this long.
const REPORT_REBASE_AFTER: Duration = Duration::from_secs(1);
/// A report is repeated if no assignment shows its outcome by then, as after a backup's restore.
const REPEAT_REPORT_AFTER: Duration = Duration::from_secs(5);

pub struct Uploader<'a> {
    timeline: &'a Timeline,
    context: &'a Context,
    slot: &'a dyn VmSlot,
    assignments: watch::Receiver<Assignment>,
    record: RecordStore,
    /// The head that the VM's disk reads from, if known.
    followed: Option<Images>,
    /// The last commit's head and its capture's position, until the local copy is dropped.
    committed: Option<(Images, u64)>,
    /// The head that a rebase was last reported for, and the cluster's incarnation at the time.
    rebased: Option<(Images, u32)>,
}

impl Uploader<'_> {
    pub async fn run(timeline: &Timeline, context: &Context, slot: &dyn VmSlot) -> Infallible {
        let mut assignments = timeline.assignments.clone();
        wait_for(&mut assignments, |it| it.settled() != State::Unspecified).await;
        let mut uploader = Uploader {
            timeline,
            context,
            slot,
            assignments,
            record: RecordStore::default(),
            followed: None,
            committed: None,
            rebased: None,
        };
        tokio::select! {
            biased;
            never = uploader.retry_forever() => never,
            never = timeline.trim_journal() => never,
        }
    }

    async fn retry_forever(&mut self) -> Infallible {
        let context = self.context;
        let mut backoff = context.jitter.backoff();
        loop {
            let Err(error) = self.do_next().await else {
                backoff.reset();
                continue;
            };
            let error = explain(Code::SnapshotFailed, "saving its steps", &error);
            if backoff.should_log() {
                tracing::warn!("{error}");
            }
            self.timeline.update(|queue| queue.note_failure(error));
            backoff.wait().await;
        }
    }

    async fn do_next(&mut self) -> Result<()> {
        let assignment = self.assignments.borrow_and_update().clone();
        let head = assignment.head.clone().unwrap_or_default();
        self.follow_head(&assignment, &head).await?;

        let rebased = Some((head.clone(), assignment.incarnation));
        let (is_awaited, reporter) =
            (assignment.awaits_rebase && self.rebased != rebased, &self.context.reporter);
        let report_rebase = async {
            sleep(REPORT_REBASE_AFTER).await;
            _ = reporter.report(&assignment, Payload::Rebased(head.clone())).await;
        };
        let work = tokio::select! {
            biased;
            Ok(()) = self.assignments.changed() => return Ok(()),
            work = next_work(self.timeline) => work,
            () = report_rebase, if is_awaited => {
                self.rebased = rebased;
                return Ok(());
            }
        };
        match work {
            UploadTask::Steps { captures, steps } => {
                self.commit_steps(&assignment, captures, steps).await
            }
            UploadTask::Operation(capture, operation) => {
                self.commit_operation(&assignment, capture, operation).await
            }
        }
    }

    async fn follow_head(&mut self, assignment: &Assignment, head: &Images) -> Result<()> {
        self.record.store(&*self.context.backend, assignment).await;
        let holds = self.committed.as_ref().filter(|it| it.0 == *head).map(|it| it.1);
        if holds.is_some() || self.followed.as_ref() != Some(head) {
            self.slot.follow_head(assignment, holds).await?;
        }
        (self.followed, self.committed) = (Some(head.clone()), None);
        Ok(())
    }

    /// If the scheduler does not commit them, they stay queued for the next head.
    async fn commit_steps(
        &mut self,
        assignment: &Assignment,
        mut captures: Vec<CaptureUpload>,
        mut steps: Vec<Step>,
    ) -> Result<()> {
        let Some(state) = &assignment.timeline else {
            // The cluster was restored from a backup in which the sandbox has no timeline.
            self.timeline.update(|queue| queue.give_up(&captures, steps));
            return Ok(());
        };
        if state.upload.is_empty() && !captures.is_empty() {
            // Only an open upload keeps new objects from collection, and any report opens one.
            (captures, steps) = (Vec::new(), Vec::new());
        }
        let snapshots = self.upload(assignment, &state.upload, &captures).await?;
        let last = snapshots.last().and_then(|it| it.captured.as_ref()?.images.clone());
        let batch = StepBatch {
            base: assignment.head.clone(),
            upload: state.upload.clone(),
            next_upload: UploadId::random().into(),
            snapshots,
            steps,
        };
        match self.report(assignment, &batch).await {
            Ok(true) => self.committed = last.zip(captures.last().map(|it| it.capture.position())),
            Ok(false) => return Ok(()),
            // A retry would fail every later snapshot too.
            Err(refusal) if refusal.code == Code::InvalidRequest => {
                tracing::error!("its steps are given up: {refusal}");
                self.timeline.update(|queue| queue.give_up(&captures, batch.steps));
                return Ok(());
            }
            Err(refusal) => return Err(refusal.into()),
        }
        self.timeline.update(|queue| queue.note_committed(&captures, batch.steps));
        Ok(())
    }

    /// Stores the first capture on the head, and each of the others on the one before.
    async fn upload(
        &self,
        assignment: &Assignment,
        id: &str,
        captures: &[CaptureUpload],
    ) -> Result<Vec<StepSnapshot>> {
        let (mut snapshots, mut previous) = (Vec::new(), None::<(u64, Images)>);
        for CaptureUpload { snapshot, at_unix_ms, capture } in captures {
            let id: UploadId = id.parse()?;
            let request = UploadRequest {
                assignment,
                id: &id,
                previous: previous.as_ref().map(|(position, images)| (*position, images)),
                with_history: snapshots.len() + 1 == captures.len(),
            };
            let captured = capture.upload(request).await?;
            previous = captured.images.clone().map(|images| (capture.position(), images));
            let (id, at_unix_ms) = (snapshot.clone(), *at_unix_ms);
            snapshots.push(StepSnapshot { id, captured: Some(captured), at_unix_ms });
        }
        Ok(snapshots)
    }

    /// Returns whether the batch was committed, once an assignment shows that it was or never can be.
    async fn report(&self, about: &Assignment, batch: &StepBatch) -> Result<bool, Error> {
        let mut assignments = self.assignments.clone();
        let is_open =
            |it: &Assignment, id: &str| it.timeline.as_ref().is_some_and(|it| it.upload == id);
        let is_decided = |it: &Assignment| it.head != batch.base || !is_open(it, &batch.upload);
        loop {
            self.context.reporter.report(about, Payload::Steps(batch.clone())).await?;
            let decided = timeout(REPEAT_REPORT_AFTER, wait_for(&mut assignments, is_decided));
            if let Ok(assignment) = decided.await {
                return Ok(is_open(&assignment, &batch.next_upload));
            }
        }
    }

    /// The sandbox's task reports the upload. No later capture is committed until the operation has
    /// ended, since the operation's would then take the head back.
    async fn commit_operation(
        &mut self,
        assignment: &Assignment,
        queued: CaptureUpload,
        OperationUpload { id, upload, reply }: OperationUpload,
    ) -> Result<()> {
        let request = UploadRequest { assignment, id: &upload, previous: None, with_history: true };
        let captured = match queued.capture.upload(request).await {
            Ok(captured) => captured,
            Err(error) => {
                _ = reply.send(Err(explain(Code::SnapshotFailed, "uploading it", &error)));
                return Err(error);
            }
        };
        let images = captured.images.clone();
        _ = reply.send(Ok((captured, assignment.head.clone().unwrap_or_default())));
        let has_ended = |it: &Assignment| it.operation.as_ref().is_none_or(|it| it.id != id);
        if wait_for(&mut self.assignments, has_ended).await.head == images {
            self.committed = images.map(|images| (images, queued.capture.position()));
            self.timeline.update(|queue| queue.note_committed(&[queued], Vec::new()));
        }
        Ok(())
    }
}

async fn next_work(timeline: &Timeline) -> UploadTask {
    loop {
        let changed = timeline.changed.notified();
        let needs_ticks = {
            let queue = &mut *timeline.queue.lock();
            if let Some(work) = queue.next_work() {
                return work;
            }
            queue.note_idle();
            queue.has_unreported_steps()
        };
        match needs_ticks {
            true => _ = timeout(TICK, changed).await,
            false => changed.await,
        }
    }
}

/// It never returns once the placement is released.
async fn wait_for(
    assignments: &mut watch::Receiver<Assignment>,
    condition: impl FnMut(&Assignment) -> bool,
) -> Assignment {
    let found = assignments.wait_for(condition).await.ok().map(|it| it.clone());
    let Some(assignment) = found else { return std::future::pending().await };
    assignment
}
