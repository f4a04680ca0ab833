//! The mount's only directory: which files it holds, and under which names.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    path::PathBuf,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::UNIX_EPOCH,
};

use fuser::{INodeNo, Notifier};
use parking_lot::RwLock;

use crate::{disk::Disk, memory::Memory};

#[derive(Clone)]
pub enum Content {
    Memory(Arc<Memory>),
    Disk(Arc<Disk>),
}

impl Content {
    pub fn len(&self) -> u64 {
        match self {
            Self::Memory(memory) => memory.len(),
            Self::Disk(disk) => disk.len(),
        }
    }
}

pub struct Files {
    dir: PathBuf,
    /// The files by inode, each with its name.
    table: RwLock<BTreeMap<u64, (String, Content)>>,
    next: AtomicU64,
    kernel: OnceLock<Notifier>,
}

impl Files {
    pub fn new(dir: PathBuf) -> Self {
        // Inodes count up from the current time, so a path that an earlier pager gave out names no
        // file here.
        let now = UNIX_EPOCH.elapsed().ok().and_then(|now| u64::try_from(now.as_micros()).ok());
        let next = AtomicU64::new(INodeNo::ROOT.0 + 1 + now.unwrap_or(0));
        Self { dir, table: RwLock::default(), next, kernel: OnceLock::new() }
    }

    pub fn set_notifier(&self, kernel: Notifier) {
        self.kernel.get_or_init(|| kernel);
    }

    /// Adds a file named `INODE.label`. No name is used twice, so the kernel may cache them all.
    pub fn add(self: &Arc<Self>, label: &str, content: Content) -> DirEntry {
        let inode = self.next.fetch_add(1, Ordering::Relaxed);
        let name = format!("{inode}.{label}");
        self.table.write().insert(inode, (name.clone(), content));
        DirEntry { files: self.clone(), inode, name }
    }

    pub fn get(&self, inode: INodeNo) -> Option<Content> {
        self.table.read().get(&inode.0).map(|(_, content)| content.clone())
    }

    pub fn find(&self, name: &OsStr) -> Option<INodeNo> {
        let inode = name.to_str()?.split_once('.')?.0.parse().ok()?;
        (*self.table.read().get(&inode)?.0 == *name).then_some(INodeNo(inode))
    }

    /// Offers each file after `inode` to `full`, in order, until that returns true.
    pub fn list_after(&self, inode: u64, mut full: impl FnMut(INodeNo, &str) -> bool) {
        let table = self.table.read();
        table.range(inode.saturating_add(1)..).any(|(inode, file)| full(INodeNo(*inode), &file.0));
    }

    /// Has the kernel drop part of a file from its page cache.
    pub fn uncache(&self, inode: INodeNo, offset: u64, len: u64) {
        self.notify(move |kernel| {
            kernel.inval_inode(inode, offset.cast_signed(), len.cast_signed())
        });
    }

    /// A notification runs on its own thread, because it waits for locks that an unanswered request
    /// may hold. It fails only if the kernel has already forgotten the file or the whole mount.
    fn notify(&self, notification: impl FnOnce(Notifier) -> std::io::Result<()> + Send + 'static) {
        if let Some(kernel) = self.kernel.get().cloned()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn_blocking(move || notification(kernel));
        }
    }
}

/// A file's entry in the directory. Dropping it removes the file and frees its cached pages.
pub struct DirEntry {
    files: Arc<Files>,
    inode: u64,
    name: String,
}

impl DirEntry {
    pub fn path(&self) -> PathBuf {
        self.files.dir.join(&self.name)
    }
}

impl Drop for DirEntry {
    fn drop(&mut self) {
        let _file = self.files.table.write().remove(&self.inode);
        let name = std::mem::take(&mut self.name);
        self.files.notify(move |kernel| kernel.inval_entry(INodeNo::ROOT, name.as_ref()));
    }
}
