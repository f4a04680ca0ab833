//! The garbage collector. It compacts fragmented snapshots, deletes the objects that nothing reaches,
//! and verifies the rest on request.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use coppice_proto::{
    Code, Result,
    cluster::{Collection, Empty, Verification, snapshot::Kind, verification::Fault},
};
use coppice_storage::{ImageRef, Keyring, ObjectInfo, Verified};
use coppice_telemetry::{Counter, Sheet};
use parking_lot::Mutex;

use super::{context::Context, uploads::Registration};
use crate::{
    ledger::{Holders, Index, Ledger, Roots},
    raft::now_ms,
    storage::{references, store_error},
    stored::{Command, Compacted, Objects, Snapshot, close_upload::Product, open_upload::Parent},
};

const OBJECTS_PER_ENTRY: usize = 1024;

#[derive(Default)]
pub struct CollectorState {
    /// Snapshots that need no compaction. An image never changes, so one look is enough.
    compact: HashSet<String>,
}

pub struct Collector {
    cx: Arc<Context>,
    /// Locked for a round of collection, for a verification and for a backup.
    state: tokio::sync::Mutex<CollectorState>,
}

impl Collector {
    pub fn new(cx: &Arc<Context>) -> Self {
        Self { cx: cx.clone(), state: Default::default() }
    }

    pub async fn collect_regularly(self: Arc<Self>) {
        loop {
            tokio::time::sleep(self.cx.config.collect_every).await;
            match self.collect().await {
                Ok(round) => tracing::debug!(?round, "collected"),
                Err(error) => tracing::warn!(%error, "a round of collection failed"),
            }
        }
    }

    pub async fn collect(&self) -> Result<Collection> {
        let mut state = self.state.lock().await;
        if self.is_collection_held() {
            return Err(Code::Conflict.because(
                "collection has been held since a backup was restored; once you are content with \
                 that backup, run `coppice cluster collect --release`",
            ));
        }
        let round = Round::begin();
        self.cx.claimed_archive().await?;
        let compacted_snapshots = self.compact_all(&mut state).await?;
        Ok(round.done(Collection { compacted_snapshots, ..self.sweep().await? }))
    }

    /// A linearizable view of all that is live, and the keys to read it with.
    async fn roots(&self, holders: Holders) -> Result<(Roots, Keyring)> {
        let read = |ledger: &Ledger| (ledger.roots(holders), self.cx.keys.every_key(ledger));
        let (roots, keyring) = self.cx.replica.read(read).await?;
        let roots = tokio::task::spawn_blocking(roots).await;
        Ok((roots.map_err(|error| Code::Internal.because(error.to_string()))?, keyring?))
    }

    async fn sweep(&self) -> Result<Collection> {
        let store = &self.cx.config.store;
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
        let spared = self.cx.archive().spare(&mut dead).await?;

        let condemned = self.cx.replica.peek(|ledger| ledger.condemned.detach());
        let mut sentences: BTreeMap<_, _> = condemned.map(|it| (it.object, it.since_ms)).collect();
        let grace = self.cx.config.collect_grace;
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
            self.cx.replica.commit(command(Objects { names: names.to_vec() })).await?;
        }
        Ok(())
    }

    async fn compact_all(&self, state: &mut CollectorState) -> Result<u64> {
        let (mut compact, mut compacted) = (HashSet::new(), 0);
        for snapshot in self.cx.replica.peek(|ledger| ledger.snapshots.detach()) {
            tokio::task::coop::consume_budget().await;
            let id = &snapshot.about.id;
            if !state.compact.contains(id) {
                if !self.cx.replica.peek(|ledger| is_restored_from(ledger, &snapshot)) {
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
        state.compact = compact;
        Ok(compacted)
    }

    /// Rewrites a snapshot's disk and memory if they are fragmented, and says whether it did.
    async fn compact(&self, snapshot: &Snapshot) -> Result<bool> {
        let (store, tenant, id) =
            (&self.cx.config.store, &snapshot.about.tenant, &snapshot.about.id);
        let keyring = self.cx.replica.peek(|ledger| self.cx.keys.keyring(ledger, tenant))?;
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

        let registration =
            Registration::open(&self.cx, tenant, Some(Parent::Snapshot(id.clone()))).await?;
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

    /// Waits for the round under way, and keeps the next from starting until the guard is dropped.
    pub async fn pause(&self) -> tokio::sync::MutexGuard<'_, CollectorState> {
        self.state.lock().await
    }

    pub async fn release_collection(&self) -> Result<()> {
        self.cx.replica.commit(Command::ReleaseCollection(Empty {})).await
    }

    pub fn is_collection_held(&self) -> bool {
        self.cx.replica.peek(|ledger| ledger.header.collection_held())
    }

    pub async fn verify(&self) -> Result<Verification> {
        // Otherwise a snapshot that is deleted meanwhile could be collected, and seem damaged.
        let _paused = self.pause().await;
        let (roots, keyring) = self.roots(Holders::All).await?;
        let (mut verified, mut faults) = (Verified::default(), Vec::new());
        let mut faulty = HashSet::new();
        for (subject, images) in roots.images {
            let check = async {
                for image in references(&images)? {
                    let store = &self.cx.config.store;
                    store.verify(&image, &keyring, &mut verified).await.map_err(store_error)?;
                }
                Result::<()>::Ok(())
            };
            match check.await {
                Err(error) if error.code == Code::StoreUnavailable => return Err(error),
                Err(error) if faulty.insert(subject.clone()) => {
                    faults.push(Fault { subject, message: error.message });
                }
                _ => {}
            }
        }
        Ok(Verification { snapshots: roots.snapshots, faults })
    }

    pub fn measure(&self, sheet: &mut Sheet) {
        ["ok", "failed"].into_iter().for_each(|outcome| ROUNDS.add([outcome], 0));
        ["objects", "bytes"].into_iter().for_each(|unit| DELETED.add([unit], 0));
        if let Some(bytes) = *LIVE_BYTES.lock() {
            sheet.gauge("coppice_store_live_bytes", "What its last round found in use", bytes);
        }
        let held = self.is_collection_held();
        sheet.gauge("coppice_collection_held", "Whether a restore awaits its release", held);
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

static ROUNDS: Counter<1> =
    Counter::new("coppice_collection_rounds", "Its rounds of collection", ["outcome"]);
static DELETED: Counter<1> =
    Counter::new("coppice_collection_deleted", "What they removed from the store", ["unit"]);
static LIVE_BYTES: Mutex<Option<u64>> = Mutex::new(None);

/// One that is dropped before it is done has failed.
struct Round(&'static str);

impl Round {
    fn begin() -> Self {
        Self("failed")
    }

    fn done(mut self, found: Collection) -> Collection {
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
