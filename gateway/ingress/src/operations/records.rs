//! The scheduler's calls in its own terms, which can say more than the native API's JSON. Every
//! front comes through here, so a call is repeated and its route is learnt in one way.

use coppice_proto::{
    Result, SandboxId,
    api::{Page, Snapshot},
    cluster::{
        BranchReply, BranchRequest, CreateRequest, CreateSnapshotRequest, Empty,
        ListSandboxesRequest, ListSnapshotsRequest, Network, PutSecretRequest, ResumeRequest,
        Route, Sandbox, SandboxPage, SandboxRequest, Secret, SetNetworkRequest, SuspendRequest,
    },
};

use super::{Caller, Operations, Repeat, call};

impl Operations {
    pub async fn create_as(&self, caller: &Caller, request: CreateRequest) -> Result<Sandbox> {
        // So that a repeat joins the first, with no record of an idempotency key to keep.
        let request = CreateRequest { id: SandboxId::random().into(), ..request };
        Ok(self.noted(call!(self.scheduler().create_sandbox, caller, Repeat::Safe, request).await?))
    }

    /// A deleted sandbox has one too, for a time.
    pub async fn record(&self, caller: &Caller, sandbox: String) -> Result<Sandbox> {
        let request = SandboxRequest { sandbox };
        Ok(self.noted(call!(self.scheduler().get_sandbox, caller, Repeat::Safe, request).await?))
    }

    pub async fn records(
        &self,
        caller: &Caller,
        request: ListSandboxesRequest,
    ) -> Result<SandboxPage> {
        call!(self.scheduler().list_sandboxes, caller, Repeat::Safe, request).await
    }

    pub async fn suspend_as(&self, caller: &Caller, request: SuspendRequest) -> Result<Sandbox> {
        Ok(self.noted(call!(self.scheduler().suspend, caller, Repeat::Safe, request).await?))
    }

    pub async fn resume_as(&self, caller: &Caller, request: ResumeRequest) -> Result<Sandbox> {
        let reboots = request.disk_only && !request.as_needed;
        let repeat = if reboots { Repeat::UnderKey } else { Repeat::Safe };
        Ok(self.noted(call!(self.scheduler().resume, caller, repeat, request).await?))
    }

    pub async fn branch_as(&self, caller: &Caller, request: BranchRequest) -> Result<BranchReply> {
        let reply = call!(self.scheduler().branch, caller, Repeat::UnderKey, request).await?;
        for route in &reply.items {
            self.learn(route.clone());
        }
        Ok(reply)
    }

    pub async fn snapshot_as(
        &self,
        caller: &Caller,
        request: CreateSnapshotRequest,
    ) -> Result<Snapshot> {
        Ok(call!(self.scheduler().create_snapshot, caller, Repeat::UnderKey, request).await?.into())
    }

    pub async fn snapshots_as(
        &self,
        caller: &Caller,
        request: ListSnapshotsRequest,
    ) -> Result<Page<Snapshot>> {
        let page = call!(self.scheduler().list_snapshots, caller, Repeat::Safe, request).await?;
        Ok(Page::new(page.items, page.next_cursor))
    }

    pub async fn set_policy(
        &self,
        caller: &Caller,
        sandbox: String,
        network: Network,
    ) -> Result<Sandbox> {
        let request = SetNetworkRequest { sandbox, network: Some(network) };
        Ok(self.noted(call!(self.scheduler().set_network, caller, Repeat::Safe, request).await?))
    }

    /// By name.
    pub async fn secret_records(&self, caller: &Caller) -> Result<Vec<Secret>> {
        Ok(call!(self.scheduler().list_secrets, caller, Repeat::Safe, Empty {}).await?.items)
    }

    pub async fn put_secret(&self, caller: &Caller, request: PutSecretRequest) -> Result<Secret> {
        call!(self.scheduler().put_secret, caller, Repeat::UnderKey, request).await
    }

    fn noted(&self, route: Route) -> Sandbox {
        self.learn(route).sandbox.clone()
    }
}
