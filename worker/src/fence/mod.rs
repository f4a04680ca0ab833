//! The fence: a process that kills `failover` sandboxes' VMs when the worker's lease ends.
//!
//! It is a process of its own because a worker that is stuck or dead is just what lets a lease end.
//! The worker keeps a copy of all that the fence knows, so each can brief the other's successor.

mod client;
mod server;
mod state;
#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Result;
use async_trait::async_trait;
use tokio::{sync::Mutex, time::sleep};

pub use self::server::serve;
use self::{
    client::Client,
    state::{Request, State, boot_time},
};
use crate::{
    jail::Process,
    keeper::{DaemonCommand, Keeper},
    reconciler::Fence,
    vm::Folder,
};

/// How often the fence is asked whether it still works.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// The worker's end. No process is started until there is a VM to hold.
pub struct FenceKeeper {
    keeper: Keeper<Client>,
    vms: PathBuf,
    known: parking_lot::Mutex<State>,
    /// The process that knows as much. Locked for each exchange, so none overtakes.
    briefed: Mutex<Option<Process>>,
}

impl FenceKeeper {
    /// Learns what the fence of an earlier worker process holds, if there is one.
    pub async fn find(command: DaemonCommand, data_dir: &Path, vms: &Path) -> Result<Self> {
        let keeper = Keeper::new(command, data_dir);
        let found = keeper.find().await.is_some();
        let (known, briefed) = Default::default();
        let this = Self { keeper, vms: vms.to_owned(), known, briefed };
        if found {
            this.ask(Request::Show).await?;
        }
        Ok(this)
    }

    pub fn placements(&self) -> Vec<String> {
        self.known.lock().held.keys().cloned().collect()
    }

    /// Replaces a fence that has ended or does not answer.
    pub async fn tend(&self) -> Infallible {
        loop {
            sleep(CHECK_INTERVAL).await;
            let needed = !self.known.lock().held.is_empty();
            if needed && let Err(error) = self.ask(Request::Show).await {
                tracing::error!("the worker stands in for its fence: {error:#}");
                let mut known = self.known.lock();
                known.expire(boot_time());
                known.kill_doomed();
            }
        }
    }

    /// Ends the fence, unless it holds something.
    pub async fn release(&self) -> Result<()> {
        self.keeper.release().await
    }

    fn holds(&self, placement: &str) -> bool {
        self.known.lock().held.contains_key(placement)
    }

    async fn ask(&self, request: Request) -> Result<()> {
        let mut briefed = self.briefed.lock().await;
        match self.exchange(&mut briefed, &request).await {
            // That one is gone now, and this starts another.
            Err(_) => self.exchange(&mut briefed, &request).await,
            done => done,
        }
    }

    async fn exchange(&self, briefed: &mut Option<Process>, request: &Request) -> Result<()> {
        let fence = self.keeper.get().await?;
        let talk = async {
            if briefed.as_ref().is_none_or(Process::has_exited) {
                let known = self.known.lock().clone();
                fence.client.ask(&Request::Learn(known)).await?;
            }
            fence.client.ask(request).await
        };
        match talk.await {
            Ok(state) => {
                (*self.known.lock(), *briefed) = (state, Some(fence.process));
                Ok(())
            }
            Err(error) => {
                fence.process.kill();
                fence.process.exited().await;
                Err(error)
            }
        }
    }
}

#[async_trait]
impl Fence for FenceKeeper {
    fn now(&self) -> Duration {
        boot_time()
    }

    async fn extend(&self, until: Duration) -> Result<()> {
        let briefed = self.briefed.lock().await;
        if briefed.is_none() && self.known.lock().held.is_empty() {
            self.known.lock().note(Request::Extend { until });
            return Ok(());
        }
        drop(briefed);
        self.ask(Request::Extend { until }).await
    }

    async fn hold(&self, placement: &str) -> Result<()> {
        let record = Folder::new(&self.vms, placement.to_owned()).cgroup_record();
        let request = Request::Hold { placement: placement.to_owned(), record };
        {
            // If the caller gives up half way, `let_go` must still know that there is work to do.
            let _turn = self.briefed.lock().await;
            self.known.lock().note(request.clone());
        }
        self.ask(request).await
    }

    async fn let_go(&self, placement: &str) -> Result<()> {
        if self.holds(placement) {
            self.ask(Request::LetGo { placement: placement.to_owned() }).await?;
        }
        Ok(())
    }

    async fn has_killed(&self, placement: &str) -> bool {
        if self.holds(placement) && self.ask(Request::Show).await.is_err() {
            self.known.lock().expire(boot_time());
        }
        self.known.lock().held.get(placement).is_some_and(|vm| vm.doomed)
    }
}
