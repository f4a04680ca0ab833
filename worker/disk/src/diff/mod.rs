//! Compares the files of two disks.
//!
//! ```text
//! changed blocks ─► inodes ─► parents ─► walk ─► a page, a count or a patch
//! ```
//!
//! The answer always comes from a [`walk`] of both trees, which compares names, attributes and
//! bytes. It never relies on times or inode numbers, so hard links, renames and reused inodes need
//! no special case. The two steps before it only tell it which subtrees it may skip: [`inodes`]
//! finds every inode that may have changed, and [`parents`] the directories above them. So the cost
//! follows the size of the change. If those steps cannot tell, as for unrelated filesystems, the
//! walk skips nothing.
//!
//! Skipping takes three things on trust, all from the earlier disk: its link counts, its `..`
//! entries, and that its bitmaps give each used block one owner. Linux keeps them true. Nothing
//! that is written to the later disk, even through its device, can hide a change.

mod exclude;
mod inodes;
mod limits;
mod listing;
mod pair;
mod parents;
mod patch;
mod ranges;
#[cfg(test)]
mod tests;
mod walk;

use std::{collections::HashSet, ops::Range};

use coppice_proto::{
    agent::{PathRequest, entry},
    disks::{
        ChangeCount, DiffEntry, DiffFilter, DiffPage, DiffRequest, PatchRequest,
        diff_entry::{self, Attributes},
    },
};
use prost::Message;

use self::{
    exclude::Exclude,
    pair::DiskPair,
    patch::Patch,
    ranges::Ranges,
    walk::{Change, Inodes, Walk},
};
use crate::{
    Error, Result,
    ext4::{Filesystem, Inode, Kind},
    files::Files,
};

/// Two disks to compare. It keeps nothing from one call to the next.
pub struct Differ<'a> {
    /// The earlier disk, then the later one.
    files: [&'a Files; 2],
    changed: Ranges,
}

/// The part of the trees that a call compares.
struct Scope {
    /// Absolute, with no slash at its end. The root's is empty.
    path: Vec<u8>,
    inodes: Inodes,
    exclude: Exclude,
}

impl<'a> Differ<'a> {
    /// The two images must be equal outside the byte ranges `changed`.
    pub fn new(
        from: &'a Files,
        to: &'a Files,
        changed: impl IntoIterator<Item = Range<u64>>,
    ) -> Self {
        let (files, stored) = ([from, to], Ranges::from_iter(changed));
        Self { files, changed: pair::with_journals(&stored, files.map(Files::filesystem)) }
    }

    pub fn page(&self, request: &DiffRequest) -> coppice_proto::Result<DiffPage> {
        let scope = self.scope(&request.filter.clone().unwrap_or_default(), None)?;
        let limit = match request.limit as usize {
            0 => limits::PAGE_ENTRIES,
            limit => limit.min(limits::PAGE_ENTRIES),
        };
        let pair = self.pair();
        let (mut page, mut bytes, mut last) = (DiffPage::default(), 0, Vec::new());
        self.walk(&pair, &scope, &request.after, |change| {
            if page.entries.len() == limit || bytes > limits::PAGE_BYTES {
                page.next = std::mem::take(&mut last).into();
                return Ok(false);
            }
            let entry = describe(&pair, &change)?;
            bytes += entry.encoded_len();
            page.entries.push(entry);
            last = change.path;
            Ok(true)
        })?;
        Ok(page)
    }

    /// Counts the changed paths that are not directories.
    pub fn count(&self, filter: &DiffFilter) -> coppice_proto::Result<ChangeCount> {
        let mut files = 0;
        self.walk(&self.pair(), &self.scope(filter, None)?, b"", |change| {
            files += u32::from(!is_directory(&change.inodes));
            Ok(files < limits::COUNTED_FILES)
        })?;
        Ok(ChangeCount { files })
    }

    /// The patch is made whole before any of it is sent, since git would apply one that was cut.
    /// Its paths are relative to the directory that is compared, or to a compared file's.
    pub fn patch(&self, request: &PatchRequest) -> coppice_proto::Result<Vec<u8>> {
        let filter = request.filter.clone().unwrap_or_default();
        let scope = self.scope(&filter, Some(patch::REFUSED_BY_GIT))?;
        let base = match scope.path.iter().rposition(|&byte| byte == b'/') {
            Some(slash) if !is_directory(&scope.inodes) => slash,
            _ => scope.path.len(),
        };
        let pair = self.pair();
        let mut patch = Patch::new(&pair, base + 1);
        self.walk(&pair, &scope, b"", |change| patch.add(&change).map(|()| true))?;
        Ok(patch.finish())
    }

    fn pair(&self) -> DiskPair<'_> {
        DiskPair::new(self.files.map(Files::filesystem), &self.changed)
    }

    fn scope(&self, filter: &DiffFilter, built_in: Option<&str>) -> coppice_proto::Result<Scope> {
        let located = match filter.path.as_str() {
            "" => b"/".to_vec(),
            path => {
                self.files[1].locate(&PathRequest { path: path.into(), ..Default::default() })?
            }
        };
        let scope = || {
            let mut path = Vec::new();
            for name in located.split(|&byte| byte == b'/') {
                match name {
                    b"" | b"." => {}
                    b".." => return Err(Error::Invalid("a diff's `path` cannot hold `..`".into())),
                    _ => path.extend([b"/", name].concat()),
                }
            }
            let exclude = Exclude::new(&path, &filter.exclude, built_in)?;
            match [find(self.files[0], &path)?, find(self.files[1], &path)?] {
                [None, None] => Err(Error::NotFound),
                inodes => Ok(Scope { path, inodes, exclude }),
            }
        };
        scope().map_err(|error| error.cannot("compare", &located))
    }

    fn walk(
        &self,
        pair: &DiskPair,
        scope: &Scope,
        after: &[u8],
        take: impl FnMut(Change) -> Result<bool>,
    ) -> coppice_proto::Result<()> {
        let affected = match self.affected(scope) {
            Ok(affected) => affected,
            Err(error @ (Error::Io(_) | Error::Cancelled)) => return Err(error.into()),
            // The cause may lie outside the scope. If it does not, the walk meets it too.
            Err(_) => None,
        };
        let mut walk = Walk::new(pair, self.files, scope, affected, after);
        walk.run(take).map_err(|error| {
            let error = match error {
                Error::TooLarge(limit) => {
                    Error::TooLarge(format!("{limit}; narrow the diff with `path` or `exclude`"))
                }
                error => error,
            };
            error.cannot("compare", walk.path())
        })
    }

    /// The inodes that the walk must not skip, or `None` if it must skip nothing.
    fn affected(&self, scope: &Scope) -> Result<Option<HashSet<u32>>> {
        let ([Some(top), Some(_)], true) = (&scope.inodes, is_directory(&scope.inodes)) else {
            return Ok(None);
        };
        let pair = self.pair();
        let changed = inodes::changed_inodes(&pair)?;
        changed.map(|inodes| parents::with_parents(&pair, &inodes, top.number)).transpose()
    }
}

/// What a disk has at `path`. A symlink to a directory stands for that directory.
fn find(files: &Files, path: &[u8]) -> Result<Option<Inode>> {
    let path = if path.is_empty() { b"/" } else { path };
    let inode = match files.resolve(path, false) {
        Err(Error::NotFound | Error::NotADirectory) => return Ok(None),
        resolved => resolved?.inode,
    };
    match files.resolve(path, true) {
        Ok(target) if target.inode.kind == Kind::Directory => Ok(Some(target.inode)),
        Err(error @ (Error::Io(_) | Error::Cancelled)) => Err(error),
        _ => Ok(Some(inode)),
    }
}

/// Whether a path is a directory on each disk that has it.
fn is_directory(inodes: &Inodes) -> bool {
    inodes.iter().flatten().all(|inode| inode.kind == Kind::Directory)
}

fn describe(pair: &DiskPair, change: &Change) -> Result<DiffEntry> {
    let [old, new] = &change.inodes;
    let before = old.as_ref().map(|it| attributes(&pair.from, it)).transpose()?;
    let after = new.as_ref().map(|it| attributes(&pair.to, it)).transpose()?;
    let how = match (&before, &after) {
        (None, _) => diff_entry::Change::Added,
        (_, None) => diff_entry::Change::Removed,
        _ => diff_entry::Change::Modified,
    };
    let (kind, size) = after.as_ref().or(before.as_ref()).map_or((0, 0), |it| (it.kind, it.size));
    Ok(DiffEntry {
        path: String::from_utf8_lossy(&change.path).into_owned(),
        raw_path: str::from_utf8(&change.path).map_or(change.path.clone(), |_| Vec::new()).into(),
        change: how.into(),
        kind,
        size,
        before,
        after,
        content_changed: change.content_changed,
    })
}

fn attributes(disk: &Filesystem, inode: &Inode) -> Result<Attributes> {
    let (kind, size, target) = match inode.kind {
        Kind::File => (entry::Kind::File, inode.size, None),
        Kind::Directory => (entry::Kind::Folder, 0, None),
        Kind::Symlink => (entry::Kind::Symlink, inode.size, Some(disk.read_link(inode)?)),
        _ => (entry::Kind::Other, 0, None),
    };
    Ok(Attributes {
        kind: kind.into(),
        size,
        mode: inode.mode,
        uid: inode.uid,
        gid: inode.gid,
        target: target.map(|target| String::from_utf8_lossy(&target).into_owned()),
    })
}
