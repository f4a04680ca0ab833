//! Bounds on the memory that holds changes until they are stored.
//!
//! Each mount may always hold [`GUARANTEED_BYTES`], so no neighbour can stop it. It may hold up to
//! [`MAX_BYTES`] while the pool that all mounts share has room. A change is admitted if there is any
//! room and is charged afterwards, so a mount can pass its bound by one change.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;

pub(crate) const GUARANTEED_BYTES: u64 = 4 << 20;
const MAX_BYTES: u64 = 64 << 20;
/// What a change or a piece of data is charged for the structures around it.
pub(crate) const OVERHEAD_BYTES: u64 = 1 << 10;

/// The memory that all the mounts of a process share.
#[derive(Debug)]
pub struct MemoryPool {
    limit: u64,
    used: AtomicU64,
}

impl MemoryPool {
    pub fn new(limit_bytes: u64) -> Arc<Self> {
        Arc::new(Self { limit: limit_bytes, used: AtomicU64::new(0) })
    }

    /// Opens the account of one mount.
    pub fn account(self: &Arc<Self>) -> Arc<MemoryAccount> {
        Arc::new(MemoryAccount { pool: self.clone(), used: AtomicU64::new(0) })
    }
}

/// The memory that one mount holds.
#[derive(Debug)]
pub struct MemoryAccount {
    pool: Arc<MemoryPool>,
    used: AtomicU64,
}

impl MemoryAccount {
    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// Whether the mount may take more. If not, it makes room by storing what it holds.
    pub fn has_room(&self) -> bool {
        let used = self.used();
        used < GUARANTEED_BYTES || used < MAX_BYTES && self.pool_has_room()
    }

    /// Whether the pool that all mounts share has room, for what a mount can do without.
    pub(crate) fn pool_has_room(&self) -> bool {
        self.pool.used.load(Relaxed) < self.pool.limit
    }

    /// A copy of `data`, which is charged until its last slice is dropped.
    pub fn copy(self: &Arc<Self>, data: &[u8]) -> Bytes {
        let _charge = self.charge(data.len() as u64 + OVERHEAD_BYTES);
        Bytes::from_owner(ChargedData { data: data.into(), _charge })
    }

    pub(crate) fn charge(self: &Arc<Self>, bytes: u64) -> Charge {
        self.used.fetch_add(bytes, Relaxed);
        self.pool.used.fetch_add(bytes, Relaxed);
        Charge { account: self.clone(), bytes }
    }
}

/// Bytes that count against an account until this is dropped.
pub(crate) struct Charge {
    account: Arc<MemoryAccount>,
    bytes: u64,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.used.fetch_sub(self.bytes, Relaxed);
        self.account.pool.used.fetch_sub(self.bytes, Relaxed);
    }
}

struct ChargedData {
    data: Box<[u8]>,
    _charge: Charge,
}

impl AsRef<[u8]> for ChargedData {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}
