//! Templates, and the upkeep of the store.

use coppice_proto::api::{Collection, Page, Template, Verification};

use crate::{Client, Paging, Result, paging};

impl Client {
    pub async fn templates(&self) -> Result<Vec<Template>> {
        paging::all(|paging| self.template_page(paging)).await
    }

    /// Poll this during a first create to show the progress of the build.
    pub async fn template(&self, name: &str) -> Result<Template> {
        self.get(&["templates", name])?.answer().await
    }

    /// Reads every live snapshot back from the store. Needs an admin key.
    pub async fn verify(&self) -> Result<Verification> {
        self.post(&["cluster", "verify"])?.answer().await
    }

    /// Runs a round of compaction and collection now. Needs an admin key.
    pub async fn collect(&self) -> Result<Collection> {
        self.post(&["cluster", "collect"])?.answer().await
    }

    async fn template_page(&self, paging: Paging) -> Result<Page<Template>> {
        self.get(&["templates"])?.query(&paging).answer().await
    }
}
