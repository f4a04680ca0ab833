//! Compaction and garbage collection.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use coppice_proto::{
    Code, Result,
    cluster::{Collection, snapshot::Kind},
};
use coppice_storage::{ImageRef, Keyring, ObjectInfo};

use super::{
    Leader,
    uploads::{references, store_error},
};
use crate::{
    ledger::{Holders, Index, Ledger, Roots},
    raft::now_ms,
    stored::{Command, Compacted, Objects, Snapshot, close_upload::Product, open_upload::Parent},
};

const OBJECTS_PER_ENTRY: usize = 1024;

#[derive(Default)]
pub struct Collector {
    /// Snapshots that need no compaction. An image never changes, so one look is enough.
    compact: HashSet<String>,
}

impl Leader {
    pub(super) async fn collect_regularly(self: Arc<Self>) {
        loop {
            tokio::time::sleep(self.config.collect_every).await;
            match self.collect().await {
                Ok(round) => tracing::debug!(?round, "collected"),
                Err(error) => tracing::warn!(%error, "a round of collection failed"),
            }
        }
    }

    pub async fn collect(self: &Arc<Self>) -> Result<Collection> {
        let mut collector = self.collector.lock().await;
        if self.is_collection_held() {
            return Err(Code::Conflict.because(
                "collection has been held since a backup was restored; once you are content with \
                 that backup, run `coppice cluster collect --release`",
            ));
        }
        let round = super::meters::Round::begin();
        self.claimed_archive().await?;
        let compacted_snapshots = self.compact_all(&mut collector).await?;
        Ok(round.done(Collection { compacted_snapshots, ..self.sweep().await? }))
    }

    /// A linearizable view of all that is live, and the keys to read it with.
    pub(super) async fn roots(&self, holders: Holders) -> Result<(Roots, Keyring)> {
        let read = |ledger: &Ledger| (ledger.roots(holders), self.every_key(ledger));
        let (roots, keyring) = self.replica.read(read).await?;
        let roots = tokio::task::spawn_blocking(roots).await;
        Ok((roots.map_err(|error| Code::Internal.because(error.to_string()))?, keyring?))
    }

    async fn sweep(&self) -> Result<Collection> {
        let store = &self.config.store;
        // The list comes first. The upload of each listed object was registered before it, so by
        // the time of the roots that upload is open, committed or dead.
        let objects = store.objects().await.map_err(store_error)?;
        let (roots, keyring) = self.roots(Holders::First).await?;
        let images = roots.images.iter().map(|(_, images)| references(images));
        let images = images.collect::<Result<Vec<_>>>()?.concat();
        let marked = store.reachable(&images, &keyring).await.map_err(store_error)?;
        let (live, mut dead): (Vec<_>, Vec<_>) = objects.into_iter().partition(|object| {
            marked.contains(&object.name) || roots.uploads.contains(object.name.upload_id())
        });
        let spared = self.archive().spare(&mut dead).await?;

        let condemned = self.replica.peek(|ledger| ledger.condemned.detach());
        let mut sentences: BTreeMap<_, _> = condemned.map(|it| (it.object, it.since_ms)).collect();
        let grace = self.config.collect_grace;
        let (mut fresh, mut ripe) = (Vec::new(), Vec::new());
        for object in dead {
            let name = object.name.to_string();
            let waited_ms = sentences.remove(&name).map(|since| now_ms().saturating_sub(since));
            fresh.extend(waited_ms.is_none().then_some(name));
            ripe.extend((Duration::from_millis(waited_ms.unwrap_or(0)) >= grace).then_some(object));
        }
        self.commit_names(Command::Condemn, &fresh).await?;
        // What is left was not found dead in this round, so no earlier verdict may stand.
        self.commit_names(Command::Forget, &Vec::from_iter(sentences.into_keys())).await?;

        let names: Vec<_> = ripe.iter().map(|object| object.name.clone()).collect();
        store.delete(&names).await.map_err(store_error)?;
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        self.commit_names(Command::Forget, &names).await?;

        let bytes = |objects: &[ObjectInfo]| objects.iter().map(|object| object.size).sum();
        Ok(Collection {
            compacted_snapshots: 0,
            condemned_objects: fresh.len() as u64,
            deleted_objects: ripe.len() as u64,
            deleted_bytes: bytes(&ripe),
            live_objects: live.len() as u64,
            live_bytes: bytes(&live),
            backup_objects: spared.len() as u64,
            backup_bytes: bytes(&spared),
        })
    }

    async fn commit_names(&self, command: fn(Objects) -> Command, names: &[String]) -> Result<()> {
        for names in names.chunks(OBJECTS_PER_ENTRY) {
            self.replica.commit(command(Objects { names: names.to_vec() })).await?;
        }
        Ok(())
    }

    async fn compact_all(self: &Arc<Self>, collector: &mut Collector) -> Result<u64> {
        let (mut compact, mut compacted) = (HashSet::new(), 0);
        for snapshot in self.replica.peek(|ledger| ledger.snapshots.detach()) {
            tokio::task::coop::consume_budget().await;
            let id = &snapshot.about.id;
            if !collector.compact.contains(id) {
                if !self.replica.peek(|ledger| is_restored_from(ledger, &snapshot)) {
                    continue;
                }
                match self.compact(&snapshot).await {
                    Ok(rewritten) => compacted += u64::from(rewritten),
                    // The store may be full, which only the sweep can mend.
                    Err(error) if error.code == Code::StoreUnavailable => {
                        tracing::warn!(%error, "compaction is put off");
                        return Ok(compacted);
                    }
                    Err(error) => {
                        tracing::warn!(snapshot = id, %error, "cannot compact");
                        continue;
                    }
                }
            }
            compact.insert(snapshot.about.id);
        }
        collector.compact = compact;
        Ok(compacted)
    }

    /// Rewrites a snapshot's disk and memory if they are fragmented, and says whether it did.
    async fn compact(self: &Arc<Self>, snapshot: &Snapshot) -> Result<bool> {
        let (store, tenant, id) = (&self.config.store, &snapshot.about.tenant, &snapshot.about.id);
        let keyring = self.replica.peek(|ledger| self.keyring(ledger, tenant))?;
        let memory = snapshot.images.machine.as_ref().map(|machine| &machine.memory);
        let mut fragmented: Vec<&Bytes> = Vec::new();
        for part in memory.into_iter().chain([&snapshot.images.disk]) {
            let image =
                store.image(ImageRef::from_bytes(part).map_err(store_error)?, keyring.clone());
            if image.fragmentation().await.map_err(store_error)?.is_worth_compacting() {
                fragmented.push(part);
            }
        }
        if fragmented.is_empty() {
            return Ok(false);
        }

        let registration = self.register_upload(tenant, Some(Parent::Snapshot(id.clone()))).await?;
        let (upload, mut images) = (registration.begin()?, registration.parent.clone());
        let rewrite = async {
            let memory = images.machine.as_mut().map(|machine| &mut machine.memory);
            for part in memory.into_iter().chain([&mut images.disk]) {
                if fragmented.contains(&&*part) {
                    *part = upload.compact(&ImageRef::from_bytes(part)?).await?.to_bytes().into();
                }
            }
            upload.finish().await
        };
        rewrite.await.map_err(store_error)?;
        registration.close(Product::Compacted(Compacted { snapshot: id.clone(), images })).await?;
        Ok(true)
    }
}

/// A snapshot that only marks where running sandboxes stand will soon be replaced, unread.
fn is_restored_from(ledger: &Ledger, snapshot: &Snapshot) -> bool {
    let mut holders = ledger.sandboxes.find(Index::Children(&snapshot.about.id));
    (snapshot.about.kind() == Kind::User && ends_its_line(ledger, snapshot))
        || holders.any(|it| it.placement().is_none() && it.head == snapshot.images)
}

/// Whether its sandbox has built nothing on it, and cannot. Rewriting each snapshot of a line
/// would turn the pages that they share into a copy for each.
fn ends_its_line(ledger: &Ledger, snapshot: &Snapshot) -> bool {
    let (children, source) = (Index::Children(&snapshot.about.id), &snapshot.about.sandbox);
    ledger.snapshots.find(children).all(|child| child.about.sandbox != *source)
        && ledger.sandboxes.keys_from(children, 0).all(|(_, holder)| holder != source)
}
