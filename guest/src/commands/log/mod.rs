//! Commands' output, kept in memory for replay. `store` decides what is kept, and this module adds
//! the clock and the waiting.

mod store;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;
use store::{FollowerId, LogId, Next, Store};
pub use store::{Piece, Source};
use tokio::{sync::Notify, time::timeout_at};

/// The logs of all commands, which share one limit.
pub struct Logs(Arc<Mutex<Store>>);

impl Logs {
    pub fn new(bytes_each: usize, bytes_in_all: usize) -> Self {
        Self(Arc::new(Mutex::new(Store::new(bytes_each, bytes_in_all))))
    }

    pub fn create(&self) -> Arc<Log> {
        let id = self.0.lock().create();
        Arc::new(Log { store: self.0.clone(), id, grew: Notify::new(), was_read: Notify::new() })
    }
}

/// One command's output.
pub struct Log {
    store: Arc<Mutex<Store>>,
    id: LogId,
    grew: Notify,
    was_read: Notify,
}

impl Log {
    /// Waits while more output would push out what a follower is about to read.
    pub async fn wait_for_space(&self) {
        loop {
            let was_read = self.was_read.notified();
            let Some(until) = self.store.lock().trim(self.id, Instant::now()) else { return };
            let _ = timeout_at(until.into(), was_read).await;
        }
    }

    pub fn append(&self, source: Source, bytes: Vec<u8>) {
        if !bytes.is_empty() {
            self.store.lock().append(self.id, source, bytes, Instant::now());
            self.grew.notify_waiters();
        }
    }

    pub fn close(&self) {
        self.store.lock().close(self.id);
        self.grew.notify_waiters();
    }

    /// The position after the last byte.
    pub fn end(&self) -> u64 {
        self.store.lock().end(self.id)
    }

    pub fn follow(self: &Arc<Self>, position: u64) -> Follower {
        let id = self.store.lock().follow(self.id, position, Instant::now());
        Follower { log: self.clone(), id }
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.store.lock().remove(self.id);
    }
}

pub struct Follower {
    log: Arc<Log>,
    id: FollowerId,
}

impl Follower {
    /// The next piece and the position after it, until the log is closed and all read.
    pub async fn next(&mut self) -> Option<(Piece, u64)> {
        loop {
            let grew = self.log.grew.notified();
            let next = self.log.store.lock().next(self.log.id, self.id, Instant::now());
            match next {
                Next::Piece(piece, position) => {
                    self.log.was_read.notify_waiters();
                    return Some((piece, position));
                }
                Next::Pending => grew.await,
                Next::Closed => return None,
            }
        }
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.log.store.lock().unfollow(self.log.id, self.id);
        self.log.was_read.notify_waiters();
    }
}
