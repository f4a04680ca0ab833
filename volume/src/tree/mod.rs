//! The back end of Coppice's own volumes: a filesystem in one table of the chunk store.
//!
//! ```text
//! Write ─► a handle's draft ─Publish─► the log ─► upload ─► compare-and-swap of the head
//!                   Create, Rename, … ─┘  ▲                       │ another writer was first
//!                                         └─ replay on its commit ┘
//! ```
//!
//! Why this is safe:
//!
//! - **Nothing answered is lost.** A `Sync` returns once the coordinator has accepted a root whose
//!   chunks are all stored. Until then the log keeps every change, and each failure is retried.
//! - **No change is applied twice.** The view stays on its commit while the outcome of one of this
//!   mount's commits is unknown, and that commit is repeated until the outcome is known.
//! - **No file mixes two writers' data.** A handle keeps the content that it opened, and `Publish`
//!   replaces a file's whole content. A commit holds only whole changes, in their order.
//! - **A restored guest writes nothing old over something new.** A snapshot commits the log, so a
//!   restored one is empty. What remains is in inherited handles, and each can only replace the
//!   version that it was based on. That is checked again at every replay.
//! - **Collection takes nothing that is needed.** Each chunk that a later commit can refer to is
//!   reachable from the head or from [`Backend::pins`].

mod change;
mod commit;
mod content;
mod error;
mod extents;
mod files;
mod handles;
mod inode;
mod log;
mod names;
mod prefetch;
mod saved;
mod view;

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use coppice_proto::volumes::{Usage, reply::Outcome, request::Operation};
use coppice_storage::{Link, Tables};
use parking_lot::Mutex;
use tokio::sync::RwLock;
use tokio_util::task::AbortOnDropHandle;

pub use commit::UPLOAD_PREFIX;

use crate::{
    Backend, Coordinator, Errno, MemoryAccount, MemoryPool, Origin, Pins, SavedSession, Stats,
    limits,
};
use commit::CommitState;
use error::{Error, RETRY_DELAY, Result};
use handles::{Handles, Quota};
use log::Log;
use prefetch::Prefetcher;
use saved::{LastSave, RestoredMount};
use view::View;

pub struct TreeConfig {
    /// The store, under the tenant's key.
    pub tables: Tables,
    pub coordinator: Arc<dyn Coordinator>,
    pub memory: Arc<MemoryPool>,
}

/// One mount of a volume. Dropping it drops whatever it has not committed.
pub struct TreeBackend {
    mount: Arc<Mount>,
    _committer: AbortOnDropHandle<()>,
}

/// What the calls share with the task that commits. Take `log` before `handles`.
struct Mount {
    tables: Tables,
    coordinator: Arc<dyn Coordinator>,
    memory: Arc<MemoryAccount>,
    log: RwLock<Log>,
    handles: Mutex<Handles>,
    commits: CommitState,
    prefetcher: Prefetcher,
    next_inode: AtomicU64,
    next_version: AtomicU64,
    /// The ids of the uploads under way.
    uploads: Mutex<HashSet<String>>,
    last_save: Mutex<LastSave>,
    /// The latest failure that is being waited out. The call that waits owns the text.
    stall: Mutex<Weak<String>>,
    stats: Mutex<Stats>,
}

impl TreeBackend {
    /// Starts a mount, which carries on from a saved session if the guest has one. It makes no
    /// request to the store unless that session had files open.
    pub async fn open(
        config: TreeConfig,
        saved: Option<(&SavedSession, Origin)>,
    ) -> coppice_storage::Result<Self> {
        let TreeConfig { tables, coordinator, memory } = config;
        let restored = match saved {
            Some((saved, origin)) => RestoredMount::load(&tables, saved, origin).await?,
            None => RestoredMount::default(),
        };
        let log = Log::new(tables.clone(), &coordinator.head().await, restored.aliases)?;
        let mount = Arc::new(Mount {
            prefetcher: Prefetcher::new(tables.clone()),
            tables,
            coordinator,
            memory: memory.account(),
            log: log.into(),
            handles: restored.handles.into(),
            commits: CommitState::new(restored.has_unreported_loss),
            next_inode: names::first_inode().into(),
            next_version: rand::random::<u64>().into(),
            uploads: Mutex::default(),
            last_save: Mutex::default(),
            stall: Mutex::default(),
            stats: Mutex::default(),
        });
        let committer = tokio::spawn(mount.clone().commit_loop());
        Ok(Self { mount, _committer: AbortOnDropHandle::new(committer) })
    }
}

#[async_trait]
impl Backend for TreeBackend {
    async fn call(&self, operation: Operation, now: i64) -> Result<Option<Outcome>, Errno> {
        let mount = &*self.mount;
        if operation.is_change() {
            mount.wait_for_room().await?;
        }
        let outcome = mount.outlast_outage(|| mount.perform(&operation, now)).await?;
        if operation.is_change() {
            mount.schedule_commit();
        }
        Ok(outcome)
    }

    async fn save(&self) -> Result<SavedSession, Errno> {
        self.mount.outlast_outage(|| self.mount.save()).await
    }

    async fn pins(&self) -> Pins {
        // An upload is linked from one of the places below before its id is dropped. So reading the
        // ids first cannot miss it.
        let uploads = self.mount.uploads.lock().clone();
        let log = self.mount.log.read().await;
        let mut links = Vec::from_iter(log.links());
        links.extend(self.mount.handles.lock().links());
        links.extend(self.mount.last_save.lock().table.clone());
        Pins { images: links.iter().map(|link| Link::to_image(Some(link))).collect(), uploads }
    }

    fn stall(&self) -> Option<String> {
        self.mount.stall.lock().upgrade().map(|cause| cause.to_string())
    }

    fn stats(&self) -> Stats {
        Stats { buffered_bytes: self.mount.memory.used(), ..*self.mount.stats.lock() }
    }

    fn has_cheap_renames(&self) -> bool {
        true
    }
}

impl Mount {
    /// No operation waits for anything once it has taken effect, so each is safe to repeat if it
    /// fails or is cancelled.
    async fn perform(&self, operation: &Operation, now: i64) -> Result<Option<Outcome>> {
        use Outcome::{Attributes, Data, Listing, Version};
        Ok(Some(match operation {
            Operation::Lookup(it) => Attributes(self.lookup(it).await?),
            Operation::GetAttributes(it) => Attributes(self.attributes(it.inode).await?),
            Operation::ReadLink(it) => Data(self.read_link(it.inode).await?),
            Operation::ReadDirectory(it) => Listing(self.read_directory(it).await?),
            Operation::GetUsage(_) => Outcome::Usage(self.usage().await?),
            Operation::Open(it) => Attributes(self.open(it).await?),
            Operation::Read(it) => Data(self.read(it).await?),
            Operation::Create(it) => Attributes(self.create(it, now).await?),
            Operation::Link(it) => Attributes(self.link(it, now).await?),
            Operation::SetAttributes(it) => Attributes(self.set_attributes(it, now).await?),
            Operation::Write(it) => Version(self.write(it).await?),
            Operation::Truncate(it) => Version(self.truncate(it).await?),
            Operation::Remove(it) => return self.remove(it, now).await.map(|()| None),
            Operation::Rename(it) => return self.rename(it, now).await.map(|()| None),
            Operation::Publish(it) => return self.publish(it).await.map(|()| None),
            Operation::Sync(_) => return self.sync().await.map(|()| None),
            Operation::Close(it) => {
                self.handles.lock().remove(it.handle);
                return Ok(None);
            }
        }))
    }

    async fn usage(&self) -> Result<Usage> {
        let view = self.fresh_view().await?;
        let Quota { limit, used } = self.quota(&view).await;
        let used_bytes = used + self.handles.lock().growth();
        let (free_bytes, entries) = (limit.saturating_sub(used_bytes), view.rows.total_entries);
        let free_inodes =
            limits::ENTRIES.saturating_sub(entries).min(free_bytes / limits::ENTRY_BYTES);
        Ok(Usage { used_bytes, free_bytes, used_inodes: entries + 1, free_inodes })
    }

    async fn quota(&self, view: &View) -> Quota {
        Quota { limit: self.coordinator.head().await.limit_bytes, used: view.charged_bytes() }
    }

    /// A version that no content has had. Each mount counts up from its own random start.
    fn new_version(&self) -> u64 {
        self.next_version.fetch_add(1, Relaxed)
    }

    /// Makes attempts for as long as the store is away. Damage in the store gives `EIO`.
    async fn outlast_outage<T, F>(&self, attempt: impl Fn() -> F) -> Result<T, Errno>
    where
        F: Future<Output = Result<T>>,
    {
        let mut _stall;
        loop {
            match attempt().await {
                Ok(outcome) => return Ok(outcome),
                Err(Error::Refused(errno)) => return Err(errno),
                Err(error) if error.is_transient() => _stall = self.report_stall(error),
                Err(error) => {
                    tracing::warn!(%error, "cannot read a volume");
                    return Err(Errno::EIO);
                }
            }
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    /// Makes `cause` the mount's stall, until the result is dropped.
    fn report_stall(&self, cause: impl Display) -> Arc<String> {
        let cause = Arc::new(cause.to_string());
        if std::mem::replace(&mut *self.stall.lock(), Arc::downgrade(&cause)).strong_count() == 0 {
            tracing::warn!(%cause, "a volume's mount is waiting");
        }
        cause
    }
}
