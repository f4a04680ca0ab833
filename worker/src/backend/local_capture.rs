//! A timeline's capture as the reconciler sees it.

use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use coppice_pager::Sealed;
use coppice_proto::cluster::Captured;
use coppice_storage::Store;

use crate::{
    history::Recorder,
    reconciler::{LocalCapture, UploadRequest},
    vm::{
        LayeredDiff,
        snapshot::{Keys, Snapshot},
    },
};

pub struct HostCapture {
    pub layered: LayeredDiff,
    pub store: Store,
    pub history: Arc<Recorder>,
}

#[async_trait]
impl LocalCapture for HostCapture {
    fn position(&self) -> u64 {
        self.layered.diff.disk.sealed.map_or(0, Sealed::number)
    }

    fn bytes(&self) -> u64 {
        self.layered.bytes
    }

    async fn upload(&self, request: UploadRequest<'_>) -> Result<Captured> {
        let UploadRequest { assignment, id, previous, with_history } = request;
        let parent = match previous {
            Some((_, images)) => Snapshot::decode(images, assignment.size.unwrap_or_default())?,
            None => Snapshot::head_of(assignment)?,
        };
        let since = previous.map(|(position, _)| Sealed::from_number(position));
        let upload = Keys::decode(&assignment.keys)?.upload(&self.store, id)?;
        let upload = self.layered.diff.upload_since(since, &parent, upload);
        if with_history {
            self.history.clone().stored_with(id.clone(), upload).await
        } else {
            upload.await
        }
    }
}
