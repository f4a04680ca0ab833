//! What a collector and a verifier need: the chunks that exist, and those that images depend on.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use crate::chunk::{FrameRef, Series};
use crate::fetch::Reader;
use crate::{ImageRef, KeyId, Keyring, ObjectName, Result, Store};

/// How many frames a walk asks for at once, which bounds the nodes that it holds in memory.
const FRAMES_PER_STEP: usize = 512;

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct ObjectInfo {
    pub name: ObjectName,
    pub size: u64,
}

/// The frames that [`Store::verify`] has found intact, so that frames shared by several images are
/// read once.
#[derive(Debug, Default)]
pub struct Verified {
    /// A node is added only after everything below it has been verified.
    frames: HashSet<FrameRef>,
}

impl Verified {
    /// The stored size of all verified frames.
    pub fn bytes(&self) -> u64 {
        self.frames.iter().map(|frame| u64::from(frame.len)).sum()
    }
}

impl Store {
    /// Every chunk in the store, those that a killed writer left unfinished included.
    pub async fn objects(&self) -> Result<Vec<ObjectInfo>> {
        self.bucket().list().await
    }

    /// The chunks that `roots` depend on. If any node cannot be read, it fails.
    pub async fn reachable(
        &self,
        roots: &[ImageRef],
        keyring: &Keyring,
    ) -> Result<HashSet<ObjectName>> {
        chunks_of(&self.reader(keyring.clone()), roots, |_| true).await
    }

    /// As [`Self::reachable`], with the key that encrypts each chunk.
    pub async fn reachable_by_key(
        &self,
        roots: &[ImageRef],
        keyring: &Keyring,
    ) -> Result<HashMap<ObjectName, KeyId>> {
        let chunks = walk(&self.reader(keyring.clone()), roots, |_| true).await?;
        Ok(chunks.into_iter().map(|(series, chunk)| (series.object(chunk), series.key)).collect())
    }

    /// Deletes chunks. A missing chunk is not an error.
    pub async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        self.bucket().delete(names).await
    }

    /// Reads and authenticates every node and frame of `image` from the bucket, bypassing the
    /// caches.
    pub async fn verify(
        &self,
        image: &ImageRef,
        keyring: &Keyring,
        verified: &mut Verified,
    ) -> Result<()> {
        let reader = self.reader(keyring.clone());
        let mut seen = HashSet::new();
        let mut is_new =
            |frame: &&FrameRef| !verified.frames.contains(frame) && seen.insert((*frame).clone());
        let mut unread: Vec<_> = image.root.iter().filter(&mut is_new).cloned().collect();
        while !unread.is_empty() {
            let links = reader.check(next_step(&mut unread)).await?;
            unread.extend(links.iter().filter(&mut is_new).cloned());
        }
        verified.frames.extend(seen);
        Ok(())
    }
}

/// The chunks of the `wanted` frames in the trees of `roots`, overridden frames included.
pub(crate) async fn chunks_of(
    reader: &Reader,
    roots: &[ImageRef],
    wanted: impl Fn(&FrameRef) -> bool,
) -> Result<HashSet<ObjectName>> {
    let chunks = walk(reader, roots, wanted).await?;
    Ok(chunks.into_iter().map(|(series, chunk)| series.object(chunk)).collect())
}

/// The same chunks, each as its series and its number.
async fn walk(
    reader: &Reader,
    roots: &[ImageRef],
    wanted: impl Fn(&FrameRef) -> bool,
) -> Result<HashSet<(Arc<Series>, u32)>> {
    let mut found = Vec::from_iter(roots.iter().filter_map(|image| image.root.clone()));
    let (mut chunks, mut seen, mut unread) = (HashSet::new(), HashSet::new(), Vec::new());
    while !(found.is_empty() && unread.is_empty()) {
        for frame in found {
            if wanted(&frame) {
                chunks.insert((frame.series.clone(), frame.chunk));
            }
            if frame.content.has_links() && seen.insert(frame.clone()) {
                unread.push(frame);
            }
        }
        found = reader.links(next_step(&mut unread)).await?.into_values().flatten().collect();
    }
    Ok(chunks)
}

fn next_step(unread: &mut Vec<FrameRef>) -> Vec<FrameRef> {
    unread.split_off(unread.len().saturating_sub(FRAMES_PER_STEP))
}
