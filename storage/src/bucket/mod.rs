//! The object store, behind one policy of retries and time limits.

mod connect;
mod credentials;
mod failure;
mod hedge;
mod issuer;
mod listing;
mod local_dir;
mod metrics;
mod object_dir;
mod probe;
mod renewal;
mod retry;
mod versioning;

use std::{collections::HashSet, fmt::Display, ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_telemetry::Phase;
use futures::{StreamExt, stream};
use object_store::{ObjectStore, ObjectStoreExt, PutMode, PutPayload, path::Path};
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};

use connect::S3;
use failure::Failure;
use hedge::Hedger;
use local_dir::LocalDir;
pub use object_dir::ObjectDir;
pub use probe::Probe;
use retry::Retry;
pub use versioning::Retention;

use crate::{
    Damage, Error, ObjectInfo, ObjectName, Outage, Result, StoreConfig, Timeouts, run_blocking,
};

const CHUNKS: &str = "chunks";
const MARKER: &str = "cluster";

const DELETE_BATCH: usize = 250;

pub(crate) struct Bucket {
    objects: Arc<dyn ObjectStore>,
    dir: Option<LocalDir>,
    s3: Option<S3>,
    credentials: Option<Arc<credentials::SharedCredentials>>,
    url: String,
    timeouts: Timeouts,
    hedger: Hedger,
    writing: Semaphore,
    last_written: Mutex<Instant>,
}

impl Bucket {
    pub fn new(objects: Arc<dyn ObjectStore>, config: &StoreConfig) -> Self {
        Self {
            objects,
            dir: None,
            s3: None,
            credentials: None,
            url: config.url.clone(),
            timeouts: config.timeouts,
            hedger: Hedger::default(),
            writing: Semaphore::new(config.upload_requests),
            last_written: Mutex::new(Instant::now()),
        }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Reads exactly the bytes of `range`.
    pub async fn read(&self, name: &ObjectName, range: Range<u64>) -> Result<Bytes> {
        let path = path(name);
        let request = || self.objects.get_range(&path, range.clone());
        let get = || async {
            match self.dir {
                // A second request would only queue behind the first, at the same disk.
                Some(_) => request().await,
                None => self.hedger.run(range.end - range.start, request).await,
            }
        };
        match Phase::Get.of(self.retry("get", self.timeouts.first_read, get)).await {
            Ok(bytes) if bytes.len() as u64 == range.end - range.start => {
                metrics::BYTES.add(["get"], bytes.len() as u64);
                Ok(bytes)
            }
            Ok(_) => Err(self.read_error(name, Failure::PastEnd).await),
            Err(failure) => Err(self.read_error(name, failure).await),
        }
    }

    pub async fn size(&self, name: &ObjectName) -> Result<u64> {
        let path = path(name);
        match self.retry("head", self.timeouts.first_read, || self.objects.head(&path)).await {
            Ok(meta) => Ok(meta.size),
            Err(failure) => Err(self.read_error(name, failure).await),
        }
    }

    /// A name only ever has one content, so writing it twice does no harm.
    pub async fn write(&self, name: &ObjectName, payload: PutPayload) -> Result<()> {
        let path = path(name);
        let write = async {
            let _turn = self.writing.acquire().await;
            self.check_dir().await?;
            let time_limit = self.write_timeout(payload.content_length());
            let put = || self.objects.put(&path, payload.clone());
            Phase::Put.of(Retry::within(time_limit).run("put", time_limit, put)).await?;
            metrics::BYTES.add(["put"], payload.content_length() as u64);
            *self.last_written.lock() = Instant::now();
            Ok(())
        };
        let longest = self.write_timeout(crate::packer::CHUNK_LEN as usize);
        let written = tokio::select! {
            biased;
            written = write => written,
            () = self.wait_for_stall(longest) => Err(Failure::timed_out(longest)),
        };
        written.map_err(|failure| self.error(format!("write chunk {name}"), failure))
    }

    fn write_timeout(&self, len: usize) -> Duration {
        let mib = len as f64 / f64::from(1 << 20);
        self.timeouts.give_up + self.timeouts.per_written_mib.mul_f64(mib)
    }

    /// Returns once no write has succeeded for `limit`. Writes queued behind a dead store then fail
    /// together, while those behind a busy store keep waiting.
    async fn wait_for_stall(&self, limit: Duration) {
        let mut since = Instant::now();
        loop {
            sleep_until(since + limit).await;
            let last_written = *self.last_written.lock();
            if last_written <= since {
                return;
            }
            since = last_written;
        }
    }

    /// Lists every chunk. Objects with other names are not ours, and are left out.
    pub async fn list(&self) -> Result<Vec<ObjectInfo>> {
        // Twice the usual time leaves room to retry a page that got no answer.
        let entries = self.list_dir("list", CHUNKS, self.timeouts.give_up * 2).await;
        let entries = entries.map_err(|failure| self.error("list chunks", failure))?;
        let chunk =
            |(name, size): listing::Entry| Some(ObjectInfo { name: name.parse().ok()?, size });
        let mut objects = Vec::from_iter(entries.into_iter().filter_map(chunk));
        if let Some(dir) = self.dir.clone() {
            objects.extend(run_blocking(move || Ok(dir.unfinished())).await?);
        }
        objects.sort_by(|a, b| a.name.cmp(&b.name));
        objects.dedup_by(|a, b| a.name == b.name);
        Ok(objects)
    }

    pub async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        for names in names.chunks(DELETE_BATCH) {
            let delete = || async {
                let paths: Vec<_> = names.iter().map(|name| Ok(path(name))).collect();
                let mut outcomes = self.objects.delete_stream(stream::iter(paths).boxed());
                while let Some(outcome) = outcomes.next().await {
                    if let Err(error) = outcome
                        && !matches!(Failure::from(&error), Failure::Absent)
                    {
                        return Err(error);
                    }
                }
                Ok(())
            };
            let deleted = self.retry("delete", self.timeouts.give_up, delete).await;
            deleted.map_err(|failure| self.error("delete chunks", failure))?;
        }
        if let Some(dir) = self.dir.clone() {
            let names: HashSet<_> = names.iter().cloned().collect();
            let deleted = run_blocking(move || Ok(dir.delete_unfinished(&names))).await?;
            deleted.map_err(|cause| self.error("delete chunks", Failure::from(cause)))?;
        }
        Ok(())
    }

    /// Writes the cluster's marker unless one exists, and returns the marker that is stored.
    pub async fn put_marker(&self, marker: Bytes) -> Result<Bytes> {
        let path = Path::from(MARKER);
        let mark = || async {
            match self.objects.get(&path).await {
                Err(object_store::Error::NotFound { .. }) => {}
                found => return found?.bytes().await,
            }
            // Losing a race here is a failure like any other, and the retry reads the winner's.
            self.objects.put_opts(&path, marker.clone().into(), PutMode::Create.into()).await?;
            Ok(marker.clone())
        };
        let marked = self.retry("claim", self.timeouts.give_up, mark).await;
        marked.map_err(|failure| self.error("claim the store for this cluster", failure))
    }

    async fn retry<T, F>(
        &self,
        operation: &'static str,
        first: Duration,
        request: impl Fn() -> F,
    ) -> Result<T, Failure>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        Retry::within(self.timeouts.give_up).run(operation, first, request).await
    }

    async fn check_dir(&self) -> Result<(), Failure> {
        match &self.dir {
            Some(dir) if dir.is_gone().await => {
                Err(Failure::Outage(Outage::NoBucket, "its folder is gone".into()))
            }
            _ => Ok(()),
        }
    }

    async fn read_error(&self, name: &ObjectName, failure: Failure) -> Error {
        let failure = self.check_dir().await.err().unwrap_or(failure);
        let damage = match failure {
            Failure::Absent => Damage::Missing,
            Failure::PastEnd => Damage::Short,
            Failure::Outage(..) => return self.error(format!("read chunk {name}"), failure),
        };
        Error::Damaged { object: name.clone(), damage }
    }

    fn error(&self, action: impl Display, failure: Failure) -> Error {
        let (outage, detail) = match failure {
            Failure::Outage(outage, detail) => (outage, detail),
            Failure::Absent | Failure::PastEnd => (Outage::NoBucket, "not found".into()),
        };
        Error::Store { store: self.url.clone(), action: action.to_string(), outage, detail }
    }
}

fn path(name: &ObjectName) -> Path {
    Path::from(format!("{CHUNKS}/{name}"))
}
