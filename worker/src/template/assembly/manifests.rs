//! Keeps images' manifests and configs in the tenant's build cache, beside the results of steps.
//!
//! So they are encrypted with the tenant's key, no other tenant reads them, and a rebuild finds
//! them on any worker.

use anyhow::Result;
use coppice_image::{Digest, ManifestCache};
use coppice_proto::cluster::{
    assembly_event::{InputQuery, Kind, StepResult},
    assembly_request::DiskJob,
};
use coppice_storage::{ImageRef, Store};
use tracing::warn;

use super::LeaderStream;
use crate::vm::snapshot::Keys;

pub struct StoredManifests<'a> {
    pub store: &'a Store,
    pub job: &'a DiskJob,
    pub leader: &'a mut LeaderStream,
}

impl StoredManifests<'_> {
    async fn read(&mut self, key: &Digest) -> Result<Option<Vec<u8>>> {
        let query = InputQuery { steps: vec![key.to_string()], ..InputQuery::default() };
        let inputs = self.leader.request(query).await?;
        let Some(stored) = inputs.steps.get(key.as_str()) else { return Ok(None) };
        let keys = Keys::decode(&self.job.keys)?;
        let image = self.store.image(ImageRef::from_bytes(stored)?, keys.ring());
        Ok(Some(image.read_all().await?.to_vec()))
    }

    async fn write(&mut self, key: &Digest, document: &[u8]) -> Result<()> {
        let upload = Keys::decode(&self.job.keys)?.upload(self.store, &self.job.upload.parse()?)?;
        let stored = upload.write_bytes(document).await?;
        upload.finish().await?;
        let result = StepResult { key: key.to_string(), disk: stored.to_bytes().into() };
        LeaderStream::send(&self.leader.events, Kind::StepResult(result));
        Ok(())
    }
}

#[async_trait::async_trait]
impl ManifestCache for StoredManifests<'_> {
    async fn get(&mut self, key: &Digest) -> Option<Vec<u8>> {
        self.read(key).await.unwrap_or_else(|error| {
            warn!("a cached manifest cannot be read, so it is pulled again: {error:#}");
            None
        })
    }

    async fn put(&mut self, key: &Digest, document: &[u8]) {
        if let Err(error) = self.write(key, document).await {
            warn!("a manifest cannot be cached: {error:#}");
        }
    }
}
