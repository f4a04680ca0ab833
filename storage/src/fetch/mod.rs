//! Getting frames: from memory, else the disk, else the bucket, and each only once at a time.

mod batch;
mod reader;

use std::cell::LazyCell;
use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::{BoxFuture, FutureExt, OptionFuture, Shared};
use object_store::PutPayload;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, task::spawn_blocking};
use tracing::Instrument;

use batch::Batch;
pub(crate) use reader::Reader;

use crate::bucket::Bucket;
use crate::cache::{CacheKey, DiskCache, Sent, WeightedLru};
use crate::chunk::{Cipher, Content, FrameRef, Series};
use crate::manifest::Node;
use crate::{Damage, Result, StoreConfig, in_memory, joined, off_runtime};

/// For the whole store. Demand reads do not count against it, so prefetching cannot starve them.
const PREFETCH_REQUESTS: usize = 8;

#[derive(Clone)]
enum Frame {
    Pages(Bytes),
    Node(Arc<Node>),
}

impl Frame {
    fn into_pages(self) -> Option<Bytes> {
        match self {
            Self::Pages(bytes) => Some(bytes),
            Self::Node(_) => None,
        }
    }

    fn into_node(self) -> Option<Arc<Node>> {
        match self {
            Self::Node(node) => Some(node),
            Self::Pages(_) => None,
        }
    }
}

/// A fetch of neighbouring frames that any reader may join.
type Flight = Shared<BoxFuture<'static, Result<Arc<[Frame]>>>>;

#[derive(Clone)]
enum Source {
    Here(Frame),
    /// A flight, and the frame's place in it.
    Coming(Flight, usize),
}

/// The bucket and its caches, which all the readers of a store share.
pub(crate) struct Fetcher {
    pub bucket: Bucket,
    sent: Option<Arc<Sent>>,
    disk: Option<DiskCache>,
    memory: Mutex<Memory>,
    prefetching: Semaphore,
}

struct Memory {
    pages: WeightedLru<Frame>,
    /// Apart, so that streaming pages does not evict the nodes that every read needs.
    nodes: WeightedLru<Frame>,
    coming: HashMap<CacheKey, Source>,
}

impl Memory {
    fn get(&mut self, key: &CacheKey) -> Option<Source> {
        let here = self.nodes.get(key).or_else(|| self.pages.get(key));
        here.map(Source::Here).or_else(|| self.coming.get(key).cloned())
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
            sent: config.sent.as_ref().map(Sent::open).map(Arc::new),
            disk: config.cache.as_ref().map(DiskCache::open),
            memory: Mutex::new(Memory {
                pages: WeightedLru::new(config.memory_cache_bytes - for_nodes),
                nodes: WeightedLru::new(for_nodes),
                coming: HashMap::new(),
            }),
            prefetching: Semaphore::new(PREFETCH_REQUESTS),
        }
    }

    /// Writes a chunk to the bucket, and meanwhile keeps a copy.
    pub async fn send(&self, series: Arc<Series>, chunk: u32, content: PutPayload) -> Result<()> {
        let name = series.object(chunk);
        let keep = self.sent.clone().map(|sent| {
            let content = content.clone();
            spawn_blocking(move || sent.keep(&series, chunk, &content))
        });
        futures::join!(self.bucket.write(&name, content), OptionFuture::from(keep)).0
    }

    /// The frames of `batch`, in its order.
    async fn get(self: &Arc<Self>, batch: &Batch) -> Result<Vec<Frame>> {
        let mut frames = Vec::with_capacity(batch.frames.len());
        for source in self.sources(batch) {
            frames.push(match source {
                Source::Here(frame) => frame,
                Source::Coming(flight, place) => flight.await?[place].clone(),
            });
        }
        Ok(frames)
    }

    /// Starts a flight for the frames that are neither here nor coming.
    fn sources(self: &Arc<Self>, batch: &Batch) -> Vec<Source> {
        let mut memory = self.memory.lock();
        let absent = batch.filtered(|key| memory.get(key).is_none());
        if !absent.frames.is_empty() {
            // A task of its own, so that a reader who gives up stalls nobody who joined.
            let flight = self.clone().fly(absent.clone()).in_current_span();
            let flight = tokio::spawn(flight).map(joined).boxed().shared();
            for (place, (key, _)) in absent.frames.iter().enumerate() {
                memory.coming.insert(*key, Source::Coming(flight.clone(), place));
            }
        }
        batch.frames.iter().map(|(key, _)| memory.get(key).expect("it is here or coming")).collect()
    }

    async fn fly(self: Arc<Self>, batch: Batch) -> Result<Arc<[Frame]>> {
        let outcome = self.load(&batch).await;
        let mut memory = self.memory.lock();
        for (place, (key, _)) in batch.frames.iter().enumerate() {
            memory.coming.remove(key);
            if let Ok(frames) = &outcome {
                memory.insert(*key, frames[place].clone());
            }
        }
        outcome.map(Arc::from)
    }

    async fn load(self: &Arc<Self>, batch: &Batch) -> Result<Vec<Frame>> {
        let mut found = HashMap::new();
        if self.sent.is_some() || batch.frames.iter().any(|(key, _)| self.is_on_disk(key)) {
            let (this, batch) = (self.clone(), batch.clone());
            found = off_runtime(move || Ok(this.read_disk(&batch))).await?;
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

    /// The frames of `batch` that the disk holds intact, as fetched or as sent.
    fn read_disk(&self, batch: &Batch) -> HashMap<CacheKey, Frame> {
        let cipher = batch.cipher();
        let chunk = LazyCell::new(|| self.sent.as_ref()?.chunk_of(&batch.frames[0].1));
        let sent = |frame: &FrameRef| {
            open(&cipher, frame, &chunk.as_ref()?.read(frame.offset, frame.len)?).ok()
        };
        let read = |(key, frame): &(CacheKey, FrameRef)| {
            Some((*key, self.read_fetched(&cipher, key, frame).or_else(|| sent(frame))?))
        };
        batch.frames.iter().filter_map(read).collect()
    }

    /// Forgets a frame that is damaged.
    fn read_fetched(&self, cipher: &Cipher, key: &CacheKey, frame: &FrameRef) -> Option<Frame> {
        let disk = self.disk.as_ref().filter(|disk| disk.contains(key))?;
        let sealed = disk.get(key).and_then(|file| file.read(0, frame.len));
        let opened = sealed.and_then(|sealed| open(cipher, frame, &sealed).ok());
        if opened.is_none() {
            disk.remove(key);
        }
        opened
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
