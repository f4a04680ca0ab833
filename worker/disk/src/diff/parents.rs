//! Finds the directories that lead to a set of inodes.
//!
//! A directory names its parent in `..`, but a file does not. So directories are read until each
//! file has been seen as often as it has links. Only the order of reading is a guess, and it
//! follows from ext4 giving files that are made together consecutive numbers:
//!
//! 1. The directories that have changed themselves. They hold every removed or replaced file.
//! 2. The last directory that was made before the file, and its parents. One of them holds the file
//!    if its tree was unpacked or checked out.
//! 3. All other directories, in the order of a binary search. That finds the file soon if the
//!    directories were made first and filled later. At worst, it reads every directory once.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{limits, pair::DiskPair};
use crate::{
    Error, Result,
    ext4::{Inode, Kind, ROOT},
};

/// How many inodes before a file are searched for a directory.
const NEIGHBOURS: u32 = 512;
/// Bounds the search's memory.
const MAX_DIRECTORIES: usize = 1 << 20;

/// The numbers of `inodes` and of the directories above them on the earlier disk. Links outside the
/// directory `top` may be missed.
pub fn with_parents(pair: &DiskPair, inodes: &[Inode], top: u32) -> Result<HashSet<u32>> {
    let (directories, files): (Vec<_>, Vec<_>) =
        inodes.iter().partition(|inode| inode.kind == Kind::Directory);
    let mut search = Search {
        pair,
        missing: files.iter().map(|file| (file.number, file.links)).collect(),
        counted: HashSet::new(),
        parents: HashSet::new(),
    };
    for directory in directories {
        search.add_parent(directory.number)?;
        search.count_links(directory.number)?;
    }
    search.try_neighbours()?;
    search.try_all_under(top)?;
    search.parents.extend(files.iter().map(|file| file.number));
    Ok(search.parents)
}

struct Search<'a> {
    pair: &'a DiskPair<'a>,
    /// For each file, how many of its links have not been seen.
    missing: BTreeMap<u32, u16>,
    /// The directories whose entries have been subtracted from `missing`.
    counted: HashSet<u32>,
    /// With each directory, this holds all that are above it.
    parents: HashSet<u32>,
}

/// What reading a directory tells about where to look next.
#[derive(Default)]
struct Contents {
    directories: Vec<u32>,
    any_file: Option<u32>,
}

impl Search<'_> {
    fn try_neighbours(&mut self) -> Result<()> {
        let mut previous = 0;
        for file in Vec::from_iter(self.missing.keys().copied()) {
            if !self.missing.contains_key(&file) {
                continue;
            }
            // The inodes before the previous file have been searched already.
            for number in (file.saturating_sub(NEIGHBOURS).max(previous + 1)..file).rev() {
                let neighbour = self.pair.from.inode_if_used(number)?;
                if neighbour.is_some_and(|it| it.kind == Kind::Directory) {
                    for directory in self.path_to_root(number, &HashSet::new())? {
                        if self.missing.contains_key(&file) {
                            self.count_links(directory)?;
                        }
                    }
                    break;
                }
            }
            previous = file;
        }
        Ok(())
    }

    fn try_all_under(&mut self, top: u32) -> Result<()> {
        let (mut unread, mut known) = (BTreeSet::from([top]), HashSet::from([top]));
        // One file of each directory that was read, and that directory.
        let mut samples = BTreeMap::new();
        while let Some((&file, _)) = self.missing.first_key_value()
            && let Some(directory) = likeliest(&unread, &samples, file)
        {
            unread.remove(&directory);
            let contents = self.read(directory)?;
            unread.extend(contents.directories.into_iter().filter(|it| known.insert(*it)));
            samples.extend(contents.any_file.map(|file| (file, directory)));
            if known.len() > MAX_DIRECTORIES {
                return Err(too_many_directories());
            }
        }
        Ok(())
    }

    fn count_links(&mut self, directory: u32) -> Result<()> {
        if !self.missing.is_empty() && !self.counted.contains(&directory) {
            self.read(directory)?;
        }
        Ok(())
    }

    fn read(&mut self, directory: u32) -> Result<Contents> {
        let disk = &self.pair.from;
        let is_new = self.counted.insert(directory);
        let mut contents = Contents::default();
        for entry in disk.entries(&disk.inode(directory)?)? {
            let entry = entry?;
            self.pair.budget.spend_record()?;
            let kind = match entry.kind {
                Some(kind) => kind,
                None => disk.inode(entry.inode)?.kind,
            };
            if kind == Kind::Directory {
                contents.directories.push(entry.inode);
            } else {
                contents.any_file = Some(entry.inode);
            }
            if contents.directories.len() > MAX_DIRECTORIES {
                return Err(too_many_directories());
            }
            if is_new && let Some(links) = self.missing.get_mut(&entry.inode) {
                *links = links.saturating_sub(1);
                if *links == 0 {
                    self.missing.remove(&entry.inode);
                }
                self.add_parent(directory)?;
            }
        }
        Ok(contents)
    }

    fn add_parent(&mut self, directory: u32) -> Result<()> {
        let path = self.path_to_root(directory, &self.parents)?;
        self.parents.extend(path);
        Ok(())
    }

    /// A directory and those above it, up to the root or to just below one that is `known`.
    fn path_to_root(&self, mut directory: u32, known: &HashSet<u32>) -> Result<Vec<u32>> {
        let disk = &self.pair.from;
        let mut path = Vec::new();
        while !known.contains(&directory) {
            path.push(directory);
            if directory == ROOT {
                break;
            }
            if path.len() > limits::PATH_BYTES {
                return Err(Error::Corrupt(format!("directory {directory} has no path")));
            }
            directory = disk.parent(&disk.inode(directory)?)?;
        }
        Ok(path)
    }
}

/// The unread directory to read next. If the files on either side of `file` are in two directories,
/// its own probably has a number between theirs.
fn likeliest(unread: &BTreeSet<u32>, samples: &BTreeMap<u32, u32>, file: u32) -> Option<u32> {
    let low = samples.range(..file).next_back().map_or(0, |(_, &directory)| directory);
    let high = samples.range(file..).next().map_or(file, |(_, &directory)| directory.min(file));
    let low = low.min(high);
    let middle = low.midpoint(high);
    let between = unread.range(middle..high).next().or(unread.range(low..middle).next_back());
    between.or(unread.range(..file).next_back()).or(unread.first()).copied()
}

fn too_many_directories() -> Error {
    Error::TooLarge(format!("a search holds at most {MAX_DIRECTORIES} directories"))
}
