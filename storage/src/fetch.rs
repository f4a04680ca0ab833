//! Getting frames: from memory, else the disk cache, else the bucket, and each only once at a time.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::{BoxFuture, FutureExt, Shared};
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::bucket::Bucket;
use crate::cache::{CacheKey, DiskCache, WeightedLru};
use crate::chunk::{Cipher, Content, FrameRef};
use crate::manifest::Node;
use crate::{Damage, DataKey, Keyring, Result, StoreConfig, in_memory, joined, off_runtime};

/// The longest range request. A page fault may have to wait for the whole of one.
const MAX_REQUEST_LEN: u64 = 1 << 20;
/// Of one request, which bounds what it decompresses to.
const MAX_REQUEST_FRAMES: usize = 32;
/// A gap between frames that is cheaper to fetch than to skip with another request.
const MAX_GAP: u64 = 16 << 10;
const REQUESTS_PER_READ: usize = 16;
/// For the whole store. Demand reads do not count against it, so prefetching cannot starve them.
const PREFETCH_REQUESTS: usize = 8;

#[derive(Clone)]
pub(crate) enum Frame {
    Pages(Bytes),
    Node(Arc<Node>),
}

/// A fetch of neighbouring frames that any reader may join.
type Flight = Shared<BoxFuture<'static, Result<Arc<[Frame]>>>>;

/// The bucket and its caches, which all the readers of a store share.
pub(crate) struct Fetcher {
    pub bucket: Bucket,
    disk: Option<DiskCache>,
    memory: Mutex<Memory>,
    prefetching: Semaphore,
}

struct Memory {
    pages: WeightedLru<Frame>,
    /// Apart, so that streaming pages does not evict the nodes that every read needs.
    nodes: WeightedLru<Frame>,
    /// For each frame on its way, the flight and its place in it.
    flights: HashMap<CacheKey, (Flight, usize)>,
}

impl Memory {
    fn get(&mut self, key: &CacheKey) -> Option<Frame> {
        self.nodes.get(key).or_else(|| self.pages.get(key))
    }

    fn insert(&mut self, key: CacheKey, frame: Frame) {
        let (cache, weight) = match &frame {
            Frame::Pages(bytes) => (&mut self.pages, bytes.len() as u64),
            Frame::Node(node) => (&mut self.nodes, node.weight()),
        };
        cache.insert(key, frame, weight);
    }
}

impl Fetcher {
    pub fn new(bucket: Bucket, config: &StoreConfig) -> Self {
        let for_nodes = config.memory_cache_bytes / 3;
        Self {
            bucket,
            disk: config.cache.as_ref().map(DiskCache::open),
            memory: Mutex::new(Memory {
                pages: WeightedLru::new(config.memory_cache_bytes - for_nodes),
                nodes: WeightedLru::new(for_nodes),
                flights: HashMap::new(),
            }),
            prefetching: Semaphore::new(PREFETCH_REQUESTS),
        }
    }

    /// The frames of `batch`, in its order.
    async fn get(self: &Arc<Self>, batch: &Batch) -> Result<Vec<Frame>> {
        let mut frames = Vec::with_capacity(batch.frames.len());
        for source in self.sources(batch) {
            frames.push(match source {
                Ok(frame) => frame,
                Err((flight, place)) => flight.await?[place].clone(),
            });
        }
        Ok(frames)
    }

    /// Each frame, or else the flight that brings it. One is started for those that have none.
    fn sources(self: &Arc<Self>, batch: &Batch) -> Vec<Result<Frame, (Flight, usize)>> {
        let mut memory = self.memory.lock();
        let absent =
            batch.filtered(|key| memory.get(key).is_none() && !memory.flights.contains_key(key));
        if !absent.frames.is_empty() {
            let keys: Vec<_> = absent.frames.iter().map(|(key, _)| *key).collect();
            // A task of its own, so that a reader who gives up stalls nobody who joined.
            let flight = tokio::spawn(self.clone().fly(absent)).map(joined).boxed().shared();
            let places = keys.into_iter().enumerate();
            memory.flights.extend(places.map(|(place, key)| (key, (flight.clone(), place))));
        }
        let source = |(key, _): &_| memory.get(key).ok_or_else(|| memory.flights[key].clone());
        batch.frames.iter().map(source).collect()
    }

    async fn fly(self: Arc<Self>, batch: Batch) -> Result<Arc<[Frame]>> {
        let outcome = self.load(&batch).await;
        let mut memory = self.memory.lock();
        for (place, (key, _)) in batch.frames.iter().enumerate() {
            memory.flights.remove(key);
            if let Ok(frames) = &outcome {
                memory.insert(*key, frames[place].clone());
            }
        }
        outcome.map(Arc::from)
    }

    async fn load(self: &Arc<Self>, batch: &Batch) -> Result<Vec<Frame>> {
        let mut found = HashMap::new();
        let on_disk = batch.filtered(|key| self.is_on_disk(key));
        if !on_disk.frames.is_empty() {
            let this = self.clone();
            found = off_runtime(move || Ok(this.read_disk(&on_disk))).await?;
        }
        let rest = batch.filtered(|key| !found.contains_key(key));
        if !rest.frames.is_empty() {
            let frames = self.download(&rest, Keep::OnDisk).await?;
            found.extend(rest.frames.iter().map(|(key, _)| *key).zip(frames));
        }
        Ok(batch.frames.iter().map(|(key, _)| found[key].clone()).collect())
    }

    fn is_on_disk(&self, key: &CacheKey) -> bool {
        self.disk.as_ref().is_some_and(|disk| disk.contains(key))
    }

    /// The frames of `batch` that the disk holds intact. It forgets the others.
    fn read_disk(&self, batch: &Batch) -> HashMap<CacheKey, Frame> {
        let cipher = batch.cipher();
        let read = |(key, frame): &(CacheKey, FrameRef)| {
            let disk = self.disk.as_ref()?;
            let read =
                disk.get(key, frame.len).and_then(|sealed| open(&cipher, frame, &sealed).ok());
            if read.is_none() {
                disk.remove(key);
            }
            Some((*key, read?))
        };
        batch.frames.iter().filter_map(read).collect()
    }

    async fn download(self: &Arc<Self>, batch: &Batch, keep: Keep) -> Result<Vec<Frame>> {
        let (first, last) = (&batch.frames[0].1, &batch.frames[batch.frames.len() - 1].1);
        let start = first.bytes().start;
        let bytes = self.bucket.read(&first.object(), start..last.bytes().end).await?;
        let (this, batch) = (self.clone(), batch.clone());
        off_runtime(move || {
            let cipher = batch.cipher();
            let open = |(key, frame): &(CacheKey, FrameRef)| {
                let sealed = &bytes[in_memory(frame.bytes().start - start)..][..frame.len as usize];
                let opened =
                    open(&cipher, frame, sealed).map_err(|damage| frame.damaged(damage))?;
                if let (Some(disk), Keep::OnDisk) = (&this.disk, keep) {
                    disk.put(*key, sealed);
                }
                Ok(opened)
            };
            batch.frames.iter().map(open).collect()
        })
        .await
    }
}

#[derive(Clone, Copy)]
enum Keep {
    OnDisk,
    Nowhere,
}

fn open(cipher: &Cipher, frame: &FrameRef, sealed: &[u8]) -> Result<Frame, Damage> {
    let plain = cipher.open(frame, sealed)?;
    Ok(match frame.content {
        Content::Pages(_) => Frame::Pages(plain.into()),
        Content::Node => Frame::Node(Node::decode(&plain).map_err(Damage::Malformed)?.into()),
    })
}

/// Frames that lie in order in one chunk, close enough to come in one request.
#[derive(Clone)]
struct Batch {
    key: DataKey,
    frames: Vec<(CacheKey, FrameRef)>,
}

impl Batch {
    fn admits(&self, next: &FrameRef) -> bool {
        let (first, last) = (&self.frames[0].1, &self.frames[self.frames.len() - 1].1);
        next.shares_chunk_with(last)
            && (last.bytes().end..=last.bytes().end + MAX_GAP).contains(&next.bytes().start)
            && next.bytes().end - first.bytes().start <= MAX_REQUEST_LEN
            && self.frames.len() < MAX_REQUEST_FRAMES
    }

    fn filtered(&self, mut keep: impl FnMut(&CacheKey) -> bool) -> Self {
        let frames = self.frames.iter().filter(|(key, _)| keep(key)).cloned().collect();
        Self { key: self.key.clone(), frames }
    }

    fn cipher(&self) -> Cipher {
        Cipher::new(&self.key, &self.frames[0].1.series)
    }
}

/// Gets frames with the keys of one caller.
#[derive(Clone)]
pub(crate) struct Reader {
    pub fetcher: Arc<Fetcher>,
    pub keyring: Keyring,
}

impl Reader {
    /// Those of `frames` that hold pages.
    pub async fn pages(&self, frames: Vec<FrameRef>) -> Result<HashMap<FrameRef, Bytes>> {
        self.gather(frames, |frame| match frame {
            Frame::Pages(bytes) => Some(bytes),
            Frame::Node(_) => None,
        })
        .await
    }

    /// Those of `frames` that hold nodes.
    pub async fn nodes(&self, frames: Vec<FrameRef>) -> Result<HashMap<FrameRef, Arc<Node>>> {
        self.gather(frames, Frame::into_node).await
    }

    /// Reads `frames` from the bucket, whatever the caches hold, and gives the nodes among them.
    pub async fn check(&self, frames: Vec<FrameRef>) -> Result<Vec<Arc<Node>>> {
        let check = |batch: Batch| async move {
            let frames = self.fetcher.download(&batch, Keep::Nowhere).await?;
            Ok(frames.into_iter().filter_map(Frame::into_node).collect::<Vec<_>>())
        };
        let batches = stream::iter(self.batches(frames)?);
        batches.map(check).buffer_unordered(REQUESTS_PER_READ).try_concat().await
    }

    /// Brings `frames` into the caches, starting with the first.
    pub async fn prefetch(&self, frames: Vec<FrameRef>) -> Result<()> {
        let prefetch = |batch: Batch| async move {
            // Taken before the flight exists, so that no demand read joins one that still queues.
            let _permit = self.fetcher.prefetching.acquire().await;
            self.fetcher.get(&batch.filtered(|key| !self.fetcher.is_on_disk(key))).await.map(drop)
        };
        let batches = stream::iter(self.batches(frames)?);
        batches.map(prefetch).buffer_unordered(PREFETCH_REQUESTS).try_collect().await
    }

    async fn gather<T>(
        &self,
        frames: Vec<FrameRef>,
        pick: fn(Frame) -> Option<T>,
    ) -> Result<HashMap<FrameRef, T>> {
        let get = |batch: Batch| async move { self.fetcher.get(&batch).await.map(|f| (batch, f)) };
        let batches = stream::iter(self.batches(frames)?);
        let mut arrivals = batches.map(get).buffer_unordered(REQUESTS_PER_READ);
        let mut found = HashMap::new();
        while let Some((batch, frames)) = arrivals.try_next().await? {
            let frames = batch.frames.into_iter().zip(frames);
            found.extend(frames.filter_map(|((_, place), frame)| Some((place, pick(frame)?))));
        }
        Ok(found)
    }

    /// Groups `frames` into requests, ordered by the earliest frame of the list that each brings.
    fn batches(&self, frames: Vec<FrameRef>) -> Result<Vec<Batch>> {
        let mut frames: Vec<(FrameRef, usize)> = frames.into_iter().zip(0..).collect();
        frames.sort();
        frames.dedup_by(|next, kept| next.0 == kept.0);
        let mut batches: Vec<(Batch, usize)> = Vec::new();
        for (frame, rank) in frames {
            let key = self.keyring.get(frame.series.key)?;
            let entry = (CacheKey::new(key, &frame), frame);
            match batches.last_mut() {
                Some((batch, earliest)) if batch.admits(&entry.1) => {
                    batch.frames.push(entry);
                    *earliest = rank.min(*earliest);
                }
                _ => batches.push((Batch { key: key.clone(), frames: vec![entry] }, rank)),
            }
        }
        batches.sort_by_key(|(_, earliest)| *earliest);
        Ok(batches.into_iter().map(|(batch, _)| batch).collect())
    }
}

impl Frame {
    fn into_node(self) -> Option<Arc<Node>> {
        match self {
            Self::Node(node) => Some(node),
            Self::Pages(_) => None,
        }
    }
}
