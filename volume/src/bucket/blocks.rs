//! The blocks of objects that a mount has read lately, and those that it is about to.
//!
//! A guest reads far less at a time than is worth a request. Each mount has a cache of its own, so
//! none can read with another's keys.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::Result;
use super::s3::{Object, S3};
use crate::memory::Charge;
use crate::{Errno, MemoryAccount, to_usize};

const BLOCK_BYTES: u64 = 1 << 20;
/// These two hold while the memory pool has room. Otherwise nothing is read ahead.
const BLOCKS_AHEAD: u64 = 8;
const MAX_BLOCKS: usize = 32;
const GUARANTEED_BLOCKS: usize = 2;

type Fetch = Shared<BoxFuture<'static, Result<Bytes>>>;

pub(super) struct Blocks {
    s3: Arc<S3>,
    memory: Arc<MemoryAccount>,
    /// The block that was used last is at the back.
    cached: Mutex<VecDeque<Block>>,
}

struct Block {
    inode: u64,
    etag: String,
    number: u64,
    fetch: Fetch,
    _charge: Charge,
}

impl Blocks {
    pub fn new(s3: Arc<S3>, memory: Arc<MemoryAccount>) -> Self {
        Self { s3, memory, cached: Mutex::default() }
    }

    /// Reads from the start of `range`, as far as its first block goes. It lies within the object.
    pub async fn read(
        &self,
        inode: u64,
        key: &str,
        object: &Object,
        range: Range<u64>,
    ) -> Result<Bytes> {
        let (number, offset) = (range.start / BLOCK_BYTES, range.start % BLOCK_BYTES);
        let block = self.start(inode, key, object, number).await;
        let block = block.inspect_err(|_| self.forget(inode))?;
        let end = to_usize(offset + (range.end - range.start)).min(block.len());
        Ok(block.slice(to_usize(offset).min(end)..end))
    }

    pub fn forget(&self, inode: u64) {
        self.cached.lock().retain(|block| block.inode != inode);
    }

    /// Starts to fetch a block. If the one before it was read too, it also fetches those that follow.
    fn start(&self, inode: u64, key: &str, object: &Object, wanted: u64) -> Fetch {
        let (mut cached, has_room) = (self.cached.lock(), self.memory.pool_has_room());
        let is = |block: &Block, number| {
            (block.inode, block.number) == (inode, number) && block.etag == object.etag
        };
        let is_sequential = wanted > 0 && cached.iter().any(|block| is(block, wanted - 1));
        let mut touch = |number| {
            let known = cached.iter().position(|block| is(block, number));
            let known = known.and_then(|index| cached.remove(index));
            let block = known.unwrap_or_else(|| self.fetch(inode, key, object, number));
            let fetch = block.fetch.clone();
            cached.push_back(block);
            fetch
        };
        let fetch = touch(wanted);
        if is_sequential && has_room {
            let end = object.size.div_ceil(BLOCK_BYTES).min(wanted + 1 + BLOCKS_AHEAD);
            (wanted + 1..end).for_each(|number| drop(touch(number)));
        }
        let limit = if has_room { MAX_BLOCKS } else { GUARANTEED_BLOCKS };
        let excess = cached.len().saturating_sub(limit);
        cached.drain(..excess);
        fetch
    }

    /// The request ends once neither the cache nor a reader wants the block.
    fn fetch(&self, inode: u64, key: &str, object: &Object, number: u64) -> Block {
        let (s3, key, etag) = (self.s3.clone(), key.to_owned(), object.etag.clone());
        let offset = number * BLOCK_BYTES;
        let len = BLOCK_BYTES.min(object.size - offset);
        let task = tokio::spawn(async move { s3.get(&key, &etag, offset, len).await });
        let fetch = AbortOnDropHandle::new(task).map(|ended| ended.unwrap_or(Err(Errno::EIO)));
        let (etag, _charge) = (object.etag.clone(), self.memory.charge(len));
        Block { inode, etag, number, fetch: fetch.boxed().shared(), _charge }
    }
}
