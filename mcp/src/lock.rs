//! Makes the file changes and undos of one sandbox take turns, within this process.
//!
//! A model often sends several edits at once. Each reads a file and writes it back, so without turns
//! one would overwrite another.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use tokio::sync::{Mutex, OwnedMutexGuard};

/// By sandbox id. A lock lasts only while it is held or awaited.
static LOCKS: parking_lot::Mutex<BTreeMap<String, Weak<Mutex<()>>>> =
    parking_lot::Mutex::new(BTreeMap::new());

pub async fn lock_sandbox(id: &str) -> OwnedMutexGuard<()> {
    lock_for(id).lock_owned().await
}

fn lock_for(id: &str) -> Arc<Mutex<()>> {
    let mut locks = LOCKS.lock();
    locks.retain(|_, lock| lock.strong_count() > 0);
    let lock = locks.get(id).and_then(Weak::upgrade).unwrap_or_default();
    locks.insert(id.to_owned(), Arc::downgrade(&lock));
    lock
}
