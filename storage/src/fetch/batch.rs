//! Grouping frames into range requests.

use crate::cache::CacheKey;
use crate::chunk::{Cipher, Content, FrameRef};
use crate::packer::CHUNK_LEN;
use crate::{DataKey, Keyring, Result};

/// The longest range request. A page fault may have to wait for the whole of one.
const MAX_REQUEST_LEN: u64 = 1 << 20;
/// The most frames in one request, which bounds its size after decompression.
const MAX_REQUEST_FRAMES: usize = 32;
/// No page fault waits for a blob, so one request may bring a whole chunk of full ones. A store
/// spends much of its time on each request, whatever its length.
const MAX_REQUEST_BLOBS: usize = 64;
/// A gap between frames that is cheaper to fetch than to skip with another request.
const MAX_GAP: u64 = 16 << 10;

/// Frames that lie in order in one chunk, close enough to come in one request.
#[derive(Clone)]
pub(super) struct Batch {
    key: DataKey,
    /// Empty only after [`Batch::filtered`].
    pub frames: Vec<(CacheKey, FrameRef)>,
}

impl Batch {
    /// Groups `frames` into requests, ordered by the earliest frame of the list that each brings.
    pub fn group(frames: Vec<FrameRef>, keyring: &Keyring) -> Result<Vec<Self>> {
        let mut frames: Vec<(FrameRef, usize)> = frames.into_iter().zip(0..).collect();
        frames.sort();
        frames.dedup_by(|next, kept| next.0 == kept.0);
        let mut batches: Vec<(Self, usize)> = Vec::new();
        for (frame, rank) in frames {
            let key = keyring.get(frame.series.key)?;
            let entry = (CacheKey::new(key, &frame), frame);
            match batches.last_mut() {
                Some((batch, earliest)) if batch.admits(&entry.1) => {
                    batch.frames.push(entry);
                    *earliest = rank.min(*earliest);
                }
                _ => batches.push((Self { key: key.clone(), frames: vec![entry] }, rank)),
            }
        }
        batches.sort_by_key(|(_, earliest)| *earliest);
        Ok(batches.into_iter().map(|(batch, _)| batch).collect())
    }

    fn admits(&self, next: &FrameRef) -> bool {
        let (first, last) = (&self.frames[0].1, &self.frames[self.frames.len() - 1].1);
        let (max_len, max_frames) = match first.content {
            Content::Blob => (u64::from(CHUNK_LEN), MAX_REQUEST_BLOBS),
            _ => (MAX_REQUEST_LEN, MAX_REQUEST_FRAMES),
        };
        next.shares_chunk_with(last)
            && (last.bytes().end..=last.bytes().end + MAX_GAP).contains(&next.bytes().start)
            && next.bytes().end - first.bytes().start <= max_len
            && self.frames.len() < max_frames
    }

    pub fn filtered(&self, mut keep: impl FnMut(&CacheKey) -> bool) -> Self {
        let frames = self.frames.iter().filter(|(key, _)| keep(key)).cloned().collect();
        Self { key: self.key.clone(), frames }
    }

    pub fn cipher(&self) -> Cipher {
        Cipher::new(&self.key, &self.frames[0].1.series)
    }
}
