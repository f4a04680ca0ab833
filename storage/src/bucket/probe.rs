//! Tests whether a store works, and whether it behaves as Coppice needs.

use object_store::{PutMode, path::Path};

use super::{Bucket, Retention};
use crate::{Error, Result, Store, keys::random};

const PROBES: &str = "probes";

#[derive(Debug)]
pub struct Probe {
    /// Whether the store honours `If-None-Match: *`, which keeps two clusters from claiming it.
    pub conditional_writes: bool,
    pub retention: Retention,
}

enum Creation {
    Written,
    Exists,
    NotImplemented,
}

impl Store {
    /// Checks access by writing, listing, reading and deleting an object. It works whichever
    /// cluster owns the store.
    pub async fn probe(&self) -> Result<Probe> {
        let (bucket, dir) = (self.bucket(), self.object_dir(PROBES));
        let name = hex::encode(random::<16>());
        let version = dir.put_versioned(&name, name.clone().into()).await?;
        let checks = async {
            let listed = dir.names().await?.contains(&name);
            if !listed || dir.get(&name).await?.is_none_or(|read| read != name) {
                let reason = "it does not show an object that it has just taken".into();
                return Err(Error::Config { store: bucket.url.clone(), reason });
            }
            let refused = matches!(bucket.create(&name).await?, Creation::Exists);
            dir.delete(&name).await?;
            // A retry finds the object if only the answer to its first attempt was lost.
            Ok(refused && !matches!(bucket.create(&name).await?, Creation::NotImplemented))
        };
        let conditional_writes: Result<bool> = checks.await;
        dir.delete(&name).await?;
        let conditional_writes = conditional_writes?;
        let has_version = version.is_some_and(|version| version != "null");
        Ok(Probe { conditional_writes, retention: bucket.retention(has_version).await })
    }
}

impl Bucket {
    /// Writes a probe's object, on condition that it does not exist.
    async fn create(&self, name: &str) -> Result<Creation> {
        let path = Path::from_iter([PROBES, name]);
        let create = || async {
            match self.objects.put_opts(&path, "conditional".into(), PutMode::Create.into()).await {
                Ok(_) => Ok(Creation::Written),
                Err(object_store::Error::AlreadyExists { .. }) => Ok(Creation::Exists),
                Err(error) if error.to_string().contains("status code: 501") => {
                    Ok(Creation::NotImplemented)
                }
                Err(error) => Err(error),
            }
        };
        let created = self.retry("put", self.timeouts.give_up, create).await;
        created.map_err(|failure| self.error(format!("write {path} conditionally"), failure))
    }
}
