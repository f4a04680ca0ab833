//! The way from a request to its sandbox's worker.

use std::{sync::Arc, time::Duration};

use coppice_proto::{
    Call, Code, Error, Result,
    agent::workspace_client::WorkspaceClient,
    cluster::{Sandbox, SandboxRequest, State},
    limits::AGENT_MESSAGE_BYTES,
};
use tokio::time::{Instant, timeout, timeout_at};
use tonic::{Request, transport::Channel};

use super::{Caller, Operations, answer, backoff::Backoff, channel, routes::Placement};

/// One placement of a sandbox, ready to be called.
pub struct Workspace {
    pub placement: Arc<Placement>,
    pub channel: Channel,
    call: Call,
}

impl Workspace {
    pub fn client(&self) -> WorkspaceClient<Channel> {
        WorkspaceClient::new(self.channel.clone()).max_decoding_message_size(AGENT_MESSAGE_BYTES)
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        self.call.request(message)
    }
}

impl Operations {
    /// Makes a call into a sandbox. For one that is running, that is the only call made.
    ///
    /// `attempt` runs again whenever it fails with a code that says it had no effect.
    pub(super) async fn reach<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        sandbox: &str,
        attempt: impl Fn(Workspace) -> F,
    ) -> Result<T> {
        self.reach_waiting(caller, sandbox, Duration::ZERO, attempt).await
    }

    /// As [`Self::reach`], for a call that asks the agent to take up to `wait` over its answer.
    pub(super) async fn reach_waiting<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        sandbox: &str,
        wait: Duration,
        attempt: impl Fn(Workspace) -> F,
    ) -> Result<T> {
        let deadline = Instant::now() + self.limits.wake_time;
        let mut backoff = Backoff::new();
        let mut running = self.known(caller, sandbox).filter(|known| known.is_running());
        loop {
            if let Some(placement) = running {
                let answer = attempt(self.workspace(caller, placement)?);
                let answer = timeout(self.limits.answer_time + wait, answer).await;
                match answer.map_err(|_| silent(sandbox))? {
                    Err(error) if had_no_effect(&error) => backoff.wait().await,
                    answer => return answer,
                }
            }
            let woken = timeout_at(deadline, self.wake(caller, sandbox)).await;
            running = woken.map_err(|_| not_in_service(sandbox))??;
            if running.is_none() {
                backoff.wait().await;
            }
        }
    }

    /// What the copy of the routes has.
    pub(super) fn known(&self, caller: &Caller, sandbox: &str) -> Option<Arc<Placement>> {
        self.routes.read().find(&caller.call.tenant, sandbox)
    }

    /// The sandbox if it now runs, and `None` if it is between states.
    async fn wake(&self, caller: &Caller, sandbox: &str) -> Result<Option<Arc<Placement>>> {
        let request = caller.aside().request(SandboxRequest { sandbox: sandbox.to_owned() });
        let placement = match answer(self.scheduler().wake(request).await) {
            Ok(route) => self.learn(route),
            // A worker that is restarting will serve again without the scheduler's help.
            Err(error) if error.code == Code::Unavailable => {
                self.known(caller, sandbox).filter(|known| known.is_running()).ok_or(error)?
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
        let mut workers = self.workers.lock();
        if !workers.contains_key(&placement.endpoint) {
            workers.insert(placement.endpoint.clone(), channel::to(&placement.endpoint)?);
        }
        let (sandbox, epoch) = (placement.sandbox.id.clone(), placement.epoch);
        let call = Call { sandbox, epoch, ..caller.call.clone() };
        Ok(Workspace { channel: workers[&placement.endpoint].clone(), call, placement })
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

fn had_no_effect(error: &Error) -> bool {
    matches!(error.code, Code::StaleEpoch | Code::SandboxPaused | Code::SandboxSuspended)
}

fn silent(sandbox: &str) -> Error {
    Code::AgentUnresponsive.because(format!("sandbox {sandbox} did not answer in time"))
}

fn not_in_service(sandbox: &str) -> Error {
    Code::Unavailable.because(format!(
        "sandbox {sandbox} did not come into service in time; nothing was done, so try again"
    ))
}
