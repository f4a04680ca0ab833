//! The crate's entry point: opening a store, and claiming it for a cluster.

use std::{fmt, sync::Arc};

use object_store::{ObjectStore, memory::InMemory};

use crate::bucket::Bucket;
use crate::fetch::{Fetcher, Reader};
use crate::{ChunkRelay, DataKey, Error, Image, ImageRef, Keyring, Result, StoreConfig, Upload};

/// The marker's first line, which ends in its version. The second is the cluster's id.
const MARKER_HEAD: &str = "coppice store 1\n";

/// A bucket or directory of chunks, with this process's caches of it. Clones share them.
#[derive(Clone)]
pub struct Store {
    fetcher: Arc<Fetcher>,
}

impl Store {
    /// Opens a store without making a request. It creates the directory of a `file:` store, and
    /// starts to scan the disk cache in the background.
    pub fn open(config: StoreConfig) -> Result<Self> {
        Ok(Self { fetcher: Arc::new(Fetcher::new(Bucket::connect(&config)?, &config)) })
    }

    /// A store on `objects`. The configuration's URL only names it in errors.
    pub fn with_object_store(objects: Arc<dyn ObjectStore>, config: StoreConfig) -> Self {
        Self { fetcher: Arc::new(Fetcher::new(Bucket::new(objects, &config), &config)) }
    }

    /// A store for a process that has no access to the bucket. It has its own caches, and reads and
    /// writes chunks through `relay`. It can see nothing else in the bucket.
    pub fn relayed(relay: Arc<dyn ChunkRelay>, config: StoreConfig) -> Self {
        let mut fetcher = Fetcher::new(Bucket::new(Arc::new(InMemory::new()), &config), &config);
        fetcher.relay = Some(relay);
        Self { fetcher: Arc::new(fetcher) }
    }

    /// The far end of a relay: the bucket itself, with its retries and none of the caches.
    pub fn chunks(&self) -> &dyn ChunkRelay {
        self.bucket()
    }

    /// Marks the store as this cluster's, unless it is so already. Another cluster's is refused,
    /// since each would collect the other's chunks.
    pub async fn claim(&self, cluster_id: &str) -> Result<()> {
        let ours = format!("{MARKER_HEAD}{cluster_id}\n");
        let found = self.bucket().put_marker(ours.clone().into()).await?;
        if found == ours {
            return Ok(());
        }
        let store = self.bucket().url().to_owned();
        Err(match String::from_utf8_lossy(&found).strip_prefix(MARKER_HEAD) {
            Some(owner) => Error::OtherCluster {
                store,
                owner: owner.trim().into(),
                claimant: cluster_id.into(),
            },
            None => Error::Config {
                store,
                reason: "its object `cluster` is from a later release or another program".into(),
            },
        })
    }

    /// Opens an image without making a request. Nodes and frames are fetched as they are read.
    pub fn image(&self, image: ImageRef, keyring: Keyring) -> Image {
        Image::new(image, self.reader(keyring))
    }

    /// Starts writing images under `key`. `keyring` holds the other keys that their parents need.
    ///
    /// `upload_id` is 1 to 128 letters, digits, `-`, `_` and `.`, or else every write fails. It may
    /// be used again for a retry.
    pub fn upload(&self, upload_id: &str, key: DataKey, mut keyring: Keyring) -> Upload {
        keyring.insert(key.clone());
        Upload::new(upload_id, &key, self.reader(keyring))
    }

    pub(crate) fn reader(&self, keyring: Keyring) -> Reader {
        Reader { fetcher: self.fetcher.clone(), keyring }
    }

    pub(crate) fn bucket(&self) -> &Bucket {
        &self.fetcher.bucket
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Store({})", self.bucket().url())
    }
}
