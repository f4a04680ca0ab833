//! A walk of a directory: depth first, by name, and in bounded memory.

use std::vec;

use bytes::Bytes;
use coppice_proto::volumes::{Attributes, DirectoryEntry};

use super::failure::Result;
use super::is_directory;
use super::resolve::{Ancestor, Location, descend, last_inode, names_of};
use crate::{Client, Errno};

/// A deeper level drops its page while the walk is below it, and then lists the rest again.
const LEVELS_WITH_PAGES: usize = 16;

pub(super) enum Step {
    Enter(Location),
    /// All that this directory holds has been visited. The walk's root comes last.
    Leave(Location),
}

pub(super) struct Walk<'a> {
    client: &'a Client,
    /// The `parents` of what the innermost level holds.
    parents: Vec<Ancestor>,
    /// How many of those lead to the walk's root.
    root_depth: usize,
    levels: Vec<Level>,
    max_levels: usize,
}

struct Level {
    directory: Attributes,
    page: vec::IntoIter<DirectoryEntry>,
    /// The last name that was visited.
    after: Bytes,
    is_last_page: bool,
}

impl Level {
    fn of(directory: Attributes) -> Self {
        Self { directory, page: vec::IntoIter::default(), after: Bytes::new(), is_last_page: false }
    }
}

impl<'a> Walk<'a> {
    /// With `max_levels` of 1, it visits only what `root` itself holds.
    pub fn new(client: &'a Client, root: Location, max_levels: usize) -> Result<Self> {
        let (parents, levels) = (root.inside()?, vec![Level::of(root.existing()?)]);
        Ok(Self { client, root_depth: parents.len(), parents, levels, max_levels })
    }

    /// The path of an entry from the walk's root.
    pub fn relative(&self, location: &Location) -> Vec<u8> {
        let names = location.parents[self.root_depth..].iter().map(|(name, _)| &name[..]);
        Vec::from_iter(names.chain([&location.name[..]])).join(&b'/')
    }

    /// Goes on from the entry with this [`Self::relative`] path, which need not exist any more.
    pub async fn skip_past(&mut self, path: &[u8]) -> Result<()> {
        for (depth, name) in (1..).zip(names_of(path)) {
            if self.levels.len() == depth {
                self.visit(name).await?;
            }
        }
        Ok(())
    }

    pub async fn next_entry(&mut self) -> Result<Option<Location>> {
        while let Some(step) = self.next().await? {
            if let Step::Enter(location) = step {
                return Ok(Some(location));
            }
        }
        Ok(None)
    }

    pub async fn next(&mut self) -> Result<Option<Step>> {
        while let Some(level) = self.levels.last_mut() {
            if let Some(entry) = level.page.next() {
                if let Some(location) = self.visit(entry.name).await? {
                    return Ok(Some(Step::Enter(location)));
                }
            } else if level.is_last_page {
                let found = self.levels.pop().map(|level| level.directory);
                let name = self.parents.pop().map(|(name, _)| name).unwrap_or_default();
                return Ok(Some(Step::Leave(Location {
                    parents: self.parents.clone(),
                    name,
                    found,
                })));
            } else {
                let page = self.client.read_directory(level.directory.inode, &level.after).await?;
                (level.page, level.is_last_page) = (page.entries.into_iter(), page.is_last);
            }
        }
        Ok(None)
    }

    /// Passes a name in the innermost level, and goes into it if it is a directory.
    async fn visit(&mut self, name: Bytes) -> Result<Option<Location>> {
        self.levels.last_mut().expect("a name is in some level").after = name.clone();
        let found = match self.client.lookup(last_inode(&self.parents), &name).await {
            Err(Errno::ENOENT) => return Ok(None),
            found => found?,
        };
        let location =
            Location { parents: self.parents.clone(), name: name.clone(), found: Some(found) };
        if is_directory(&found) && self.levels.len() < self.max_levels {
            descend(&mut self.parents, name, found.inode)?;
            if let [outer @ .., level] = &mut self.levels[..]
                && outer.len() >= LEVELS_WITH_PAGES
            {
                (level.page, level.is_last_page) = (vec::IntoIter::default(), false);
            }
            self.levels.push(Level::of(found));
        }
        Ok(Some(location))
    }
}
