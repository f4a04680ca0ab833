//! The operations on names and attributes.
//!
//! Each checks what POSIX asks of the view as it is now, and then logs a [`Change`].

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use coppice_proto::volumes::{
    Attributes, Create, DirectoryEntry, LISTING_ENTRIES, Link, Listing, Lookup, ReadDirectory,
    Remove, Rename, SetAttributes,
};
use nix::libc::{S_IFDIR, S_IFMT, S_ISGID};

use super::Mount;
use super::change::{Change, EntryLocation};
use super::error::Result;
use super::inode::{Entry, Inode, Metadata};
use super::log::Log;
use super::view::View;
use crate::validate::require;
use crate::{Errno, limits};

/// Where a mount starts to number its new inodes. Numbers that run in order keep files that were
/// made together in the same nodes and chunks. The start is random so that mounts need not agree,
/// and is below 2⁵² since JavaScript holds an inode's number in a float.
pub(super) fn first_inode() -> u64 {
    rand::random_range(1 << 32..1 << 52)
}

impl Mount {
    pub(super) async fn lookup(&self, lookup: &Lookup) -> Result<Attributes> {
        let view = self.fresh_view().await?;
        let number = existing_entry(&view, lookup.parent, &lookup.name).await?.inode;
        Ok(view.inode(number).await?.attributes(view.aliases.shown(number)))
    }

    pub(super) async fn attributes(&self, number: u64) -> Result<Attributes> {
        Ok(self.fresh_view().await?.inode(number).await?.attributes(number))
    }

    pub(super) async fn read_link(&self, number: u64) -> Result<Bytes> {
        let inode = self.log.read().await.view.inode(number).await?;
        require(inode.is_symlink(), Errno::EINVAL)?;
        Ok(inode.meta.target)
    }

    pub(super) async fn read_directory(&self, read: &ReadDirectory) -> Result<Listing> {
        let view = self.fresh_view().await?;
        let (directory, _) = view.directory(read.inode).await?;
        let listed = view.list(directory, &read.after, LISTING_ENTRIES).await?;
        let is_last = listed.len() < LISTING_ENTRIES;
        let entries = listed.into_iter().map(|(name, Entry { inode, kind })| DirectoryEntry {
            name,
            inode: view.aliases.shown(inode),
            mode: kind,
        });
        Ok(Listing { entries: entries.collect(), is_last })
    }

    pub(super) async fn create(&self, create: &Create, now: i64) -> Result<Attributes> {
        let mut log = self.fresh_log().await?;
        let size = create.target.len() as u64;
        let parent = self.check_new_name(&log.view, create.parent, &create.name, size).await?;
        let is_directory = create.mode & S_IFMT == S_IFDIR;
        let inherits_group = parent.meta.mode & S_ISGID != 0;
        let inode = Inode::new(Metadata {
            mode: create.mode | if inherits_group && is_directory { S_ISGID } else { 0 },
            links: if is_directory { 2 } else { 1 },
            uid: create.uid,
            gid: if inherits_group { parent.meta.gid } else { create.gid },
            device: create.device,
            accessed: now,
            modified: now,
            changed: now,
            size,
            version: self.new_version(),
            target: if size == 0 { Bytes::new() } else { self.memory.copy(&create.target) },
            ..Metadata::default()
        });
        while log.view.find(self.next_inode.load(Relaxed)).await?.is_some() {
            self.next_inode.store(first_inode(), Relaxed);
        }
        let number = self.next_inode.fetch_add(1, Relaxed);
        if create.handle != 0 {
            let quota = self.quota(&log.view).await;
            self.handles.lock().check_room(create.handle, quota)?;
        }
        let at = EntryLocation::new(create.parent, &create.name);
        self.record(&mut log, Change::Create { number, inode: inode.clone(), at }, now).await?;
        if create.handle != 0 {
            self.handles.lock().open(create.handle, number, &inode, false);
        }
        Ok(inode.attributes(number))
    }

    pub(super) async fn link(&self, link: &Link, now: i64) -> Result<Attributes> {
        let mut log = self.fresh_log().await?;
        self.check_new_name(&log.view, link.parent, &link.name, 0).await?;
        let change =
            Change::Link { number: link.inode, at: EntryLocation::new(link.parent, &link.name) };
        self.record(&mut log, change, now).await?;
        Ok(log.view.changed_inode(link.inode).attributes(link.inode))
    }

    pub(super) async fn remove(&self, remove: &Remove, now: i64) -> Result<()> {
        let mut log = self.fresh_log().await?;
        let entry = existing_entry(&log.view, remove.parent, &remove.name).await?;
        let mismatch = if remove.is_directory { Errno::ENOTDIR } else { Errno::EISDIR };
        require(entry.is_directory() == remove.is_directory, mismatch)?;
        let (number, at) =
            (log.view.aliases.shown(entry.inode), EntryLocation::new(remove.parent, &remove.name));
        self.record(&mut log, Change::Remove { number, at }, now).await
    }

    pub(super) async fn rename(&self, rename: &Rename, now: i64) -> Result<()> {
        let mut log = self.fresh_log().await?;
        let entry = existing_entry(&log.view, rename.parent, &rename.name).await?;
        let (directory, _) = log.view.directory(rename.new_parent).await?;
        let is_taken = log.view.entry(directory, &rename.new_name).await?.is_some();
        require(!(rename.no_replace && is_taken), Errno::EEXIST)?;
        let from = EntryLocation::new(rename.parent, &rename.name);
        let to = EntryLocation::new(rename.new_parent, &rename.new_name);
        let number = log.view.aliases.shown(entry.inode);
        self.record(&mut log, Change::Rename { number, from, to }, now).await
    }

    pub(super) async fn set_attributes(&self, new: &SetAttributes, now: i64) -> Result<Attributes> {
        let mut log = self.fresh_log().await?;
        self.record(&mut log, Change::SetAttributes(*new), now).await?;
        Ok(log.view.changed_inode(new.inode).attributes(new.inode))
    }

    pub(super) async fn record(&self, log: &mut Log, change: Change, now: i64) -> Result<()> {
        if let Some(deleted) = log.append(change, now, &self.memory).await? {
            self.handles.lock().orphan(deleted);
        }
        Ok(())
    }

    /// Checks that a name is free, and that the volume has room for it and for `bytes` more. It
    /// returns the directory.
    async fn check_new_name(
        &self,
        view: &View,
        parent: u64,
        name: &[u8],
        bytes: u64,
    ) -> Result<Inode> {
        let (number, directory) = view.directory(parent).await?;
        require(view.entry(number, name).await?.is_none(), Errno::EEXIST)?;
        require(view.rows.total_entries < limits::ENTRIES, Errno::ENOSPC)?;
        let quota = self.quota(view).await;
        let growth = self.handles.lock().growth() + limits::ENTRY_BYTES + bytes;
        require(quota.admits(growth), Errno::EDQUOT)?;
        Ok(directory)
    }
}

async fn existing_entry(view: &View, parent: u64, name: &[u8]) -> Result<Entry> {
    let (directory, _) = view.directory(parent).await?;
    Ok(view.entry(directory, name).await?.ok_or(Errno::ENOENT)?)
}
