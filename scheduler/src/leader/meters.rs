//! What operators see of collection, checkpoints and backups.

use std::sync::atomic::Ordering::Relaxed;

use coppice_proto::cluster::Collection;
use coppice_telemetry::{Counter, Scrape};
use parking_lot::Mutex;

use super::Leader;
use crate::ledger::Ledger;

static ROUNDS: Counter<1> =
    Counter::new("coppice_collection_rounds", "Its rounds of collection", ["outcome"]);
static DELETED: Counter<1> =
    Counter::new("coppice_collection_deleted", "What they removed from the store", ["unit"]);
static LIVE_BYTES: Mutex<Option<u64>> = Mutex::new(None);

/// One that is dropped before it is done has failed.
pub struct Round(&'static str);

impl Round {
    pub fn begin() -> Self {
        Self("failed")
    }

    pub fn done(mut self, found: Collection) -> Collection {
        self.0 = "ok";
        DELETED.add(["objects"], found.deleted_objects);
        DELETED.add(["bytes"], found.deleted_bytes);
        *LIVE_BYTES.lock() = Some(found.live_bytes);
        found
    }
}

impl Drop for Round {
    fn drop(&mut self) {
        ROUNDS.add([self.0], 1);
    }
}

impl Leader {
    pub fn measure(&self, sheet: &mut Scrape) {
        ["ok", "failed"].into_iter().for_each(|outcome| ROUNDS.add([outcome], 0));
        ["objects", "bytes"].into_iter().for_each(|unit| DELETED.add([unit], 0));
        if let Some(bytes) = *LIVE_BYTES.lock() {
            sheet.gauge("coppice_store_live_bytes", "What its last round found in use", bytes);
        }
        let failing = self.replica.peek(Ledger::failing_checkpoints);
        sheet.gauge(
            "coppice_checkpoints_failing",
            "Sandboxes whose checkpoints keep failing",
            failing,
        );
        let held = self.is_collection_held();
        sheet.gauge("coppice_collection_held", "Whether a restore awaits its release", held);
        if let Some(every) = self.config.backup_every {
            let last = self.last_backup_ms.load(Relaxed) / 1000;
            sheet.gauge("coppice_backup_timestamp_seconds", "The newest backup's time", last);
            sheet.gauge("coppice_backup_interval_seconds", "How often one is due", every.as_secs());
        }
    }
}
