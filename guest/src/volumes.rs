//! The volumes that the guest mounts. `coppice_fuse` serves them from a thread of its own, which
//! starts with the first mount, so a sandbox with no volume pays only for a listening socket.

use std::{
    io,
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use coppice_fuse::Mounts;
use coppice_proto::{Code, Result, agent::VolumeMount};
use tokio::{sync::OnceCell, task::spawn_blocking};

use crate::files::UNSYNCED;

pub struct Volumes {
    /// The host's connections wait in its backlog until the thread starts.
    listener: TcpListener,
    mounts: OnceCell<Arc<Mounts>>,
    /// How many of the API's changes on other mounts than the root disk are committed.
    synced_changes: AtomicU64,
}

impl Volumes {
    pub fn new(listener: TcpListener) -> Self {
        Self { listener, mounts: OnceCell::new(), synced_changes: AtomicU64::new(0) }
    }

    pub fn has_mounts(&self) -> bool {
        self.mounts.get().is_some_and(|mounts| !mounts.is_empty())
    }

    pub async fn set(&self, wanted: Vec<VolumeMount>) -> Result<()> {
        let start = || async { Mounts::start(self.listener.try_clone()?).map(Arc::new) };
        let set = async {
            let mounts = self.mounts.get_or_try_init(start).await?.clone();
            spawn_blocking(move || mounts.set(&wanted)).await?
        };
        set.await.map_err(|error| {
            use io::ErrorKind::*;
            let is_bad_path = matches!(
                error.kind(),
                AlreadyExists | InvalidFilename | InvalidInput | NotADirectory | NotFound
            );
            let code = if is_bad_path { Code::InvalidRequest } else { Code::Internal };
            code.because(error.to_string())
        })
    }

    /// Hands the host all that has been closed.
    pub async fn flush(&self) {
        if let Some(mounts) = self.mounts.get() {
            mounts.flush().await;
        }
    }

    /// Commits what the API has changed. A change on the root disk never waits for a volume.
    pub async fn sync_api_changes(&self) -> io::Result<()> {
        let changes = UNSYNCED.changes_on_other_mounts();
        if let Some(mounts) = self.mounts.get()
            && changes > self.synced_changes.load(Relaxed)
        {
            mounts.sync().await?;
            self.synced_changes.fetch_max(changes, Relaxed);
        }
        Ok(())
    }
}
