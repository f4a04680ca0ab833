//! The fence: a process that kills `failover` sandboxes' VMs when the worker's lease ends.
//!
//! It is a separate process because a stuck or dead worker is the very thing that lets a lease end.
//! The worker keeps a copy of the fence's state, so either can restore the other after a restart.
//! In case both die, each registered placement also has a marker file.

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
    state::{Registration, Request, State},
};
pub use self::{server::serve, state::boot_time};
use super::supervisor::{DaemonCommand, Supervisor};
use crate::{
    placement::PlacementId,
    sys::{cgroup::Cgroup, process::Process},
};

/// The interval between health checks of the fence.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Supervises the fence. No process is started until a placement is registered.
pub struct FenceSupervisor {
    supervisor: Supervisor<Client>,
    vms: PathBuf,
    /// Holds an empty file for each registered placement. The files need no sync, since a host
    /// crash ends the VMs too.
    markers: PathBuf,
    known: parking_lot::Mutex<State>,
    /// The fence process that has been sent `known`. The lock is held for each exchange, to keep
    /// them in order.
    synced: Mutex<Option<Process>>,
}

impl FenceSupervisor {
    /// Reads the state of the fence that an earlier worker process left, if there is one.
    pub async fn find(command: DaemonCommand, data_dir: &Path, vms: &Path) -> Result<Self> {
        let supervisor = Supervisor::new(command, data_dir);
        let found = supervisor.find().await.is_some();
        let (known, synced) = Default::default();
        let markers = data_dir.join("held");
        fs::create_dir_all(&markers).with_context(|| format!("making {}", markers.display()))?;
        let this = Self { supervisor, vms: vms.to_owned(), markers, known, synced };
        if found {
            this.call(Request::Show).await?;
        }
        this.kill_orphans()?;
        // This makes the next exchange send the orphans to the fence.
        *this.synced.lock().await = None;
        Ok(this)
    }

    /// Kills the VMs of a fence that died with its worker. Their lease may have ended at any time
    /// since.
    fn kill_orphans(&self) -> Result<()> {
        let mut known = self.known.lock();
        for marker in fs::read_dir(&self.markers)? {
            let placement = PlacementId::from_name(marker?.file_name().to_string_lossy());
            let orphan = Registration { record: self.record(&placement), doomed: true };
            known.held.entry(placement.to_string()).or_insert(orphan);
        }
        known.kill_expired();
        Ok(())
    }

    fn record(&self, placement: &PlacementId) -> PathBuf {
        Cgroup::record_in(&self.vms.join(placement.as_str()))
    }

    pub fn placements(&self) -> Vec<PlacementId> {
        self.known.lock().held.keys().map(PlacementId::from_name).collect()
    }

    /// Replaces a fence that has ended or does not answer.
    pub async fn supervise(&self) -> Infallible {
        loop {
            sleep(CHECK_INTERVAL).await;
            let needed = !self.known.lock().held.is_empty();
            if needed && let Err(error) = self.call(Request::Show).await {
                tracing::error!(
                    "the fence is down, so the worker enforces the lease itself: {error:#}"
                );
                let mut known = self.known.lock();
                known.expire(boot_time());
                known.kill_expired();
            }
        }
    }

    /// Stops the fence, unless a placement is registered.
    pub async fn release(&self) -> Result<()> {
        self.supervisor.release().await
    }

    pub async fn extend(&self, until: Duration) -> Result<()> {
        let mut synced = self.synced.lock().await;
        if self.known.lock().held.is_empty() {
            // A running fence gets the new deadline with the next registration.
            self.known.lock().note(Request::Extend { until });
            *synced = None;
            return Ok(());
        }
        drop(synced);
        self.call(Request::Extend { until }).await
    }

    pub async fn register(&self, placement: &PlacementId) -> Result<()> {
        let record = self.record(placement);
        let request = Request::Hold { placement: placement.to_string(), record };
        {
            // Record it first, so that `unregister` still cleans up if the caller is cancelled half
            // way.
            let _lock = self.synced.lock().await;
            self.known.lock().note(request.clone());
        }
        File::create(self.markers.join(placement.as_str())).context("marking it as held")?;
        self.call(request).await
    }

    pub async fn unregister(&self, placement: &PlacementId) -> Result<()> {
        if !self.holds(placement) {
            return Ok(());
        }
        match fs::remove_file(self.markers.join(placement.as_str())) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
            _ => self.call(Request::LetGo { placement: placement.to_string() }).await,
        }
    }

    pub async fn has_killed(&self, placement: &PlacementId) -> bool {
        if self.holds(placement) && self.call(Request::Show).await.is_err() {
            self.known.lock().expire(boot_time());
        }
        self.known.lock().held.get(placement.as_str()).is_some_and(|vm| vm.doomed)
    }

    fn holds(&self, placement: &PlacementId) -> bool {
        self.known.lock().held.contains_key(placement.as_str())
    }

    async fn call(&self, request: Request) -> Result<()> {
        let mut synced = self.synced.lock().await;
        match self.exchange(&mut synced, &request).await {
            // The failed exchange killed that fence, so this one starts another.
            Err(_) => self.exchange(&mut synced, &request).await,
            done => done,
        }
    }

    async fn exchange(&self, synced: &mut Option<Process>, request: &Request) -> Result<()> {
        let fence = self.supervisor.get().await?;
        let send = async {
            if synced.as_ref().is_none_or(Process::has_exited) {
                let known = self.known.lock().clone();
                fence.client.call(&Request::Learn(known)).await?;
            }
            fence.client.call(request).await
        };
        match send.await {
            Ok(state) => {
                (*self.known.lock(), *synced) = (state, Some(fence.process));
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
