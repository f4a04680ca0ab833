//! A VM as the reconciler sees it.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use async_trait::async_trait;
use coppice_mesh::Link;
use coppice_proto::{
    Code, UploadId,
    cluster::{Assignment, Reason, operation::Kind},
};
use tokio::time::timeout;

use super::{
    local_capture::HostCapture,
    standby::{HandedOver, HostStandby},
};
use crate::{
    history::Recorder,
    reconciler::{
        Activity, CaptureKind, GuestHealth, LocalCapture, PendingCapture, RunningVm, StandbyVm,
        Upload,
    },
    vm::{
        RESPONSE_TIMEOUT, Stall, Vm,
        snapshot::{Keys, Snapshot},
    },
};

/// An agent that takes longer than this to answer is busy, or its guest is.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct HostVm {
    pub vm: Vm,
    pub history: Arc<Recorder>,
    pub handed_over: Arc<HandedOver>,
}

#[async_trait]
impl RunningVm for HostVm {
    fn link(&self) -> Link {
        self.vm.agent().link()
    }

    async fn pause(&mut self) -> Result<()> {
        self.vm.pause().await
    }

    async fn resume(&mut self) -> Result<()> {
        self.vm.resume().await
    }

    async fn capture(&mut self, assignment: &Assignment, id: &UploadId) -> Result<Upload> {
        let (head, keys) = (Snapshot::head_of(assignment)?, Keys::decode(&assignment.keys)?);
        let upload = keys.upload(&self.vm.host().store, id)?;
        self.vm.add_keys_if_claimed(&keys).await?;
        self.history.catch_up().await;
        let operation = assignment.operation.as_ref().and_then(|it| it.kind.as_ref());
        let diff = match operation {
            Some(Kind::Capture(capture)) if capture.last => self.vm.capture_disk().await?,
            _ => self.vm.capture().await?,
        };
        let upload = async move { diff.upload(&head, upload).await };
        Ok(Box::pin(self.history.clone().stored_with(id.clone(), upload)))
    }

    async fn capture_locally(&mut self, kind: CaptureKind) -> Result<PendingCapture> {
        match kind {
            CaptureKind::ShortStep => self.vm.pause_for_step(false).await?,
            CaptureKind::LongStep => self.vm.pause_for_step(true).await?,
            CaptureKind::Operation => {
                self.history.catch_up().await;
                self.vm.pause_for_snapshot().await?;
            }
        }
        let layered = self.vm.capture_in_layers().await?;
        let (store, history) = (self.vm.host().store.clone(), self.history.clone());
        Ok(Box::pin(async move {
            let capture = HostCapture { layered: layered.await?, store, history };
            Ok(Arc::new(capture) as Arc<dyn LocalCapture>)
        }))
    }

    async fn commit_capture(&mut self, assignment: &Assignment) -> Result<()> {
        self.vm.dir().mark_base(assignment.head.clone().unwrap_or_default()).await?;
        self.vm.commit_capture(&Snapshot::head_of(assignment)?.disk).await
    }

    async fn rebase(&mut self, assignment: &Assignment) -> Result<()> {
        self.vm.dir().follow_base(assignment).await?;
        self.vm.rebase(&Snapshot::head_of(assignment)?.disk).await
    }

    async fn stand_by(
        mut self: Box<Self>,
        suspended: &Assignment,
        interrupted: bool,
    ) -> Result<Box<dyn StandbyVm>> {
        let reclaimable = self.vm.host().memory.mark_reclaimable();
        self.vm.isolate(interrupted).await?;
        self.vm.dir().forget_record()?;
        self.commit_capture(suspended).await?;
        let Self { vm, handed_over, .. } = *self;
        Ok(Box::new(HostStandby::new(vm, reclaimable, handed_over)?))
    }

    async fn flush_volumes(&self) {
        self.vm.flush_volumes().await;
    }

    async fn check_health(&self) -> GuestHealth {
        if let Some(cause) = self.vm.volume_stall().await {
            return GuestHealth::Unhealthy(Code::StoreUnavailable.because(cause));
        }
        let problem = match self.vm.liveness().stall().await {
            Some(Stall::Failing(cause)) => Some(Code::StoreUnavailable.because(cause)),
            Some(Stall::Slow) => return GuestHealth::WaitingForStore,
            None => {
                let probe = async { Ok(self.vm.agent().status().await) };
                let silence = self.vm.liveness().with_timeout(RESPONSE_TIMEOUT, probe).await.err();
                silence.and_then(|error| error.downcast().ok())
            }
        };
        problem.map_or(GuestHealth::Healthy, GuestHealth::Unhealthy)
    }

    async fn activity(&self) -> Activity {
        let cpu_us = if self.vm.is_paused() {
            Some(0)
        } else {
            let status = timeout(SAMPLE_TIMEOUT, self.vm.agent().status()).await;
            status.ok().and_then(|it| it.cpu_us_since_sync)
        };
        Activity { last_disk_write: self.vm.dir().last_disk_write(), cpu_us }
    }

    async fn is_idle_for(&self, limit: Duration) -> bool {
        self.vm.agent().is_idle_for(limit).await
    }

    async fn ended(&self) {
        self.vm.liveness().ended().await;
    }

    async fn exit_reason(&self) -> Reason {
        self.vm.liveness().exit_reason().await
    }
}
