//! A sandbox's lifecycle.

use coppice_proto::api::{
    BranchSandbox, Branches, CreateSandbox, Lineage, Page, ResumeSandbox, RollbackSandbox, Sandbox,
    SandboxFilter, UpdateSandbox,
};
use reqwest::Method;

use crate::{Client, Paging, Result, paging, request::Request};

impl Client {
    /// Returns once the sandbox takes commands.
    pub async fn create_sandbox(&self, request: &CreateSandbox) -> Result<Sandbox> {
        self.post(&["sandboxes"])?.json(request).send_json().await
    }

    pub async fn sandbox(&self, sandbox: &str) -> Result<Sandbox> {
        self.get(&["sandboxes", sandbox])?.send_json().await
    }

    /// Every sandbox that matches, oldest first unless the filter says otherwise.
    pub async fn sandboxes(&self, filter: &SandboxFilter) -> Result<Vec<Sandbox>> {
        paging::all(|paging| self.sandbox_page(filter, paging)).await
    }

    pub async fn sandbox_page(
        &self,
        filter: &SandboxFilter,
        paging: Paging,
    ) -> Result<Page<Sandbox>> {
        self.filtered(Method::GET, filter)?.query(&paging).send_json().await
    }

    pub async fn update_sandbox(&self, sandbox: &str, patch: &UpdateSandbox) -> Result<Sandbox> {
        self.request(Method::PATCH, &["sandboxes", sandbox])?.json(patch).send_json().await
    }

    pub async fn delete_sandbox(&self, sandbox: &str) -> Result<()> {
        self.request(Method::DELETE, &["sandboxes", sandbox])?.send().await
    }

    /// Deletes the sandboxes that match, and returns them. An empty filter is refused.
    pub async fn delete_sandboxes(&self, filter: &SandboxFilter) -> Result<Vec<Sandbox>> {
        Ok(self.filtered(Method::DELETE, filter)?.send_json::<Page<_>>().await?.items)
    }

    /// Stops its vCPUs. This frees no memory.
    pub async fn pause(&self, sandbox: &str) -> Result<Sandbox> {
        self.post(&["sandboxes", sandbox, "pause"])?.send_json().await
    }

    /// Saves it to the store, and frees all that it held on its worker.
    pub async fn suspend(&self, sandbox: &str) -> Result<Sandbox> {
        self.post(&["sandboxes", sandbox, "suspend"])?.send_json().await
    }

    /// Continues a paused or suspended sandbox.
    pub async fn resume(&self, sandbox: &str) -> Result<Sandbox> {
        self.resume_with(sandbox, &ResumeSandbox::default()).await
    }

    /// Resumes with options, such as from the disk alone and at another size.
    pub async fn resume_with(&self, sandbox: &str, request: &ResumeSandbox) -> Result<Sandbox> {
        self.post(&["sandboxes", sandbox, "resume"])?.json(request).send_json().await
    }

    pub async fn rollback(&self, sandbox: &str, snapshot: &str) -> Result<Sandbox> {
        let request = RollbackSandbox::to(snapshot);
        self.post(&["sandboxes", sandbox, "rollback"])?.json(&request).send_json().await
    }

    /// Makes running copies: all that were asked for, or none.
    pub async fn branch(&self, sandbox: &str, request: &BranchSandbox) -> Result<Branches> {
        self.post(&["sandboxes", sandbox, "branch"])?.json(request).send_json().await
    }

    /// The sandboxes and snapshots that are related to it.
    pub async fn sandbox_lineage(&self, sandbox: &str) -> Result<Lineage> {
        self.get(&["sandboxes", sandbox, "lineage"])?.send_json().await
    }

    /// Ends every token and signed URL that was given out for it, and all that is open under them.
    pub async fn revoke_tokens(&self, sandbox: &str) -> Result<()> {
        self.post(&["sandboxes", sandbox, "tokens", "revoke"])?.send().await
    }

    fn filtered(&self, method: Method, filter: &SandboxFilter) -> Result<Request> {
        Ok(self
            .request(method, &["sandboxes"])?
            .query(&[("state", filter.state)])
            .query(&paging::label_query(&filter.labels))
            .query(&[("template", &filter.template), ("search", &filter.search)])
            .query(&[("newest_first", filter.newest_first)]))
    }
}
