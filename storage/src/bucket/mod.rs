//! The object store, behind one policy of retries and time limits.

mod connect;
mod failure;

use std::{fmt::Display, ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use object_store::{ObjectStore, ObjectStoreExt, PutMode, PutPayload, path::Path};
use tokio::time::{Instant, sleep, timeout};

pub(crate) use connect::connect;
use failure::Failure;

use crate::{Damage, Error, ObjectInfo, ObjectName, Outage, Result, StoreConfig, Timeouts};

const CHUNKS: &str = "chunks";
const MARKER: &str = "cluster";

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
const DELETE_BATCH: usize = 250;

pub(crate) struct Bucket {
    objects: Arc<dyn ObjectStore>,
    url: String,
    timeouts: Timeouts,
}

impl Bucket {
    pub fn new(objects: Arc<dyn ObjectStore>, config: &StoreConfig) -> Self {
        Self { objects, url: config.url.clone(), timeouts: config.timeouts }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Exactly the bytes of `range`.
    pub async fn read(&self, name: &ObjectName, range: Range<u64>) -> Result<Bytes> {
        let path = path(name);
        let get = || self.objects.get_range(&path, range.clone());
        match self.retry(self.timeouts.first_read, get).await {
            Ok(bytes) if bytes.len() as u64 == range.end - range.start => Ok(bytes),
            Ok(_) => Err(self.read_error(name, Failure::PastEnd)),
            Err(failure) => Err(self.read_error(name, failure)),
        }
    }

    pub async fn size(&self, name: &ObjectName) -> Result<u64> {
        let path = path(name);
        let meta = self.retry(self.timeouts.first_read, || self.objects.head(&path)).await;
        meta.map(|meta| meta.size).map_err(|failure| self.read_error(name, failure))
    }

    /// A name only ever has one content, so writing it twice does no harm.
    pub async fn write(&self, name: &ObjectName, payload: PutPayload) -> Result<()> {
        let path = path(name);
        let put = || self.objects.put(&path, payload.clone());
        let written = self.retry(self.timeouts.give_up, put).await;
        written.map(drop).map_err(|failure| self.error(format!("write chunk {name}"), failure))
    }

    /// Every chunk. Objects with other names are not ours, and are left out.
    pub async fn list(&self) -> Result<Vec<ObjectInfo>> {
        let deadline = Instant::now() + self.timeouts.give_up;
        let mut pauses = Pauses::new();
        loop {
            match self.list_once().await {
                Ok(objects) => return Ok(objects),
                Err(failure) if pauses.wait(&failure, deadline).await => {}
                Err(failure) => return Err(self.error("list the chunks", failure)),
            }
        }
    }

    /// A listing may rightly take long, so the time limit is on each step of it.
    async fn list_once(&self) -> Result<Vec<ObjectInfo>, Failure> {
        let mut listing = self.objects.list(Some(&Path::from(CHUNKS)));
        let mut objects = Vec::new();
        while let Some(meta) = limited(self.timeouts.give_up, listing.try_next()).await? {
            let name = meta.location.as_ref().split_once('/').map(|(_, name)| name.parse());
            if let Some(Ok(name)) = name {
                objects.push(ObjectInfo { name, size: meta.size });
            }
        }
        Ok(objects)
    }

    pub async fn delete(&self, names: &[ObjectName]) -> Result<()> {
        for names in names.chunks(DELETE_BATCH) {
            let delete = || async {
                let paths: Vec<_> = names.iter().map(|name| Ok(path(name))).collect();
                let mut outcomes = self.objects.delete_stream(stream::iter(paths).boxed());
                while let Some(outcome) = outcomes.next().await {
                    match outcome {
                        Ok(_) | Err(object_store::Error::NotFound { .. }) => {}
                        Err(error) => return Err(error),
                    }
                }
                Ok(())
            };
            let deleted = self.retry(self.timeouts.give_up, delete).await;
            deleted.map_err(|failure| self.error("delete chunks", failure))?;
        }
        Ok(())
    }

    /// Writes the cluster's marker unless there is one, and gives the one that is then there.
    pub async fn mark(&self, marker: Bytes) -> Result<Bytes> {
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
        let marked = self.retry(self.timeouts.give_up, mark).await;
        marked.map_err(|failure| self.error("claim the store for this cluster", failure))
    }

    /// Tries `request` until it succeeds, fails in a way that will not pass, or time is up.
    async fn retry<T, F>(&self, mut limit: Duration, request: impl Fn() -> F) -> Result<T, Failure>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let deadline = Instant::now() + self.timeouts.give_up;
        let mut pauses = Pauses::new();
        loop {
            let failure = match limited(limit.min(deadline - Instant::now()), request()).await {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            if let Failure::Outage(Outage::Slow, _) = failure {
                limit *= 2;
            }
            if !pauses.wait(&failure, deadline).await {
                return Err(failure);
            }
        }
    }

    fn read_error(&self, name: &ObjectName, failure: Failure) -> Error {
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

async fn limited<T>(
    limit: Duration,
    request: impl Future<Output = object_store::Result<T>>,
) -> Result<T, Failure> {
    let late = |_| Failure::Outage(Outage::Slow, format!("no answer within {limit:.1?}"));
    Ok(timeout(limit, request).await.map_err(late)??)
}

/// The growing pauses between the tries of one request.
struct Pauses(Duration);

impl Pauses {
    fn new() -> Self {
        Self(FIRST_PAUSE)
    }

    /// Waits for the next try, or says at once that there should be none.
    async fn wait(&mut self, failure: &Failure, deadline: Instant) -> bool {
        use Outage::{Slow, Throttling, Unavailable};
        let Failure::Outage(Unavailable | Slow | Throttling, detail) = failure else {
            return false;
        };
        let pause = self.0.mul_f64(rand::random_range(0.5..1.0));
        self.0 = (self.0 * 2).min(LONGEST_PAUSE);
        // A try with no time left would only hide the real cause behind a timeout.
        if Instant::now() + pause + self.0 >= deadline {
            return false;
        }
        tracing::debug!(detail, ?pause, "retrying a request to the store");
        sleep(pause).await;
        true
    }
}
