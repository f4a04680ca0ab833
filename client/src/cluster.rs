//! The upkeep of the store.

use coppice_proto::api::{Collection, Verification};

use crate::{Client, Result};

impl Client {
    /// Reads every live snapshot back from the store. Needs an admin key.
    pub async fn verify(&self) -> Result<Verification> {
        self.post(&["cluster", "verify"])?.answer().await
    }

    /// Runs a round of compaction and collection now. Needs an admin key.
    pub async fn collect(&self) -> Result<Collection> {
        self.post(&["cluster", "collect"])?.answer().await
    }
}
