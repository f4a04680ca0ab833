//! An empty store for one test, and ways to fill it.

use std::{future::poll_fn, pin::pin, task::Poll};
use std::{ops::Range, os::unix::fs::FileExt, path::PathBuf, sync::Arc};

use bytes::Bytes;
use coppice_storage::{
    Change, Credentials, DataKey, Image, ImageRef, Keyring, ObjectName, PAGE_SIZE, Result,
    S3Config, Store, StoreConfig, UploadStats,
};
use object_store::{ObjectStore, ObjectStoreExt, path::Path};
use object_store::{aws::AmazonS3Builder, local::LocalFileSystem, prefix::PrefixStore};
use tempfile::TempDir;

use crate::{servers, spy::Spy};

pub const PAGE: usize = 4096;

pub struct Fixture {
    pub config: StoreConfig,
    pub key: DataKey,
    /// Direct access to the store's objects, for tests that damage or inspect them.
    pub objects: Arc<dyn ObjectStore>,
    dir: TempDir,
}

impl Fixture {
    pub fn local_dir() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let local_dir = dir.path().join("store");
        let config = StoreConfig::new(format!("file://{}", local_dir.display()));
        Store::open(config.clone()).unwrap();
        let objects = Arc::new(LocalFileSystem::new_with_prefix(local_dir).unwrap());
        Self { config, key: DataKey::generate(), objects, dir }
    }

    pub fn seaweedfs() -> Self {
        Self::s3(&servers::seaweedfs())
    }

    pub fn minio() -> Self {
        Self::s3(&servers::minio())
    }

    fn s3(endpoint: &str) -> Self {
        let key = DataKey::generate();
        let prefix = format!("tests/{}", key.id());
        let config = s3_config(endpoint, &prefix);
        // Opening a store installs the TLS provider that any client needs.
        Store::open(config.clone()).unwrap();
        let s3 = AmazonS3Builder::new()
            .with_endpoint(endpoint)
            .with_allow_http(true)
            .with_bucket_name(servers::BUCKET)
            .with_access_key_id(servers::ACCESS_KEY)
            .with_secret_access_key(servers::SECRET_KEY);
        let objects = Arc::new(PrefixStore::new(s3.build().unwrap(), prefix));
        Self { config, key, objects, dir: tempfile::tempdir().unwrap() }
    }

    /// A path for this test alone. A directory's store is at `store`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// The store with nothing in memory, as a new process would have it.
    pub fn open(&self) -> Store {
        Store::open(self.config.clone()).unwrap()
    }

    pub fn open_spied(&self) -> (Store, Arc<Spy>) {
        let spy = Arc::new(Spy::new(self.objects.clone()));
        (Store::with_object_store(spy.clone(), self.config.clone()), spy)
    }

    pub fn keyring(&self) -> Keyring {
        Keyring::from_iter([self.key.clone()])
    }

    pub fn cold(&self, image: &ImageRef) -> Image {
        self.open().image(image.clone(), self.keyring())
    }

    pub async fn put(&self, bytes: &[u8]) -> ImageRef {
        self.put_in(&self.open(), bytes).await.unwrap()
    }

    pub async fn put_in(&self, store: &Store, bytes: &[u8]) -> Result<ImageRef> {
        let upload = store.upload("blob", self.key.clone(), Keyring::default());
        let image = upload.write_bytes(bytes).await?;
        upload.finish().await?;
        Ok(image)
    }

    pub async fn snapshot(&self, parent: &ImageRef, change: Change) -> (ImageRef, UploadStats) {
        let upload = self.open().upload("snapshot", self.key.clone(), Keyring::default());
        (upload.write(parent, vec![change]).await.unwrap(), upload.finish().await.unwrap())
    }

    pub async fn chunks(&self) -> Vec<ObjectName> {
        self.open().objects().await.unwrap().into_iter().map(|object| object.name).collect()
    }

    pub async fn chunk(&self, name: &ObjectName) -> Bytes {
        self.objects.get(&chunk_path(name)).await.unwrap().bytes().await.unwrap()
    }

    pub async fn replace(&self, name: &ObjectName, bytes: impl Into<Bytes>) {
        self.objects.put(&chunk_path(name), bytes.into().into()).await.unwrap();
    }
}

fn chunk_path(name: &ObjectName) -> Path {
    Path::from(format!("chunks/{name}"))
}

pub fn s3_config(endpoint: &str, prefix: &str) -> StoreConfig {
    let credentials = Credentials::Keys {
        access_key_id: servers::ACCESS_KEY.into(),
        secret_access_key: servers::SECRET_KEY.into(),
        session_token: None,
    };
    let s3 = S3Config {
        credentials: Some(credentials),
        endpoint: Some(endpoint.into()),
        allow_http: true,
        ..S3Config::default()
    };
    StoreConfig { s3, ..StoreConfig::new(format!("s3://{}/{prefix}", servers::BUCKET)) }
}

/// Incompressible bytes, the same for a seed in every release.
pub fn random_bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

/// A sparse file with these bytes at these pages.
pub fn change(pieces: impl IntoIterator<Item = (u64, Vec<u8>)>) -> Change {
    let file = tempfile::tempfile().unwrap();
    let write = |(page, bytes): (u64, Vec<u8>)| {
        file.write_all_at(&bytes, page * PAGE_SIZE).unwrap();
        page * PAGE_SIZE..page * PAGE_SIZE + bytes.len() as u64
    };
    let ranges = pieces.into_iter().map(write).collect();
    Change { file: Arc::new(file), ranges }
}

pub fn pages(pages: Range<u64>) -> Range<u64> {
    pages.start * PAGE_SIZE..pages.end * PAGE_SIZE
}

/// Drops `work` if it has not ended after being polled so many times, which is once for each step.
pub async fn abandon_after<T>(mut polls: u64, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    poll_fn(|cx| {
        polls -= 1;
        match work.as_mut().poll(cx) {
            Poll::Pending if polls == 0 => Poll::Ready(None),
            polled => polled.map(Some),
        }
    })
    .await
}
