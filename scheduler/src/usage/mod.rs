//! Reads the usage journal. `ledger/metering.rs` writes it, and says why it is exact.

#[doc(hidden)]
pub mod bench;
mod sum;
mod view;

use coppice_proto::{Code, Error, Result};
use prost::Message;

pub(crate) use self::sum::{Query, Sum};
use crate::{
    Config,
    keys::Keys,
    ledger::{Ledger, UsageSinceBackup},
    segments::{self, SegmentStore},
    stored::{JournalKind, JournalRecord, UsageRecord},
};

fn malformed(record: &JournalRecord) -> Error {
    Code::Internal.because(format!("usage record {} is malformed", record.position))
}

/// Reads what the bucket holds beyond a backup's ledger.
pub(crate) async fn since_backup(config: &Config, backup: &Ledger) -> Result<UsageSinceBackup> {
    let key = Keys::new(config.cluster_key.clone()).bucket_key(backup)?;
    let store = SegmentStore::new(&config.store, &key, JournalKind::Usage);
    let (mut later, end) = (UsageSinceBackup::default(), backup.journal_end());
    for segment in store.list().await?.iter().filter(|segment| segment.last > end) {
        for record in segments::decode(store.fetch(segment).await?.unwrap_or_default()) {
            let record = record?;
            if record.position > end {
                let usage =
                    UsageRecord::decode(&record.body[..]).map_err(|_| malformed(&record))?;
                later.add(backup, record.at_ms, &usage);
            }
        }
    }
    Ok(later)
}
