//! Each sandbox's history: its commands with their output, its network log and its metrics.
//!
//! ```text
//! commands ─┐                                      ┌─► reads, in any state
//! gateway ──┼─► recorder ─► file, on this disk ────┤
//! meter ────┘                 ▲                    └─► an image, with each capture
//!                             └── the next placement starts from that image
//! ```
//!
//! A history is an append-only [`Log`]. The scheduler holds its image apart from the sandbox's
//! snapshots, so a rollback does not erase it.
//!
//! Nothing here can harm a sandbox. A command never waits for the disk or the store on its account,
//! it shares no file with a VM and no chunk with a snapshot, and a capture waits for it only
//! briefly. A failure is logged and counted, and costs only records.

mod commands;
mod file;
mod framing;
mod log;
mod meter;
mod recorder;
#[cfg(test)]
mod tests;

use std::{
    collections::{HashMap, HashSet},
    fs::{self, DirBuilder, File},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use async_trait::async_trait;
use coppice_proto::{
    Call, Epoch,
    agent::RunRequest,
    cluster::{Assignment, NetworkRecord},
};
use coppice_storage::{Image, Store};
use coppice_telemetry::Counter;
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

pub use self::{
    commands::{CommandState, Tap},
    log::Log,
    recorder::{Recorder, Superseded},
};
use crate::{host::Host, limiter::TenantLimiter, placement::PlacementId, vm::VmDir};

/// How many histories are held in memory at once for each purpose in [`Shared`].
const AT_ONCE: usize = 8;

static FAILURES: Counter<1> = Counter::new(
    "coppice_worker_history_failures",
    "Times that a sandbox's history could not be loaded, written or stored",
    ["action"],
);

/// The histories of the sandboxes that this worker holds.
pub struct Histories {
    shared: Arc<Shared>,
    /// The recorder of each sandbox's latest placement, by the sandbox's id.
    recorders: Mutex<HashMap<String, Arc<Recorder>>>,
}

struct Shared {
    dir: PathBuf,
    store: Store,
    network: Arc<dyn NetworkLogs>,
    /// Turns to read a local file, to download a placement's history, and to read a stored one for
    /// a user. They are separate, so that neither a slow store nor one tenant holds up the rest.
    reads: Semaphore,
    loads: Semaphore,
    stored_reads: TenantLimiter,
    /// A guest decides how large its disk's manifest is, so only one is read at a time.
    measuring: Semaphore,
}

/// The egress gateway, as far as histories need it.
#[async_trait]
trait NetworkLogs: Send + Sync {
    /// What a placement reached and was refused since the gateway attached it.
    async fn of(&self, placement: &PlacementId) -> Result<Vec<NetworkRecord>>;
}

#[async_trait]
impl NetworkLogs for Host {
    async fn of(&self, placement: &PlacementId) -> Result<Vec<NetworkRecord>> {
        Ok(self.gateway.supervisor.get().await?.client.log(placement.as_str()).await?)
    }
}

impl Histories {
    pub fn new(host: &Arc<Host>) -> Result<Arc<Self>> {
        let dir = host.data_dir.join("histories");
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&dir);
        made.with_context(|| format!("making {}", dir.display()))?;
        remove_strays(&dir, &VmDir::all(&host.vms)?)?;
        ["load", "write", "store"].into_iter().for_each(|action| FAILURES.add([action], 0));
        Ok(Self::in_dir(dir, host.store.clone(), host.clone()))
    }

    fn in_dir(dir: PathBuf, store: Store, network: Arc<dyn NetworkLogs>) -> Arc<Self> {
        let (reads, loads) = (Semaphore::new(AT_ONCE), Semaphore::new(AT_ONCE));
        let stored_reads = TenantLimiter::new(AT_ONCE / 2);
        let shared = Shared {
            dir,
            store,
            network,
            reads,
            loads,
            stored_reads,
            measuring: Semaphore::new(1),
        };
        Arc::new(Self { shared: Arc::new(shared), recorders: Mutex::default() })
    }

    /// Returns the recorder of a new placement, which takes over from any earlier one of its
    /// sandbox. It does no I/O. `assignments` always holds the latest assignment.
    pub fn open(&self, assignments: watch::Receiver<Assignment>) -> Arc<Recorder> {
        let (mut recorders, sandbox) =
            (self.recorders.lock(), assignments.borrow().sandbox.clone());
        let earlier = recorders.get(&sandbox).map(Arc::as_ref);
        let recorder = Arc::new(Recorder::new(self.shared.clone(), assignments, earlier));
        recorders.insert(sandbox, recorder.clone());
        recorder
    }

    pub fn find(&self, placement: &PlacementId) -> Option<Arc<Recorder>> {
        let recorders = self.recorders.lock();
        let recorder = recorders.get(sandbox_of(placement.as_str()));
        recorder.filter(|recorder| recorder.placement == *placement).cloned()
    }

    /// Begins to record a command that is about to be sent to its agent.
    pub fn tap(&self, call: &Call, request: &RunRequest) -> Option<Tap> {
        Tap::new(self.find(&PlacementId::new(&call.sandbox, Epoch(call.epoch)))?, request)
    }

    /// Reads a history from the store.
    pub async fn read_stored(&self, tenant: &str, image: &Image) -> Result<Log> {
        let _turn = self.shared.stored_reads.acquire(tenant).await?;
        let bytes = file::download(image).await?;
        tokio::task::spawn_blocking(move || Log::read(&bytes)).await?
    }

    /// Deletes the local copy of a placement's history, unless a later placement has taken it over.
    pub async fn discard(&self, placement: &PlacementId) {
        if let Some(recorder) = self.find(placement) {
            recorder.close().await;
        }
        let sandbox = sandbox_of(placement.as_str());
        let unlinked = {
            let mut recorders = self.recorders.lock();
            if recorders.get(sandbox).is_some_and(|latest| latest.placement != *placement) {
                return;
            }
            recorders.remove(sandbox);
            let path = self.shared.dir.join(sandbox);
            File::open(&path).and_then(|file| fs::remove_file(&path).map(|()| file))
        };
        // The last close frees the file's blocks, which can take a while.
        if let Ok(file) = unlinked {
            tokio::task::spawn_blocking(|| drop(file));
        }
    }

    /// Writes what is still in memory, as the worker is stopping.
    pub async fn flush(&self) {
        let recorders = Vec::from_iter(self.recorders.lock().values().cloned());
        join_all(recorders.iter().map(|recorder| recorder.flush_briefly())).await;
    }
}

/// Removes what a crash left of sandboxes that have no VM directory.
fn remove_strays(dir: &Path, vms: &[VmDir]) -> Result<()> {
    let held = HashSet::<&str>::from_iter(vms.iter().map(|vm| sandbox_of(vm.name())));
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if !held.contains(&*entry.file_name().to_string_lossy()) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

fn sandbox_of(placement: &str) -> &str {
    placement.split_once('-').map_or(placement, |(sandbox, _)| sandbox)
}

fn unix_ms() -> u64 {
    let since = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    since.as_millis().try_into().unwrap_or(u64::MAX)
}
