//! Why a call into a sandbox broke off. Its worker seldom knows, but its record soon does.

use std::sync::Arc;

use coppice_proto::{
    Code, Error, Result,
    cluster::{Sandbox, SandboxRequest, State},
};
use tokio::time::timeout;

use super::{Caller, Operations, Placement, answer, backoff::Backoff, refusal};

impl Operations {
    /// Tells a rollback from a delete, which a worker reports alike. Any other error is kept.
    pub async fn explain_eviction(&self, caller: &Caller, was: &Sandbox, error: Error) -> Error {
        if error != Error::evicted() {
            return error;
        }
        Box::pin(self.await_cause(caller, was)).await.unwrap_or_else(|| rolled_back(was))
    }

    /// What took the sandbox out of service, if anything has. A VM's end breaks its calls a moment
    /// before the news of it is committed.
    pub async fn await_cause(&self, caller: &Caller, was: &Sandbox) -> Option<Error> {
        let cause = async {
            let mut backoff = Backoff::new();
            loop {
                if let Err(cause) = self.whereabouts(caller, was).await {
                    return cause;
                }
                backoff.wait().await;
            }
        };
        timeout(self.limits.inquest_time, cause).await.ok()
    }

    /// Where the sandbox runs, `None` if it may again soon, or else why its calls are over.
    pub(super) async fn whereabouts(
        &self,
        caller: &Caller,
        was: &Sandbox,
    ) -> Result<Option<Arc<Placement>>> {
        let now = match self.known(caller, &was.id) {
            Some(known) => known,
            None => {
                let request = caller.aside().request(SandboxRequest { sandbox: was.id.clone() });
                match answer(self.scheduler().get_sandbox(request).await) {
                    Ok(route) => self.learn(route),
                    Err(error) if error.code == Code::NotFound => return Err(error),
                    Err(_) => return Ok(None),
                }
            }
        };
        if now.sandbox.generation != was.generation && now.sandbox.state() != State::Deleted {
            return Err(rolled_back(was));
        }
        // A pause stalls streams, and so is never why one broke.
        match refusal(&now.sandbox).filter(|_| now.sandbox.state() != State::Paused) {
            Some(cause) => Err(cause),
            None => Ok(now.is_running().then_some(now)),
        }
    }
}

pub fn rolled_back(sandbox: &Sandbox) -> Error {
    Code::HistoryChanged.because(format!(
        "sandbox {} went back to a saved state under this request, which undid what it had done",
        sandbox.id
    ))
}
