//! Reads the usage journal. `ledger/metering.rs` writes it, and says why it is exact.

#[doc(hidden)]
pub mod bench;
mod sum;

use coppice_proto::{Code, Result};
use prost::Message;

pub(crate) use self::sum::{Query, Sum};
use crate::{
    Config,
    keys::Keys,
    ledger::{Ledger, UsageSinceBackup},
    segments::{self, SegmentStore},
    stored::{JournalKind, JournalRecord, UsageRecord},
};

/// Decodes a record into the buffers that `usage` already has.
fn decode_into(usage: &mut UsageRecord, record: &JournalRecord) -> Result<()> {
    usage.clear();
    usage.merge(&record.body[..]).map_err(|error| {
        Code::Internal.because(format!("usage record {} is malformed: {error}", record.position))
    })
}

/// Reads what the bucket holds beyond a backup's ledger.
pub(crate) async fn since_backup(config: &Config, backup: &Ledger) -> Result<UsageSinceBackup> {
    let key = Keys::new(config.cluster_key.clone()).bucket_key(backup)?;
    let store = SegmentStore::new(&config.store, &key, JournalKind::Usage);
    let (mut later, mut usage) = (UsageSinceBackup::default(), UsageRecord::default());
    let end = backup.journal_end();
    for segment in store.list().await?.iter().filter(|segment| segment.last > end) {
        for record in segments::decode(store.fetch(segment).await?.unwrap_or_default()) {
            let record = record?;
            if record.position > end {
                decode_into(&mut usage, &record)?;
                later.add(backup, record.at_ms, &usage);
            }
        }
    }
    Ok(later)
}
