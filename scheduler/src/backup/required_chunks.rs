//! The chunks that a backup references. They are listed when it is taken, so that the collector
//! need not walk old ledgers.

use std::collections::HashSet;

use bytes::Bytes;
use coppice_proto::Result;
use coppice_storage::{Keyring, ObjectName, Store};

use crate::{
    ledger::Roots,
    storage::{references, store_error},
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
        let (mut unwalked, mut digests) = (vec![&images[..]], Vec::new());
        while let Some(images) = unwalked.pop() {
            match store.reachable(images, keyring).await {
                Ok(chunks) => digests.extend(chunks.iter().map(digest)),
                Err(coppice_storage::Error::Damaged { .. }) if images.len() > 1 => {
                    unwalked.extend(images.chunks(images.len().div_ceil(2)));
                }
                Err(error @ coppice_storage::Error::Damaged { .. }) => {
                    tracing::warn!(%error, "a backup has a damaged image; run `coppice cluster verify`");
                }
                Err(error) => return Err(store_error(error)),
            }
        }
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
