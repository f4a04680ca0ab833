//! Small objects beside the chunks, which can be found with nothing but the bucket.

use bytes::Bytes;
use object_store::{ObjectStoreExt, path::Path};

use super::{Bucket, Failure};
use crate::{Result, Store};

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
        self.put_versioned(name, content).await.map(drop)
    }

    /// Returns the version id that the store gave the object, if it gave one.
    pub(super) async fn put_versioned(&self, name: &str, content: Bytes) -> Result<Option<String>> {
        let path = self.path(name);
        let put = || self.bucket.objects.put(&path, content.clone().into());
        Ok(self.call_with_retry("write", name, put).await?.version)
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
