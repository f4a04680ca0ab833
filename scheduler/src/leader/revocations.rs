//! Copies the ledger's queued revocations to the store, where a restore finds them.

use std::{sync::Arc, time::Duration};

use coppice_proto::Result;
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use super::context::Context;
use crate::{backup::RevocationLog, stored::Command};

/// How long a revocation's answer waits for the store. The revocation is in force already.
const STORE_WAIT: Duration = Duration::from_secs(1);
const STORE_RETRY: Duration = Duration::from_secs(5);

pub struct RevocationLogger {
    cx: Arc<Context>,
    wakeup: Notify,
    /// The revision up to which every revocation is in the store.
    logged: watch::Sender<u64>,
}

impl RevocationLogger {
    pub fn new(cx: &Arc<Context>) -> Self {
        Self { cx: cx.clone(), wakeup: Notify::new(), logged: watch::Sender::new(0) }
    }

    /// Waits until the revocations that are committed so far are in the store. While the store is
    /// down this returns early, and the loop keeps trying.
    pub async fn flush(&self) {
        let revision = self.cx.replica.read_local(|ledger| ledger.header.revision);
        let mut logged = self.logged.subscribe();
        self.wakeup.notify_one();
        _ = timeout(STORE_WAIT, logged.wait_for(|logged| *logged >= revision)).await;
    }

    /// Begins with whatever the last leader left in the queue.
    pub async fn log_loop(self: Arc<Self>) {
        loop {
            match self.log_queued().await {
                Ok(()) => self.wakeup.notified().await,
                Err(error) => {
                    tracing::warn!(%error, "a revocation is not in the store yet");
                    sleep(STORE_RETRY).await;
                }
            }
        }
    }

    async fn log_queued(&self) -> Result<()> {
        let (revision, queued) = self.cx.replica.read_local(|ledger| {
            (ledger.header.revision, ledger.header.unlogged_revocations.clone())
        });
        if let Some(last) = queued.last() {
            RevocationLog(self.cx.backup_store()).append(&queued).await?;
            self.cx.replica.commit(Command::MarkRevocationsLogged(last.revision())).await?;
        }
        self.logged.send_replace(revision);
        Ok(())
    }
}
