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

use crate::{
    reconciler::{Activity, Condition, Guest, Upload},
    vm::{
        ANSWER_LIMIT, Stall, Vm,
        snapshot::{Keys, Snapshot},
    },
};

/// An agent that takes longer than this to answer is busy, or its guest is.
const SAMPLE_LIMIT: Duration = Duration::from_secs(2);

#[async_trait]
impl Guest for Vm {
    fn link(&self) -> Link {
        self.agent().link()
    }

    async fn pause(&mut self) -> Result<()> {
        self.pause().await
    }

    async fn resume(&mut self) -> Result<()> {
        self.resume().await
    }

    async fn freeze(&mut self, order: &Assignment, upload: &UploadId) -> Result<Upload> {
        let (head, keys) = (Snapshot::head_of(order)?, Keys::decode(&order.keys)?);
        let upload = keys.upload(&self.host().store, upload.as_str())?;
        self.add_keys_if_pooled(&keys).await?;
        let diff = self.freeze().await?;
        Ok(Box::pin(async move { diff.upload(&head, upload).await }))
    }

    async fn forget(&mut self, order: &Assignment) -> Result<()> {
        self.folder().mark_base(order.head.clone().unwrap_or_default()).await?;
        self.forget(&Snapshot::head_of(order)?.disk).await
    }

    async fn follow(&mut self, order: &Assignment) -> Result<()> {
        self.folder().follow_base(order).await?;
        self.follow(&Snapshot::head_of(order)?.disk).await
    }

    async fn examine(&self) -> Condition {
        let trouble = match self.vitals().stall().await {
            Some(Stall::Failing(cause)) => Some(Code::StoreUnavailable.because(cause)),
            Some(Stall::Slow) => return Condition::Waiting,
            None => {
                let probe = async { Ok(self.agent().status().await) };
                let silence = self.vitals().within(ANSWER_LIMIT, probe).await.err();
                silence.and_then(|error| error.downcast().ok())
            }
        };
        trouble.map_or(Condition::Well, Condition::Troubled)
    }

    async fn activity(&self) -> Activity {
        let cpu_us = if self.is_paused() {
            Some(0)
        } else {
            let status = timeout(SAMPLE_LIMIT, self.agent().status()).await;
            status.ok().and_then(|it| it.cpu_us_since_sync)
        };
        Activity { last_disk_write: self.folder().last_disk_write(), cpu_us }
    }

    async fn has_rested(&self, limit: Duration) -> bool {
        self.agent().has_rested(limit).await
    }

    async fn ended(&self) {
        self.vitals().ended().await;
    }

    async fn cause_of_death(&self) -> Reason {
        self.vitals().cause_of_death().await
    }
}
