//! The mount's only directory: which files it holds, and under which names.

use std::{
    collections::BTreeMap,
    io,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::UNIX_EPOCH,
};

use parking_lot::RwLock;

use crate::{
    disk::Disk,
    fuse::{
        Queue,
        protocol::{Notification, ROOT},
    },
    memory::Memory,
};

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
    kernel: &'static Queue,
}

impl Files {
    /// Earlier servers of this mount have used only inodes below `next_inode`.
    pub fn new(dir: PathBuf, kernel: &'static Queue, next_inode: u64) -> Self {
        // Inodes count up from the current time, so a path that an earlier pager gave out names no
        // file here.
        let now = UNIX_EPOCH.elapsed().ok().and_then(|now| u64::try_from(now.as_micros()).ok());
        let next = AtomicU64::new(next_inode.max(ROOT + 1 + now.unwrap_or(0)));
        Self { dir, table: RwLock::default(), next, kernel }
    }

    pub fn new_inode(&self) -> u64 {
        self.next.fetch_add(1, Ordering::Relaxed)
    }

    /// Adds a file named `INODE.label`. No name is used twice, so the kernel may cache them all.
    pub fn add(self: &Arc<Self>, inode: u64, label: &str, content: Content) -> DirEntry {
        let name = format!("{inode}.{label}");
        self.table.write().insert(inode, (name.clone(), content));
        DirEntry { files: self.clone(), inode, name }
    }

    pub fn get(&self, inode: u64) -> Option<Content> {
        self.table.read().get(&inode).map(|(_, content)| content.clone())
    }

    pub fn find(&self, name: &[u8]) -> Option<u64> {
        let name = str::from_utf8(name).ok()?;
        let inode = name.split_once('.')?.0.parse().ok()?;
        (self.table.read().get(&inode)?.0 == name).then_some(inode)
    }

    /// Offers each file after `inode` to `full`, in order, until that returns true.
    pub fn list_after(&self, inode: u64, mut full: impl FnMut(u64, &str) -> bool) {
        let table = self.table.read();
        table.range(inode.saturating_add(1)..).any(|(inode, file)| full(*inode, &file.0));
    }

    /// Puts whole pages of a memory file in the kernel's page cache. It blocks while a read of one
    /// of them is unanswered, and fails with `ENOENT` until the kernel has looked the file up.
    pub fn store(&self, inode: u64, offset: u64, data: &[u8]) -> io::Result<()> {
        self.kernel.notify(&Notification::Store { inode, offset, data })
    }

    /// Has the kernel drop part of a file from its page cache.
    pub fn uncache(&self, inode: u64, offset: u64, len: u64) {
        self.notify(move |kernel| kernel.notify(&Notification::Uncache { inode, offset, len }));
    }

    /// A notification runs on its own thread, because it waits for locks that an unanswered request
    /// may hold. It fails only if the kernel has already forgotten the file or the whole mount.
    fn notify(&self, notification: impl FnOnce(&Queue) -> io::Result<()> + Send + 'static) {
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            let kernel = self.kernel;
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
    pub fn inode(&self) -> u64 {
        self.inode
    }

    pub fn path(&self) -> PathBuf {
        self.files.dir.join(&self.name)
    }
}

impl Drop for DirEntry {
    fn drop(&mut self) {
        let _file = self.files.table.write().remove(&self.inode);
        let name = std::mem::take(&mut self.name);
        self.files.notify(move |kernel| kernel.notify(&Notification::Unlink { name: &name }));
    }
}
