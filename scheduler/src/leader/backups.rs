//! Taking backups, on a schedule and on request, and letting the old ones go.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use coppice_proto::{Call, Result, cluster::Backup};
use coppice_telemetry::Sheet;
use tokio::time::sleep;

use super::{collector::Collector, context::Context};
use crate::{
    backup::{Contents, RevocationLog},
    raft::now_ms,
};

const AFTER_A_FAILURE: Duration = Duration::from_secs(60);

pub struct Backups {
    cx: Arc<Context>,
    collector: Arc<Collector>,
    /// When the newest backup was taken. Zero until that is known.
    last_backup_ms: AtomicU64,
}

impl Backups {
    pub fn new(cx: &Arc<Context>, collector: &Arc<Collector>) -> Self {
        Self { cx: cx.clone(), collector: collector.clone(), last_backup_ms: AtomicU64::new(0) }
    }

    /// The schedule is read from the store, so that no run of elections can put a backup off.
    pub async fn back_up_regularly(self: Arc<Self>) {
        let Some(every) = self.cx.config.backup_every else { return };
        let newest = self.cx.archive().newest().await.ok().flatten();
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
        let _paused = self.collector.pause().await;
        let archive = self.cx.claimed_archive().await?;
        let request = call.idempotency.as_ref().map(|it| format!("{}\0{}", call.tenant, it.key));
        if let Some(request) = &request
            && let Some(first) = archive.made_for(request).await?
        {
            return Ok(first.about);
        }
        let contents =
            self.cx.replica.read(|it| Contents::of(it, &self.cx.config.cluster_key)).await??;
        let head = archive.upload(contents, request.as_deref()).await?;
        // A later leader's collector would not have waited.
        self.cx.replica.catch_up().await?;
        let backup = archive.publish(head).await?;
        self.last_backup_ms.store(backup.created_unix_ms, Relaxed);
        tracing::info!(id = backup.id, bytes = backup.bytes, "backed up");

        if !self.collector.is_collection_held() {
            for id in archive.ids().await?.iter().rev().skip(self.cx.config.backups_kept.get()) {
                archive.delete(id).await?;
            }
            if let Some(oldest) = archive.oldest().await? {
                RevocationLog(archive).prune(oldest.created_unix_ms).await?;
            }
        }
        Ok(backup)
    }

    pub async fn list(&self) -> Result<Vec<Backup>> {
        self.cx.archive().list().await
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        self.cx.archive().delete(id).await
    }

    pub fn measure(&self, sheet: &mut Sheet) {
        if let Some(every) = self.cx.config.backup_every {
            let last = self.last_backup_ms.load(Relaxed) / 1000;
            sheet.gauge("coppice_backup_timestamp_seconds", "The newest backup's time", last);
            sheet.gauge("coppice_backup_interval_seconds", "How often one is due", every.as_secs());
        }
    }
}
