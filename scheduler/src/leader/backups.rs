//! Takes backups, on a schedule and on request, and deletes the oldest.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use coppice_proto::{Call, Result, cluster::Backup};
use coppice_telemetry::Scrape;
use tokio::time::sleep;

use super::{collector::Collector, context::Context};
use crate::{
    backup::{Contents, RevocationLog},
    raft::now_ms,
};

const RETRY_DELAY: Duration = Duration::from_secs(60);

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

    /// The last backup's time is read from the store, so that repeated elections cannot postpone
    /// the next.
    pub async fn backup_loop(self: Arc<Self>) {
        let Some(every) = self.cx.config.backup_every else { return };
        let newest = self.cx.backup_store().newest().await.ok().flatten();
        self.last_backup_ms.fetch_max(newest.map_or(0, |it| it.info.created_unix_ms), Relaxed);
        loop {
            let last_ms = self.last_backup_ms.load(Relaxed);
            let age = Duration::from_millis(now_ms().abs_diff(last_ms));
            if let Some(early) = every.checked_sub(age) {
                sleep(early).await;
            } else if let Err(error) = self.take_backup(&Call::default()).await {
                tracing::warn!(%error, "a backup failed");
                sleep(every.min(RETRY_DELAY)).await;
            }
        }
    }

    pub async fn take_backup(&self, call: &Call) -> Result<Backup> {
        // Until the backup is published, only this pause protects its chunks and those that it
        // references.
        let _paused = self.collector.pause().await;
        let backup_store = self.cx.claimed_backup_store().await?;
        let request = call.idempotency.as_ref().map(|it| format!("{}\0{}", call.tenant, it.key));
        if let Some(request) = &request
            && let Some(first) = backup_store.find_by_request(request).await?
        {
            return Ok(first.info);
        }
        let contents =
            self.cx.replica.read(|it| Contents::of(it, &self.cx.config.cluster_key)).await??;
        let head = backup_store.upload(contents, request.as_deref()).await?;
        // Confirm that this is still the leader, because a newer leader's collector was not paused.
        self.cx.replica.read_barrier().await?;
        let backup = backup_store.publish(head).await?;
        self.last_backup_ms.store(backup.created_unix_ms, Relaxed);
        tracing::info!(id = backup.id, bytes = backup.bytes, "backed up");

        if !self.collector.is_collection_held() {
            for id in backup_store.ids().await?.iter().rev().skip(self.cx.config.backups_kept.get())
            {
                backup_store.delete(id).await?;
            }
            if let Some(oldest) = backup_store.oldest().await? {
                RevocationLog(backup_store).prune(oldest.created_unix_ms).await?;
            }
        }
        Ok(backup)
    }

    pub async fn list(&self) -> Result<Vec<Backup>> {
        self.cx.backup_store().list().await
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        self.cx.backup_store().delete(id).await
    }

    pub fn measure(&self, scrape: &mut Scrape) {
        if let Some(every) = self.cx.config.backup_every {
            let last = self.last_backup_ms.load(Relaxed) / 1000;
            scrape.gauge(
                "coppice_backup_timestamp_seconds",
                "The Unix time of the newest backup",
                last,
            );
            scrape.gauge(
                "coppice_backup_interval_seconds",
                "The configured interval between backups",
                every.as_secs(),
            );
        }
    }
}
