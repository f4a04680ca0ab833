//! One watcher: it moves changes from its tree to its log, and from there to its readers.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use async_stream::try_stream;
use coppice_proto::{
    Code, Error, Result,
    agent::{Change, Changes, change::Kind},
};
use futures::Stream;
use parking_lot::Mutex;
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::watch,
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::{log::Log, tree::Tree};
use crate::{files::describe, user::AccountNames};

/// A watcher that nobody has read for this much of the guest's running time ends.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// This delay batches a burst, so that each write of a build does not cost a message.
const BATCH_DELAY: Duration = Duration::from_millis(10);

pub struct Watcher {
    /// This is locked only off the runtime's thread. It is `None` once the watcher has ended.
    tree: Mutex<Option<Tree>>,
    entries: bool,
    log: watch::Sender<Log>,
    /// The last change that any reader was sent.
    sent: AtomicU64,
    readers: Mutex<Readers>,
}

struct Readers {
    count: usize,
    last_left: Instant,
}

impl Watcher {
    pub fn start(tree: Tree, entries: bool) -> io::Result<Arc<Self>> {
        let fd = tree.inotify.as_fd().try_clone_to_owned()?;
        // SAFETY: an owned descriptor stays open, and nothing here swaps it.
        let events = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?;
        let watcher = Arc::new(Self {
            tree: Mutex::new(Some(tree)),
            entries,
            log: watch::Sender::default(),
            sent: AtomicU64::new(0),
            readers: Mutex::new(Readers { count: 0, last_left: Instant::now() }),
        });
        tokio::spawn(watcher.clone().run(events));
        Ok(watcher)
    }

    /// `None` while someone reads it.
    pub fn unread_for(&self) -> Option<Duration> {
        let readers = self.readers.lock();
        (readers.count == 0).then(|| readers.last_left.elapsed())
    }

    /// Removes the watches. Readers get what is already logged, and then `why`.
    pub async fn stop(self: &Arc<Self>, why: Error) {
        let this = self.clone();
        let _ = spawn_blocking(move || this.end(&mut this.tree.lock(), why)).await;
    }

    pub async fn read(
        self: Arc<Self>,
        position: Option<u64>,
        follow: bool,
    ) -> Result<impl Stream<Item = Result<Changes>>> {
        let reader = Reader::of(self);
        // Whatever was done before this call is in its answer.
        reader.0.catch_up().await;
        let mut position = position.unwrap_or_else(|| reader.0.sent.load(Relaxed));
        let mut log = reader.0.log.subscribe();
        let mut items = log.borrow().after(position)?;
        let last = if follow { u64::MAX } else { log.borrow().end };
        Ok(try_stream! {
            // The whole guard moves in here, to count for as long as the stream lives.
            let reader = reader;
            loop {
                position = items.last().map_or(position, |change| change.position);
                reader.0.sent.fetch_max(position, Relaxed);
                yield Changes { items };
                if position >= last {
                    break;
                }
                let _ = log.wait_for(|log| log.end > position || log.ended.is_some()).await;
                let next = match &*log.borrow() {
                    Log { ended: Some(why), end, .. } if *end == position => Err(why.clone()),
                    log => log.after(position),
                };
                items = next?;
            }
        })
    }

    async fn run(self: Arc<Self>, events: AsyncFd<OwnedFd>) {
        let mut log = self.log.subscribe();
        let ended = async { drop(log.wait_for(|log| log.ended.is_some()).await) };
        let logging = async {
            while let Ok(mut ready) = events.readable().await {
                if self.catch_up().await {
                    ready.clear_ready();
                }
                sleep(BATCH_DELAY).await;
            }
        };
        let expiry = async {
            while let Some(left) = IDLE_TIMEOUT.checked_sub(self.unread_for().unwrap_or_default()) {
                sleep(left).await;
            }
        };
        tokio::select! {
            () = ended => {}
            () = logging => {}
            () = expiry => {}
        }
        self.stop(Code::NotFound.because("the watcher went unread, and ended; watch anew")).await;
    }

    /// Logs what the kernel has queued, and says whether that was all.
    async fn catch_up(self: &Arc<Self>) -> bool {
        let this = self.clone();
        let drained = spawn_blocking(move || {
            let mut slot = this.tree.lock();
            let Some(tree) = &mut *slot else { return true };
            let (root, names) = (tree.root.clone(), this.entries.then(AccountNames::read));
            let drained = tree.drain(&mut |mut change: Change| {
                if matches!(change.kind(), Kind::Created | Kind::Written | Kind::Metadata) {
                    let describe = |names| describe(&root.join(&change.path), names).ok();
                    change.entry = names.as_ref().and_then(describe);
                }
                this.log.send_modify(|log| log.push(change));
            });
            drained.unwrap_or_else(|why| {
                this.end(&mut slot, why);
                true
            })
        });
        drained.await.unwrap_or(true)
    }

    fn end(&self, tree: &mut Option<Tree>, why: Error) {
        if tree.take().is_some() {
            self.log.send_modify(|log| log.ended = Some(why));
        }
    }
}

struct Reader(Arc<Watcher>);

impl Reader {
    fn of(watcher: Arc<Watcher>) -> Self {
        watcher.readers.lock().count += 1;
        Self(watcher)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        let mut readers = self.0.readers.lock();
        *readers = Readers { count: readers.count - 1, last_left: Instant::now() };
    }
}
