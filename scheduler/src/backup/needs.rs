//! The chunks that a backup needs, listed as it is taken so that collection need not walk it.

use std::collections::HashSet;

use bytes::Bytes;
use coppice_proto::Result;
use coppice_storage::{Keyring, ObjectName, Store};

use crate::{
    ledger::Roots,
    storage::{references, store_error},
};

/// Short, since two names that share one only make collection spare a chunk for a while.
type Digest = [u8; 8];

/// Digests end to end, in order.
pub struct Needs(pub Bytes);

pub fn digest(name: &ObjectName) -> Digest {
    let hash = blake3::hash(name.to_string().as_bytes());
    std::array::from_fn(|at| hash.as_bytes()[at])
}

impl Needs {
    /// Leaves out an image that is damaged, which must not cost all the others their backup.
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
