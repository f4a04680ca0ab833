//! A timeline's capture, which is a position among the layers of a VM's directory.

use std::ops::Bound::{Excluded, Included};

use anyhow::{Context, Result};
use coppice_proto::cluster::{Assignment, Captured};
use coppice_worker::reconciler::{LocalCapture, UploadRequest};

use super::{Host, Lines, SimulatedBackend};

pub struct SimulatedCapture {
    pub backend: SimulatedBackend,
    pub placement: String,
    pub position: u64,
}

#[tonic::async_trait]
impl LocalCapture for SimulatedCapture {
    fn position(&self) -> u64 {
        self.position
    }

    fn bytes(&self) -> u64 {
        0
    }

    /// It reads the layers only now, as a real one does, so one that was dropped too soon is missed.
    async fn upload(&self, request: UploadRequest<'_>) -> Result<Captured> {
        let UploadRequest { assignment, id, previous, .. } = request;
        let (since, head) = match previous {
            Some((position, images)) => (position, Some(images.clone())),
            None => (0, assignment.head.clone()),
        };
        let read = |host: &mut Host| {
            let sealed = &host.dirs.get(&self.placement)?.sealed;
            let (mut disk, mut memory) = (Lines::new(), Lines::new());
            for (_, layer) in sealed.range((Excluded(since), Included(self.position))) {
                disk.extend(layer.disk.iter().cloned());
                memory.extend(layer.memory.iter().cloned());
            }
            Some((disk, memory))
        };
        let (disk, memory) = self.backend.host(read).context("its folder is gone")?;
        let parent = Assignment { head, ..assignment.clone() };
        self.backend.upload(&parent, id.as_str(), disk, Some(memory)).await
    }
}
