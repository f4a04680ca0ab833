//! Sandboxes: their lifecycle and settings, which the scheduler decides, and what they use.

use std::sync::Arc;

use coppice_proto::{
    Code, Error, Result, SandboxId,
    agent::MeasureRequest,
    api::{Map, Metrics},
    cluster::{
        BranchReply, BranchRequest, CreateRequest, LifecycleEvent, ListSandboxesRequest, Network,
        ResumeRequest, RollbackRequest, Route, Sandbox, SandboxFilter, SandboxPage, SandboxRequest,
        SetNetworkRequest, SuspendRequest, UpdateRequest, WatchEventsRequest,
    },
};
use tokio::sync::OwnedSemaphorePermit;
use tonic::Streaming;

use super::{
    agents::{Agents, unavailable_reason, untrusted},
    backoff::Backoff,
    caller::Caller,
    check,
    ids::{SandboxRef, SnapshotRef},
    leader::{Leader, RetryPolicy, call, call_with_retry, leader_too_old, scheduler_error},
    routes::Routes,
    streams::StreamLimit,
};
use crate::limits::EVENT_ID_BYTES;

const SEARCH_BYTES: usize = 256;

pub struct Sandboxes {
    pub(super) leader: Leader,
    pub(super) routes: Arc<Routes>,
    pub(super) agents: Arc<Agents>,
    pub(super) streams: StreamLimit,
}

impl Sandboxes {
    pub async fn create(&self, caller: &Caller, request: CreateRequest) -> Result<Sandbox> {
        // The id is chosen here so that a retry joins the first attempt, with no idempotency key
        // for the scheduler to store.
        let request = CreateRequest { id: SandboxId::random().into(), ..request };
        let has_mounts = !request.volumes.is_empty();
        let route =
            call!(self.leader.scheduler().create_sandbox, caller, RetryPolicy::Always, request);
        let sandbox = self.cache_route(route.await?);
        // A leader from before volumes ignores them, and the sandbox would write to its own disk.
        if has_mounts && sandbox.volumes.is_empty() {
            self.delete(&caller.without_idempotency(), &SandboxRef::from(&sandbox)).await?;
            return Err(leader_too_old());
        }
        Ok(sandbox)
    }

    /// A deleted sandbox keeps its record for a time.
    pub async fn get(&self, caller: &Caller, sandbox: &SandboxRef) -> Result<Sandbox> {
        let mut record = self.routes.fetch(caller, sandbox).await?.sandbox.clone();
        caller.redact(&mut record);
        Ok(record)
    }

    pub async fn list(
        &self,
        caller: &Caller,
        request: ListSandboxesRequest,
    ) -> Result<SandboxPage> {
        check::text("search", &request.search, SEARCH_BYTES)?;
        let search = request.search.clone();
        let mut page =
            call!(self.leader.scheduler().list_sandboxes, caller, RetryPolicy::Always, request)
                .await?;
        // A leader from before searches ignores them.
        page.items.retain(|record| search.is_empty() || record.mentions(&search));
        page.items.iter_mut().for_each(|record| caller.redact(record));
        Ok(page)
    }

    pub async fn update(&self, caller: &Caller, request: UpdateRequest) -> Result<Sandbox> {
        let retry =
            RetryPolicy::if_id(request.name.is_none() || SandboxId::could_be(&request.sandbox));
        Ok(self.cache_route(
            call!(self.leader.scheduler().update_sandbox, caller, retry, request).await?,
        ))
    }

    pub async fn delete(&self, caller: &Caller, sandbox: &SandboxRef) -> Result<()> {
        let retry = RetryPolicy::if_id(SandboxId::could_be(sandbox.as_str()));
        let request = SandboxRequest { sandbox: sandbox.to_string() };
        self.routes.cache_route(
            call!(self.leader.scheduler().delete_sandbox, caller, retry, request).await?,
        );
        Ok(())
    }

    pub async fn delete_matching(
        &self,
        caller: &Caller,
        filter: SandboxFilter,
    ) -> Result<Vec<Sandbox>> {
        let deleted =
            call!(self.leader.scheduler().delete_sandboxes, caller, RetryPolicy::IfKeyed, filter)
                .await?;
        Ok(deleted.items.into_iter().map(|route| self.cache_route(route)).collect())
    }

    pub async fn pause(&self, caller: &Caller, sandbox: &SandboxRef) -> Result<Sandbox> {
        let request = SandboxRequest { sandbox: sandbox.to_string() };
        Ok(self.cache_route(
            call!(self.leader.scheduler().pause, caller, RetryPolicy::Always, request).await?,
        ))
    }

    pub async fn suspend(&self, caller: &Caller, request: SuspendRequest) -> Result<Sandbox> {
        Ok(self.cache_route(
            call!(self.leader.scheduler().suspend, caller, RetryPolicy::Always, request).await?,
        ))
    }

    pub async fn resume(&self, caller: &Caller, request: ResumeRequest) -> Result<Sandbox> {
        let reboots = request.disk_only && !request.as_needed;
        let retry = if reboots { RetryPolicy::WithGeneratedKey } else { RetryPolicy::Always };
        Ok(self.cache_route(call!(self.leader.scheduler().resume, caller, retry, request).await?))
    }

    pub async fn rollback(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        snapshot: SnapshotRef,
    ) -> Result<Sandbox> {
        let request = RollbackRequest { sandbox: sandbox.to_string(), snapshot: snapshot.0 };
        Ok(self.cache_route(
            call!(self.leader.scheduler().rollback, caller, RetryPolicy::WithGeneratedKey, request)
                .await?,
        ))
    }

    pub async fn branch(&self, caller: &Caller, request: BranchRequest) -> Result<BranchReply> {
        let reply =
            call!(self.leader.scheduler().branch, caller, RetryPolicy::WithGeneratedKey, request)
                .await?;
        for route in &reply.items {
            self.routes.cache_route(route.clone());
        }
        Ok(reply)
    }

    pub async fn revoke_tokens(&self, caller: &Caller, sandbox: &SandboxRef) -> Result<()> {
        let request = SandboxRequest { sandbox: sandbox.to_string() };
        self.routes.cache_route(
            call!(
                self.leader.scheduler().revoke_tokens,
                caller,
                RetryPolicy::WithGeneratedKey,
                request
            )
            .await?,
        );
        Ok(())
    }

    pub async fn set_network(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        network: Network,
    ) -> Result<Sandbox> {
        let request = SetNetworkRequest { sandbox: sandbox.to_string(), network: Some(network) };
        Ok(self.cache_route(
            call!(self.leader.scheduler().set_network, caller, RetryPolicy::Always, request)
                .await?,
        ))
    }

    /// Reading metrics does not count as activity, and does not wake the sandbox.
    pub async fn metrics(&self, caller: &Caller, sandbox: &SandboxRef) -> Result<Metrics> {
        if let Some(error) =
            unavailable_reason(&self.routes.placement(caller, sandbox).await?.sandbox)
        {
            return Err(error);
        }
        let usage = self.agents.call_repeatable(caller, sandbox, |agent| async move {
            untrusted::reply(agent.client().measure(agent.request(MeasureRequest {})).await)
        });
        let usage = usage.await?;
        if !(0.0..=100.0).contains(&usage.cpu_percent) {
            return Err(untrusted::protocol_violation("an impossible share of the CPU"));
        }
        Ok(usage.into())
    }

    /// Returns the id that the events begin after, and the events.
    pub async fn events(
        &self,
        caller: &Caller,
        labels: Map,
        after: Option<String>,
    ) -> Result<(String, LifecycleStream)> {
        check::text("Last-Event-ID", after.as_deref().unwrap_or_default(), EVENT_ID_BYTES)?;
        let _permit = self.streams.acquire()?;
        let mut rest = WatchEventsRequest { after, labels };
        let (start, stream) = watch_events(&self.leader, caller, rest.clone()).await?;
        rest.after = Some(start.clone());
        let (leader, caller) = (self.leader.clone(), caller.clone());
        Ok((start, LifecycleStream { leader, caller, rest, stream, _permit }))
    }

    /// Caches the route that a call returned, and returns its sandbox.
    fn cache_route(&self, route: Route) -> Sandbox {
        self.routes.cache_route(route).sandbox.clone()
    }
}

/// A tenant's lifecycle events. They are read from the leader on demand, and resumed from the next
/// leader.
pub struct LifecycleStream {
    leader: Leader,
    caller: Caller,
    /// The request that resumes after the last event.
    rest: WatchEventsRequest,
    stream: Streaming<LifecycleEvent>,
    _permit: OwnedSemaphorePermit,
}

impl LifecycleStream {
    /// Waits for as long as there is no leader, since nothing changes without one. An event with no
    /// sandbox only advances the position.
    pub async fn next(&mut self) -> Result<LifecycleEvent> {
        let mut backoff = Backoff::new();
        loop {
            match next(&mut self.stream).await {
                Ok(event) => {
                    self.rest.after = Some(event.id.clone());
                    return Ok(event);
                }
                Err(error) if is_leader_lost(&error) => self.reopen(&mut backoff).await?,
                Err(error) => return Err(error),
            }
        }
    }

    async fn reopen(&mut self, backoff: &mut Backoff) -> Result<()> {
        loop {
            backoff.wait().await;
            match watch_events(&self.leader, &self.caller, self.rest.clone()).await {
                Err(error) if is_leader_lost(&error) => {}
                opened => return opened.map(|(_, stream)| self.stream = stream),
            }
        }
    }
}

async fn watch_events(
    leader: &Leader,
    caller: &Caller,
    request: WatchEventsRequest,
) -> Result<(String, Streaming<LifecycleEvent>)> {
    let send = |request| async move { leader.scheduler().watch_events(request).await };
    let mut stream = call_with_retry(caller, RetryPolicy::Always, request, send).await?;
    Ok((next(&mut stream).await?.id, stream))
}

async fn next(stream: &mut Streaming<LifecycleEvent>) -> Result<LifecycleEvent> {
    let event = stream.message().await.map_err(scheduler_error)?;
    event.ok_or_else(|| Code::Unavailable.because("the scheduler ended the events; try again"))
}

fn is_leader_lost(error: &Error) -> bool {
    matches!(error.code, Code::Unavailable | Code::NoLeader)
}
