//! The garbage collector. It compacts fragmented snapshots, deletes the objects that nothing
//! reaches, and verifies the rest on request.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use coppice_proto::{
    Code, Result,
    cluster::{
        Collection, Empty, Images, State, Verification, snapshot::Kind, verification::Fault,
    },
};
use coppice_storage::{ImageRef, KeyId, Keyring, ObjectInfo, ObjectName, Verified};
use coppice_telemetry::{Counter, Scrape};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::{
    context::Context,
    uploads::RegisteredUpload,
    volumes::{VolumeCollection, VolumePins},
};
use crate::{
    ledger::{Holders, Index, Ledger, Roots},
    raft::now_ms,
    storage::{reachable_skipping, references, store_error},
    stored::{
        Command, Compacted, Objects, Snapshot, StoredUsage, close_upload::Product,
        open_upload::Parent,
    },
};

const OBJECTS_PER_ENTRY: usize = 1024;

#[derive(Default)]
pub struct CollectorState {
    /// Snapshots that need no compaction. Images are immutable, so each is checked only once.
    compact: HashSet<String>,
}

pub struct Collector {
    cx: Arc<Context>,
    /// Locked for a round of collection, for a verification and for a backup.
    state: tokio::sync::Mutex<CollectorState>,
    volumes: Arc<VolumeCollection>,
    /// The last round had to keep every chunk of every volume.
    skipped_volumes: AtomicBool,
}

impl Collector {
    pub fn new(cx: &Arc<Context>, volumes: &Arc<VolumeCollection>) -> Self {
        let (state, skipped_volumes) = Default::default();
        Self { cx: cx.clone(), state, volumes: volumes.clone(), skipped_volumes }
    }

    pub async fn collect_loop(self: Arc<Self>) {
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
        let round = RoundMetrics::begin();
        self.cx.claimed_backup_store().await?;
        let compacted_snapshots = self.compact_all(&mut state).await?;
        Ok(round.done(Collection { compacted_snapshots, ..self.sweep().await? }))
    }

    /// Returns the GC roots as of a linearizable read, and the keys to read them with.
    async fn roots(&self, holders: Holders) -> Result<(Roots, Keyring)> {
        let read = |ledger: &Ledger| {
            (ledger.roots(holders), self.cx.pins.images(ledger), self.cx.keys.every_key(ledger))
        };
        let (roots, pinned, keyring) = self.cx.replica.read(read).await?;
        let roots = tokio::task::spawn_blocking(roots).await;
        let mut roots = roots.map_err(|error| Code::Internal.because(error.to_string()))?;
        // A verification is about what the ledger holds.
        roots.images.extend(pinned.into_iter().filter(|_| holders == Holders::First));
        Ok((roots, keyring?))
    }

    async fn sweep(&self) -> Result<Collection> {
        let store = &self.cx.config.store;
        // List the objects before reading the roots. Each listed object's upload was registered
        // before the object was written, so when the roots are read that upload is open, committed
        // or abandoned.
        let objects = store.objects().await.map_err(store_error)?;
        let survey = self.volumes.survey(&objects).await;
        let (roots, keyring) = self.roots(Holders::First).await?;
        let pins = self.volumes.finish(survey, &roots).await;
        self.skipped_volumes.store(pins.is_incomplete, Relaxed);
        let marked = self.mark(&roots, &pins, &keyring).await?;
        let (live, mut dead): (Vec<_>, Vec<_>) = objects.into_iter().partition(|object| {
            let name = &object.name;
            marked.contains_key(name)
                || roots.uploads.contains(name.upload_id())
                || pins.keeps(name)
        });
        self.record_stored_bytes(&live, &marked).await?;
        let spared = self.cx.backup_store().spare(&mut dead).await?;

        let condemned = self.cx.replica.read_local(|ledger| ledger.condemned.iter_frozen());
        let mut condemned_since: BTreeMap<_, _> =
            condemned.map(|it| (it.object, it.since_ms)).collect();
        let grace = self.cx.config.collect_grace;
        let (mut newly_condemned, mut expired) = (Vec::new(), Vec::new());
        for object in dead {
            let name = object.name.to_string();
            let waited_ms =
                condemned_since.remove(&name).map(|since| now_ms().saturating_sub(since));
            newly_condemned.extend(waited_ms.is_none().then_some(name));
            expired
                .extend((Duration::from_millis(waited_ms.unwrap_or(0)) >= grace).then_some(object));
        }
        self.commit_names(Command::Condemn, &newly_condemned).await?;
        // The remaining objects were condemned earlier but are not garbage in this round, so unmark
        // them.
        self.commit_names(Command::Forget, &Vec::from_iter(condemned_since.into_keys())).await?;

        let names: Vec<_> = expired.iter().map(|object| object.name.clone()).collect();
        store.delete(&names).await.map_err(store_error)?;
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        self.commit_names(Command::Forget, &names).await?;

        let bytes = |objects: &[ObjectInfo]| objects.iter().map(|object| object.size).sum();
        Ok(Collection {
            compacted_snapshots: 0,
            condemned_objects: newly_condemned.len() as u64,
            deleted_objects: expired.len() as u64,
            deleted_bytes: bytes(&expired),
            live_objects: live.len() as u64,
            live_bytes: bytes(&live),
            backup_objects: spared.len() as u64,
            backup_bytes: bytes(&spared),
        })
    }

    /// Fails if a root cannot be read. A pinned image that cannot be read is of no use to its mount
    /// either, so it does not hold up collection.
    async fn mark(
        &self,
        roots: &Roots,
        pins: &VolumePins,
        keyring: &Keyring,
    ) -> Result<HashMap<ObjectName, KeyId>> {
        let store = &self.cx.config.store;
        let images = roots.images.iter().map(|(_, images)| references(images));
        let images = images.collect::<Result<Vec<_>>>()?.concat();
        let pinned = Vec::from_iter(pins.images.iter().cloned());
        // Pinned images share nearly all their nodes with roots, so one walk takes both.
        match store.reachable_by_key(&[&images[..], &pinned].concat(), keyring).await {
            Err(error) if !error.is_transient() && !pinned.is_empty() => {}
            marked => return marked.map_err(store_error),
        }
        let mut marked = store.reachable_by_key(&images, keyring).await.map_err(store_error)?;
        let skip = |error: &coppice_storage::Error| {
            tracing::warn!(%error, "a mount holds an image that cannot be read");
            true
        };
        marked.extend(reachable_skipping(store, &pinned, keyring, skip).await?);
        Ok(marked)
    }

    /// Each chunk counts once, for the tenant whose key encrypts it. So whatever the roots reach is
    /// covered, and the built-in templates, which have the platform's key, count for nobody.
    async fn record_stored_bytes(
        &self,
        live: &[ObjectInfo],
        marked: &HashMap<ObjectName, KeyId>,
    ) -> Result<()> {
        let mut bytes_by_key = HashMap::<KeyId, u64>::new();
        for object in live {
            if let Some(key) = marked.get(&object.name) {
                *bytes_by_key.entry(*key).or_default() += object.size;
            }
        }
        let mut stored = StoredUsage { measured_ms: now_ms(), ..StoredUsage::default() };
        for tenant in self.cx.replica.read_local(|ledger| ledger.tenants.iter_frozen()) {
            let key = self.cx.config.cluster_key.unwrap(&tenant.data_key).map_err(store_error)?;
            stored.tenants.extend(bytes_by_key.get(&key.id()).map(|bytes| (tenant.id, *bytes)));
        }
        self.cx.replica.commit(Command::SetStoredUsage(stored)).await
    }

    async fn commit_names(&self, command: fn(Objects) -> Command, names: &[String]) -> Result<()> {
        for names in names.chunks(OBJECTS_PER_ENTRY) {
            self.cx.replica.commit(command(Objects { names: names.to_vec() })).await?;
        }
        Ok(())
    }

    async fn compact_all(&self, state: &mut CollectorState) -> Result<u64> {
        let (mut compact, mut compacted) = (HashSet::new(), 0);
        let template_chunks = OnceCell::new();
        for snapshot in self.cx.replica.read_local(|ledger| ledger.snapshots.iter_frozen()) {
            tokio::task::coop::consume_budget().await;
            let id = &snapshot.info.id;
            if !state.compact.contains(id) {
                if !self.cx.replica.read_local(|ledger| is_likely_restored(ledger, &snapshot)) {
                    continue;
                }
                let shared = match template_chunks.get_or_try_init(|| self.template_chunks()).await
                {
                    Ok(shared) => shared,
                    Err(error) => {
                        tracing::warn!(%error, "compaction is put off: cannot read the templates");
                        return Ok(compacted);
                    }
                };
                match self.compact(&snapshot, shared).await {
                    Ok(rewritten) => compacted += u64::from(rewritten),
                    // The store may be full, and only the sweep can free space.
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
            compact.insert(snapshot.info.id);
        }
        state.compact = compact;
        Ok(compacted)
    }

    /// The chunks of templates. They stay whatever a snapshot needs, so copying them frees nothing.
    async fn template_chunks(&self) -> Result<HashSet<ObjectName>> {
        let (templates, warm, keyring) = self.cx.replica.read_local(|ledger| {
            let keyring = self.cx.keys.every_key(ledger);
            (ledger.templates.iter_frozen(), ledger.warm.iter_frozen(), keyring)
        });
        let disks = templates.map(|it| Images { disk: it.disk, machine: None });
        let images = disks.chain(warm.map(|it| it.images)).map(|it| references(&it));
        let images = images.collect::<Result<Vec<_>>>()?.concat();
        self.cx.config.store.reachable(&images, &keyring?).await.map_err(store_error)
    }

    /// Rewrites a snapshot's disk and memory if that is worth it, and says whether it did.
    async fn compact(&self, snapshot: &Snapshot, shared: &HashSet<ObjectName>) -> Result<bool> {
        let (store, tenant, id) = (&self.cx.config.store, &snapshot.info.tenant, &snapshot.info.id);
        let keyring = self.cx.replica.read_local(|ledger| self.cx.keys.keyring(ledger, tenant))?;
        let parts = disk_and_memory(&snapshot.images)?;
        if !store.is_worth_compacting(&parts, &keyring, shared).await.map_err(store_error)? {
            return Ok(false);
        }

        let registration =
            RegisteredUpload::open(&self.cx, tenant, Some(Parent::Snapshot(id.clone()))).await?;
        let (upload, mut images) = (registration.begin()?, registration.parent.clone());
        let parts = disk_and_memory(&images)?;
        let parts = upload.compact_together(&parts, shared).await.map_err(store_error)?;
        upload.finish().await.map_err(store_error)?;
        images.disk = parts[0].to_bytes().into();
        if let Some(machine) = &mut images.machine {
            machine.memory = parts[1].to_bytes().into();
        }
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
        self.cx.replica.read_local(|ledger| ledger.header.collection_held())
    }

    pub async fn verify(&self) -> Result<Verification> {
        // Without the pause, a snapshot deleted during the check could be collected, and would look
        // damaged.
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

    pub fn measure(&self, scrape: &mut Scrape) {
        ["ok", "failed"].into_iter().for_each(|outcome| ROUNDS.add([outcome], 0));
        ["objects", "bytes"].into_iter().for_each(|unit| DELETED.add([unit], 0));
        if let Some(bytes) = *LIVE_BYTES.lock() {
            scrape.gauge(
                "coppice_store_live_bytes",
                "Bytes in use in the store at the last garbage collection",
                bytes,
            );
        }
        scrape.gauge(
            "coppice_collection_skipped_volumes",
            "Whether the last garbage collection had to keep all data of volumes",
            self.skipped_volumes.load(Relaxed),
        );
        let held = self.is_collection_held();
        scrape.gauge(
            "coppice_collection_held",
            "Whether garbage collection is on hold after a restore",
            held,
        );
    }
}

fn disk_and_memory(images: &Images) -> Result<Vec<ImageRef>> {
    let memory = images.machine.as_ref().map(|machine| &machine.memory);
    let parts = [&images.disk].into_iter().chain(memory);
    parts.map(|part| ImageRef::from_bytes(part).map_err(store_error)).collect()
}

/// Whether a snapshot is likely to be restored, and so is worth compacting. A checkpoint of a
/// running sandbox will soon be replaced without being read, and so may the head of a standby VM.
fn is_likely_restored(ledger: &Ledger, snapshot: &Snapshot) -> bool {
    let mut holders = ledger.sandboxes.find(Index::Children(&snapshot.info.id));
    (snapshot.info.kind() == Kind::User && is_end_of_chain(ledger, snapshot))
        || holders.any(|it| {
            it.state() == State::Suspended && it.standby.is_none() && it.head == snapshot.images
        })
}

/// Whether the snapshot's own sandbox has built nothing on it, and no longer can. Compacting every
/// snapshot of a chain would turn the pages that they share into a copy for each.
fn is_end_of_chain(ledger: &Ledger, snapshot: &Snapshot) -> bool {
    let (children, source) = (Index::Children(&snapshot.info.id), &snapshot.info.sandbox);
    ledger.snapshots.find(children).all(|child| child.info.sandbox != *source)
        && ledger.sandboxes.keys_from(children, 0).all(|(_, holder)| holder != source)
}

static ROUNDS: Counter<1> =
    Counter::new("coppice_collection_rounds", "Rounds of garbage collection", ["outcome"]);
static DELETED: Counter<1> = Counter::new(
    "coppice_collection_deleted",
    "Objects and bytes deleted from the store by garbage collection",
    ["unit"],
);
static LIVE_BYTES: Mutex<Option<u64>> = Mutex::new(None);

/// Counts a round's outcome in the metrics. A round that is dropped before `done` counts as failed.
struct RoundMetrics(&'static str);

impl RoundMetrics {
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

impl Drop for RoundMetrics {
    fn drop(&mut self) {
        ROUNDS.add([self.0], 1);
    }
}
