//! Taking backups, on a schedule and on request, and letting the old ones go.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use coppice_proto::{
    Call, Result,
    cluster::{Backup, Empty},
};
use tokio::time::sleep;

use super::Leader;
use crate::{
    backup::{Archive, Contents, RevocationLog},
    raft::now_ms,
    stored::Command,
};

const AFTER_A_FAILURE: Duration = Duration::from_secs(60);

impl Leader {
    /// The schedule is read from the store, so that no run of elections can put a backup off.
    pub(super) async fn back_up_regularly(self: Arc<Self>) {
        let Some(every) = self.config.backup_every else { return };
        let newest = self.archive().newest().await.ok().flatten();
        self.last_backup_ms.fetch_max(newest.map_or(0, |it| it.about.created_unix_ms), Relaxed);
        loop {
            let last_ms = self.last_backup_ms.load(Relaxed);
            let age = Duration::from_millis(now_ms().abs_diff(last_ms));
            if let Some(early) = every.checked_sub(age) {
                sleep(early).await;
            } else if let Err(error) = self.take_backup(&Call::default()).await {
                tracing::warn!(%error, "a backup failed");
                sleep(every.min(AFTER_A_FAILURE)).await;
            }
        }
    }

    pub async fn take_backup(&self, call: &Call) -> Result<Backup> {
        // Nothing else keeps its chunks, or those that it needs, until it is published.
        let _collector = self.collector.lock().await;
        let archive = self.claimed_archive().await?;
        let request = call.idempotency.as_ref().map(|it| format!("{}\0{}", call.tenant, it.key));
        if let Some(request) = &request
            && let Some(first) = archive.made_for(request).await?
        {
            return Ok(first.about);
        }
        let contents = self.replica.read(|it| Contents::of(it, &self.config.cluster_key)).await??;
        let head = archive.upload(contents, request.as_deref()).await?;
        // A later leader's collector would not have waited.
        self.replica.catch_up().await?;
        let backup = archive.publish(head).await?;
        self.last_backup_ms.store(backup.created_unix_ms, Relaxed);
        tracing::info!(id = backup.id, bytes = backup.bytes, "backed up");

        if !self.is_collection_held() {
            for id in archive.ids().await?.iter().rev().skip(self.config.backups_kept.get()) {
                archive.delete(id).await?;
            }
            if let Some(oldest) = archive.oldest().await? {
                RevocationLog(archive).prune(oldest.created_unix_ms).await?;
            }
        }
        Ok(backup)
    }

    pub async fn release_collection(&self) -> Result<()> {
        self.replica.commit(Command::ReleaseCollection(Empty {})).await
    }

    pub fn is_collection_held(&self) -> bool {
        self.replica.peek(|ledger| ledger.header.collection_held())
    }

    pub fn archive(&self) -> Archive<'_> {
        Archive::of(&self.config)
    }

    pub(super) async fn claimed_archive(&self) -> Result<Archive<'_>> {
        let incarnation = self.replica.peek(|ledger| ledger.incarnation());
        self.archive().claim(&self.cluster_id, incarnation).await?;
        Ok(self.archive())
    }
}
