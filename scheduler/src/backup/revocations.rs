//! A log of revocations in the store, so that restoring a backup gives no access back.
//!
//! Each entry is the object `revocations/TIME-TAG`, sealed by the cluster key. Applying an entry
//! twice, or to a ledger that already has it, changes nothing, so a restore applies them all.

use std::time::Duration;

use coppice_proto::Result;
use coppice_storage::ObjectDir;
use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;

use super::BackupStore;
use crate::{raft::now_ms, storage::store_error, stored::RevokedAccess};

const CONCURRENT_REQUESTS: usize = 32;
/// How much older than a backup an entry must be to be dropped, since leaders' clocks differ.
const CLOCK_MARGIN: Duration = Duration::from_hours(24);

#[derive(Clone, Copy)]
pub struct RevocationLog<'a>(pub BackupStore<'a>);

impl<'a> RevocationLog<'a> {
    pub async fn append(self, entries: &[RevokedAccess]) -> Result<()> {
        let write = |entry: Vec<u8>| async move {
            let name = format!("{}-{:08x}", sortable(now_ms()), rand::random::<u32>());
            let sealed = self.0.key.seal(&purpose(&name), &entry);
            self.objects().put(&name, sealed.into()).await
        };
        let entries = Vec::from_iter(entries.iter().map(Message::encode_to_vec));
        let writes = stream::iter(entries).map(write).buffer_unordered(CONCURRENT_REQUESTS);
        writes.try_collect().await.map_err(store_error)
    }

    /// Leaves out entries under another cluster key, which belong to that key's backups.
    pub async fn entries(self) -> Result<Vec<RevokedAccess>> {
        let read = |name: String| async move {
            let sealed = self.objects().get(&name).await.map_err(store_error)?;
            let opened = sealed.and_then(|it| self.0.key.open(&purpose(&name), &it).ok());
            Ok(opened.and_then(|it| RevokedAccess::decode(&*it).ok()))
        };
        let names = self.objects().names().await.map_err(store_error)?;
        let entries = stream::iter(names).map(read).buffered(CONCURRENT_REQUESTS);
        entries.try_filter_map(|entry| async { Ok(entry) }).try_collect().await
    }

    /// Deletes the entries that even the oldest backup already reflects.
    pub async fn prune(self, oldest_backup_ms: u64) -> Result<()> {
        let margin_ms = CLOCK_MARGIN.as_secs() * 1000;
        let limit = sortable(oldest_backup_ms.saturating_sub(margin_ms));
        let mut names = self.objects().names().await.map_err(store_error)?;
        names.retain(|name| *name < limit);
        let delete = |name: String| async move { self.objects().delete(&name).await };
        let deletes = stream::iter(names).map(delete).buffer_unordered(CONCURRENT_REQUESTS);
        deletes.try_collect().await.map_err(store_error)
    }

    fn objects(self) -> ObjectDir<'a> {
        self.0.store.object_dir("revocations")
    }
}

fn sortable(unix_ms: u64) -> String {
    format!("{unix_ms:016}")
}

fn purpose(name: &str) -> String {
    format!("revocation {name}")
}
