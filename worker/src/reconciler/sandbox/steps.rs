//! The captures that a sandbox's task takes for its [timeline](crate::reconciler::timeline).

use std::time::Duration;

use anyhow::{Context, Result};
use coppice_proto::{Code, UploadId, cluster::State};
use coppice_telemetry::Phase;
use tokio::time::{Instant, timeout};

use super::{Sandbox, Uploaded, VmState};
use crate::reconciler::{backend::CaptureKind, metrics};

/// How long queued steps may delay a snapshot while the host shuts down.
const SHUTDOWN_FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

impl Sandbox {
    /// Hands the commits over to the timeline, once the sandbox has one and this task's own last
    /// capture is settled.
    pub(super) fn start_timeline(&mut self) {
        if let Some(committed) = &self.assignment.timeline
            && self.uncommitted.is_none()
            && !self.timeline.is_started()
        {
            // A standby VM's directory may still have the steps of an earlier placement.
            let is_new = self.assignment.settled() == State::Unspecified;
            let stored = if is_new { Vec::new() } else { self.vm_slot.stored_steps() };
            self.timeline.start(committed, stored);
            if matches!(self.vm, VmState::Stopped { .. }) {
                self.timeline.note_vm_ended();
            }
        }
    }

    pub(super) fn takes_steps(&self) -> bool {
        self.is_guest_running && self.vm.live().is_some()
    }

    /// Takes the capture that the timeline needs, if there is one. A failure costs only steps.
    pub(super) async fn capture_step(&mut self) {
        if !self.takes_steps() {
            return;
        }
        let (timeline, began) = (self.timeline.clone(), Instant::now());
        let Ok(vm) = self.vm.live_mut() else { return };
        let Some(plan) = timeline.begin_capture() else { return };
        if plan.may_be_unchanged && vm.activity().await.cpu_us == Some(0) {
            return timeline.reuse_latest_capture();
        }
        let capture = match vm.capture_locally(plan.kind).await {
            Ok(pending) => {
                let resume = async {
                    self.resume_after_capture().await;
                    timeline.release_commands();
                    metrics::record_step_capture(began.elapsed());
                };
                tokio::join!(pending, resume).0
            }
            Err(error) => {
                self.resume_after_capture().await;
                Err(error)
            }
        };
        match &capture {
            // The timeline goes on trying to commit it, so no checkpoint has to.
            Ok(_) => self.checkpoints.note_saved(began),
            Err(error) => {
                tracing::warn!("capturing a step: {error:#}");
                self.checkpoints.note_changed();
            }
        }
        timeline.end_capture(capture.ok());
    }

    /// Captures the sandbox for an operation, and uploads that once all earlier steps are committed.
    pub(super) async fn capture_after_steps(
        &mut self,
        upload: UploadId,
        keeps_running: bool,
    ) -> Result<Uploaded> {
        let timeline = self.timeline.clone();
        let operation = self.assignment.operation.as_ref().context("it has no operation")?.id;
        let is_hurried = self.context.lease.is_shutting_down();
        // During an outage this fails, so that retried checkpoints do not pile up local copies.
        let flush = async {
            if !is_hurried {
                return timeline.flush().await;
            }
            let flushed = timeout(SHUTDOWN_FLUSH_TIMEOUT, timeline.flush()).await;
            flushed.unwrap_or_else(|_| Err(Code::SnapshotFailed.because("it took too long")))
        };
        if let Err(error) = self.capture_steps_during(flush).await {
            if !is_hurried && self.vm.live().is_some() {
                return Err(error.into());
            }
            // This may be the last chance to save the sandbox, and steps must not stand in its way.
            timeline.abandon_captures();
        }
        if self.vm.live().is_none() {
            self.assignment.head.clone_from(&self.updates.borrow().head);
            let captured = self.capture_now(&upload, false).await?;
            return Ok(Uploaded { captured, base: self.assignment.head.clone() });
        }
        self.capture_step().await;

        timeline.note_guest_synced();
        self.is_guest_running = keeps_running;
        let pending = self.vm.live_mut()?.capture_locally(CaptureKind::Operation).await?;
        let captured_at = Instant::now();
        let (capture, ()) = tokio::join!(pending, self.resume_after_capture());
        let uploaded = timeline.upload_for_operation(capture?, operation, upload);
        self.checkpoints.note_saved(captured_at);
        let (captured, base) = self.capture_steps_during(Phase::Upload.of(uploaded)).await?;
        Ok(Uploaded { captured, base: Some(base) })
    }
}
