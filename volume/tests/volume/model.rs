//! A volume as plain maps, with the rules by which a change is applied to another writer's commit.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use coppice_proto::volumes::ROOT_INODE;

use crate::fixture::Tree;

/// A directory, and a name in it.
pub type EntryLocation = (u64, String);

#[derive(Clone, Debug)]
pub enum Change {
    Create { inode: u64, at: EntryLocation, is_directory: bool },
    Link { inode: u64, at: EntryLocation },
    Remove { inode: u64, at: EntryLocation },
    Rename { inode: u64, from: EntryLocation, to: EntryLocation },
    Publish { inode: u64, file: File, replaces: Option<u64> },
}

#[derive(Clone, Default)]
pub struct File {
    pub version: u64,
    pub data: Bytes,
}

impl std::fmt::Debug for File {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes", self.data.len())
    }
}

/// An inode exists while it has a name. One that is not among the files is a directory.
#[derive(Clone, Default)]
pub struct Model {
    pub names: BTreeMap<EntryLocation, u64>,
    pub files: BTreeMap<u64, File>,
}

impl Model {
    /// This volume after a writer's changes, and whether any of them was lost.
    pub fn with(&self, changes: &[Change]) -> (Self, bool) {
        let (mut model, mut merged, mut has_lost) = (self.clone(), BTreeMap::new(), false);
        for change in changes {
            let mut attempt = model.clone();
            match attempt.apply(change, &mut merged) {
                Some(()) => model = attempt,
                None => has_lost |= !matches!(change, Change::Remove { .. }),
            }
        }
        (model, has_lost)
    }

    pub fn find(&self, path: &str) -> Option<u64> {
        let mut names = path.split('/').filter(|name| !name.is_empty());
        names.try_fold(ROOT_INODE, |parent, name| self.names.get(&(parent, name.into())).copied())
    }

    pub fn place(&self, path: &str) -> Option<EntryLocation> {
        let (directory, name) = path.rsplit_once('/')?;
        Some((self.find(directory).filter(|&it| self.is_directory(it))?, name.into()))
    }

    pub fn is_directory(&self, inode: u64) -> bool {
        self.exists(inode) && !self.files.contains_key(&inode)
    }

    pub fn tree(&self) -> Tree {
        let path = |inode| {
            String::from_iter(self.ancestry(inode).iter().rev().map(|it| format!("/{}", it.1)))
        };
        let file = |inode| self.files.get(inode).map(|file| file.data.clone());
        self.names
            .iter()
            .map(|((parent, name), it)| (format!("{}/{name}", path(*parent)), file(it)))
            .collect()
    }

    /// `merged` has the directories that turned out to be another writer's.
    fn apply(&mut self, change: &Change, merged: &mut BTreeMap<u64, u64>) -> Option<()> {
        let real = |inode: &u64| *merged.get(inode).unwrap_or(inode);
        let place = |(parent, name): &EntryLocation| (real(parent), name.clone());
        match change {
            Change::Create { inode, at, is_directory } => match self.names.get(&place(at)) {
                Some(&twin) if *is_directory && self.is_directory(twin) => {
                    merged.insert(*inode, twin);
                }
                _ => {
                    self.files.extend((!is_directory).then(|| (*inode, File::default())));
                    self.bind(place(at), *inode)?;
                }
            },
            Change::Link { inode, at } => {
                self.files.get(inode)?;
                self.bind(place(at), *inode)?;
            }
            Change::Remove { inode, at } if self.names.get(&place(at)) == Some(&real(inode)) => {
                self.unbind(&place(at))?;
            }
            Change::Remove { .. } => {}
            Change::Rename { inode, from, to } => {
                self.rename(real(inode), &place(from), place(to))?
            }
            Change::Publish { inode, file, replaces } => {
                if let Some(old) = self.files.get_mut(inode) {
                    replaces.is_none_or(|version| version == old.version).then_some(())?;
                    *old = file.clone();
                }
            }
        }
        let named = BTreeSet::from_iter(self.names.values());
        self.files.retain(|inode, _| named.contains(inode));
        Some(())
    }

    fn rename(&mut self, inode: u64, from: &EntryLocation, to: EntryLocation) -> Option<()> {
        let target = self.names.get(&to).copied();
        if target == Some(inode) {
            return Some(());
        }
        let is_alike = target.is_none_or(|it| self.is_directory(it) == self.is_directory(inode));
        let is_inside = to.0 == inode || self.ancestry(to.0).iter().any(|it| it.0 == inode);
        (self.names.get(from) == Some(&inode) && is_alike && !is_inside).then_some(())?;
        self.bind(to, inode)?;
        self.names.remove(from).map(drop)
    }

    fn bind(&mut self, at: EntryLocation, inode: u64) -> Option<()> {
        self.is_directory(at.0).then_some(())?;
        self.unbind(&at)?;
        self.names.insert(at, inode);
        Some(())
    }

    /// Removes a name, unless it is a directory's that is not empty.
    fn unbind(&mut self, at: &EntryLocation) -> Option<()> {
        let inode = self.names.remove(at);
        self.names.keys().all(|(parent, _)| Some(*parent) != inode).then_some(())
    }

    fn exists(&self, inode: u64) -> bool {
        inode == ROOT_INODE || self.place_of(inode).is_some()
    }

    fn place_of(&self, inode: u64) -> Option<&EntryLocation> {
        self.names.iter().find_map(|(place, &it)| (it == inode).then_some(place))
    }

    /// The places from a directory's own up to the root.
    fn ancestry(&self, inode: u64) -> Vec<&EntryLocation> {
        std::iter::successors(self.place_of(inode), |place| self.place_of(place.0)).collect()
    }
}
