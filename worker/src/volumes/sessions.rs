//! Opening sessions on either back end, and what all of them need of the store.

use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use coppice_egress::HttpClient;
use coppice_proto::cluster::{BucketAccess, Key};
use coppice_storage::Store;
use coppice_volume::{
    Backend, BucketBackend, BucketConfig, Coordinator, MemoryPool, Origin, Pins, SavedSession,
    Session, TreeBackend, TreeConfig,
};
use parking_lot::Mutex;

use super::HeadCache;
use crate::vm::snapshot::Keys;

pub struct Sessions {
    store: Store,
    memory: Arc<MemoryPool>,
    pub heads: Arc<HeadCache>,
    pub http: HttpClient,
    open: Mutex<Vec<Weak<dyn Backend>>>,
}

/// Where a volume's files are.
pub enum Source {
    Tree(Arc<dyn Coordinator>),
    Bucket(BucketAccess),
}

pub struct SessionConfig<'a> {
    pub source: Source,
    /// The first encrypts what it uploads.
    pub keys: &'a [Key],
    pub is_read_only: bool,
    pub origin: Origin,
    pub saved: Option<&'a SavedSession>,
}

#[derive(Clone)]
pub struct OpenSession {
    pub session: Arc<Session>,
    /// Its back end, if that is a customer's bucket.
    pub bucket: Option<Arc<BucketBackend>>,
}

impl Sessions {
    pub fn new(
        store: Store,
        memory: Arc<MemoryPool>,
        heads: Arc<HeadCache>,
        http: HttpClient,
    ) -> Self {
        Self { store, memory, heads, http, open: Mutex::default() }
    }

    pub async fn open(&self, config: SessionConfig<'_>) -> Result<OpenSession> {
        let SessionConfig { source, keys, is_read_only, origin, saved } = config;
        let keys = Keys::decode(keys)?;
        let key = keys.to_vec().into_iter().next().context("there is no key")?;
        let (tables, memory) = (self.store.tables(key, keys.ring()), self.memory.clone());
        let restored = saved.map(|saved| (saved, saved.origin(origin)));
        let (backend, bucket): (Arc<dyn Backend>, _) = match source {
            Source::Tree(coordinator) => {
                let config = TreeConfig { tables, coordinator, memory };
                (Arc::new(TreeBackend::open(config, restored).await?), None)
            }
            Source::Bucket(BucketAccess { bucket, secret }) => {
                let (bucket, http) = (bucket.unwrap_or_default(), self.http.clone());
                let config = BucketConfig { bucket, secret, http, tables, memory };
                let backend = Arc::new(BucketBackend::open(config, restored).await?);
                (backend.clone(), Some(backend))
            }
        };
        let mut open = self.open.lock();
        open.retain(|backend| backend.strong_count() > 0);
        open.push(Arc::downgrade(&backend));
        Ok(OpenSession { session: Session::new(backend, is_read_only, origin, saved), bucket })
    }

    pub fn backends(&self) -> Vec<Arc<dyn Backend>> {
        self.open.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Adds what the sessions need to `pins`.
    pub async fn pin(&self, pins: &mut Pins) {
        // A session may move to a cached head at any time, so those are read first.
        pins.images.extend(self.heads.pins());
        for backend in self.backends() {
            let Pins { images, uploads } = backend.pins().await;
            pins.images.extend(images);
            pins.uploads.extend(uploads);
        }
    }
}
