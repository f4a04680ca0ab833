//! Maintenance of the store: verification, collection and backups.

use coppice_proto::api::{Backup, ClassUse, Collection, Page, Verification};
use reqwest::Method;

use crate::{Client, Result};

impl Client {
    /// Reads every live snapshot back from the store. Needs an admin key.
    pub async fn verify(&self) -> Result<Verification> {
        self.post(&["cluster", "verify"])?.send_json().await
    }

    /// Runs a round of compaction and collection now. Needs an admin key.
    pub async fn collect(&self) -> Result<Collection> {
        self.post(&["cluster", "collect"])?.send_json().await
    }

    /// Lets collection run again after a restore. Needs an admin key.
    pub async fn release_collection(&self) -> Result<()> {
        self.post(&["cluster", "collect", "release"])?.send().await
    }

    /// Backs the schedulers up to the store now. Needs an admin key.
    pub async fn take_backup(&self) -> Result<Backup> {
        self.post(&["cluster", "backups"])?.send_json().await
    }

    /// The oldest first. Needs an admin key.
    pub async fn backups(&self) -> Result<Vec<Backup>> {
        Ok(self.get(&["cluster", "backups"])?.send_json::<Page<_>>().await?.items)
    }

    /// Needs an admin key.
    pub async fn delete_backup(&self, id: &str) -> Result<()> {
        self.request(Method::DELETE, &["cluster", "backups", id])?.send().await
    }

    /// The classes of memory that snapshots and sandboxes have. Needs an admin key.
    pub async fn classes(&self) -> Result<Vec<ClassUse>> {
        Ok(self.get(&["cluster", "classes"])?.send_json::<Page<_>>().await?.items)
    }
}
