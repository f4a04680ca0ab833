//! Images as encrypted chunks in an object store.
//!
//! An *image* is a run of bytes that never changes, named by an [`ImageRef`]. An [`Upload`] makes
//! a new one from a parent and the pages that differ, and shares the rest with that parent.
//!
//! ```text
//! ImageRef ─► manifest node ─► manifest node ─► extent ─► frame of up to 16 pages
//!             └───────────── each is a frame, sealed alone, in some chunk ──────┘
//! ```
//!
//! Volumes are made of [`Tables`], which are sorted maps in the same chunks.
//!
//! This crate keeps no record of which images exist. Its caller does, and collects garbage by
//! deleting the [`Store::objects`] that are not [`Store::reachable`] from them.
//! `docs/storage.md` gives the stored format.

mod bucket;
mod cache;
mod chunk;
mod collect;
mod compact;
mod config;
mod credentials;
mod dedup;
mod error;
mod extent;
mod fetch;
#[doc(hidden)]
pub mod fuzzing;
mod hints;
mod image;
mod keys;
mod manifest;
mod packer;
mod pages;
mod relay;
mod sealed_dir;
mod store;
mod table;
mod upload;

pub use bucket::{ObjectDir, Probe, Retention};
pub use chunk::ObjectName;
pub use collect::{ObjectInfo, Verified};
pub use compact::Fragmentation;
pub use config::{CacheConfig, S3Config, StoreConfig, Timeouts};
pub use credentials::{Credentials, Issuer};
pub use error::{Damage, Error, Outage, Result};
pub use hints::PageHints;
pub use image::{Image, ImageRef};
pub use keys::{ClusterKey, DataKey, KeyId, Keyring};
pub use pages::{Change, data_ranges};
pub use relay::ChunkRelay;
pub use sealed_dir::SealedDir;
pub use store::Store;
pub use table::{Link, MAX_BLOB_LEN, TableWriter, Tables, Value};
pub use upload::{Appender, ImageDiff, Upload, UploadStats};

/// The unit of change, in bytes.
pub const PAGE_SIZE: u64 = 4096;

/// The longest image that the format can describe: 64 TiB.
pub const MAX_IMAGE_LEN: u64 = manifest::Level::TOP.pages() * PAGE_SIZE;

const PAGE_LEN: usize = to_usize(PAGE_SIZE);

/// Converts a size or offset to an index.
#[expect(clippy::cast_possible_truncation, reason = "usize is asserted to be wide enough")]
const fn to_usize(size: u64) -> usize {
    const { assert!(usize::BITS >= u64::BITS) };
    size as usize
}

/// Runs work that computes or blocks off the runtime's threads.
async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    join_result(tokio::task::spawn_blocking(work).await)
}

/// Like [`run_blocking`], for work that only computes. If it `is_brief`, it runs here, since handing
/// it to another thread and back would take longer.
async fn compute<T: Send + 'static>(
    is_brief: bool,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    if is_brief { work() } else { run_blocking(work).await }
}

/// The outcome of a task, whose panic becomes the caller's.
fn join_result<T>(outcome: Result<Result<T>, tokio::task::JoinError>) -> Result<T> {
    outcome.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => Err(Error::ShuttingDown),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Callers spawn these futures, and a misplaced closure is enough to make one not `Send`.
    #[tokio::test]
    async fn every_operation_can_run_in_a_task() {
        let objects = std::sync::Arc::new(object_store::memory::InMemory::new());
        let store = Store::with_object_store(objects, StoreConfig::new("memory:"));
        let task = tokio::spawn(async move {
            let key = DataKey::generate();
            let keyring = Keyring::from_iter([key.clone()]);
            store.claim("cluster").await?;
            let upload = store.upload("upload", key, keyring.clone());
            let image = upload.write_bytes(b"hello").await?;
            let diff = || ImageDiff { parent: image.clone(), changes: Vec::new() };
            let hints = PageHints::beside("/nonexistent/layers".as_ref());
            let (image, _) = upload.write_machine(diff(), diff(), &hints).await?;
            let image = upload.compact(&upload.write(&image, Vec::new()).await?).await?;
            upload.finish().await?;
            store.verify(&image, &keyring, &mut Verified::default()).await?;
            let live = store.reachable(std::slice::from_ref(&image), &keyring).await?;
            assert_eq!(live.len(), store.objects().await?.len());
            store.is_worth_compacting(std::slice::from_ref(&image), &keyring, &live).await?;
            store.delete(&[]).await?;
            let image = store.image(image, keyring);
            image.prefetch(&image.data_ranges().await?).await?;
            image.fragmentation().await?;
            image.difference(&image, 0).await?;
            image.read_ranges(&[]).await?;
            image.read_all().await
        });
        assert_eq!(task.await.unwrap().unwrap(), "hello");
    }
}
