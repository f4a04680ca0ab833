//! Objects beside the chunks that are compressed and encrypted whole.

use bytes::Bytes;

use crate::{ClusterKey, Error, Result, Store, run_blocking};

const ZSTD_LEVEL: i32 = 1;

/// A directory of such objects. Each is bound to its path, so it opens under no other name.
#[derive(Clone)]
pub struct SealedDir {
    store: Store,
    dir: &'static str,
    key: ClusterKey,
}

impl Store {
    pub fn sealed_dir(&self, dir: &'static str, key: ClusterKey) -> SealedDir {
        SealedDir { store: self.clone(), dir, key }
    }
}

impl SealedDir {
    /// Lists the names of the objects, sorted.
    pub async fn names(&self) -> Result<Vec<String>> {
        self.store.object_dir(self.dir).names().await
    }

    pub async fn put(&self, name: &str, content: impl AsRef<[u8]> + Send + 'static) -> Result<()> {
        let (key, label) = (self.key.clone(), self.label(name));
        let seal = move || {
            let compressed = zstd::bulk::compress(content.as_ref(), ZSTD_LEVEL);
            Ok(key.seal(&label, &compressed.map_err(|why| Error::invalid("object", why))?))
        };
        let sealed = run_blocking(seal).await?;
        self.store.object_dir(self.dir).put(name, sealed.into()).await
    }

    /// Returns `None` if there is no such object.
    pub async fn get(&self, name: &str) -> Result<Option<Bytes>> {
        let Some(sealed) = self.store.object_dir(self.dir).get(name).await? else {
            return Ok(None);
        };
        let (this, name) = (self.clone(), name.to_owned());
        run_blocking(move || this.open(&name, &sealed).map(Some)).await
    }

    fn open(&self, name: &str, sealed: &[u8]) -> Result<Bytes> {
        let damaged = || {
            let dir = self.dir;
            let why = "was altered; restore it from a copy of the bucket, or delete it";
            Error::invalid("object", format!("{dir}/{name} {why}"))
        };
        let compressed = self.key.open(&self.label(name), sealed).map_err(|_| damaged())?;
        // The frame is authentic by now, so the length that it states can be trusted.
        let len = zstd::zstd_safe::get_frame_content_size(&compressed).ok().flatten();
        let content =
            zstd::bulk::decompress(&compressed, crate::to_usize(len.ok_or_else(damaged)?));
        content.map(Bytes::from).map_err(|_| damaged())
    }

    /// Deletes an object. A missing object is not an error.
    pub async fn delete(&self, name: &str) -> Result<()> {
        self.store.object_dir(self.dir).delete(name).await
    }

    fn label(&self, name: &str) -> String {
        format!("object {}/{name}", self.dir)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::StoreConfig;

    #[tokio::test]
    async fn an_object_opens_only_whole_and_under_its_own_name_and_key() {
        let objects = Arc::new(object_store::memory::InMemory::new());
        let store = Store::with_object_store(objects, StoreConfig::new("memory:"));
        let dir = store.sealed_dir("log", ClusterKey::generate());
        let content = b"label ".repeat(1000);
        dir.put("a", content.clone()).await.unwrap();
        dir.put("empty", Vec::new()).await.unwrap();
        assert_eq!(dir.names().await.unwrap(), ["a", "empty"]);
        assert_eq!(dir.get("a").await.unwrap().unwrap(), content);
        assert_eq!(dir.get("empty").await.unwrap().unwrap(), "");

        let sealed = store.object_dir("log").get("a").await.unwrap().unwrap();
        assert!(sealed.len() < 100 && !sealed.windows(5).any(|it| it == b"label"));
        assert!(dir.open("b", &sealed).unwrap_err().to_string().contains("log/b"));
        assert!(dir.open("a", &sealed[..sealed.len() - 1]).is_err());
        assert!(store.sealed_dir("log", ClusterKey::generate()).get("a").await.is_err());

        dir.delete("a").await.unwrap();
        assert_eq!(dir.get("a").await.unwrap(), None);
    }
}
