//! Walks both trees side by side, and yields the paths that differ in the order of their bytes.

use std::collections::HashSet;

use super::{
    Scope, is_directory,
    limits::{LISTING_BYTES, PATH_BYTES},
    listing::{Listing, Numbers},
    pair::{DiskPair, same_attributes},
};
use crate::{
    Error, Result,
    ext4::{Filesystem, Inode, Kind},
    files::Files,
};

/// What a path is on the earlier and the later disk.
pub type Inodes = [Option<Inode>; 2];

pub struct Change {
    pub path: Vec<u8>,
    pub inodes: Inodes,
    /// It is false unless both disks have the path.
    pub content_changed: bool,
}

pub struct Walk<'a> {
    pair: &'a DiskPair<'a>,
    files: [&'a Files; 2],
    scope: &'a Scope,
    /// An inode number that is not in this set stands for the same file, or the same whole tree, on
    /// both disks. Without the set, everything is compared.
    affected: Option<HashSet<u32>>,
    /// The walk yields only paths that sort after this one.
    after: &'a [u8],
    /// The path that is being compared. The root's is empty.
    path: Vec<u8>,
    /// The directories above that path, the innermost last.
    open: Vec<Directory>,
    /// The directories that were listed on each disk. A second visit means a loop.
    entered: [HashSet<u32>; 2],
}

struct Directory {
    /// The length of its path with a slash at the end.
    prefix: usize,
    entries: Listing,
    /// Subdirectories that are still to be entered, by their names with a slash at the end. They
    /// wait because `a.txt` sorts between `a` and `a/b`. The last is the first to be due.
    waiting: Vec<(Vec<u8>, Numbers)>,
}

impl<'a> Walk<'a> {
    pub fn new(
        pair: &'a DiskPair<'a>,
        files: [&'a Files; 2],
        scope: &'a Scope,
        affected: Option<HashSet<u32>>,
        after: &'a [u8],
    ) -> Self {
        let (path, open, entered) = (scope.path.clone(), Vec::new(), Default::default());
        Self { pair, files, scope, affected, after, path, open, entered }
    }

    /// The path at which the walk stands, which is the one to blame for an error.
    pub fn path(&self) -> &[u8] {
        if self.path.is_empty() { b"/" } else { &self.path }
    }

    /// Gives each change to `take`, for as long as that returns true.
    pub fn run(&mut self, mut take: impl FnMut(Change) -> Result<bool>) -> Result<()> {
        let (entries, waiting) = (Listing::new(LISTING_BYTES), Vec::new());
        self.open.push(Directory { prefix: 0, entries, waiting });
        let mut next = Some(self.scope.inodes.clone());
        while let Some(inodes) = next {
            if let Some(change) = self.visit(inodes)?
                && !take(change)?
            {
                break;
            }
            next = self.advance()?;
        }
        Ok(())
    }

    /// Moves to the next path that may differ and is not excluded.
    fn advance(&mut self) -> Result<Option<Inodes>> {
        while let Some(directory) = self.open.last_mut() {
            self.path.truncate(directory.prefix);
            let (next, room) = (directory.entries.peek(), directory.entries.room_left());
            let is_due = |it: &mut (Vec<u8>, _)| next.is_none_or(|next| it.0.as_slice() < next);
            if let Some((name, numbers)) = directory.waiting.pop_if(is_due) {
                self.path.extend(name);
                let entries = self.list(numbers, room)?;
                self.open.push(Directory { prefix: self.path.len(), entries, waiting: Vec::new() });
            } else if let Some((name, numbers)) = directory.entries.pop() {
                self.path.extend(name);
                if let Some(inodes) = self.load(numbers)? {
                    return Ok(Some(inodes));
                }
            } else {
                self.open.pop();
            }
        }
        Ok(None)
    }

    fn read(&self, [old, new]: Numbers) -> Result<Inodes> {
        let read =
            |disk: &Filesystem, number| (number != 0).then(|| disk.inode(number)).transpose();
        Ok([read(&self.pair.from, old)?, read(&self.pair.to, new)?])
    }

    /// Reads the inodes of the current path, unless it is to be left out.
    fn load(&self, numbers: Numbers) -> Result<Option<Inodes>> {
        if self.scope.exclude.matches(&self.path) {
            return Ok(None);
        }
        for files in self.files {
            if files.mount_at(&self.path)?.is_some() {
                return Ok(None);
            }
        }
        if self.path.len() > PATH_BYTES {
            return Err(Error::TooLarge(format!("a path has at most {PATH_BYTES} bytes")));
        }
        let inodes = self.read(numbers)?;
        let is_excluded =
            is_directory(&inodes) && self.scope.exclude.matches_as_directory(&self.path);
        Ok((!is_excluded).then_some(inodes))
    }

    /// Compares the current path itself, and queues what is inside it.
    fn visit(&mut self, inodes: Inodes) -> Result<Option<Change>> {
        let directories = inodes.each_ref().map(|inode| match inode {
            Some(inode) if inode.kind == Kind::Directory => inode.number,
            _ => 0,
        });
        if directories != [0, 0]
            && let Some(parent) = self.open.last_mut()
        {
            parent.waiting.push(([&self.path[parent.prefix..], b"/"].concat(), directories));
        }
        if self.path() <= self.after {
            return Ok(None);
        }
        let mut content_changed = false;
        if let [Some(old), Some(new)] = &inodes {
            content_changed = !self.pair.same_content(old, new)?;
            if !content_changed && same_attributes(old, new) {
                return Ok(None);
            }
        }
        Ok(Some(Change { path: self.path().to_vec(), inodes, content_changed }))
    }

    /// Lists the current path, which ends with a slash, on each disk where it is a directory.
    fn list(&mut self, numbers: Numbers, room: usize) -> Result<Listing> {
        let directories = &self.read(numbers)?;
        for (entered, directory) in self.entered.iter_mut().zip(directories) {
            if directory.as_ref().is_some_and(|it| !entered.insert(it.number)) {
                return Err(Error::Corrupt("a directory has two paths, or contains itself".into()));
            }
        }
        let is_wanted = |[old, new]: Numbers| {
            old != new || self.affected.as_ref().is_none_or(|it| it.contains(&old))
        };
        let is_shared = match directories {
            [Some(old), Some(new)] => self.pair.same_storage(old, new)?,
            _ => false,
        };
        let after = self.after.strip_prefix(self.path.as_slice()).unwrap_or_default();
        let mut listing = Listing::new(room);
        let disks = [&self.pair.from, &self.pair.to].into_iter().zip(directories).enumerate();
        for (side, (disk, directory)) in disks.take(if is_shared { 1 } else { 2 }) {
            let Some(directory) = directory else { continue };
            for entry in disk.entries(directory)? {
                let entry = entry?;
                self.pair.budget.spend_record()?;
                let mut numbers = [if is_shared { entry.inode } else { 0 }; 2];
                numbers[side] = entry.inode;
                if is_wanted(numbers) && reaches_past(&entry.name, after) {
                    listing.push(&entry.name, numbers)?;
                }
            }
        }
        listing.sort(is_wanted)?;
        Ok(listing)
    }
}

/// Whether `name`, or a path inside it, can sort after `path`. Both are relative to one directory.
fn reaches_past(name: &[u8], path: &[u8]) -> bool {
    match path.strip_prefix(name) {
        Some(rest) => rest.first().is_none_or(|&next| next <= b'/'),
        None => name > path,
    }
}
