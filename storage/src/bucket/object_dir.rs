//! Small objects beside the chunks, which can be found with nothing but the bucket.

use bytes::Bytes;
use object_store::{ObjectStoreExt, path::Path};

use super::{Bucket, Failure};
use crate::{Error, Result, Store, keys::random};

/// Dashboards know these requests by this metric label, so the name stays.
const OPERATION: &str = "shelf";

/// A directory in the store. Its objects are written and read whole, with no compression or
/// encryption.
pub struct ObjectDir<'a> {
    bucket: &'a Bucket,
    dir: &'static str,
}

impl Store {
    pub fn object_dir(&self, dir: &'static str) -> ObjectDir<'_> {
        ObjectDir { bucket: self.bucket(), dir }
    }

    /// Checks access by writing, listing, reading and deleting an object. It works whichever
    /// cluster owns the store.
    pub async fn probe(&self) -> Result<()> {
        let (object_dir, name) = (self.object_dir("probes"), hex::encode(random::<16>()));
        object_dir.put(&name, name.clone().into()).await?;
        let seen = async {
            let listed = object_dir.names().await?.contains(&name);
            Ok(listed && object_dir.get(&name).await?.is_some_and(|read| read == name))
        };
        let seen: Result<bool> = seen.await;
        object_dir.delete(&name).await?;
        seen?.then_some(()).ok_or_else(|| Error::Config {
            store: self.bucket().url.clone(),
            reason: "it does not show an object that it has just taken".into(),
        })
    }
}

impl ObjectDir<'_> {
    /// Lists the names of the objects, sorted.
    pub async fn names(&self) -> Result<Vec<String>> {
        let Self { bucket, dir } = self;
        let entries = bucket.list_dir(OPERATION, dir, bucket.timeouts.give_up).await;
        let entries = entries.map_err(|failure| bucket.error(format!("list {dir}/"), failure))?;
        let names = entries.into_iter().map(|(name, _)| name).filter(|name| !name.contains('/'));
        let mut names = Vec::from_iter(names);
        names.sort();
        Ok(names)
    }

    pub async fn get(&self, name: &str) -> Result<Option<Bytes>> {
        let path = self.path(name);
        self.call_with_retry("read", name, || async {
            match self.bucket.objects.get(&path).await {
                Err(error) if is_absent(&error) => Ok(None),
                found => found?.bytes().await.map(Some),
            }
        })
        .await
    }

    pub async fn put(&self, name: &str, content: Bytes) -> Result<()> {
        let path = self.path(name);
        let put = || self.bucket.objects.put(&path, content.clone().into());
        self.call_with_retry("write", name, put).await.map(drop)
    }

    /// Deletes an object. A missing object is not an error.
    pub async fn delete(&self, name: &str) -> Result<()> {
        let path = self.path(name);
        self.call_with_retry("delete", name, || async {
            let deleted = self.bucket.objects.delete(&path).await;
            deleted.or_else(|error| if is_absent(&error) { Ok(()) } else { Err(error) })
        })
        .await
    }

    fn path(&self, name: &str) -> Path {
        Path::from_iter([self.dir, name])
    }

    async fn call_with_retry<T, F>(
        &self,
        verb: &str,
        name: &str,
        request: impl Fn() -> F,
    ) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let Self { bucket, dir } = self;
        let answer = async {
            bucket.check_dir().await?;
            bucket.retry(OPERATION, bucket.timeouts.give_up, request).await
        };
        answer.await.map_err(|failure| bucket.error(format!("{verb} {dir}/{name}"), failure))
    }
}

fn is_absent(error: &object_store::Error) -> bool {
    matches!(Failure::from(error), Failure::Absent)
}
