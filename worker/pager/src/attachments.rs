//! Which VMs the pager serves, and everything that a worker can do to them.

mod restore;

use std::{
    collections::{BTreeMap, HashMap, HashSet, VecDeque},
    io::ErrorKind,
    ops::Range,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use coppice_storage::{Credentials, DataKey, ImageRef, Keyring, Store};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    Error, Result, blocking,
    disk::Disk,
    files::{Content, DirEntry, Files},
    layers::{Layers, PAGE, Sealed},
    memory::Memory,
    saved::SavedStateFile,
    source::Source,
    wire::{self, SavedAttachment},
};

const MAX_NAME: usize = 128;
/// How many memory files are kept after their last detach. The kernel reclaims their pages as it
/// needs them.
const MAX_UNUSED_MEMORY_FILES: usize = 64;
/// How long a successor tries to open a VM's layers. All guests wait meanwhile.
const RESUME_TIMEOUT: Duration = Duration::from_secs(30);
const RESUME_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// A VM's images.
#[derive(Clone, Debug)]
pub struct Attach {
    /// Unique to the VM: 1 to 128 of `a-z`, `0-9` and `-`.
    pub name: String,
    pub memory: Option<ImageRef>,
    pub disk: ImageRef,
    /// The directory for the disk's writes. It is made if missing, and layers already there are
    /// used.
    pub layers: PathBuf,
    /// The keys that the images need. Later bases need theirs too, given here or through
    /// `add_keys`.
    pub keys: Vec<DataKey>,
    /// Parts of `memory` to fetch in the background.
    pub prefetch: Vec<Range<u64>>,
}

/// Where a VM's images are served.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attached {
    pub memory: Option<PathBuf>,
    pub disk: PathBuf,
}

pub struct Attachments {
    pub store: Store,
    files: Arc<Files>,
    saved: Arc<SavedStateFile>,
    state: Mutex<State>,
    /// The names that are being attached, rebased, merged or detached. Each takes one change at a
    /// time.
    changing: watch::Sender<HashSet<String>>,
    retired: CancellationToken,
}

#[derive(Default)]
struct State {
    attached: BTreeMap<String, Arc<Attachment>>,
    memories: HashMap<ImageRef, (Arc<Memory>, DirEntry)>,
    /// The memory files with no attachment, least recently used first.
    unused: VecDeque<ImageRef>,
    closed: bool,
}

struct Attachment {
    paths: Attached,
    keys: Mutex<Keyring>,
    memory: Option<MemoryRef>,
    disk: Arc<Disk>,
    entry: DirEntry,
}

/// An attachment's reference to a shared memory file.
struct MemoryRef {
    image: ImageRef,
    inode: u64,
    file: Arc<Memory>,
    source: Arc<Source>,
}

impl Attachments {
    /// Serves what the last server did, under the same names and inodes.
    ///
    /// If a VM cannot be taken over, an upgrade fails and changes nothing, since the old program
    /// may do better. Any other server gives that VM up, so that the rest need not wait for ever.
    pub async fn recover(
        store: Store,
        files: Arc<Files>,
        saved: Arc<SavedStateFile>,
        is_upgrade: bool,
    ) -> Result<Arc<Self>> {
        let (last, (state, changing, retired)) = (saved.get(), Default::default());
        let this = Arc::new(Self { store, files, saved, state, changing, retired });
        for (inode, image) in BTreeMap::from_iter(last.memories) {
            let Ok(image) = wire::image(&image) else { continue };
            let mut state = this.state.lock();
            state.memories.insert(image.clone(), add_memory(&this.files, inode, &image));
            state.unused.push_back(image);
        }
        let deadline = Instant::now() + if is_upgrade { Duration::ZERO } else { RESUME_TIMEOUT };
        let (names, records): (Vec<_>, Vec<_>) = last.attachments.into_iter().unzip();
        let outcomes = join_all(records.into_iter().map(|it| this.resume(it, deadline))).await;
        for (name, outcome) in names.into_iter().zip(outcomes) {
            let Err(error) = outcome else { continue };
            if is_upgrade {
                return Err(error);
            }
            tracing::error!(vm = name, %error, "cannot take over a VM");
            this.saved.update(|saved| drop(saved.attachments.remove(&name)));
        }
        if let Some(credentials) = last.credentials
            && let Err(error) = this.set_credentials(credentials.variables)
        {
            tracing::warn!(%error, "cannot use the last server's credentials for the bucket");
        }
        if last.retired {
            this.retired.cancel();
        }
        Ok(this)
    }

    /// Retries until `deadline`, since the last server may have died of a shortage that will pass.
    async fn resume(&self, saved: SavedAttachment, deadline: Instant) -> Result<()> {
        let (attach, open) =
            (Attach::try_from(saved.request.unwrap_or_default())?, saved.open_layer);
        let may_pass = |kind| !matches!(kind, ErrorKind::InvalidData | ErrorKind::NotFound);
        let layers = loop {
            let dir = attach.layers.clone();
            match blocking(move || Layers::resume(&dir, open)).await {
                Err(error) if may_pass(error.kind()) && Instant::now() < deadline => {}
                layers => break layers.map_err(Error::at("open the layers in", &attach.layers))?,
            }
            tokio::time::sleep(RESUME_RETRY_INTERVAL).await;
        };
        self.insert(attach, layers, saved.disk_inode);
        Ok(())
    }

    pub async fn attach(&self, attach: Attach) -> Result<Attached> {
        let _lock = self.lock_name(&attach.name).await;
        if let Some(paths) = self.state.lock().admit(&attach)? {
            return Ok(paths);
        }
        let dir = attach.layers.clone();
        let layers = blocking(move || Layers::open(&dir)).await;
        let layers = layers.map_err(Error::at("open the layers in", &attach.layers))?;
        let (name, disk_inode) = (attach.name.clone(), self.files.new_inode());
        let request = Some(Attach { prefetch: Vec::new(), ..attach.clone() }.into());
        let record = SavedAttachment { request, disk_inode, open_layer: layers.open_number() };
        let attachment = self.insert(attach, layers, disk_inode);
        self.saved.update(|saved| {
            saved.attachments.insert(name, record);
            saved
                .memories
                .extend(attachment.memory.iter().map(|it| (it.inode, it.image.to_bytes())));
            saved.next_inode = self.files.new_inode();
        });
        Ok(attachment.paths.clone())
    }

    fn insert(&self, attach: Attach, layers: Layers, disk_inode: u64) -> Arc<Attachment> {
        let Attach { name, memory, disk, keys, prefetch, .. } = attach;
        let keys = Keyring::from_iter(keys);
        let disk = Disk::new(disk.len(), self.source(disk, &keys), layers);
        let entry =
            self.files.add(disk_inode, &format!("{name}.disk"), Content::Disk(disk.clone()));

        let mut state = self.state.lock();
        let shared = memory.map(|image| {
            let source = self.source(image.clone(), &keys);
            source.prefetch(prefetch);
            state.share(image, source, &self.files)
        });
        let (memory, memory_path) = shared.unzip();
        let paths = Attached { memory: memory_path, disk: entry.path() };
        let attachment =
            Arc::new(Attachment { paths, keys: Mutex::new(keys), memory, disk, entry });
        state.attached.insert(name, attachment.clone());
        attachment
    }

    pub async fn seal(&self, name: &str) -> Result<Sealed> {
        let attachment = self.get(name)?;
        let dir = attachment.disk.layers().dir();
        let sealed = attachment.disk.seal().await.map_err(Error::at("seal the layers in", dir))?;
        // The files alone would not tell a successor: a layer with no writes has none.
        self.save(name, &attachment, |saved| saved.open_layer = saved.open_layer.max(sealed.0 + 1));
        Ok(sealed)
    }

    pub async fn rebase(&self, name: &str, base: ImageRef, through: Option<Sealed>) -> Result<()> {
        let _lock = self.lock_name(name).await;
        let attachment = self.get(name)?;
        let Attachment { disk, keys, .. } = &*attachment;
        if base.len() != disk.len() {
            let (old, new) = (disk.len(), base.len());
            return Err(Error::Invalid(format!(
                "{name}'s disk has {old} bytes, its new base {new}"
            )));
        }
        if through.is_some_and(|sealed| !disk.layers().has_sealed(sealed)) {
            return Err(Error::Invalid(format!("that seal is not one of {name}'s")));
        }
        // The old base is incomplete once a layer is deleted, so the new one is saved first.
        self.save(name, &attachment, |saved| {
            saved.request.get_or_insert_default().disk = base.to_bytes();
        });
        let base = self.source(base, &keys.lock());
        let rebased = disk.rebase(base, through).await;
        rebased.map_err(Error::at("delete the uploaded layers in", disk.layers().dir()))
    }

    pub async fn merge(&self, name: &str) -> Result<()> {
        let _lock = self.lock_name(name).await;
        let disk = &self.get(name)?.disk;
        disk.merge().await.map_err(Error::at("merge the layers in", disk.layers().dir()))
    }

    pub fn add_keys(&self, name: &str, keys: Vec<DataKey>) -> Result<()> {
        let attachment = self.get(name)?;
        let mut keyring = attachment.keys.lock();
        keys.into_iter().for_each(|key| keyring.insert(key));
        let keys = keyring.iter().map(wire::Key::from).collect();
        self.save(name, &attachment, |saved| saved.request.get_or_insert_default().keys = keys);
        Ok(())
    }

    /// Takes the bucket's credentials, as the environment variables that would give them.
    pub fn set_credentials(&self, variables: HashMap<String, String>) -> Result<()> {
        let credentials = Credentials::from_variables(&|name| variables.get(name).cloned());
        let set = self.store.set_credentials(credentials.map_err(Error::Failed)?);
        set.map_err(|error| Error::Failed(error.to_string()))?;
        self.saved.update(|saved| saved.credentials = Some(wire::CredentialSource { variables }));
        Ok(())
    }

    pub async fn detach(&self, name: &str) -> Result<()> {
        let _lock = self.lock_name(name).await;
        let Ok(attachment) = self.get(name) else { return Ok(()) };
        if let Some(share) = &attachment.memory {
            self.state.lock().release(share);
        }
        let closed = attachment.disk.close().await;
        let mut state = self.state.lock();
        state.attached.remove(name);
        let memories: HashSet<_> = state.memories.values().map(|(_, it)| it.inode()).collect();
        self.saved.update(|saved| {
            saved.attachments.remove(name);
            saved.memories.retain(|inode, _| memories.contains(inode));
        });
        closed.map_err(Error::at("flush the layers in", attachment.disk.layers().dir()))
    }

    pub fn names(&self) -> Vec<String> {
        self.state.lock().attached.keys().cloned().collect()
    }

    pub fn stall(&self, name: &str) -> Result<Option<String>> {
        let Attachment { disk, memory, .. } = &*self.get(name)?;
        let stalls = || memory.iter().map(|share| &share.file.stalls).chain([&disk.stalls]);
        let slow = || stalls().any(|stalls| stalls.is_slow()).then(|| "slow".to_owned());
        Ok(stalls().find_map(|stalls| stalls.failure()).or_else(slow))
    }

    pub fn retire(&self) {
        self.saved.update(|saved| saved.retired = true);
        self.retired.cancel();
    }

    pub async fn close_once_retired(&self) {
        self.retired.cancelled().await;
        self.close_after(Duration::ZERO).await;
    }

    /// Returns once nothing has been attached for `idle`. Nothing can be attached afterwards.
    pub async fn close_after(&self, idle: Duration) {
        let mut changing = self.changing.subscribe();
        loop {
            if tokio::time::timeout(idle, changing.changed()).await.is_ok() {
                continue;
            }
            let closed = {
                let mut state = self.state.lock();
                state.closed = state.attached.is_empty() && changing.borrow_and_update().is_empty();
                state.closed
            };
            if closed || changing.changed().await.is_err() {
                return;
            }
        }
    }

    fn get(&self, name: &str) -> Result<Arc<Attachment>> {
        self.state.lock().attached.get(name).cloned().ok_or_else(|| Error::NotAttached(name.into()))
    }

    /// Changes what is saved of an attachment, unless it has been detached meanwhile.
    fn save(&self, name: &str, attachment: &Attachment, change: impl FnOnce(&mut SavedAttachment)) {
        self.saved.update(|saved| {
            let saved = saved.attachments.get_mut(name);
            if let Some(saved) = saved.filter(|it| it.disk_inode == attachment.entry.inode()) {
                change(saved);
            }
        });
    }

    fn source(&self, image: ImageRef, keys: &Keyring) -> Arc<Source> {
        Source::new(self.store.image(image, keys.clone()))
    }

    async fn lock_name(&self, name: &str) -> NameLock<'_> {
        let mut changes = self.changing.subscribe();
        while !self.changing.send_if_modified(|names| names.insert(name.to_owned())) {
            changes.changed().await.expect("the sender is in self");
        }
        NameLock { changing: &self.changing, name: name.to_owned() }
    }
}

struct NameLock<'a> {
    changing: &'a watch::Sender<HashSet<String>>,
    name: String,
}

impl Drop for NameLock<'_> {
    fn drop(&mut self) {
        self.changing.send_if_modified(|names| names.remove(&self.name));
    }
}

impl State {
    /// Checks a request, and returns the paths it already has if it is a repeat.
    fn admit(&self, attach: &Attach) -> Result<Option<Attached>> {
        let Attach { name, layers, memory, disk, .. } = attach;
        let invalid = |why: String| Err(Error::Invalid(format!("cannot attach {name:?}: {why}")));
        let allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-');
        if self.closed {
            return Err(Error::Gone("it is exiting".into()));
        }
        if !(1..=MAX_NAME).contains(&name.len()) || !name.bytes().all(allowed) {
            return invalid(format!("a name is 1 to {MAX_NAME} of a-z, 0-9 and -"));
        }
        if !disk.len().is_multiple_of(PAGE) {
            return invalid(format!("a disk of {} bytes is not whole 4 KiB pages", disk.len()));
        }
        if layers.is_relative() {
            return invalid(format!("{} is not an absolute path", layers.display()));
        }
        if let Some(existing) = self.attached.get(name) {
            let same_memory = memory.as_ref() == existing.memory.as_ref().map(|share| &share.image);
            if !same_memory || existing.disk.layers().dir() != layers {
                return invalid("it is attached with other memory or layers; detach it".into());
            }
            return Ok(Some(existing.paths.clone()));
        }
        match self.attached.iter().find(|(_, other)| other.disk.layers().dir() == layers) {
            Some((other, _)) => invalid(format!("{other} is using {}", layers.display())),
            None => Ok(None),
        }
    }

    fn share(
        &mut self,
        image: ImageRef,
        source: Arc<Source>,
        files: &Arc<Files>,
    ) -> (MemoryRef, PathBuf) {
        self.unused.retain(|unused| *unused != image);
        let add = || add_memory(files, files.new_inode(), &image);
        let (file, entry) = self.memories.entry(image.clone()).or_insert_with(add);
        file.join(source.clone());
        (MemoryRef { image, inode: entry.inode(), file: file.clone(), source }, entry.path())
    }

    fn release(&mut self, share: &MemoryRef) {
        if share.file.leave(&share.source) {
            self.unused.push_back(share.image.clone());
        }
        if self.unused.len() > MAX_UNUSED_MEMORY_FILES
            && let Some(oldest) = self.unused.pop_front()
        {
            self.memories.remove(&oldest);
        }
    }
}

fn add_memory(files: &Arc<Files>, inode: u64, image: &ImageRef) -> (Arc<Memory>, DirEntry) {
    let file = Memory::new(image.len());
    (file.clone(), files.add(inode, "memory", Content::Memory(file)))
}
