//! Keeps each volume's [record](VolumeRecords) in the bucket up to date.
//!
//! Two rules let a restore recover every synced write. A commit is answered only once a record has it
//! or a later one. And collection deletes a volume's chunks only once every record is at least as new
//! as the roots that it marked, so no latest record ever names a deleted chunk.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use coppice_proto::Result;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;

use crate::{
    backup::volume_records::{CONCURRENT_REQUESTS, RecordName, VolumeRecords},
    leader::{context::Context, proposer::KeyedMutex},
    ledger::Ledger,
    stored::VolumeRecord,
};

const RETRY_DELAY: Duration = Duration::from_secs(5);

pub struct VolumeBackups {
    cx: Arc<Context>,
    /// One write for a volume runs at a time, and serves every change that came before it began.
    writing: KeyedMutex,
    /// The revision that this leader last wrote, by volume.
    written: Mutex<HashMap<String, u64>>,
}

impl VolumeBackups {
    pub(super) fn new(cx: &Arc<Context>) -> Self {
        Self { cx: cx.clone(), writing: KeyedMutex::default(), written: Mutex::default() }
    }

    /// Returns once the bucket has the volume as it is now, or as it is later.
    pub(super) async fn record(&self, id: &str) -> Result<()> {
        let wanted = self.cx.replica.read_local(|it| it.volumes.get(id)).map(|it| it.revision);
        let _writing = self.writing.lock(id).await;
        let last = self.written.lock().get(id).copied();
        if wanted.is_some() && last >= wanted {
            return Ok(());
        }
        let read = |ledger: &Ledger| {
            ledger.volumes.get(id).map(|volume| VolumeRecord::of(ledger, &self.cx.keys, volume))
        };
        let store = self.store()?;
        if let Some(record) = self.cx.replica.read_local(read).transpose()? {
            store.put(&record).await?;
            self.written.lock().insert(id.to_owned(), record.volume.revision);
        } else {
            self.written.lock().remove(id);
        }
        if let Some(revision) = last {
            let replaced = RecordName { volume: id.to_owned(), revision };
            // If this fails, the next round of collection deletes it.
            self.cx.spawn(async move { _ = store.delete(&replaced).await });
        }
        Ok(())
    }

    /// Records the changes that no commit waits for, such as a new volume or a branch's copy. One
    /// that an election interrupts is left to [`Self::reconcile`].
    pub fn record_loop(self: Arc<Self>) -> impl Future<Output = ()> + use<> {
        let mut changes = self.cx.replica.feed.changed_volumes.subscribe();
        async move {
            let mut changed = Vec::new();
            while changes.recv_many(&mut changed, usize::MAX).await > 0 {
                let ids = BTreeSet::from_iter(changed.drain(..));
                while let Err(error) = self.record_all(ids.clone()).await {
                    tracing::warn!(%error, "cannot record a volume in the store");
                    tokio::time::sleep(RETRY_DELAY).await;
                }
            }
        }
    }

    /// Makes the bucket hold one record for each volume, which is no older than this call.
    pub(super) async fn reconcile(&self) -> Result<()> {
        let store = self.store()?;
        // A record is written after its volume is made. So one that is listed first, and whose volume
        // is not in the ledger afterwards, is of a deleted volume.
        let (mut latest, replaced) = store.list().await?;
        let volumes = self.cx.replica.read(|ledger| ledger.volumes.iter_frozen()).await?;
        let behind = volumes.filter(|it| latest.remove(&it.info.id) < Some(it.revision));
        self.record_all(behind.map(|it| it.info.id).collect()).await?;

        // A deleted volume's latest record goes last, so that no earlier one takes its place.
        let deleted = latest.into_iter().map(|(volume, revision)| RecordName { volume, revision });
        for names in [replaced, deleted.collect()] {
            let delete = |name: RecordName| {
                let store = store.clone();
                async move { store.delete(&name).await }
            };
            let deletes = stream::iter(names).map(delete).buffer_unordered(CONCURRENT_REQUESTS);
            deletes.try_collect::<()>().await?;
        }
        Ok(())
    }

    async fn record_all(&self, ids: BTreeSet<String>) -> Result<()> {
        let record = |id: String| async move { self.record(&id).await };
        stream::iter(ids).map(record).buffer_unordered(CONCURRENT_REQUESTS).try_collect().await
    }

    fn store(&self) -> Result<VolumeRecords> {
        let Context { replica, config, keys, .. } = &*self.cx;
        replica.read_local(|ledger| VolumeRecords::new(config, keys, ledger))
    }
}
