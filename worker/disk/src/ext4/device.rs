//! The image as blocks, with the journal's copies laid over them.

use std::{num::NonZeroUsize, sync::Arc};

use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;

use super::{fields::to_usize, journal::Replay};
use crate::{Error, Image, Result};

/// This is 16 MiB of the largest blocks.
const CACHED_BLOCKS: NonZeroUsize = NonZeroUsize::new(4096).expect("it is not zero");

/// A block whose content comes from the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Replayed {
    pub block: u64,
    /// The block of the disk that holds the copy.
    pub source: u64,
    /// The copy has zeros in place of its first four bytes, which are the journal's magic number.
    pub escaped: bool,
}

pub struct Device {
    image: Arc<dyn Image>,
    block_size: u64,
    block_count: u64,
    replay: Replay,
    cache: Mutex<LruCache<u64, Bytes>>,
}

impl Device {
    pub fn new(image: Arc<dyn Image>, block_size: u64, replay: Replay) -> Self {
        let block_count = image.size() / block_size;
        Self { image, block_size, block_count, replay, cache: LruCache::new(CACHED_BLOCKS).into() }
    }

    pub fn block_count(&self) -> u64 {
        self.block_count
    }

    pub fn replayed_blocks(&self) -> impl Iterator<Item = Replayed> {
        let blocks = self.replay.blocks.iter();
        blocks.map(|(&block, it)| Replayed { block, source: it.location, escaped: it.is_escaped })
    }

    /// Reads no neighbours ahead, since a snapshot may store each of them in another chunk.
    pub fn cached_block(&self, number: u64) -> Result<Bytes> {
        if let Some(block) = self.cache.lock().get(&number) {
            return Ok(block.clone());
        }
        let mut block = vec![0; to_usize(self.block_size)];
        self.read(number, &mut block)?;
        let block = Bytes::from(block);
        self.cache.lock().put(number, block.clone());
        Ok(block)
    }

    pub fn read(&self, first: u64, mut buffer: &mut [u8]) -> Result<()> {
        let end = first.saturating_add(buffer.len() as u64 / self.block_size);
        let mut next = first;
        for (&number, logged) in self.replay.blocks.range(first..end) {
            let (before, rest) = buffer.split_at_mut(to_usize((number - next) * self.block_size));
            let (block, rest) = rest.split_at_mut(to_usize(self.block_size));
            self.read_in_place(next, before)?;
            self.read_in_place(logged.location, block)?;
            self.replay.restore(logged, block)?;
            (next, buffer) = (number + 1, rest);
        }
        self.read_in_place(next, buffer)
    }

    fn read_in_place(&self, first: u64, buffer: &mut [u8]) -> Result<()> {
        let count = (buffer.len() as u64).div_ceil(self.block_size);
        if count == 0 {
            return Ok(());
        } else if first.saturating_add(count) > self.block_count {
            return Err(Error::Corrupt(format!("block {first} is past the end of the disk")));
        }
        Ok(self.image.read_exact_at(buffer, first * self.block_size)?)
    }
}
