//! Fetches frames from memory, then the disk, then the bucket. Concurrent readers of a frame share
//! one fetch.

mod batch;
mod reader;

use std::cell::LazyCell;
use std::collections::HashMap;
use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::future::{BoxFuture, FutureExt, OptionFuture, Shared};
use object_store::PutPayload;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, task::spawn_blocking};
use tracing::Instrument;

use batch::Batch;
pub(crate) use reader::Reader;

use crate::bucket::Bucket;
use crate::cache::{CacheDir, CacheKey, DiskCache, MemoryCache, UploadCache};
use crate::chunk::{Cipher, Content, FrameRef, Series};
use crate::manifest::Node;
use crate::table::TableNode;
use crate::{ChunkRelay, Damage, Result, StoreConfig, join_result, run_blocking, to_usize};

/// How long unused pages stay in memory. The kernel caches what guests have read, and the disk cache
/// has the rest.
const PAGES_IDLE: Duration = Duration::from_secs(15);
/// Nodes are small, and every snapshot of a running sandbox needs them again.
const NODES_IDLE: Duration = Duration::from_secs(300);

#[derive(Clone)]
enum Frame {
    /// Pages, or a blob.
    Pages(Bytes),
    Node(Arc<Node>),
    Table(Arc<TableNode>),
}

impl Frame {
    fn into_pages(self) -> Option<Bytes> {
        match self {
            Self::Pages(bytes) => Some(bytes),
            Self::Node(_) | Self::Table(_) => None,
        }
    }

    fn into_node(self) -> Option<Arc<Node>> {
        match self {
            Self::Node(node) => Some(node),
            Self::Pages(_) | Self::Table(_) => None,
        }
    }

    fn into_table(self) -> Option<Arc<TableNode>> {
        match self {
            Self::Table(node) => Some(node),
            Self::Pages(_) | Self::Node(_) => None,
        }
    }

    /// The frames that it refers to, some of them more than once.
    fn links(&self) -> Vec<FrameRef> {
        match self {
            Self::Pages(_) => Vec::new(),
            Self::Node(node) => node.frames().cloned().collect(),
            Self::Table(node) => node.frames().cloned().collect(),
        }
    }
}

/// A fetch of neighbouring frames that any reader may join.
type SharedFetch = Shared<BoxFuture<'static, Result<Arc<[Frame]>>>>;

#[derive(Clone)]
enum Source {
    Cached(Frame),
    /// A running fetch, and the frame's index in its result.
    InFlight(SharedFetch, usize),
}

/// The bucket and its caches, which all the readers of a store share.
pub(crate) struct Fetcher {
    pub bucket: Bucket,
    /// If present, chunks are read and written through this and not in `bucket`.
    pub relay: Option<Arc<dyn ChunkRelay>>,
    upload_cache: Option<Arc<UploadCache>>,
    disk: Option<Arc<DiskCache>>,
    borrowed: Option<CacheDir>,
    pages: Arc<MemoryCache<Bytes>>,
    /// Nodes have their own cache, so that streaming pages does not evict the nodes that every read
    /// needs.
    nodes: Arc<MemoryCache<Frame>>,
    in_flight: Mutex<HashMap<CacheKey, Source>>,
    prefetching: Semaphore,
}

impl Fetcher {
    pub fn new(bucket: Bucket, config: &StoreConfig) -> Self {
        let for_nodes = config.memory_cache_bytes / 3;
        Self {
            bucket,
            relay: None,
            upload_cache: config.upload_cache.as_ref().map(UploadCache::open).map(Arc::new),
            disk: config.cache.as_ref().map(DiskCache::open),
            borrowed: config.borrowed_cache.clone().map(CacheDir),
            pages: MemoryCache::new(config.memory_cache_bytes - for_nodes, PAGES_IDLE),
            nodes: MemoryCache::new(for_nodes, NODES_IDLE),
            in_flight: Mutex::default(),
            prefetching: Semaphore::new(config.prefetch_requests),
        }
    }

    /// Writes a chunk to the bucket, and meanwhile keeps a copy.
    pub async fn send(&self, series: Arc<Series>, chunk: u32, content: PutPayload) -> Result<()> {
        let name = series.object(chunk);
        let keep = self.upload_cache.clone().map(|sent| {
            let content = content.clone();
            spawn_blocking(move || sent.keep(&series, chunk, &content))
        });
        futures::join!(
            self.chunks().write_chunk(&name, content.into_iter().collect()),
            OptionFuture::from(keep)
        )
        .0
    }

    /// The most memory that decoded pages and blobs take.
    pub fn data_cache_bytes(&self) -> u64 {
        self.pages.limit()
    }

    fn chunks(&self) -> &dyn ChunkRelay {
        self.relay.as_deref().unwrap_or(&self.bucket)
    }

    /// The frames of `batch`, in its order.
    async fn get(self: &Arc<Self>, batch: &Batch) -> Result<Vec<Frame>> {
        let mut frames = Vec::with_capacity(batch.frames.len());
        for source in self.sources(batch) {
            frames.push(match source {
                Source::Cached(frame) => frame,
                Source::InFlight(fetch, place) => fetch.await?[place].clone(),
            });
        }
        Ok(frames)
    }

    fn cached(&self, key: &CacheKey, frame: &FrameRef) -> Option<Frame> {
        match frame.content {
            Content::Pages(_) | Content::Blob => self.pages.get(key).map(Frame::Pages),
            Content::Node | Content::Table => self.nodes.get(key),
        }
    }

    fn cache(&self, key: CacheKey, frame: &Frame) {
        match frame {
            Frame::Pages(bytes) => self.pages.insert(key, bytes.clone(), bytes.len() as u64),
            Frame::Node(node) => self.nodes.insert(key, frame.clone(), node.weight()),
            Frame::Table(node) => self.nodes.insert(key, frame.clone(), node.weight()),
        }
    }

    /// Starts a fetch for the frames that are neither cached nor in flight.
    fn sources(self: &Arc<Self>, batch: &Batch) -> Vec<Source> {
        let cached =
            |(key, frame): &(CacheKey, FrameRef)| self.cached(key, frame).map(Source::Cached);
        if let Some(all) = batch.frames.iter().map(cached).collect() {
            return all;
        }
        // A fetch caches its frames before it leaves `in_flight`, so under this lock it is never
        // missed in both.
        let mut in_flight = self.in_flight.lock();
        let known = |entry: &(CacheKey, FrameRef)| {
            Some((entry.0, in_flight.get(&entry.0).cloned().or_else(|| cached(entry))?))
        };
        let known: HashMap<_, _> = batch.frames.iter().filter_map(known).collect();
        let absent = batch.filtered(|key| !known.contains_key(key));
        if !absent.frames.is_empty() {
            // The fetch runs in its own task, so a reader that is cancelled does not stall the
            // others that joined it.
            let fetch = self.clone().fetch_and_cache(absent.clone()).in_current_span();
            let fetch = tokio::spawn(fetch).map(join_result).boxed().shared();
            for (place, (key, _)) in absent.frames.iter().enumerate() {
                in_flight.insert(*key, Source::InFlight(fetch.clone(), place));
            }
        }
        let source = |key| known.get(key).unwrap_or_else(|| &in_flight[key]).clone();
        batch.frames.iter().map(|(key, _)| source(key)).collect()
    }

    async fn fetch_and_cache(self: Arc<Self>, batch: Batch) -> Result<Arc<[Frame]>> {
        let outcome = self.load(&batch).await;
        for ((key, _), frame) in batch.frames.iter().zip(outcome.iter().flatten()) {
            self.cache(*key, frame);
        }
        let mut in_flight = self.in_flight.lock();
        for (key, _) in &batch.frames {
            in_flight.remove(key);
        }
        if in_flight.is_empty() {
            in_flight.shrink_to_fit();
        }
        outcome.map(Arc::from)
    }

    async fn load(self: &Arc<Self>, batch: &Batch) -> Result<Vec<Frame>> {
        let mut found = HashMap::new();
        let may_have = |disk: &DiskCache| batch.frames.iter().any(|(key, _)| disk.may_contain(key));
        let has_unindexed_cache = self.upload_cache.is_some() || self.borrowed.is_some();
        if has_unindexed_cache || self.disk.as_deref().is_some_and(may_have) {
            let (this, batch) = (self.clone(), batch.clone());
            found = run_blocking(move || Ok(this.read_disk(&batch))).await?;
        }
        let rest = batch.filtered(|key| !found.contains_key(key));
        if !rest.frames.is_empty() {
            let frames = self.download(&rest, CachePolicy::OnDisk).await?;
            found.extend(rest.frames.iter().map(|(key, _)| *key).zip(frames));
        }
        Ok(batch.frames.iter().map(|(key, _)| found[key].clone()).collect())
    }

    fn is_on_disk(&self, key: &CacheKey) -> bool {
        self.disk.as_ref().is_some_and(|disk| disk.contains(key))
    }

    /// The frames of `batch` that any disk cache holds intact.
    fn read_disk(&self, batch: &Batch) -> HashMap<CacheKey, Frame> {
        let cipher = batch.cipher();
        let chunk = LazyCell::new(|| self.upload_cache.as_ref()?.chunk_of(&batch.frames[0].1));
        let sent = |frame: &FrameRef| {
            open(&cipher, frame, &chunk.as_ref()?.read(frame.offset, frame.len)?).ok()
        };
        let borrowed = |key: &CacheKey, frame: &FrameRef| {
            open(&cipher, frame, &self.borrowed.as_ref()?.get(key)?.read(0, frame.len)?).ok()
        };
        let read = |(key, frame): &(CacheKey, FrameRef)| {
            let fetched = self.read_fetched(&cipher, key, frame);
            Some((*key, fetched.or_else(|| sent(frame)).or_else(|| borrowed(key, frame))?))
        };
        batch.frames.iter().filter_map(read).collect()
    }

    /// Reads a frame from the cache of fetched frames, and evicts it if it is damaged.
    fn read_fetched(&self, cipher: &Cipher, key: &CacheKey, frame: &FrameRef) -> Option<Frame> {
        let disk = self.disk.as_ref().filter(|disk| disk.may_contain(key))?;
        let sealed = disk.get(key).and_then(|file| file.read(0, frame.len));
        let opened = sealed.and_then(|sealed| open(cipher, frame, &sealed).ok());
        if opened.is_none() {
            disk.remove(key);
        }
        opened
    }

    async fn download(self: &Arc<Self>, batch: &Batch, keep: CachePolicy) -> Result<Vec<Frame>> {
        let (first, last) = (&batch.frames[0].1, &batch.frames[batch.frames.len() - 1].1);
        let start = first.bytes().start;
        let bytes = self.chunks().read_chunk(&first.object(), start..last.bytes().end).await?;
        let (this, batch) = (self.clone(), batch.clone());
        run_blocking(move || {
            let cipher = batch.cipher();
            let open = |(key, frame): &(CacheKey, FrameRef)| {
                let sealed = &bytes[to_usize(frame.bytes().start - start)..][..frame.len as usize];
                let opened =
                    open(&cipher, frame, sealed).map_err(|damage| frame.damaged(damage))?;
                if let (Some(disk), CachePolicy::OnDisk) = (&this.disk, keep) {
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
enum CachePolicy {
    OnDisk,
    Skip,
}

fn open(cipher: &Cipher, frame: &FrameRef, sealed: &[u8]) -> Result<Frame, Damage> {
    decode(frame.content, cipher.open(frame, sealed)?)
}

fn decode(content: Content, plain: Vec<u8>) -> Result<Frame, Damage> {
    Ok(match content {
        Content::Pages(_) => Frame::Pages(plain.into()),
        // Decompressing leaves room for the longest blob, which a short one must not keep.
        Content::Blob => Frame::Pages(plain.into_boxed_slice().into()),
        Content::Table => {
            Frame::Table(TableNode::decode(&plain).map_err(Damage::Malformed)?.into())
        }
        Content::Node => Frame::Node(Node::decode(&plain).map_err(Damage::Malformed)?.into()),
    })
}
