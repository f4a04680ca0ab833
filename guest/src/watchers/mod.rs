//! The sandbox's file watchers. They belong to the agent and not to a call, so a reader that comes
//! back after a dropped connection, a suspend or a branch has missed nothing.
//!
//! A `watcher` turns what its `tree` of directories reports into a `log` that streams follow.

mod log;
#[cfg(test)]
mod tests;
mod tree;
mod watcher;

use std::{collections::HashMap, sync::Arc};

use coppice_proto::{
    Code, Result,
    agent::{Changes, ReadWatchRequest, WatchRequest},
};
use futures::Stream;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use self::{tree::Tree, watcher::Watcher};
use crate::{failure::quoted, files::at_path};

const MAX_WATCHERS: usize = 16;
/// The limit on watched directories, over all watchers.
const MAX_DIRS: usize = 32_768;

pub struct Watchers {
    known: Mutex<HashMap<String, Arc<Watcher>>>,
    dirs: Arc<Semaphore>,
    /// Starts are serialised, so that the limit holds and a retry finds the first attempt's
    /// watcher.
    start_lock: tokio::sync::Mutex<()>,
}

impl Watchers {
    pub fn new() -> Self {
        Self::within(MAX_DIRS)
    }

    fn within(dirs: usize) -> Self {
        let dirs = Arc::new(Semaphore::new(dirs));
        Self { known: Mutex::default(), dirs, start_lock: tokio::sync::Mutex::default() }
    }

    pub async fn start(&self, request: WatchRequest) -> Result<()> {
        let _lock = self.start_lock.lock().await;
        if self.known.lock().contains_key(&request.id) {
            return Ok(());
        }
        let tree = loop {
            match self.open(&request).await {
                Err(error)
                    if error.code == Code::LimitExceeded && self.evict_idle_watcher().await => {}
                opened => break opened?,
            }
        };
        let watcher = Watcher::start(tree, request.entries)
            .map_err(|error| Code::LimitExceeded.because(format!("cannot watch: {error}")))?;
        self.known.lock().insert(request.id, watcher);
        Ok(())
    }

    pub async fn read(
        &self,
        ReadWatchRequest { id, position, follow }: ReadWatchRequest,
    ) -> Result<impl Stream<Item = Result<Changes>> + use<>> {
        let watcher = self.known.lock().get(&id).cloned();
        watcher.ok_or_else(|| unknown(&id))?.read(position, follow).await
    }

    pub async fn stop(&self, id: &str) -> Result<()> {
        let watcher = self.known.lock().remove(id).ok_or_else(|| unknown(id))?;
        watcher.stop(Code::NotFound.because("the watcher was stopped")).await;
        Ok(())
    }

    async fn open(&self, request: &WatchRequest) -> Result<Tree> {
        if self.known.lock().len() >= MAX_WATCHERS {
            return Err(Code::LimitExceeded
                .because(format!("the sandbox has {MAX_WATCHERS} watchers; close one first")));
        }
        let (recursive, permits) = (request.recursive, self.dirs.clone());
        let dir = request.folder.clone().unwrap_or_default();
        at_path(dir, "watch", move |root, _| Ok(Tree::open(root.into(), recursive, permits)))
            .await?
    }

    /// Stops the watcher that has gone unread for longest, unless all are being read.
    async fn evict_idle_watcher(&self) -> bool {
        let unread =
            |(id, watcher): (&String, &Arc<Watcher>)| Some((watcher.unread_for()?, id.clone()));
        let Some((_, id)) = self.known.lock().iter().filter_map(unread).max() else { return false };
        self.stop(&id).await.is_ok()
    }
}

fn unknown(id: &str) -> coppice_proto::Error {
    Code::NotFound.because(format!("the sandbox has no watcher {}; watch anew", quoted(id)))
}
