//! Direct access to a usage journal, for a benchmark that cannot wait a month for one.

use std::collections::BTreeMap;

use coppice_proto::{Code, Result, SandboxId, cluster::Size};
use coppice_storage::{ClusterKey, Store};
use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;

use crate::{
    backup::BackupStore,
    keys::Keys,
    leader::READS_PER_SCAN,
    segments::{self, SEGMENT_BYTES, SegmentStore},
    stored::{JournalKind, JournalRecord, Position, UsageRecord},
};

/// A sandbox of the default size, which ran once.
pub struct PastSandbox {
    pub labels: BTreeMap<String, String>,
    pub started_ms: u64,
    pub ran_ms: u64,
}

pub struct UsageJournal(SegmentStore);

impl UsageJournal {
    /// Opens the journal of the cluster whose backup is the newest in `store`.
    pub async fn open(store: &Store, key: &ClusterKey) -> Result<Self> {
        let backups = BackupStore { store, key };
        let head = backups.newest().await?.ok_or_else(|| Code::NotFound.because("no backup"))?;
        let key = Keys::new(key.clone()).bucket_key(&backups.ledger(&head).await?)?;
        Ok(Self(SegmentStore::new(store, &key, JournalKind::Usage)))
    }

    /// Writes the records that these sandboxes would have left, as those of the cluster's first
    /// entry. A cluster reads them once it has been restored from its backup.
    pub async fn fill(
        &self,
        tenant: &str,
        sandboxes: impl Iterator<Item = PastSandbox>,
    ) -> Result<()> {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for (nth, (at_ms, usage)) in (1..).zip(sandboxes.flat_map(PastSandbox::into_records)) {
            let (tenant, body) = (tenant.to_owned().into(), usage.encode_to_vec().into());
            let position = Position { revision: 1, nth };
            let record = JournalRecord { position, at_ms, tenant, body };
            bytes += record.bytes();
            batch.push(record);
            if bytes >= SEGMENT_BYTES {
                self.0.write(std::mem::take(&mut batch)).await?;
                bytes = 0;
            }
        }
        if !batch.is_empty() {
            self.0.write(batch).await?;
        }
        Ok(())
    }

    /// Fetches and opens every segment, as many at once as a query does, and counts the records.
    pub async fn read_all(&self) -> Result<usize> {
        let read = async |segment| {
            let content = self.0.fetch(&segment).await?.unwrap_or_default();
            let count = move || segments::decode(content).try_fold(0, |n, it| it.map(|_| n + 1));
            let counted = tokio::task::spawn_blocking(count).await;
            counted.map_err(|error| Code::Internal.because(error.to_string()))?
        };
        let counts = stream::iter(self.0.list().await?).map(read).buffered(READS_PER_SCAN);
        counts.try_fold(0, async |total, count: usize| Ok(total + count)).await
    }
}

impl PastSandbox {
    /// A span for each day that it ran in, and its last measurement.
    fn into_records(self) -> Vec<(u64, UsageRecord)> {
        let blank = UsageRecord {
            sandbox: SandboxId::random().into(),
            key: "ky0123456789abcdef01".into(),
            template: "base".into(),
            labels: UsageRecord::join_labels(&self.labels),
            ..UsageRecord::default()
        };
        let (from_ms, until_ms) = (self.started_ms, self.started_ms + self.ran_ms);
        let mut records = blank.spans(Size::DEFAULT, from_ms, until_ms, false);
        let (cpu_us, egress_bytes) = (Some(self.ran_ms * 137), Some(self.ran_ms * 11));
        records.push((from_ms, UsageRecord { cpu_us, egress_bytes, ..blank }));
        records
    }
}
