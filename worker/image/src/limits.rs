//! Limits on input from users and registries.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::{Error, Result};

pub const DOCKERFILE_BYTES: usize = 256 << 10;
pub const INSTRUCTIONS: usize = 1000;
/// The mounts of one `RUN`.
pub const MOUNTS: usize = 64;
/// The images and templates that one Dockerfile builds on or copies from.
pub const SOURCES: usize = 64;
/// How deep variables may nest, as in `${A:-${B}}`.
pub const EXPANSION_DEPTH: usize = 16;
/// What planning may expand, match and hash in all, so that a short file cannot ask for much.
pub const PLANNING_BYTES: usize = 256 << 20;
/// One expanded word, one command, and all variables together. Linux passes no longer argument.
pub const VALUE_BYTES: usize = 128 << 10;
pub const IGNORE_PATTERNS: usize = 2000;
pub const PATTERN_BYTES: usize = 1024;
pub const URL_BYTES: usize = 8 << 10;
/// A symbolic mode, which is read again for each file.
pub const MODE_BYTES: usize = 64;

/// A manifest, an index, a config or a token.
pub const DOCUMENT_BYTES: u64 = 4 << 20;
/// What is kept of a config.
pub const SETTINGS_BYTES: usize = 4 * VALUE_BYTES;
pub const LAYERS: usize = 256;
/// How deep image indexes may nest.
pub const INDEX_DEPTH: usize = 4;
/// The headers of one entry of a tar, which its reader holds in memory whole.
pub const HEADER_BYTES: u64 = 1 << 20;
/// The memory of an xz decoder. What `xz -9` writes needs half of this.
pub const XZ_MEMORY_KIB: u32 = 130 << 10;
/// The names in a context or an image archive, which are held in memory.
pub const NAME_BYTES: usize = 64 << 20;
pub const SYMLINKS: usize = 40;

/// How many more unpacked bytes and entries are allowed. Clones share the same counters, so one
/// budget bounds all the layers of a build together.
#[derive(Clone, Debug)]
pub struct Budget(Arc<[Quota; 2]>);

#[derive(Debug)]
struct Quota {
    unit: &'static str,
    limit: u64,
    left: AtomicU64,
}

impl Quota {
    fn exceeded(&self) -> Error {
        Error::TooLarge(format!("it exceeds the limit of {} {}", self.limit, self.unit))
    }

    fn spend(&self, amount: u64) -> Result<()> {
        let spent = self.left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(amount));
        spent.map(drop).map_err(|_| self.exceeded())
    }
}

impl Budget {
    pub fn new(bytes: u64, entries: u64) -> Self {
        let quota = |unit, limit| Quota { unit, limit, left: AtomicU64::new(limit) };
        Self(Arc::new([quota("unpacked bytes", bytes), quota("entries", entries)]))
    }

    pub fn spend_bytes(&self, bytes: u64) -> Result<()> {
        self.0[0].spend(bytes)
    }

    /// Makes every user of this budget fail at its next read.
    pub fn exhaust(&self) {
        self.0.iter().for_each(|quota| quota.left.store(0, Relaxed));
    }

    pub(crate) fn spend_entry(&self) -> Result<()> {
        self.0[1].spend(1)
    }

    /// Refuses what could not fit even if unpacking made it no larger.
    pub(crate) fn admit(&self, bytes: u64) -> Result<()> {
        if bytes <= self.0[0].left.load(Relaxed) { Ok(()) } else { Err(self.0[0].exceeded()) }
    }
}

impl Default for Budget {
    fn default() -> Self {
        Self::new(32 << 30, 2_000_000)
    }
}
