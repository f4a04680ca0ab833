//! Getting many frames at once, with bounded concurrency.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};

use super::{Batch, CachePolicy, Fetcher, Frame, decode};
use crate::cache::CacheKey;
use crate::chunk::{Cipher, FrameRef};
use crate::manifest::Node;
use crate::table::TableNode;
use crate::{Keyring, Result, run_blocking};

const REQUESTS_PER_READ: usize = 16;

/// Gets frames with the keys of one caller.
#[derive(Clone)]
pub(crate) struct Reader {
    pub fetcher: Arc<Fetcher>,
    pub keyring: Keyring,
}

impl Reader {
    /// Fetches those of `frames` that hold pages or a blob.
    pub async fn pages(&self, frames: Vec<FrameRef>) -> Result<HashMap<FrameRef, Bytes>> {
        self.gather(frames, Frame::into_pages).await
    }

    /// Fetches those of `frames` that hold nodes.
    pub async fn nodes(&self, frames: Vec<FrameRef>) -> Result<HashMap<FrameRef, Arc<Node>>> {
        self.gather(frames, Frame::into_node).await
    }

    /// Fetches those of `frames` that hold nodes of tables.
    pub async fn tables(&self, frames: Vec<FrameRef>) -> Result<HashMap<FrameRef, Arc<TableNode>>> {
        self.gather(frames, Frame::into_table).await
    }

    /// Fetches `frames`, and returns the frames that each refers to.
    pub async fn links(&self, frames: Vec<FrameRef>) -> Result<HashMap<FrameRef, Vec<FrameRef>>> {
        self.gather(frames, |frame| Some(frame.links())).await
    }

    /// Like [`Self::pages`], for those of `frames` that a cache of this host holds. It makes no
    /// request, and adds nothing to the cache in memory.
    pub async fn local_pages(&self, frames: Vec<FrameRef>) -> Result<HashMap<FrameRef, Bytes>> {
        let reader = self.clone();
        run_blocking(move || {
            let cached = |frame: &FrameRef| Some((frame.clone(), reader.cached_pages(frame)?));
            let mut found: HashMap<_, _> = frames.iter().filter_map(cached).collect();
            let rest = frames.into_iter().filter(|frame| !found.contains_key(frame)).collect();
            for batch in Batch::group(rest, &reader.keyring)? {
                let mut on_disk = reader.fetcher.read_disk(&batch);
                let pages = |(key, frame)| Some((frame, on_disk.remove(&key)?.into_pages()?));
                found.extend(batch.frames.into_iter().filter_map(pages));
            }
            Ok(found)
        })
        .await
    }

    pub fn cached_pages(&self, frame: &FrameRef) -> Option<Bytes> {
        self.cached(frame)?.into_pages()
    }

    /// Brings a frame of pages from the cache of fetched frames into memory. It blocks.
    pub fn load_from_disk(&self, frame: &FrameRef) -> Option<Bytes> {
        let secret = self.keyring.get(frame.series.key).ok()?;
        let (key, cipher) = (CacheKey::new(secret, frame), Cipher::new(secret, &frame.series));
        let pages = self.fetcher.read_fetched(&cipher, &key, frame)?.into_pages()?;
        self.fetcher.pages.insert(key, pages.clone(), pages.len() as u64);
        Some(pages)
    }

    pub fn cached_node(&self, frame: &FrameRef) -> Option<Arc<Node>> {
        self.cached(frame)?.into_node()
    }

    pub fn cached_table(&self, frame: &FrameRef) -> Option<Arc<TableNode>> {
        self.cached(frame)?.into_table()
    }

    /// Whether the frame is in memory, or in the disk cache of fetched frames.
    pub fn is_cached(&self, frame: &FrameRef) -> bool {
        self.cached(frame).is_some()
            || self.cache_key(frame).is_some_and(|key| self.fetcher.is_on_disk(&key))
    }

    /// Keeps a frame in memory that this process has just written, so that it is not fetched back.
    pub fn remember(&self, frame: &FrameRef, plain: Vec<u8>) {
        if let (Some(key), Ok(decoded)) = (self.cache_key(frame), decode(frame.content, plain)) {
            self.fetcher.cache(key, &decoded);
        }
    }

    fn cached(&self, frame: &FrameRef) -> Option<Frame> {
        self.fetcher.cached(&self.cache_key(frame)?, frame)
    }

    fn cache_key(&self, frame: &FrameRef) -> Option<CacheKey> {
        Some(CacheKey::new(self.keyring.get(frame.series.key).ok()?, frame))
    }

    /// Reads `frames` from the bucket, whatever the caches hold, and returns what they refer to.
    pub async fn check(&self, frames: Vec<FrameRef>) -> Result<Vec<FrameRef>> {
        let check = |batch: Batch| async move {
            let frames = self.fetcher.download(&batch, CachePolicy::Skip).await?;
            Ok(frames.iter().flat_map(Frame::links).collect::<Vec<_>>())
        };
        let batches = stream::iter(Batch::group(frames, &self.keyring)?);
        batches.map(check).buffer_unordered(REQUESTS_PER_READ).try_concat().await
    }

    /// Brings `frames` into the caches, starting with the first.
    ///
    /// Prefetches take turns: permits go out in the order asked, and each asks for few at a time.
    pub async fn prefetch(&self, frames: Vec<FrameRef>) -> Result<()> {
        let prefetch = |batch: Batch| async move {
            // The permit is taken before the fetch starts, so that no demand read joins a fetch
            // that is still queued.
            let _permit = self.fetcher.prefetching.acquire().await;
            self.fetcher.get(&batch.filtered(|key| !self.fetcher.is_on_disk(key))).await.map(drop)
        };
        let batches = stream::iter(Batch::group(frames, &self.keyring)?);
        batches.map(prefetch).buffer_unordered(REQUESTS_PER_READ).try_collect().await
    }

    async fn gather<T>(
        &self,
        frames: Vec<FrameRef>,
        pick: fn(Frame) -> Option<T>,
    ) -> Result<HashMap<FrameRef, T>> {
        let get = |batch: Batch| async move { self.fetcher.get(&batch).await.map(|f| (batch, f)) };
        let batches = stream::iter(Batch::group(frames, &self.keyring)?);
        let mut arrivals = batches.map(get).buffer_unordered(REQUESTS_PER_READ);
        let mut found = HashMap::new();
        while let Some((batch, frames)) = arrivals.try_next().await? {
            let frames = batch.frames.into_iter().zip(frames);
            found.extend(frames.filter_map(|((_, place), frame)| Some((place, pick(frame)?))));
        }
        Ok(found)
    }
}
