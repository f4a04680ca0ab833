//! The fence: a process that kills `failover` sandboxes' VMs when the worker's lease ends.
//!
//! It is a process of its own because a worker that is stuck or dead is just what lets a lease end.
//! The worker keeps a copy of all that the fence knows, so each can brief the other's successor.
//! In case both die, each placement that is held also has a file.

mod client;
mod server;
mod state;
#[cfg(test)]
mod tests;

use std::{
    convert::Infallible,
    fs::{self, File},
    io::ErrorKind,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use tokio::{sync::Mutex, time::sleep};

use self::{
    client::Client,
    state::{Held, Request, State},
};
pub use self::{server::serve, state::boot_time};
use super::supervisor::{DaemonCommand, Keeper};
use crate::sys::{cgroup::Cgroup, process::Process};

/// How often the fence is asked whether it still works.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// The worker's end. No process is started until there is a VM to hold.
pub struct FenceKeeper {
    keeper: Keeper<Client>,
    vms: PathBuf,
    /// Has an empty file for each placement that is held. Whatever loses one ends its VM too.
    marks: PathBuf,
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
        let marks = data_dir.join("held");
        fs::create_dir_all(&marks).with_context(|| format!("making {}", marks.display()))?;
        let this = Self { keeper, vms: vms.to_owned(), marks, known, briefed };
        if found {
            this.ask(Request::Show).await?;
        }
        this.kill_strays()?;
        // So that the next exchange tells the fence of them.
        *this.briefed.lock().await = None;
        Ok(this)
    }

    /// Kills the VMs of a fence that died with its worker. Nobody knows when their lease ended.
    fn kill_strays(&self) -> Result<()> {
        let mut known = self.known.lock();
        for mark in fs::read_dir(&self.marks)? {
            let placement = mark?.file_name().to_string_lossy().into_owned();
            let stray = Held { record: self.record(&placement), doomed: true };
            known.held.entry(placement).or_insert(stray);
        }
        known.kill_doomed();
        Ok(())
    }

    fn record(&self, placement: &str) -> PathBuf {
        Cgroup::record_in(&self.vms.join(placement))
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

    pub async fn extend(&self, until: Duration) -> Result<()> {
        let mut briefed = self.briefed.lock().await;
        if self.known.lock().held.is_empty() {
            // The fence, if there is one, hears of it before it next holds anything.
            self.known.lock().note(Request::Extend { until });
            *briefed = None;
            return Ok(());
        }
        drop(briefed);
        self.ask(Request::Extend { until }).await
    }

    pub async fn hold(&self, placement: &str) -> Result<()> {
        let record = self.record(placement);
        let request = Request::Hold { placement: placement.to_owned(), record };
        {
            // If the caller gives up half way, `let_go` must still know that there is work to do.
            let _turn = self.briefed.lock().await;
            self.known.lock().note(request.clone());
        }
        File::create(self.marks.join(placement)).context("marking it as held")?;
        self.ask(request).await
    }

    pub async fn let_go(&self, placement: &str) -> Result<()> {
        if !self.holds(placement) {
            return Ok(());
        }
        match fs::remove_file(self.marks.join(placement)) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => self.ask(Request::LetGo { placement: placement.to_owned() }).await,
        }
    }

    pub async fn has_killed(&self, placement: &str) -> bool {
        if self.holds(placement) && self.ask(Request::Show).await.is_err() {
            self.known.lock().expire(boot_time());
        }
        self.known.lock().held.get(placement).is_some_and(|vm| vm.doomed)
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
