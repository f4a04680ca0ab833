//! Images that are being read, which the collector must spare although the ledger may drop them.
//!
//! Pins are only in the leader's memory, so a read costs no log entry. An image is pinned under the
//! ledger's lock while the ledger holds it, and the collector reads the pins under the same lock as
//! its roots. No round of collection can therefore miss an image that is being read.
//!
//! A new leader has no pins. A read that is under way then has the collector's grace period to
//! finish in. After that it may fail on a missing chunk, but cannot return wrong bytes, since every
//! frame is authenticated.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::{Result, cluster::Images};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::ledger::Ledger;

/// How long the images of a diff are kept for its next page.
const LINGER: Duration = Duration::from_secs(300);
/// With more pins than this, one ends with its call.
const MAX_LINGERING: usize = 10_000;

/// A row that holds images, by its id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Holder {
    Snapshot(String),
    Sandbox(String),
}

impl Holder {
    pub fn id(&self) -> &str {
        let (Self::Snapshot(id) | Self::Sandbox(id)) = self;
        id
    }

    fn find(&self, ledger: &Ledger, tenant: &str) -> Result<()> {
        match self {
            Self::Snapshot(id) => ledger.snapshot(tenant, id).map(drop),
            Self::Sandbox(id) => ledger.sandbox_with_history(tenant, id).map(drop),
        }
    }
}

/// The images of one read.
#[derive(Clone, Debug)]
pub struct ImageSet {
    pub tenant: String,
    pub holders: Vec<Holder>,
    pub images: Vec<Bytes>,
    pub disk_synced: bool,
}

impl ImageSet {
    /// Any leader computes the same version for the same images.
    pub fn version(&self) -> Bytes {
        let mut hasher = blake3::Hasher::new();
        let holders = self.holders.iter().map(|holder| holder.id().as_bytes());
        for part in holders.chain(self.images.iter().map(|image| &image[..])) {
            hasher.update(blake3::hash(part).as_bytes());
        }
        Bytes::copy_from_slice(&hasher.finalize().as_bytes()[..16])
    }
}

struct Entry {
    set: ImageSet,
    calls: usize,
    /// When it ends, if no call uses it by then.
    expires: Instant,
}

impl Entry {
    fn has_expired(&self) -> bool {
        self.calls == 0 && self.expires <= Instant::now()
    }
}

#[derive(Clone, Default)]
pub struct Pins(Arc<Mutex<HashMap<Bytes, Entry>>>);

impl Pins {
    /// Call this under the ledger's lock, with images that the ledger holds.
    pub fn pin(&self, set: ImageSet, lingers: bool) -> Pin {
        let (mut entries, version) = (self.0.lock(), set.version());
        // Sweeping only when the map would grow keeps the cost of a call constant.
        if entries.len() == entries.capacity() {
            entries.retain(|_, entry| !entry.has_expired());
        }
        let lingers = lingers && entries.len() < MAX_LINGERING;
        let new = || Entry { set: set.clone(), calls: 0, expires: Instant::now() };
        entries.entry(version.clone()).or_insert_with(new).calls += 1;
        Pin { pins: self.clone(), version, set, lingers }
    }

    /// Pins the images of `version` again, if they have been pinned ever since it was given out.
    pub fn renew(&self, version: &Bytes, holders: &[Holder]) -> Option<Pin> {
        let mut entries = self.0.lock();
        let entry = entries.get_mut(version).filter(|entry| entry.set.holders == holders)?;
        entry.calls += 1;
        let (version, set) = (version.clone(), entry.set.clone());
        Some(Pin { pins: self.clone(), version, set, lingers: true })
    }

    /// The pinned images, as roots for the collector. A pin that only lingers does not delay the
    /// collection of what was deleted.
    pub fn images(&self, ledger: &Ledger) -> Vec<(String, Images)> {
        let exists =
            |set: &ImageSet| set.holders.iter().all(|it| it.find(ledger, &set.tenant).is_ok());
        let mut entries = self.0.lock();
        entries.retain(|_, entry| entry.calls > 0 || (!entry.has_expired() && exists(&entry.set)));
        let images = entries.values().flat_map(|entry| entry.set.images.iter().cloned());
        images.map(|disk| ("a disk being read".into(), Images { disk, machine: None })).collect()
    }
}

/// Keeps its images from collection until it is dropped.
pub struct Pin {
    pins: Pins,
    pub version: Bytes,
    pub set: ImageSet,
    lingers: bool,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut entries = self.pins.0.lock();
        let Some(entry) = entries.get_mut(&self.version) else { return };
        entry.calls -= 1;
        if self.lingers {
            entry.expires = Instant::now() + LINGER;
        } else if entry.has_expired() {
            entries.remove(&self.version);
        }
    }
}
