//! The operations on names and attributes.
//!
//! An object is a file, and a key's slashes make directories. An empty directory is an empty object
//! whose key ends in a slash, as in other S3 tools. A name that is both is shown as a file, unless
//! the file is empty.

use std::{collections::HashSet, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::volumes::{
    Attributes, Create, DirectoryEntry, LISTING_ENTRIES, Listing, Lookup, NAME_BYTES, ROOT_INODE,
    ReadDirectory, Remove, Rename, SetAttributes,
};
use nix::libc::{S_IFDIR, S_IFMT, S_IFREG};
use tokio::sync::OwnedMutexGuard;

use super::s3::{Object, WritePrecondition};
use super::{Mount, Result};
use crate::Errno;
use crate::validate::{PERMISSIONS, require};

/// How long a file's attributes are served without asking the bucket.
const ATTRIBUTES_TTL: Duration = Duration::from_secs(1);
/// A rename is a copy within the bucket, which must fit in the time for one request.
const MAX_RENAME_BYTES: u64 = 1 << 30;

/// A name whose object this mount is reading or changing. Only one call has a name at a time, so
/// that a late answer from the bucket never undoes, in the nodes, what a change has done since.
pub(super) struct LockedName {
    parent: u64,
    name: String,
    pub key: String,
    _guard: OwnedMutexGuard<()>,
}

impl Mount {
    pub(super) async fn lookup(&self, lookup: &Lookup) -> Result<Attributes> {
        let name = parse_name(&lookup.name).map_err(|_| Errno::ENOENT)?;
        self.find(&self.lock_name(lookup.parent, name).await?).await?.ok_or(Errno::ENOENT)
    }

    pub(super) async fn attributes(&self, inode: u64) -> Result<Attributes> {
        {
            let mut nodes = self.nodes.lock();
            let is_fresh =
                nodes.confirmed_at(inode).is_some_and(|at| at.elapsed() < ATTRIBUTES_TTL);
            let is_named = inode == ROOT_INODE || nodes.key(inode).is_ok();
            let node = nodes.get(inode)?;
            if is_named && (is_fresh || node.is_directory()) {
                return Ok(node.attributes(inode));
            }
        }
        Ok(self.find_inode(inode).await?.1)
    }

    /// A bucket cannot keep any of them, but refusing would break `tar` and `cp -p`.
    pub(super) async fn set_attributes(&self, new: &SetAttributes) -> Result<Attributes> {
        self.attributes(new.inode).await?;
        let mut nodes = self.nodes.lock();
        let node = nodes.get(new.inode)?;
        node.mode = node.mode & S_IFMT | new.mode.unwrap_or(node.mode) & PERMISSIONS;
        (node.uid, node.gid) = (new.uid.unwrap_or(node.uid), new.gid.unwrap_or(node.gid));
        Ok(node.attributes(new.inode))
    }

    /// Entries are in the order of their keys, in which a directory's name has a slash after it.
    pub(super) async fn read_directory(&self, read: &ReadDirectory) -> Result<Listing> {
        let (directory, mut after) = {
            let (mut nodes, mut after) = (self.nodes.lock(), String::from_utf8_lossy(&read.after));
            let last = nodes.child(read.inode, &after);
            if last.is_some_and(|last| nodes.get(last).is_ok_and(|node| node.is_directory())) {
                after += "/";
            }
            (nodes.directory_key(read.inode)?, after.into_owned())
        };
        loop {
            let page = self.s3.list(&directory, &past(&after), LISTING_ENTRIES).await?;
            let names = Vec::from_iter(page.names.into_iter().filter(|name| *name > after));
            let is_last = page.is_last && names.len() <= LISTING_ENTRIES;
            let entries = self.entries(read.inode, &names)?;
            if is_last || !entries.is_empty() {
                return Ok(Listing { entries, is_last });
            }
            // No key of that page can be a file's name.
            after = names.last().cloned().ok_or_else(|| self.s3.malformed())?;
        }
    }

    fn entries(&self, parent: u64, keys: &[String]) -> Result<Vec<DirectoryEntry>> {
        let (mut nodes, mut seen) = (self.nodes.lock(), HashSet::new());
        let kinds = keys
            .iter()
            .map(|key| key.strip_suffix('/').map_or((&**key, S_IFREG), |it| (it, S_IFDIR)));
        let valid =
            kinds.filter(|(name, _)| parse_name(name.as_bytes()).is_ok() && seen.insert(*name));
        let valid = Vec::from_iter(valid.take(LISTING_ENTRIES));
        // The next page starts from this name, and must know that it is a directory's.
        if let Some((name, S_IFDIR)) = valid.last()
            && nodes.child(parent, name).is_none()
        {
            nodes.confirm(parent, name, None)?;
        }
        let entry = |(name, mode): (&str, u32)| DirectoryEntry {
            name: name.to_owned().into(),
            inode: nodes.number_for(parent, name),
            mode,
        };
        Ok(valid.into_iter().map(entry).collect())
    }

    pub(super) async fn create(&self, create: &Create, now: i64) -> Result<Attributes> {
        let kind = create.mode & S_IFMT;
        require(matches!(kind, S_IFREG | S_IFDIR), Errno::EOPNOTSUPP)?;
        if create.handle != 0 {
            self.check_room_for_handle()?;
        }
        let at = self.lock_name(create.parent, parse_name(&create.name)?).await?;
        require(self.find(&at).await?.is_none(), Errno::EEXIST)?;
        let object = if kind == S_IFDIR {
            self.s3.put_marker(&format!("{}/", at.key)).await?;
            None
        } else {
            Some(self.create_object(&at.key, now).await?)
        };
        let attributes = {
            let mut nodes = self.nodes.lock();
            let inode = nodes.confirm(at.parent, &at.name, object)?.inode;
            let node = nodes.get(inode)?;
            (node.mode, node.uid, node.gid) = (create.mode, create.uid, create.gid);
            node.attributes(inode)
        };
        if create.handle != 0 {
            self.add_handle(create.handle, attributes.inode, false)?;
        }
        Ok(attributes)
    }

    async fn create_object(&self, key: &str, now: i64) -> Result<Object> {
        match self.s3.put(key, Bytes::new(), WritePrecondition::Absent).await {
            Ok(etag) => Ok(Object { etag, size: 0, modified: now }),
            // An empty object may be from an attempt of ours whose answer was lost.
            Err(Errno::ESTALE) => {
                self.s3.head(key).await?.filter(|it| it.size == 0).ok_or(Errno::EEXIST)
            }
            Err(errno) => Err(errno),
        }
    }

    pub(super) async fn remove(&self, remove: &Remove) -> Result<()> {
        let at = self.lock_name(remove.parent, parse_name(&remove.name)?).await?;
        let is_directory = is_directory(&self.find(&at).await?.ok_or(Errno::ENOENT)?);
        let mismatch = if is_directory { Errno::EISDIR } else { Errno::ENOTDIR };
        require(is_directory == remove.is_directory, mismatch)?;
        let key = if is_directory { format!("{}/", at.key) } else { at.key.clone() };
        if is_directory {
            let names = self.s3.list(&key, "", 2).await?.names;
            require(names.iter().all(String::is_empty), Errno::ENOTEMPTY)?;
        }
        self.delete(&at, &key).await?;
        self.nodes.lock().detach(at.parent, &at.name);
        Ok(())
    }

    /// What would take more than one copy gives `EXDEV`, upon which `mv` copies the files itself.
    pub(super) async fn rename(&self, rename: &Rename) -> Result<()> {
        let from = self.lock_name(rename.parent, parse_name(&rename.name)?).await?;
        let source = self.find(&from).await?.ok_or(Errno::ENOENT)?;
        if (rename.parent, &rename.name) == (rename.new_parent, &rename.new_name) {
            return require(!rename.no_replace, Errno::EEXIST);
        }
        let object = self.nodes.lock().get(source.inode)?.object.clone();
        let object = object.filter(|it| it.size <= MAX_RENAME_BYTES).ok_or(Errno::EXDEV)?;
        let to = self.lock_name(rename.new_parent, parse_name(&rename.new_name)?).await?;
        if let Some(target) = self.find(&to).await? {
            require(!rename.no_replace, Errno::EEXIST)?;
            require(!is_directory(&target), Errno::EISDIR)?;
        }
        // A read in between would find the object under neither key.
        let mut handles = self.lock_handles_of(source.inode).await;
        let etag = self.s3.copy(&from.key, &object.etag, &to.key).await?;
        self.delete(&from, &from.key).await?;
        for handle in handles.iter_mut().filter(|handle| handle.base.etag == object.etag) {
            handle.base.etag.clone_from(&etag);
        }
        let mut nodes = self.nodes.lock();
        nodes.detach(from.parent, &from.name);
        nodes.attach(source.inode, to.parent, &to.name);
        if let Ok(node) = nodes.get(source.inode) {
            node.object = Some(Object { etag, ..object });
        }
        Ok(())
    }

    /// Deletes an object. If it is the last in its directory, a marker first takes its place, or the
    /// directory would go with it.
    async fn delete(&self, at: &LockedName, key: &str) -> Result<()> {
        let directory = &at.key[..at.key.len() - at.name.len()];
        if !directory.is_empty() && self.s3.list(directory, "", 2).await?.names.len() < 2 {
            self.s3.put_marker(directory).await?;
        }
        self.s3.delete(key).await
    }

    /// Asks the bucket about a node, which must still have its name.
    pub(super) async fn find_inode(&self, inode: u64) -> Result<(LockedName, Attributes)> {
        let at = self.lock_inode(inode).await?;
        let found = self.find(&at).await?.filter(|found| found.inode == inode);
        Ok((at, found.ok_or(Errno::ESTALE)?))
    }

    /// Asks the bucket what a name is, and brings the nodes up to date.
    async fn find(&self, at: &LockedName) -> Result<Option<Attributes>> {
        let object = self.s3.head(&at.key).await?;
        let is_directory = object.as_ref().is_none_or(|object| object.size == 0)
            && !self.s3.list(&format!("{}/", at.key), "", 1).await?.names.is_empty();
        let mut nodes = self.nodes.lock();
        if object.is_none() && !is_directory {
            nodes.detach(at.parent, &at.name);
            return Ok(None);
        }
        nodes.confirm(at.parent, &at.name, object.filter(|_| !is_directory)).map(Some)
    }

    pub(super) async fn lock_inode(&self, inode: u64) -> Result<LockedName> {
        loop {
            let (parent, name) = self.nodes.lock().place(inode)?;
            let at = self.lock_name(parent, &name).await?;
            // It may have been renamed during the wait.
            if self.nodes.lock().child(parent, &name) == Some(inode) {
                return Ok(at);
            }
        }
    }

    /// Only a change holds two names, and there is one change at a time, so this cannot deadlock.
    async fn lock_name(&self, parent: u64, name: &str) -> Result<LockedName> {
        let key = self.nodes.lock().directory_key(parent)? + name;
        let lock = {
            let mut locks = self.name_locks.lock();
            locks.retain(|_, lock| Arc::strong_count(lock) > 1);
            locks.entry(key.clone()).or_default().clone()
        };
        Ok(LockedName { parent, name: name.into(), key, _guard: lock.lock_owned().await })
    }
}

/// A listing that starts after this leaves out all that is under `name`, if that is a directory's.
fn past(name: &str) -> String {
    if name.ends_with('/') { format!("{name}{}", char::MAX) } else { name.to_owned() }
}

fn is_directory(attributes: &Attributes) -> bool {
    attributes.mode & S_IFMT == S_IFDIR
}

/// Accepts the names that are valid both in a directory and in a key.
fn parse_name(name: &[u8]) -> Result<&str> {
    let is_valid = |name: &&str| {
        name.len() <= NAME_BYTES
            && !matches!(*name, "" | "." | "..")
            && !name.contains(|letter: char| letter == '/' || letter.is_ascii_control())
    };
    str::from_utf8(name).ok().filter(is_valid).ok_or(Errno::EINVAL)
}
