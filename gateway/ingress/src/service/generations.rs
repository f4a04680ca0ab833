//! Notifies open requests when the sandbox tokens that they use are revoked.

use std::{collections::HashMap, future::pending};

use coppice_proto::{Code, Error, Result, SandboxId, cluster::Sandbox};
use parking_lot::Mutex;
use tokio::sync::watch;

/// The latest token generation of each sandbox whose tokens are in use.
#[derive(Default)]
pub struct TokenGenerations(Mutex<HashMap<SandboxId, watch::Sender<u32>>>);

/// The generation of the token that a request presented.
#[derive(Clone, Debug)]
pub struct TokenGeneration {
    own: u32,
    latest: watch::Receiver<u32>,
}

impl TokenGenerations {
    pub fn follow(&self, sandbox: &Sandbox) -> TokenGeneration {
        let id = SandboxId::from_stored(&sandbox.id);
        let latest = self.0.lock().entry(id).or_default().subscribe();
        TokenGeneration { own: sandbox.token_generation, latest }
    }

    /// Call this after the record is in the route table. A request that subscribes too late to be
    /// notified then finds the record there, and fails [`TokenGeneration::check`].
    pub fn publish(&self, sandbox: &str, generation: u32) {
        if generation > 0
            && let Some(latest) = self.0.lock().get(sandbox)
            && *latest.borrow() < generation
        {
            latest.send_replace(generation);
        }
    }

    pub fn sweep(&self) {
        self.0.lock().retain(|_, latest| !latest.is_closed());
    }
}

impl TokenGeneration {
    pub fn check(&self, sandbox: &Sandbox) -> Result<()> {
        if sandbox.token_generation > self.own { Err(revoked()) } else { Ok(()) }
    }

    pub async fn ended(mut self) -> Error {
        if self.latest.wait_for(|latest| *latest > self.own).await.is_err() {
            return pending().await;
        }
        revoked()
    }
}

pub fn revoked() -> Error {
    Code::Unauthorized.because("the sandbox's tokens have been revoked; get a new one")
}
