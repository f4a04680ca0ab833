//! A VM as the reconciler sees it.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use coppice_mesh::Link;
use coppice_proto::{
    Code, UploadId,
    cluster::{Assignment, Reason},
};
use tokio::time::timeout;

use super::standby::HostStandby;
use crate::{
    reconciler::{Activity, GuestHealth, RunningVm, StandbyVm, Upload},
    vm::{
        RESPONSE_TIMEOUT, Stall, Vm,
        snapshot::{Keys, Snapshot},
    },
};

/// An agent that takes longer than this to answer is busy, or its guest is.
const SAMPLE_TIMEOUT: Duration = Duration::from_secs(2);

#[async_trait]
impl RunningVm for Vm {
    fn link(&self) -> Link {
        self.agent().link()
    }

    async fn pause(&mut self) -> Result<()> {
        self.pause().await
    }

    async fn resume(&mut self) -> Result<()> {
        self.resume().await
    }

    async fn capture(&mut self, assignment: &Assignment, upload: &UploadId) -> Result<Upload> {
        let (head, keys) = (Snapshot::head_of(assignment)?, Keys::decode(&assignment.keys)?);
        let upload = keys.upload(&self.host().store, upload)?;
        self.add_keys_if_claimed(&keys).await?;
        let diff = self.capture().await?;
        Ok(Box::pin(async move { diff.upload(&head, upload).await }))
    }

    async fn commit_capture(&mut self, assignment: &Assignment) -> Result<()> {
        self.dir().mark_base(assignment.head.clone().unwrap_or_default()).await?;
        self.commit_capture(&Snapshot::head_of(assignment)?.disk).await
    }

    async fn rebase(&mut self, assignment: &Assignment) -> Result<()> {
        self.dir().follow_base(assignment).await?;
        self.rebase(&Snapshot::head_of(assignment)?.disk).await
    }

    async fn stand_by(
        mut self: Box<Self>,
        suspended: &Assignment,
        interrupted: bool,
    ) -> Result<Box<dyn StandbyVm>> {
        let reclaimable = self.host().memory.mark_reclaimable();
        self.isolate(interrupted).await?;
        self.dir().forget_record()?;
        RunningVm::commit_capture(&mut *self, suspended).await?;
        Ok(Box::new(HostStandby::new(self, reclaimable)?))
    }

    async fn check_health(&self) -> GuestHealth {
        let problem = match self.liveness().stall().await {
            Some(Stall::Failing(cause)) => Some(Code::StoreUnavailable.because(cause)),
            Some(Stall::Slow) => return GuestHealth::WaitingForStore,
            None => {
                let probe = async { Ok(self.agent().status().await) };
                let silence = self.liveness().with_timeout(RESPONSE_TIMEOUT, probe).await.err();
                silence.and_then(|error| error.downcast().ok())
            }
        };
        problem.map_or(GuestHealth::Healthy, GuestHealth::Unhealthy)
    }

    async fn activity(&self) -> Activity {
        let cpu_us = if self.is_paused() {
            Some(0)
        } else {
            let status = timeout(SAMPLE_TIMEOUT, self.agent().status()).await;
            status.ok().and_then(|it| it.cpu_us_since_sync)
        };
        Activity { last_disk_write: self.dir().last_disk_write(), cpu_us }
    }

    async fn is_idle_for(&self, limit: Duration) -> bool {
        self.agent().is_idle_for(limit).await
    }

    async fn ended(&self) {
        self.liveness().ended().await;
    }

    async fn exit_reason(&self) -> Reason {
        self.liveness().exit_reason().await
    }
}
