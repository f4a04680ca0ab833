//! What the API has changed since the last sync.
//!
//! Syncing only that keeps a small upload from waiting for all that a running build has written.
//! Directories made on the way to a file need no sync of their own, as ext4's journal commits in
//! order.

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use nix::{
    sys::statfs::{PROC_SUPER_MAGIC, SYSFS_MAGIC, TMPFS_MAGIC, statfs},
    unistd::syncfs,
};
use parking_lot::Mutex;

/// Past this many, one sync of the filesystem replaces a sync of each.
const MAX_PATHS: usize = 8;

pub static UNSYNCED: Unsynced = Unsynced::new();

pub struct Unsynced {
    changes: Mutex<Changes>,
    on_other_mounts: AtomicU64,
}

enum Changes {
    /// Files and directories by device and inode, with their paths. A descriptor would keep a mount
    /// busy.
    Paths(BTreeMap<(u64, u64), PathBuf>),
    /// All of the root filesystem.
    Everything,
    /// Every filesystem, since an overlay or a loop device may keep its data on the root one.
    AllMounts,
}

impl Unsynced {
    const fn new() -> Self {
        let changes = Mutex::new(Changes::Paths(BTreeMap::new()));
        Self { changes, on_other_mounts: AtomicU64::new(0) }
    }

    /// Counts the changes since the boot that may be on a volume, which `sync` does not commit.
    pub fn changes_on_other_mounts(&self) -> u64 {
        self.on_other_mounts.load(Relaxed)
    }

    /// Adds a file or directory, and its name.
    pub fn add(&self, path: &Path) {
        self.add_target_of(path);
        self.add_parent_of(path);
    }

    pub fn add_parent_of(&self, path: &Path) {
        self.add_target_of(path.parent().unwrap_or(path));
    }

    fn add_everything(&self) {
        let mut changes = self.changes.lock();
        if let Changes::Paths(_) = *changes {
            *changes = Changes::Everything;
        }
    }

    /// Adds a directory with all that it holds.
    pub fn add_tree(&self, path: &Path) {
        self.add_target_of(path);
        self.add_everything();
    }

    fn add_target_of(&self, path: &Path) {
        // Opening a FIFO or a device has effects, so those are left to a sync of everything.
        let found = path.metadata().ok().filter(|found| found.is_file() || found.is_dir());
        let on_another_mount = is_on_another_mount(path);
        self.on_other_mounts.fetch_add(on_another_mount.into(), Relaxed);
        match (&mut *self.changes.lock(), found) {
            (Changes::AllMounts, _) => {}
            (changes, _) if on_another_mount => *changes = Changes::AllMounts,
            (Changes::Paths(paths), Some(found)) if paths.len() < MAX_PATHS => {
                paths.insert((found.dev(), found.ino()), path.to_owned());
            }
            (changes, _) => *changes = Changes::Everything,
        }
    }

    /// Syncs the changes, given the root directory. Only one sync may run at a time.
    pub fn sync(&self, root: &File) -> io::Result<()> {
        let changes = std::mem::replace(&mut *self.changes.lock(), Changes::Paths(BTreeMap::new()));
        // After a failure, mark everything as changed. Another caller's change may have been among
        // these, and its sync must not find nothing to do.
        changes.sync(root).inspect_err(|_| self.add_everything())
    }
}

/// Leaves out the filesystems that live in memory.
fn is_on_another_mount(path: &Path) -> bool {
    let device = |path: &Path| path.metadata().ok().map(|found| found.dev());
    let in_memory = [TMPFS_MAGIC, PROC_SUPER_MAGIC, SYSFS_MAGIC];
    device(path) != device(Path::new("/"))
        && statfs(path).is_ok_and(|found| !in_memory.contains(&found.filesystem_type()))
}

impl Changes {
    fn sync(self, root: &File) -> io::Result<()> {
        if let Self::AllMounts = self {
            nix::unistd::sync();
        }
        match self.open(root.metadata()?.dev()) {
            Some(files) => files.iter().try_for_each(File::sync_all),
            None => Ok(syncfs(root)?),
        }
    }

    /// Opens what changed on `device`, unless some of it is no longer where it was.
    fn open(self, device: u64) -> Option<Vec<File>> {
        let Self::Paths(paths) = self else { return None };
        let open = |(id, path): ((u64, u64), PathBuf)| {
            let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
            let file = File::options().read(true).custom_flags(flags).open(path).ok()?;
            file.metadata().is_ok_and(|found| (found.dev(), found.ino()) == id).then_some(file)
        };
        paths.into_iter().filter(|(id, _)| id.0 == device).map(open).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// How many files would be synced, or `None` for the whole filesystem.
    fn plan(change: impl FnOnce(&Unsynced, &Path)) -> Option<usize> {
        // It is in memory on every host, whereas the temporary directory may be a mount of any
        // kind.
        let (dir, unsynced) = (tempfile::tempdir_in("/dev/shm").unwrap(), Unsynced::new());
        let file = dir.path().join("file");
        fs::write(&file, "content").unwrap();
        unsynced.add(&file);
        change(&unsynced, &file);
        unsynced
            .changes
            .into_inner()
            .open(dir.path().metadata().unwrap().dev())
            .map(|files| files.len())
    }

    #[test]
    fn one_file_costs_a_sync_of_itself_and_its_directory() {
        assert_eq!(plan(|unsynced, file| unsynced.add(file)), Some(2));
        assert_eq!(plan(|unsynced, _| unsynced.add(Path::new("/proc/version"))), Some(2));
    }

    #[test]
    fn many_files_share_one_sync() {
        let write_many = |unsynced: &Unsynced, file: &Path| {
            for path in (0..MAX_PATHS).map(|n| file.with_extension(n.to_string())) {
                fs::write(&path, "content").unwrap();
                unsynced.add(&path);
            }
        };
        assert_eq!(plan(write_many), None);
    }

    #[test]
    fn a_file_that_was_moved_away_or_replaced_is_still_synced() {
        let move_away = |file: &Path| fs::rename(file, file.with_extension("old")).unwrap();
        assert_eq!(plan(|_, file| move_away(file)), None);
        let replace = |_: &Unsynced, file: &Path| {
            move_away(file);
            fs::write(file, "other").unwrap();
        };
        assert_eq!(plan(replace), None);
    }
}
