//! A directory, and perhaps all below it, as inotify sees them. All of this blocks.

use std::{
    collections::HashMap,
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use coppice_proto::{
    Code, Result,
    agent::{Change, change::Kind},
};
use nix::{
    errno::Errno,
    sys::inotify::{AddWatchFlags as Mask, InitFlags, Inotify, InotifyEvent, WatchDescriptor},
};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{
    failure::{cannot, quoted},
    files::is_temp_file,
};

/// This many reads empty the kernel's queue. There must be a limit, as a busy directory refills it
/// for ever.
const MAX_READS: usize = 256;
/// `IN_EXCL_UNLINK`: writes to a file that has been removed are no change to the directory.
const NOT_UNLINKED: Mask = Mask::from_bits_retain(libc::IN_EXCL_UNLINK);

pub struct Tree {
    pub inotify: Inotify,
    pub root: PathBuf,
    /// The filesystem that is watched in depth, if any is. Others, such as /proc, are not entered.
    device: Option<u64>,
    /// Relative to the root.
    dirs: HashMap<WatchDescriptor, (PathBuf, OwnedSemaphorePermit)>,
    permits: Arc<Semaphore>,
    /// The inotify cookie that pairs the move of an upload's temporary file with its final name.
    upload: Option<u32>,
}

impl Tree {
    pub fn open(root: PathBuf, recursive: bool, permits: Arc<Semaphore>) -> Result<Self> {
        let open = || {
            let device = Some(root.metadata()?.dev()).filter(|_| recursive);
            let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
            let dirs = HashMap::new();
            let mut tree =
                Self { inotify, root: root.clone(), device, dirs, permits, upload: None };
            tree.watch_tree(PathBuf::new(), &mut drop).map(|()| tree)
        };
        open().map_err(|error| match error.raw_os_error() {
            Some(libc::ENOSPC) => Code::LimitExceeded.because(format!(
                "{} holds more folders than the sandbox can watch; watch a part of it",
                quoted(&root)
            )),
            _ => cannot("watch", &root, &error),
        })
    }

    /// Reports the queued changes, and returns whether the queue is now empty. An error ends the
    /// watcher.
    pub fn drain(&mut self, report: &mut impl FnMut(Change)) -> Result<bool> {
        for _ in 0..MAX_READS {
            match self.inotify.read_events() {
                Ok(events) => {
                    events.into_iter().try_for_each(|event| self.handle_event(event, report))?
                }
                Err(Errno::EAGAIN) => return Ok(true),
                Err(errno) => return Err(cannot("watch", &self.root, &errno.into())),
            }
        }
        Ok(false)
    }

    fn handle_event(&mut self, event: InotifyEvent, report: &mut impl FnMut(Change)) -> Result<()> {
        let InotifyEvent { wd, mask, cookie, name } = event;
        if mask.contains(Mask::IN_Q_OVERFLOW) {
            // Directories may have come, gone and moved unseen.
            self.unwatch_tree(Path::new(""));
            let watched = self.watch_tree(PathBuf::new(), &mut drop);
            report(overflow());
            return watched.map_err(|error| cannot("go on watching", &self.root, &error));
        }
        let Some((dir, _)) = self.dirs.get(&wd) else { return Ok(()) };
        let Some(name) = name else {
            let gone = mask.intersects(Mask::IN_IGNORED | Mask::IN_MOVE_SELF);
            if gone && dir.as_os_str().is_empty() {
                let root = quoted(&self.root);
                return Err(Code::NotFound.because(format!("{root} was removed or moved away")));
            }
            if mask.contains(Mask::IN_IGNORED) {
                self.dirs.remove(&wd);
            }
            return Ok(());
        };
        if is_temp_file(&name) {
            if mask.contains(Mask::IN_MOVED_FROM) {
                self.upload = Some(cookie);
            }
            return Ok(());
        }

        let (path, is_dir) = (dir.join(name), mask.contains(Mask::IN_ISDIR));
        let kinds: &[Kind] = match mask - Mask::IN_ISDIR {
            // Report all that was done to the temporary file, as if under its final name.
            Mask::IN_MOVED_TO if self.upload == Some(cookie) => {
                &[Kind::Created, Kind::Metadata, Kind::Written]
            }
            Mask::IN_CREATE | Mask::IN_MOVED_TO => &[Kind::Created],
            Mask::IN_MOVED_FROM => &[Kind::Renamed],
            Mask::IN_DELETE => &[Kind::Removed],
            Mask::IN_ATTRIB => &[Kind::Metadata],
            _ => &[Kind::Written],
        };
        kinds.iter().for_each(|&kind| report(change(kind, &path, is_dir)));
        match kinds {
            _ if !is_dir || self.device.is_none() => {}
            [Kind::Renamed] => self.unwatch_tree(&path),
            // It may have been filled before its watch began.
            [Kind::Created] => self.watch_tree(path, report).unwrap_or_else(|_| report(overflow())),
            _ => {}
        }
        Ok(())
    }

    /// Watches `top` and, in a recursive tree, reports and watches what it holds.
    fn watch_tree(&mut self, top: PathBuf, report: &mut impl FnMut(Change)) -> io::Result<()> {
        let mut unread = Vec::from_iter(self.watch(top)?.filter(|_| self.device.is_some()));
        while let Some(dir) = unread.pop() {
            // If it has been removed meanwhile, an event will say so.
            for entry in fs::read_dir(self.root.join(&dir)).into_iter().flatten().flatten() {
                let path = dir.join(entry.file_name());
                let is_dir = entry.file_type().is_ok_and(|kind| kind.is_dir());
                if !is_temp_file(&entry.file_name()) {
                    report(change(Kind::Created, &path, is_dir));
                }
                if is_dir && entry.metadata().map(|it| it.dev()).ok() == self.device {
                    unread.extend(self.watch(path)?);
                }
            }
        }
        Ok(())
    }

    /// Adds a watch. Returns the directory, or `None` if it is gone.
    fn watch(&mut self, dir: PathBuf) -> io::Result<Option<PathBuf>> {
        let is_root = dir.as_os_str().is_empty();
        let changes =
            Mask::IN_CREATE | Mask::IN_MODIFY | Mask::IN_ATTRIB | Mask::IN_DELETE | Mask::IN_MOVE;
        let own = if is_root { Mask::IN_MOVE_SELF } else { Mask::IN_DONT_FOLLOW };
        let permit = self.permits.clone().try_acquire_owned().map_err(|_| Errno::ENOSPC)?;
        let mask = changes | own | Mask::IN_ONLYDIR | NOT_UNLINKED;
        match self.inotify.add_watch(&self.root.join(&dir), mask) {
            Ok(wd) => {
                self.dirs.insert(wd, (dir.clone(), permit));
                Ok(Some(dir))
            }
            Err(Errno::ENOENT | Errno::ENOTDIR) if !is_root => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }

    fn unwatch_tree(&mut self, top: &Path) {
        for (wd, _) in self.dirs.extract_if(|_, (dir, _)| dir.starts_with(top)) {
            // The kernel drops the watch of a removed directory by itself.
            let _ = self.inotify.rm_watch(wd);
        }
    }
}

fn change(kind: Kind, path: &Path, is_dir: bool) -> Change {
    let path = path.to_string_lossy().into_owned();
    Change { kind: kind.into(), path, is_folder: is_dir, ..Change::default() }
}

fn overflow() -> Change {
    change(Kind::Overflow, Path::new(""), false)
}
