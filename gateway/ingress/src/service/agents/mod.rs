//! Calls to a sandbox's agent, by way of its worker: waking the sandbox, retrying through a move or
//! a worker's restart, and finding out why a call broke off.

pub mod untrusted;

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use coppice_mesh::{Callee, Dialer, Link};
use coppice_proto::{
    Call, Code, Error, Result,
    agent::workspace_client::WorkspaceClient,
    cluster::{Sandbox, SandboxRequest, Scope, State},
    limits::AGENT_MESSAGE_BYTES,
};
use parking_lot::RwLock;
use tokio::time::{Instant, timeout, timeout_at};
use tonic::Request;

use super::{
    backoff::Backoff,
    caller::Caller,
    ids::SandboxRef,
    leader::{Leader, RetryPolicy, call, scheduler_reply},
    routes::{Placement, Routes},
};
use crate::limits::Limits;

pub struct Agents {
    leader: Leader,
    routes: Arc<Routes>,
    dialer: Dialer,
    /// By worker name and endpoint, since a link accepts only the worker that it was made for.
    links: RwLock<HashMap<(String, String), Link>>,
    limits: Limits,
}

/// One placement of a sandbox, ready to be called.
pub struct AgentConnection {
    pub placement: Arc<Placement>,
    pub channel: Link,
    call: Call,
}

impl AgentConnection {
    pub fn client(&self) -> WorkspaceClient<Link> {
        WorkspaceClient::new(self.channel.clone()).max_decoding_message_size(AGENT_MESSAGE_BYTES)
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        self.call.request(message)
    }
}

impl Agents {
    pub(super) fn new(leader: Leader, routes: Arc<Routes>, dialer: Dialer, limits: Limits) -> Self {
        Self { leader, routes, dialer, links: RwLock::default(), limits }
    }

    /// Makes a call into a sandbox. If the sandbox is running, the leader is not involved.
    ///
    /// `attempt` runs again whenever it fails with a code that says it had no effect, so a
    /// request waits through a move and through a restart of the worker.
    pub(super) async fn call<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        attempt: impl Fn(AgentConnection) -> F,
    ) -> Result<T> {
        // The agent remembers idempotency keys, so a call that has one takes effect only once.
        let repeatable = caller.call.idempotency.is_some();
        Retry::new(self, caller, sandbox, repeatable, Duration::ZERO).run(attempt).await
    }

    /// Like [`Self::call`], for a call that is safe to make twice. It is also retried when its
    /// connection breaks.
    pub(super) async fn call_repeatable<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        attempt: impl Fn(AgentConnection) -> F,
    ) -> Result<T> {
        Retry::new(self, caller, sandbox, true, Duration::ZERO).run(attempt).await
    }

    /// Like [`Self::call_repeatable`], for a read that what is stored can answer too. Returns `None`
    /// if the sandbox stays suspended, has failed, or was deleted and its history is still kept.
    pub(super) async fn call_unless_stored<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        attempt: impl Fn(AgentConnection) -> F,
    ) -> Result<Option<T>> {
        let mut retry = Retry::new(self, caller, sandbox, true, Duration::ZERO);
        match retry.run(attempt).await {
            Err(error) if matches!(error.code, Code::SandboxSuspended | Code::SandboxFailed) => {
                Ok(None)
            }
            // A missing file has the same code as a deleted sandbox, so the record decides.
            Err(_) if retry.deleted_with_history => Ok(None),
            reply => reply.map(Some),
        }
    }

    /// Like [`Self::call_repeatable`], for a call that the agent may hold for up to `wait`.
    pub(super) async fn long_poll<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        wait: Duration,
        attempt: impl Fn(AgentConnection) -> F,
    ) -> Result<T> {
        Retry::new(self, caller, sandbox, true, wait).run(attempt).await
    }

    /// Succeeds once the sandbox is running, and wakes it as any request would. No call is made to
    /// the guest.
    pub async fn ensure_running(&self, caller: &Caller, sandbox: &SandboxRef) -> Result<()> {
        self.call(caller, sandbox, |_| async { Ok(()) }).await
    }

    /// Asks the leader to wake the sandbox. Returns its route, whatever its state then is. A key
    /// that may only read wakes nothing, and just asks for the route.
    async fn wake(&self, caller: &Caller, sandbox: &SandboxRef) -> Result<Arc<Placement>> {
        let caller = &caller.without_idempotency();
        let placement = if caller.grant().allows(Scope::Use) {
            let request = SandboxRequest { sandbox: sandbox.to_string() };
            let route = call!(self.leader.scheduler().wake, caller, RetryPolicy::Always, request);
            route.await.map(|route| self.routes.cache_route(route))
        } else {
            self.routes.fetch(caller, sandbox).await
        };
        match placement {
            // A worker that is restarting will serve again without the scheduler's help.
            Err(error) if matches!(error.code, Code::Unavailable | Code::NoLeader) => {
                // An earlier attempt may have had its effect, which `no_leader` would deny.
                self.routes
                    .running(caller, sandbox)
                    .ok_or(Error { code: Code::Unavailable, ..error })
            }
            placement => placement,
        }
    }

    pub(super) fn connect(
        &self,
        caller: &Caller,
        placement: Arc<Placement>,
    ) -> Result<AgentConnection> {
        caller.check_access(&placement.sandbox)?;
        self.routes.follow_labels(caller, &placement);
        let channel = self.link(placement.sandbox.worker(), &placement.endpoint)?;
        let (sandbox, epoch) = (placement.sandbox.id.clone(), placement.epoch);
        Ok(AgentConnection {
            channel,
            call: Call { sandbox, epoch, ..caller.call.clone() },
            placement,
        })
    }

    pub(super) fn link(&self, worker: &str, endpoint: &str) -> Result<Link> {
        let key = (worker.to_owned(), endpoint.to_owned());
        if let Some(link) = self.links.read().get(&key) {
            return Ok(link.clone());
        }
        let link = self.dialer.link(endpoint, Callee::Worker(worker));
        let link = link.map_err(|error| Code::Internal.because(error.message))?;
        Ok(self.links.write().entry(key).or_insert(link).clone())
    }

    /// Drops the links to workers that no route leads to.
    pub(super) fn drop_unused_links(&self) {
        let table = self.routes.table();
        let in_use: HashSet<_> =
            table.placements().map(|it| (it.sandbox.worker(), it.endpoint.as_str())).collect();
        self.links.write().retain(|(name, endpoint), _| in_use.contains(&(name, endpoint)));
    }
}

/// Why a call broke off. The worker seldom knows, but the sandbox's record soon does.
impl Agents {
    /// Distinguishes a rollback from a delete, and an undo from a suspend, since a worker reports
    /// each pair alike. Any other error is returned unchanged.
    pub async fn explain_eviction(&self, caller: &Caller, before: &Sandbox, error: Error) -> Error {
        if matches!(error.code, Code::SandboxSuspended | Code::Conflict) {
            let undone = timeout(self.limits.wake_timeout, self.was_undone(caller, before));
            return if Box::pin(undone).await == Ok(true) { rolled_back(before) } else { error };
        }
        if error != Error::evicted() {
            return error;
        }
        Box::pin(self.wait_for_cause(caller, before)).await.unwrap_or_else(|| rolled_back(before))
    }

    /// Waits for a suspend that is under way, and says whether it ended in a new generation. An undo
    /// begins as a suspend does, and its sandbox has a worker throughout, so the copy has its route.
    async fn was_undone(&self, caller: &Caller, before: &Sandbox) -> bool {
        let mut backoff = Backoff::new();
        while let Some(now) = self.routes.cached(caller, &before.into()) {
            if now.sandbox.state() != State::Suspending {
                return now.sandbox.generation != before.generation;
            }
            backoff.wait().await;
        }
        false
    }

    /// Waits briefly for the record to show what took the sandbox out of service. A VM's exit
    /// breaks its calls a moment before the scheduler commits it.
    pub async fn wait_for_cause(&self, caller: &Caller, before: &Sandbox) -> Option<Error> {
        let cause = async {
            let mut backoff = Backoff::new();
            loop {
                if let Err(cause) = self.current_placement(caller, before).await {
                    return cause;
                }
                backoff.wait().await;
            }
        };
        timeout(self.limits.failure_cause_timeout, cause).await.ok()
    }

    /// Returns where the sandbox runs, or `None` if it may run again soon. An error says why its
    /// calls cannot continue.
    pub(super) async fn current_placement(
        &self,
        caller: &Caller,
        before: &Sandbox,
    ) -> Result<Option<Arc<Placement>>> {
        let now = match self.routes.cached(caller, &before.into()) {
            Some(known) => known,
            None => {
                let request = caller
                    .without_idempotency()
                    .request(SandboxRequest { sandbox: before.id.clone() });
                match scheduler_reply(self.leader.scheduler().get_sandbox(request).await) {
                    Ok(route) => self.routes.cache_route(route),
                    Err(error) if error.code == Code::NotFound => return Err(error),
                    Err(_) => return Ok(None),
                }
            }
        };
        if now.sandbox.generation != before.generation && now.sandbox.state() != State::Deleted {
            return Err(rolled_back(before));
        }
        // A pause only stalls streams, so it is never the reason that one broke.
        match unavailable_reason(&now.sandbox).filter(|_| now.sandbox.state() != State::Paused) {
            Some(cause) => Err(cause),
            None => Ok(now.is_running().then_some(now)),
        }
    }
}

/// The state of one call's retries. Only [`Self::run`] is generic, so the rest is compiled once.
struct Retry<'a> {
    agents: &'a Agents,
    caller: &'a Caller,
    sandbox: &'a SandboxRef,
    repeatable: bool,
    /// How long the agent may hold the call, and when that time ends.
    wait: Duration,
    wait_ends: Instant,
    /// When to stop waiting for the sandbox to run.
    deadline: Instant,
    backoff: Backoff,
    /// Where the next attempt goes. If unset, the leader is asked to wake the sandbox first.
    next: Option<Arc<Placement>>,
    /// The only generation in which an attempt may be made.
    generation: Option<u32>,
    /// Since when the worker has been refusing connections.
    away_since: Option<Instant>,
    /// The epoch of the last placement that answered `conflict`.
    conflicted: Option<u64>,
    /// Whether the leader answered that the sandbox is deleted, and that its history is kept.
    deleted_with_history: bool,
}

impl<'a> Retry<'a> {
    fn new(
        agents: &'a Agents,
        caller: &'a Caller,
        sandbox: &'a SandboxRef,
        repeatable: bool,
        wait: Duration,
    ) -> Self {
        let (now, generation) = (Instant::now(), caller.required_generation);
        // This gateway may not have heard yet of the generation that the caller has seen.
        let is_current = |it: &Arc<Placement>| generation <= Some(it.sandbox.generation);
        Self {
            agents,
            caller,
            sandbox,
            repeatable,
            wait,
            wait_ends: now + wait,
            deadline: now + agents.limits.wake_timeout,
            backoff: Backoff::new(),
            next: agents.routes.running(caller, sandbox).filter(is_current),
            generation,
            away_since: None,
            conflicted: None,
            deleted_with_history: false,
        }
    }

    async fn run<T, F: Future<Output = Result<T>>>(
        &mut self,
        attempt: impl Fn(AgentConnection) -> F,
    ) -> Result<T> {
        loop {
            let placement = self.next_placement().await?;
            if self.generation.is_some_and(|only| only != placement.sandbox.generation) {
                return Err(rolled_back(&placement.sandbox));
            }
            let reply = attempt(self.agents.connect(self.caller, Arc::clone(&placement))?);
            let reply = timeout(self.agents.limits.response_timeout + self.wait, reply).await;
            let error = match reply.map_err(|_| timed_out(self.sandbox))? {
                Ok(reply) => return Ok(reply),
                Err(error) => error,
            };
            self.failed(&placement, error).await?;
        }
    }

    async fn next_placement(&mut self) -> Result<Arc<Placement>> {
        if let Some(placement) = self.next.take() {
            return Ok(placement);
        }
        loop {
            let woken = timeout_at(self.deadline, self.agents.wake(self.caller, self.sandbox));
            let placement = woken.await.map_err(|_| not_in_service(self.sandbox))??;
            self.deleted_with_history = placement.sandbox.history_until_unix_ms.is_some();
            match unavailable_reason(&placement.sandbox) {
                Some(error) => return Err(error),
                None if placement.is_running() => return Ok(placement),
                None => self.backoff.wait().await,
            }
        }
    }

    /// Waits until the next attempt is due, or returns the error to give up with.
    async fn failed(&mut self, placement: &Placement, error: Error) -> Result<()> {
        let Self { agents, caller, sandbox, repeatable, .. } = *self;
        let epoch = placement.epoch;
        self.deadline = self.wait_ends.min(Instant::now()) + agents.limits.wake_timeout;
        let away_for = self.away_since.get_or_insert_with(Instant::now).elapsed();
        match error.code {
            // The worker may be restarting. If the sandbox moves instead, the watch will say so.
            untrusted::NOT_SENT if away_for < agents.limits.worker_restart_timeout => {}
            untrusted::NOT_SENT => return Err(untrusted::unreachable()),
            Code::WorkerUnreachable if repeatable && Instant::now() < self.deadline => {
                self.away_since = None;
            }
            // A call that was under way when its sandbox moved also ends with this code.
            Code::Conflict if repeatable && self.conflicted.replace(epoch) != Some(epoch) => {}
            // The cached route is out of date, so the next attempt asks the leader.
            _ if had_no_effect(&error) => {
                self.away_since = None;
                self.backoff.wait().await;
                return Ok(());
            }
            _ => return Err(agents.explain_eviction(caller, &placement.sandbox, error).await),
        }
        // A rollback forgets the idempotency key that makes it safe to repeat what may have arrived.
        if caller.call.idempotency.is_some() && error.code != untrusted::NOT_SENT {
            self.generation = Some(placement.sandbox.generation);
        }
        self.backoff.wait().await;
        self.next = agents.routes.running(caller, sandbox);
        Ok(())
    }
}

/// Why a sandbox cannot serve requests, or `None` if it is running or between states.
pub fn unavailable_reason(sandbox: &Sandbox) -> Option<Error> {
    let (code, problem) = match sandbox.state() {
        State::Paused => (Code::SandboxPaused, "is paused; resume it first"),
        State::Suspended => (Code::SandboxSuspended, "is suspended; resume it first"),
        State::Failed => (
            Code::SandboxFailed,
            "has failed; resume it with `disk_only`, roll it back or delete it",
        ),
        State::Deleted => (Code::NotFound, "has been deleted"),
        State::Unreachable => (Code::WorkerUnreachable, "is on a worker that is silent; try again"),
        State::Running
        | State::Starting
        | State::Suspending
        | State::Resuming
        | State::Unspecified => return None,
    };
    let reason = sandbox.reason.as_ref().map(|why| format!(" ({}: {})", why.code, why.message));
    Some(code.because(format!("sandbox {} {problem}{}", sandbox.id, reason.unwrap_or_default())))
}

pub fn had_no_effect(error: &Error) -> bool {
    matches!(error.code, Code::StaleEpoch | Code::SandboxPaused | Code::SandboxSuspended)
}

pub fn rolled_back(sandbox: &Sandbox) -> Error {
    Code::HistoryChanged.because(format!(
        "sandbox {} went back to a saved state under this request, which undid what it had done",
        sandbox.id
    ))
}

fn timed_out(sandbox: &SandboxRef) -> Error {
    Code::AgentUnresponsive.because(format!("sandbox {sandbox} did not answer in time"))
}

fn not_in_service(sandbox: &SandboxRef) -> Error {
    Code::Unavailable
        .because(format!("sandbox {sandbox} did not come into service in time; try again"))
}
