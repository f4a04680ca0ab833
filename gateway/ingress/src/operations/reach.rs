//! The way from a request to its sandbox's worker.

use std::{sync::Arc, time::Duration};

use coppice_mesh::{Callee, Link};
use coppice_proto::{
    Call, Code, Error, Result,
    agent::workspace_client::WorkspaceClient,
    cluster::{Sandbox, SandboxRequest, State},
    limits::AGENT_MESSAGE_BYTES,
};
use tokio::time::{Instant, timeout, timeout_at};
use tonic::Request;

use super::{Caller, Operations, Repeat, backoff::Backoff, call, distrust, routes::Placement};

/// One placement of a sandbox, ready to be called.
pub struct Workspace {
    pub placement: Arc<Placement>,
    pub channel: Link,
    call: Call,
}

impl Workspace {
    pub fn client(&self) -> WorkspaceClient<Link> {
        WorkspaceClient::new(self.channel.clone()).max_decoding_message_size(AGENT_MESSAGE_BYTES)
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        self.call.request(message)
    }
}

impl Operations {
    /// Makes a call into a sandbox. For one that is running, that is the only call made.
    ///
    /// `attempt` runs again whenever it fails with a code that says it had no effect, so a
    /// request waits through a move and through a restart of the worker.
    pub(super) async fn reach<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        sandbox: &str,
        attempt: impl Fn(Workspace) -> F,
    ) -> Result<T> {
        // The agent keeps the keys.
        let safe = caller.call.idempotency.is_some();
        self.persist(caller, sandbox, safe, Duration::ZERO, attempt).await
    }

    /// As [`Self::reach`], for a call that may be made twice, and so also after it was cut. It may
    /// ask the agent to take up to `wait` over its answer.
    pub(super) async fn reach_repeatable<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        sandbox: &str,
        wait: Duration,
        attempt: impl Fn(Workspace) -> F,
    ) -> Result<T> {
        self.persist(caller, sandbox, true, wait, attempt).await
    }

    async fn persist<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        sandbox: &str,
        safe: bool,
        wait: Duration,
        attempt: impl Fn(Workspace) -> F,
    ) -> Result<T> {
        let waited = Instant::now() + wait;
        let mut deadline = Instant::now() + self.limits.wake_time;
        let (mut backoff, mut away_since, mut conflicted) = (Backoff::new(), None, None);
        let mut running = self.running(caller, sandbox);
        loop {
            while let Some(placement) = running {
                let epoch = placement.epoch;
                let answer = attempt(self.workspace(caller, Arc::clone(&placement))?);
                let answer = timeout(self.limits.answer_time + wait, answer).await;
                let error = match answer.map_err(|_| silent(sandbox))? {
                    Ok(answer) => return Ok(answer),
                    Err(error) => error,
                };
                deadline = waited.min(Instant::now()) + self.limits.wake_time;
                let away_for = away_since.get_or_insert_with(Instant::now).elapsed();
                match error.code {
                    // The worker may be restarting, and if the sandbox moves the watch will tell.
                    distrust::UNSENT if away_for < self.limits.restart_time => {}
                    distrust::UNSENT => return Err(distrust::unreachable()),
                    Code::WorkerUnreachable if safe && Instant::now() < deadline => {
                        away_since = None;
                    }
                    // This is also how a call ends that was under way when its sandbox moved.
                    Code::Conflict if safe && conflicted.replace(epoch) != Some(epoch) => {}
                    _ if had_no_effect(&error) => {
                        away_since = None;
                        backoff.wait().await;
                        break;
                    }
                    _ => {
                        return Err(self.explain_eviction(caller, &placement.sandbox, error).await);
                    }
                }
                backoff.wait().await;
                running = self.running(caller, sandbox);
            }
            let woken = timeout_at(deadline, self.wake(caller, sandbox)).await;
            running = woken.map_err(|_| not_in_service(sandbox))??;
            if running.is_none() {
                backoff.wait().await;
            }
        }
    }

    /// Succeeds once the sandbox runs, and wakes it as any request would. Its guest is not asked.
    pub async fn rouse(&self, caller: &Caller, sandbox: &str) -> Result<()> {
        self.reach(caller, sandbox, |_| async { Ok(()) }).await
    }

    /// What the copy of the routes has.
    pub(super) fn known(&self, caller: &Caller, sandbox: &str) -> Option<Arc<Placement>> {
        self.routes.read().find(&caller.call.tenant, sandbox)
    }

    fn running(&self, caller: &Caller, sandbox: &str) -> Option<Arc<Placement>> {
        self.known(caller, sandbox).filter(|known| known.is_running())
    }

    /// The sandbox if it now runs, and `None` if it is between states.
    async fn wake(&self, caller: &Caller, sandbox: &str) -> Result<Option<Arc<Placement>>> {
        let (aside, request) = (caller.aside(), SandboxRequest { sandbox: sandbox.to_owned() });
        let placement = match call!(self.scheduler().wake, &aside, Repeat::Safe, request).await {
            Ok(route) => self.learn(route),
            // A worker that is restarting will serve again without the scheduler's help.
            Err(error) if matches!(error.code, Code::Unavailable | Code::NoLeader) => {
                // An earlier attempt may have had its effect, which `no_leader` would deny.
                self.running(caller, sandbox).ok_or(Error { code: Code::Unavailable, ..error })?
            }
            Err(error) => return Err(error),
        };
        match refusal(&placement.sandbox) {
            Some(error) => Err(error),
            None => Ok(placement.is_running().then_some(placement)),
        }
    }

    pub(super) fn workspace(
        &self,
        caller: &Caller,
        placement: Arc<Placement>,
    ) -> Result<Workspace> {
        caller.check_token(&placement.sandbox)?;
        let worker = (placement.sandbox.worker().to_owned(), placement.endpoint.clone());
        let linked = self.workers.read().get(&worker).cloned();
        let channel = match linked {
            Some(link) => link,
            None => {
                let link = self.dialer.link(&worker.1, Callee::Worker(&worker.0));
                let link = link.map_err(|error| Code::Internal.because(error.message))?;
                self.workers.write().entry(worker).or_insert(link).clone()
            }
        };
        let (sandbox, epoch) = (placement.sandbox.id.clone(), placement.epoch);
        Ok(Workspace { channel, call: Call { sandbox, epoch, ..caller.call.clone() }, placement })
    }
}

/// Why a sandbox takes no requests, unless it does or is on its way to.
pub fn refusal(sandbox: &Sandbox) -> Option<Error> {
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

fn silent(sandbox: &str) -> Error {
    Code::AgentUnresponsive.because(format!("sandbox {sandbox} did not answer in time"))
}

fn not_in_service(sandbox: &str) -> Error {
    Code::Unavailable
        .because(format!("sandbox {sandbox} did not come into service in time; try again"))
}
