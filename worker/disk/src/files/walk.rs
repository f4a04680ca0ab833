//! Walks a tree depth first and by name, in bounded memory, however much it holds.
//!
//! A directory is stored in no useful order. So the walk scans it for the next batch of names, and
//! scans it again when that batch is used up.

use std::collections::{BinaryHeap, HashSet};

use super::{Files, Resolved, if_present, join, resolve};
use crate::{
    Error, Result,
    ext4::{Filesystem, Kind},
};

pub const MAX_BATCH: usize = 1 << 16;
/// The most names that the directories above the current one hold together.
const MAX_HELD: usize = 2 * MAX_BATCH;
/// The walk remembers each directory that it has entered.
const MAX_DIRECTORIES: usize = 1 << 22;

pub struct Walk<'a> {
    files: &'a Files,
    /// How much of each path is the starting directory's, with the slash after it.
    prefix_bytes: usize,
    max_depth: usize,
    batch: usize,
    /// The directories that the walk is inside, outermost first.
    levels: Vec<Level>,
    entered: HashSet<u32>,
}

struct Level {
    dir: Resolved,
    /// The last name that was returned.
    passed: Vec<u8>,
    /// The next names and their inodes, last first.
    pending: Vec<(Vec<u8>, u32)>,
    /// Whether a name may follow those.
    has_more: bool,
}

impl<'a> Walk<'a> {
    pub fn new(files: &'a Files, dir: Resolved, max_depth: usize, batch: usize) -> Result<Self> {
        if dir.inode.kind != Kind::Directory {
            return Err(Error::NotADirectory);
        }
        Ok(Self {
            files,
            prefix_bytes: join(&dir.path, b"").len(),
            max_depth,
            batch,
            entered: HashSet::from([dir.inode.number]),
            levels: vec![Level::new(dir)],
        })
    }

    /// A path that the walk has returned, from the starting directory on.
    pub fn relative<'p>(&self, path: &'p [u8]) -> &'p [u8] {
        path.get(self.prefix_bytes..).unwrap_or_default()
    }

    /// Makes a new walk go on as if it had just returned the relative path `after`.
    pub fn skip_past(&mut self, filesystem: &Filesystem, after: &[u8]) -> Result<()> {
        for name in after.split(|&byte| byte == b'/') {
            let Some(level) = self.levels.last_mut() else { break };
            level.passed = name.to_vec();
            if matches!(name, b"" | b"." | b"..") {
                break;
            }
            let inode = if_present(resolve::child(filesystem, &level.dir.inode, name))?;
            let Some(inode) = inode else { break };
            let found = Resolved { path: join(&level.dir.path, name), inode };
            if self.files.mount_at(&found.path)?.is_some() || !self.enter(&found)? {
                break;
            }
        }
        Ok(())
    }

    /// A directory that the guest mounts over appears empty, and such a file is left out.
    pub fn next(&mut self, filesystem: &Filesystem) -> Result<Option<Resolved>> {
        while let Some(level) = self.levels.last_mut() {
            if level.pending.is_empty() && level.has_more {
                let scanned = level.scan(filesystem, self.batch);
                let relative = level.dir.path.get(self.prefix_bytes..).unwrap_or_default();
                scanned.map_err(|error| error.at(relative))?;
            }
            let Some((name, number)) = level.pending.pop() else {
                self.levels.pop();
                continue;
            };
            let path = join(&level.dir.path, &name);
            level.passed = name;
            let inode = filesystem.inode(number).map_err(|error| error.at(self.relative(&path)))?;
            let found = Resolved { path, inode };
            if self.files.mount_at(&found.path)?.is_none() {
                self.enter(&found).map_err(|error| error.at(self.relative(&found.path)))?;
            } else if found.inode.kind != Kind::Directory {
                continue;
            }
            return Ok(Some(found));
        }
        Ok(None)
    }

    /// Goes into what was found if it is a directory within the depth, and says whether it did.
    fn enter(&mut self, found: &Resolved) -> Result<bool> {
        if found.inode.kind != Kind::Directory || self.levels.len() >= self.max_depth {
            return Ok(false);
        } else if !self.entered.insert(found.inode.number) {
            return Err(found.inode.corrupt("is a directory with more than one name"));
        } else if self.entered.len() > MAX_DIRECTORIES {
            return Err(Error::TooLarge(format!("it holds more than {MAX_DIRECTORIES} folders")));
        }
        // The innermost directories keep their batches, since the walk returns to them soonest.
        let mut held = 0;
        for level in self.levels.iter_mut().rev() {
            held += level.pending.capacity();
            if held > MAX_HELD {
                level.has_more |= !level.pending.is_empty();
                level.pending = Vec::new();
            }
        }
        self.levels.push(Level::new(found.clone()));
        Ok(true)
    }
}

impl Level {
    fn new(dir: Resolved) -> Self {
        Self { dir, passed: Vec::new(), pending: Vec::new(), has_more: true }
    }

    /// Finds the first `batch` names past the last one that was returned.
    fn scan(&mut self, filesystem: &Filesystem, batch: usize) -> Result<()> {
        let mut first = BinaryHeap::<(Vec<u8>, u32)>::new();
        filesystem.for_each_entry(&self.dir.inode, |name, inode, _| {
            if name <= &self.passed[..] {
                return;
            }
            if first.len() < batch {
                first.push((name.to_vec(), inode));
            } else if let Some(mut last) = first.peek_mut()
                && name < &last.0[..]
            {
                *last = (name.to_vec(), inode);
            }
        })?;
        self.has_more = first.len() == batch;
        self.pending = first.into_sorted_vec();
        self.pending.reverse();
        // In an archive, a symlink and a folder of one name would put files outside the target.
        if self.pending.windows(2).any(|pair| pair[0].0 == pair[1].0) {
            return Err(self.dir.inode.corrupt("is a directory that has a name twice"));
        }
        Ok(())
    }
}
