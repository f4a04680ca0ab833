//! The back end of a customer's own S3 bucket, in which each file is an ordinary object.
//!
//! ```text
//! Read ◄─ blocks ◄─ GET, if the ETag still matches
//! Write ─► a draft in the staging area ─Publish─► PUT
//! ```
//!
//! Why this is safe:
//!
//! - **Nothing answered is lost.** Every change but a write is in the bucket before it is answered,
//!   and so is a `Publish`. A `Sync` therefore waits only for the change that is under way.
//! - **No file mixes two writers' data.** An upload replaces a whole object. A handle reads only the
//!   ETag that it opened, and gives `ESTALE` once that is gone.
//! - **A restored guest writes nothing old over something new.** An inherited handle replaces only
//!   the ETag that it was based on.
//! - **The guest stays within the prefix, and never has the keys.** It names only inodes and single
//!   names, from which the host builds each key and signs each request.

mod blocks;
mod changes;
mod files;
mod names;
mod nodes;
mod s3;
mod saved;
mod staging;
mod transport;

use std::{collections::HashMap, sync::Arc};

use async_trait::async_trait;
use coppice_egress::HttpClient;
use coppice_proto::Code;
use coppice_proto::cluster::{CustomerBucket, SecretValue};
use coppice_proto::volumes::{Usage, reply::Outcome, request::Operation};
use coppice_storage::{Link, Tables};
use parking_lot::Mutex;

use crate::{Backend, Errno, MemoryAccount, MemoryPool, Origin, Pins, SavedSession, Stats};
use blocks::Blocks;
use changes::PendingChange;
use files::{PartialUpload, SharedHandle};
use nodes::Nodes;
use s3::S3;
use saved::{LastSave, RestoredMount};
use staging::Staging;
use transport::Transport;

/// A bucket does not say how much it holds, and has no limit. `df` is shown this much room.
const FREE: Usage =
    Usage { used_bytes: 0, free_bytes: 1 << 50, used_inodes: 0, free_inodes: 1 << 32 };

type Result<T, E = Errno> = std::result::Result<T, E>;

pub struct BucketConfig {
    pub bucket: CustomerBucket,
    /// The secret that the bucket names, if that exists.
    pub secret: Option<SecretValue>,
    pub http: HttpClient,
    /// Our own store, under the tenant's key, for drafts and saved sessions.
    pub tables: Tables,
    pub memory: Arc<MemoryPool>,
}

/// One mount of a bucket. Dropping it drops whatever it has not published.
pub struct BucketBackend {
    mount: Arc<Mount>,
    unanswered: Mutex<Option<PendingChange>>,
}

/// Take `handles` before `nodes`.
struct Mount {
    s3: Arc<S3>,
    tables: Tables,
    memory: Arc<MemoryAccount>,
    staging: Staging,
    blocks: Blocks,
    nodes: Mutex<Nodes>,
    handles: Mutex<HashMap<u64, SharedHandle>>,
    /// By key.
    name_locks: Mutex<HashMap<String, Arc<tokio::sync::Mutex<()>>>>,
    partial_upload: Mutex<Option<PartialUpload>>,
    last_save: Mutex<LastSave>,
}

impl BucketBackend {
    /// Starts a mount, which carries on from a saved session if the guest has one. It makes no
    /// request to the customer's bucket.
    pub async fn open(
        config: BucketConfig,
        saved: Option<(&SavedSession, Origin)>,
    ) -> coppice_proto::Result<Self> {
        let BucketConfig { bucket, secret, http, tables, memory } = config;
        let location = bucket.location()?;
        let transport = Transport::new(bucket, location.region.clone(), http);
        transport.set_secret(secret.as_ref());
        let restored = match saved {
            Some((saved, origin)) => {
                RestoredMount::load(&tables, saved, origin).await.map_err(store_error)?
            }
            None => RestoredMount::default(),
        };
        let staging = Staging::open(tables.clone(), memory.clone(), &restored.staging).await;
        let mut nodes = Nodes::new(restored.nodes);
        let handles = HashMap::from_iter(restored.handles.into_iter().map(|(id, handle)| {
            nodes.hold(handle.inode);
            (id, (handle.inode, Arc::new(handle.into())))
        }));
        let (s3, memory) = (Arc::new(S3 { location, transport }), memory.account());
        let mount = Mount {
            blocks: Blocks::new(s3.clone(), memory.clone()),
            s3,
            tables,
            memory,
            staging: staging.map_err(store_error)?,
            nodes: nodes.into(),
            handles: handles.into(),
            name_locks: Mutex::default(),
            partial_upload: Mutex::default(),
            last_save: Mutex::default(),
        };
        Ok(Self { mount: Arc::new(mount), unanswered: restored.change.map(Into::into).into() })
    }

    /// Takes the secret's new value, or `None` if it was deleted. The next request uses it.
    pub fn set_secret(&self, secret: Option<&SecretValue>) {
        self.mount.s3.transport.set_secret(secret);
    }
}

#[async_trait]
impl Backend for BucketBackend {
    async fn call(&self, operation: Operation, now: i64) -> Result<Option<Outcome>> {
        if operation.is_change() {
            return self.change(operation, now).await;
        }
        if matches!(operation, Operation::Sync(_)) {
            self.wait_for_change().await;
        }
        self.mount.perform(&operation, now).await
    }

    async fn save(&self) -> Result<SavedSession> {
        self.mount.save(self.settle().await).await
    }

    async fn pins(&self) -> Pins {
        let mut pins = self.mount.staging.backend().pins().await;
        let last_save = self.mount.last_save.lock();
        pins.uploads.extend(last_save.upload.clone());
        pins.images.extend(last_save.table.as_ref().map(|table| Link::to_image(Some(table))));
        pins
    }

    fn stall(&self) -> Option<String> {
        self.mount.s3.transport.failure().or_else(|| self.mount.staging.backend().stall())
    }

    fn publishes_slowly(&self) -> bool {
        true
    }

    fn stats(&self) -> Stats {
        let Stats { uploaded_bytes, buffered_bytes, .. } = self.mount.staging.backend().stats();
        let buffered_bytes = buffered_bytes + self.mount.memory.used();
        Stats { uploaded_bytes, buffered_bytes, ..Stats::default() }
    }
}

impl Mount {
    async fn perform(&self, operation: &Operation, now: i64) -> Result<Option<Outcome>> {
        use Outcome::{Attributes, Data, Listing, Version};
        Ok(Some(match operation {
            Operation::Lookup(it) => Attributes(self.lookup(it).await?),
            Operation::GetAttributes(it) => Attributes(self.attributes(it.inode).await?),
            Operation::ReadDirectory(it) => Listing(self.read_directory(it).await?),
            Operation::GetUsage(_) => Outcome::Usage(FREE),
            Operation::Open(it) => Attributes(self.open(it).await?),
            Operation::Read(it) => Data(self.read(it).await?),
            Operation::Create(it) => Attributes(self.create(it, now).await?),
            Operation::SetAttributes(it) => Attributes(self.set_attributes(it).await?),
            Operation::Write(it) => Version(self.write(it).await?),
            Operation::Truncate(it) => Version(self.truncate(it).await?),
            Operation::Remove(it) => return self.remove(it).await.map(|()| None),
            Operation::Rename(it) => return self.rename(it).await.map(|()| None),
            Operation::Publish(it) => return self.publish(it).await.map(|()| None),
            Operation::Close(it) => return self.close(it.handle).await.map(|()| None),
            Operation::Sync(_) => return Ok(None),
            Operation::ReadLink(_) => return Err(Errno::EINVAL),
            Operation::Link(_) => return Err(Errno::EPERM),
        }))
    }
}

fn store_error(error: coppice_storage::Error) -> coppice_proto::Error {
    let code = if error.is_transient() { Code::StoreUnavailable } else { Code::Internal };
    code.because(error.to_string())
}
