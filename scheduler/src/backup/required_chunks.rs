//! The chunks that a backup references. They are listed when it is taken, so that the collector
//! need not walk old ledgers.

use std::collections::HashSet;

use bytes::Bytes;
use coppice_proto::Result;
use coppice_storage::{Error, Keyring, ObjectName, Store};

use crate::{
    ledger::Roots,
    storage::{reachable_skipping, references},
};

/// A digest can be short, because a collision only makes the collector keep a chunk for longer.
type Digest = [u8; 8];

/// Sorted digests, concatenated.
pub struct RequiredChunks(pub Bytes);

pub fn digest(name: &ObjectName) -> Digest {
    let hash = blake3::hash(name.to_string().as_bytes());
    std::array::from_fn(|at| hash.as_bytes()[at])
}

impl RequiredChunks {
    /// Skips damaged images, so that one of them cannot prevent the backup of all the others.
    pub async fn find(store: &Store, roots: &Roots, keyring: &Keyring) -> Result<Self> {
        let images = roots.images.iter().map(|(_, images)| references(images));
        let images = images.collect::<Result<Vec<_>>>()?.concat();
        let is_skipped = |error: &Error| {
            let is_damage = matches!(error, Error::Damaged { .. });
            if is_damage {
                tracing::warn!(%error, "a backup has a damaged image; run `coppice cluster verify`");
            }
            is_damage
        };
        let chunks = reachable_skipping(store, &images, keyring, is_skipped).await?;
        let mut digests = Vec::from_iter(chunks.keys().map(digest));
        digests.sort_unstable();
        digests.dedup();
        Ok(Self(digests.into_flattened().into()))
    }

    pub fn contains(&self, name: &ObjectName) -> bool {
        self.digests().binary_search(&digest(name)).is_ok()
    }

    pub fn missing_from(&self, stored: &HashSet<Digest>) -> usize {
        self.digests().iter().filter(|digest| !stored.contains(*digest)).count()
    }

    fn digests(&self) -> &[Digest] {
        self.0.as_chunks().0
    }
}
