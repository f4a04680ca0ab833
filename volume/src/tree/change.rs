//! The changes that a mount logs, and what each does to a view.
//!
//! A change is applied when the guest makes it, and again whenever the view moves to another commit.
//! It names files by inode, so it follows a directory that another writer has moved. It takes effect
//! whole or not at all, and only if it leaves a valid tree. So any interleaving of writers does.
//!
//! | Meanwhile, another writer has | The change |
//! |---|---|
//! | Taken the new name | Replaces that file or empty directory. Two new directories become one |
//! | Written the same file | Replaces its whole content, unless the handle was inherited |
//! | Removed the file that it writes, changes or removes | Has no effect |
//! | Made it impossible in any other way | Is dropped |

use std::sync::Arc;

use bytes::Bytes;
use coppice_proto::volumes::{ROOT_INODE, SetAttributes};

use super::content::Content;
use super::error::Result;
use super::inode::{Entry, Inode};
use super::view::{ChangedRows, View};
use crate::validate::{PERMISSIONS, require};
use crate::{Errno, limits};

/// A name in a directory.
#[derive(Clone)]
pub(super) struct EntryLocation {
    pub directory: u64,
    pub name: Bytes,
}

impl EntryLocation {
    /// Copies the name, which would otherwise keep a connection's whole buffer in memory.
    pub fn new(directory: u64, name: &[u8]) -> Self {
        Self { directory, name: Bytes::copy_from_slice(name) }
    }
}

pub(super) enum Change {
    Create { number: u64, inode: Inode, at: EntryLocation },
    Link { number: u64, at: EntryLocation },
    Remove { number: u64, at: EntryLocation },
    Rename { number: u64, from: EntryLocation, to: EntryLocation },
    SetAttributes(SetAttributes),
    SetContent(NewContent),
}

pub(super) struct NewContent {
    pub number: u64,
    pub content: Content,
    pub version: u64,
    pub modified: i64,
    /// The only version that it may replace, if it comes from an inherited handle.
    pub replaces: Option<u64>,
}

impl Change {
    /// Whether dropping it loses something that the guest had stored.
    pub fn is_loss_if_dropped(&self) -> bool {
        !matches!(self, Self::Remove { .. } | Self::SetAttributes(_))
    }
}

impl View {
    /// Applies a change that was made at the time `now`. It returns the inode that the change
    /// deleted, if any.
    pub async fn apply(&mut self, change: &Change, now: i64) -> Result<Option<u64>> {
        let rows = ChangedRows::none(self.rows.total_bytes, self.rows.total_entries);
        let mut transaction = Transaction { view: self, now, rows, alias: None };
        transaction.run(change).await?;
        let Transaction { rows, alias, .. } = transaction;
        let deleted = rows.inodes.iter().find_map(|(&number, row)| row.is_none().then_some(number));
        self.rows.inodes.extend(rows.inodes);
        self.rows.entries.extend(rows.entries);
        (self.rows.total_bytes, self.rows.total_entries) = (rows.total_bytes, rows.total_entries);
        if let Some((alias, number)) = alias
            && self.aliases.resolve(alias) != number
        {
            Arc::make_mut(&mut self.aliases).set(alias, number);
        }
        Ok(deleted)
    }
}

/// The rows that one change has written so far. The view gets them only if it succeeds.
struct Transaction<'a> {
    view: &'a View,
    now: i64,
    rows: ChangedRows,
    /// The number of a new directory, and of the directory that it turned out to be.
    alias: Option<(u64, u64)>,
}

impl Transaction<'_> {
    async fn run(&mut self, change: &Change) -> Result<()> {
        let resolve = |number: &u64| self.view.aliases.resolve(*number);
        let place = |at: &EntryLocation| EntryLocation {
            directory: resolve(&at.directory),
            name: at.name.clone(),
        };
        match change {
            Change::Create { number, inode, at } => {
                self.create(*number, inode.clone(), &place(at)).await
            }
            Change::Link { number, at } => self.link(resolve(number), &place(at)).await,
            Change::Remove { number, at } => self.remove(resolve(number), &place(at)).await,
            Change::Rename { number, from, to } => {
                self.rename(resolve(number), &place(from), &place(to)).await
            }
            Change::SetAttributes(new) => self.set_attributes(resolve(&new.inode), new).await,
            Change::SetContent(new) => self.set_content(new).await,
        }
    }

    async fn create(&mut self, number: u64, mut inode: Inode, at: &EntryLocation) -> Result<()> {
        require(self.find(number).await?.is_none(), Errno::EEXIST)?;
        let existing = self.entry(at).await?;
        if inode.is_directory() {
            let twin = existing.filter(|entry| entry.is_directory());
            self.alias = Some((number, twin.map_or(number, |entry| entry.inode)));
            if twin.is_some() {
                return Ok(());
            }
            self.check_ancestors(at.directory, number).await?;
            inode.meta.parent = at.directory;
        }
        if let Some(existing) = existing {
            self.unlink(at, existing).await?;
        }
        self.set_entry(at, Entry::to(number, &inode), true).await?;
        self.rows.total_bytes += inode.meta.size;
        self.put(number, inode);
        Ok(())
    }

    async fn link(&mut self, number: u64, at: &EntryLocation) -> Result<()> {
        let mut inode = self.inode(number).await?;
        require(!inode.is_directory(), Errno::EPERM)?;
        require(inode.meta.links < limits::LINKS, Errno::EMLINK)?;
        match self.entry(at).await? {
            Some(existing) if existing.inode == number => return Ok(()),
            Some(existing) => self.unlink(at, existing).await?,
            None => {}
        }
        self.set_entry(at, Entry::to(number, &inode), true).await?;
        inode.meta.links += 1;
        self.put(number, inode);
        Ok(())
    }

    async fn remove(&mut self, number: u64, at: &EntryLocation) -> Result<()> {
        match self.entry(at).await? {
            Some(entry) if entry.inode == number => self.unlink(at, entry).await,
            _ => Ok(()),
        }
    }

    async fn rename(
        &mut self,
        number: u64,
        from: &EntryLocation,
        to: &EntryLocation,
    ) -> Result<()> {
        let existing = self.entry(to).await?;
        if existing.is_some_and(|existing| existing.inode == number) {
            return Ok(());
        }
        let entry = self.entry(from).await?.filter(|entry| entry.inode == number);
        let (entry, mut inode) = (entry.ok_or(Errno::ENOENT)?, self.inode(number).await?);
        if entry.is_directory() && from.directory != to.directory {
            self.check_ancestors(to.directory, number).await?;
            inode.meta.parent = to.directory;
        }
        if let Some(existing) = existing {
            let mismatch = if entry.is_directory() { Errno::ENOTDIR } else { Errno::EISDIR };
            require(entry.is_directory() == existing.is_directory(), mismatch)?;
            self.unlink(to, existing).await?;
        }
        self.set_entry(from, entry, false).await?;
        self.set_entry(to, entry, true).await?;
        self.put(number, inode);
        Ok(())
    }

    async fn set_attributes(&mut self, number: u64, new: &SetAttributes) -> Result<()> {
        let mut inode = self.inode(number).await?;
        let meta = &mut inode.meta;
        meta.mode = meta.mode & !PERMISSIONS | new.mode.unwrap_or(meta.mode) & PERMISSIONS;
        meta.uid = new.uid.unwrap_or(meta.uid);
        meta.gid = new.gid.unwrap_or(meta.gid);
        meta.accessed = new.accessed.unwrap_or(meta.accessed);
        meta.modified = new.modified.unwrap_or(meta.modified);
        self.put(number, inode);
        Ok(())
    }

    async fn set_content(&mut self, new: &NewContent) -> Result<()> {
        let Some(mut inode) = self.find(new.number).await? else { return Ok(()) };
        let may_replace = new.replaces.is_none_or(|version| version == inode.meta.version);
        require(inode.is_file() && may_replace, Errno::ESTALE)?;
        let size = new.content.size();
        self.rows.total_bytes = self.rows.total_bytes.saturating_sub(inode.meta.size) + size;
        (inode.meta.size, inode.meta.version, inode.meta.modified) =
            (size, new.version, new.modified);
        inode.content = new.content.clone();
        self.put(new.number, inode);
        Ok(())
    }

    /// Removes a name, and with the last name its inode.
    async fn unlink(&mut self, at: &EntryLocation, entry: Entry) -> Result<()> {
        let mut inode = self.inode(entry.inode).await?;
        require(inode.meta.entries == 0, Errno::ENOTEMPTY)?;
        self.set_entry(at, entry, false).await?;
        if inode.is_directory() || inode.meta.links <= 1 {
            self.rows.total_bytes = self.rows.total_bytes.saturating_sub(inode.meta.size);
            self.rows.inodes.insert(entry.inode, None);
        } else {
            inode.meta.links -= 1;
            self.put(entry.inode, inode);
        }
        Ok(())
    }

    /// Adds or removes a name, and keeps its directory's counts and times.
    async fn set_entry(
        &mut self,
        at: &EntryLocation,
        entry: Entry,
        is_present: bool,
    ) -> Result<()> {
        let mut directory = self.inode(at.directory).await?;
        require(directory.is_directory(), Errno::ENOTDIR)?;
        let (meta, step) = (&mut directory.meta, if is_present { 1 } else { -1 });
        meta.links = meta.links.saturating_add_signed(if entry.is_directory() { step } else { 0 });
        meta.entries = meta.entries.saturating_add_signed(step.into());
        meta.modified = self.now;
        self.put(at.directory, directory);
        self.rows.total_entries = self.rows.total_entries.saturating_add_signed(step.into());
        self.rows.entries.insert(Entry::key(at.directory, &at.name), is_present.then_some(entry));
        Ok(())
    }

    /// Checks that the directory `child` can go into `directory`: not into itself, and not too deep.
    async fn check_ancestors(&self, mut directory: u64, child: u64) -> Result<()> {
        for _ in 0..limits::DEPTH {
            require(directory != child, Errno::EINVAL)?;
            if directory == ROOT_INODE {
                return Ok(());
            }
            directory = self.inode(directory).await?.meta.parent;
        }
        Err(Errno::ENAMETOOLONG.into())
    }

    fn put(&mut self, number: u64, mut inode: Inode) {
        inode.meta.changed = self.now;
        self.rows.inodes.insert(number, Some(inode));
    }

    async fn find(&self, number: u64) -> Result<Option<Inode>> {
        match self.rows.inodes.get(&number) {
            Some(changed) => Ok(changed.clone()),
            None => self.view.find(number).await,
        }
    }

    async fn inode(&self, number: u64) -> Result<Inode> {
        Ok(self.find(number).await?.ok_or(Errno::ESTALE)?)
    }

    /// What a name led to before this change.
    async fn entry(&self, at: &EntryLocation) -> Result<Option<Entry>> {
        self.view.entry(at.directory, &at.name).await
    }
}
