//! The operations on open files.
//!
//! A handle's content is the first `kept` bytes of the object that it opened, and then its draft. A
//! write below `kept` first copies the object's bytes from there on into the draft. So an append
//! copies nothing, and a handle needs no list of what it has written.

use std::{ops::Range, sync::Arc};

use bytes::{Bytes, BytesMut};
use coppice_proto::volumes::{
    Attributes, DATA_BYTES, Open, OpenFile, Publish, Read, Truncate, Write,
};
use futures::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tokio::sync::{OwnedRwLockWriteGuard, RwLock};

use super::s3::{Object, WritePrecondition};
use super::{Mount, Result};
use crate::validate::require;
use crate::{Errno, limits, to_usize};

/// A longer file is uploaded in parts of this size. S3 takes at most 10,000.
const PART_BYTES: u64 = 8 << 20;
const PARTS_AT_ONCE: usize = 4;

/// Snapshots store this.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Handle {
    #[prost(fixed64, tag = "1")]
    pub inode: u64,
    #[prost(fixed64, tag = "2")]
    version: u64,
    /// The object that it opened, or last published.
    #[prost(message, required, tag = "3")]
    pub base: Object,
    #[prost(uint64, tag = "4")]
    kept: u64,
    #[prost(uint64, tag = "5")]
    size: u64,
    /// Its file in the staging area, which holds the bytes from `kept` on at their own offsets. It has
    /// one while it has unpublished writes.
    #[prost(message, optional, tag = "6")]
    draft: Option<OpenFile>,
    /// It is from before a restore, so it may replace only `base`.
    #[prost(bool, tag = "7")]
    pub is_inherited: bool,
    #[prost(fixed64, tag = "8")]
    base_version: u64,
}

/// An upload in parts, with the ETags of those that are done. A snapshot may abort its `Publish`, and
/// the repeat carries on from here.
#[derive(Clone)]
pub(super) struct PartialUpload {
    key: String,
    version: u64,
    id: String,
    etags: Vec<String>,
}

/// A handle's inode, and the handle. Reads share the lock, and a change has it alone.
pub(super) type SharedHandle = (u64, Arc<RwLock<Handle>>);

impl Mount {
    pub(super) async fn open(&self, open: &Open) -> Result<Attributes> {
        self.close(open.handle).await?;
        require(!self.nodes.lock().get(open.inode)?.is_directory(), Errno::EISDIR)?;
        let (_at, attributes) = self.find_inode(open.inode).await?;
        self.add_handle(open.handle, open.inode, false)?;
        Ok(attributes)
    }

    pub(super) async fn close(&self, id: u64) -> Result<()> {
        let Some((_, shared)) = self.handles.lock().get(&id).cloned() else { return Ok(()) };
        let mut handle = shared.write().await;
        self.drop_draft(&mut handle).await?;
        let mut handles = self.handles.lock();
        if handles.get(&id).is_some_and(|(_, current)| Arc::ptr_eq(current, &shared)) {
            handles.remove(&id);
            self.nodes.lock().release(handle.inode);
            self.blocks.forget(handle.inode);
        }
        Ok(())
    }

    pub(super) async fn read(&self, read: &Read) -> Result<Bytes> {
        let handle = self.handle(read.file).await?.read_owned().await;
        let end = read.offset.saturating_add(read.length.into());
        self.read_range(&handle, read.offset..end).await
    }

    pub(super) async fn write(&self, write: &Write) -> Result<u64> {
        let mut handle = self.handle_to_change(write.file).await?;
        if write.data.is_empty() {
            return Ok(handle.version);
        }
        self.copy_into_draft(&mut handle, write.offset).await?;
        self.staging
            .client
            .write(self.draft(&mut handle).await?, write.offset, write.data.clone())
            .await?;
        handle.size = handle.size.max(write.offset + write.data.len() as u64);
        handle.version = rand::random();
        Ok(handle.version)
    }

    pub(super) async fn truncate(&self, truncate: &Truncate) -> Result<u64> {
        let mut handle = self.handle_to_change(truncate.file).await?;
        self.staging.client.truncate(self.draft(&mut handle).await?, truncate.size).await?;
        (handle.size, handle.kept) = (truncate.size, handle.kept.min(truncate.size));
        handle.version = rand::random();
        Ok(handle.version)
    }

    /// The object is replaced whole or not at all, and is in the bucket when this returns.
    pub(super) async fn publish(&self, publish: &Publish) -> Result<()> {
        let mut handle = self.handle_to_change(publish.file).await?;
        if handle.version == handle.base_version {
            return Ok(());
        }
        require(handle.size <= limits::BUCKET_DRAFT_BYTES, Errno::EFBIG)?;
        // A file that has lost its name keeps its writes to itself.
        let Ok(at) = self.lock_inode(handle.inode).await else { return Ok(()) };
        let mut condition = WritePrecondition::None;
        if handle.is_inherited {
            // Some stores ignore a write's condition, so it is checked beforehand too.
            let current = self.s3.head(&at.key).await?;
            require(current.is_some_and(|it| it.etag == handle.base.etag), Errno::ESTALE)?;
            condition = WritePrecondition::Etag(&handle.base.etag);
        }
        let etag = self.upload(&handle, &at.key, condition).await?;
        let object = Object { etag, size: handle.size, modified: publish.modified };
        if let Ok(node) = self.nodes.lock().get(handle.inode) {
            (node.object, node.version) = (Some(object.clone()), handle.version);
        }
        (handle.base, handle.base_version, handle.kept) = (object, handle.version, handle.size);
        self.drop_draft(&mut handle).await
    }

    pub(super) fn check_room_for_handle(&self) -> Result<()> {
        require(self.handles.lock().len() < limits::OPEN_FILES, Errno::ENFILE)
    }

    /// Opens a file as its node has it. The caller has locked its name.
    pub(super) fn add_handle(&self, id: u64, inode: u64, is_inherited: bool) -> Result<()> {
        self.check_room_for_handle()?;
        let (mut handles, mut nodes) = (self.handles.lock(), self.nodes.lock());
        let node = nodes.get(inode)?;
        let (version, base) = (node.version, node.object.clone().ok_or(Errno::EISDIR)?);
        let (kept, size, base_version) = (base.size, base.size, version);
        let handle =
            Handle { inode, version, base, kept, size, draft: None, is_inherited, base_version };
        // Only a guest that gives two files one handle finds it taken.
        require(!handles.contains_key(&id), Errno::EINVAL)?;
        handles.insert(id, (inode, Arc::new(handle.into())));
        nodes.hold(inode);
        Ok(())
    }

    pub(super) async fn lock_handles_of(&self, inode: u64) -> Vec<OwnedRwLockWriteGuard<Handle>> {
        let own = |(of, handle): &SharedHandle| (*of == inode).then(|| handle.clone());
        let handles = Vec::from_iter(self.handles.lock().values().filter_map(own));
        stream::iter(handles).then(RwLock::write_owned).collect().await
    }

    /// A handle that was lost is rebuilt if its file is unchanged.
    async fn handle(&self, file: Option<OpenFile>) -> Result<Arc<RwLock<Handle>>> {
        let file = file.ok_or(Errno::EINVAL)?;
        let known = || self.handles.lock().get(&file.handle).cloned();
        if known().is_none() {
            let (_at, attributes) = self.find_inode(file.inode).await?;
            require(attributes.version == file.version, Errno::ESTALE)?;
            if known().is_none() {
                self.add_handle(file.handle, file.inode, true)?;
            }
        }
        known().filter(|(inode, _)| *inode == file.inode).map(|(_, it)| it).ok_or(Errno::ESTALE)
    }

    async fn handle_to_change(
        &self,
        file: Option<OpenFile>,
    ) -> Result<OwnedRwLockWriteGuard<Handle>> {
        let handle = self.handle(file).await?.write_owned().await;
        // A closed handle must get no draft, since nothing would drop that.
        let is_open = |file: &OpenFile| {
            let (handles, shared) = (self.handles.lock(), OwnedRwLockWriteGuard::rwlock(&handle));
            handles.get(&file.handle).is_some_and(|(_, current)| Arc::ptr_eq(current, shared))
        };
        require(
            file.is_some_and(|it| it.version == handle.version && is_open(&it)),
            Errno::ESTALE,
        )?;
        Ok(handle)
    }

    /// Makes the handle's draft, if it has none.
    async fn draft<'a>(&self, handle: &'a mut Handle) -> Result<&'a mut OpenFile> {
        let draft = match handle.draft {
            Some(draft) => draft,
            None => self.staging.new_draft().await?,
        };
        Ok(handle.draft.insert(draft))
    }

    /// Lowers `kept` to `offset`. It works backwards, so the content is the same after every step.
    async fn copy_into_draft(&self, handle: &mut Handle, offset: u64) -> Result<()> {
        while handle.kept > offset {
            let start = offset.max(handle.kept.saturating_sub(PART_BYTES));
            let data = self.read_range(handle, start..handle.kept).await?;
            self.staging.client.write(self.draft(handle).await?, start, data).await?;
            handle.kept = start;
        }
        Ok(())
    }

    async fn drop_draft(&self, handle: &mut Handle) -> Result<()> {
        if let Some(draft) = handle.draft {
            self.staging.client.close(draft).await?;
            handle.draft = None;
        }
        Ok(())
    }

    /// The bytes of `range`, or fewer if the file ends first.
    async fn read_range(&self, handle: &Handle, range: Range<u64>) -> Result<Bytes> {
        let (mut at, end) = (range.start, range.end.min(handle.size));
        let mut data = BytesMut::with_capacity(to_usize(end.saturating_sub(at)));
        while at < end {
            let piece = if at < handle.kept {
                let key = self.nodes.lock().key(handle.inode)?;
                self.blocks.read(handle.inode, &key, &handle.base, at..end.min(handle.kept)).await?
            } else {
                let len = u32::try_from(to_usize(end - at).min(DATA_BYTES)).unwrap_or(u32::MAX);
                self.staging.client.read(&handle.draft.ok_or(Errno::ESTALE)?, at, len).await?
            };
            require(!piece.is_empty(), Errno::EIO)?;
            at += piece.len() as u64;
            data.extend_from_slice(&piece);
        }
        Ok(data.freeze())
    }

    async fn upload(
        &self,
        handle: &Handle,
        key: &str,
        condition: WritePrecondition<'_>,
    ) -> Result<String> {
        if handle.size <= PART_BYTES {
            let _charge = self.memory.charge(handle.size);
            return self
                .s3
                .put(key, self.read_range(handle, 0..handle.size).await?, condition)
                .await;
        }
        let earlier = self.partial_upload.lock().clone();
        let upload = match earlier.filter(|it| it.key == key && it.version == handle.version) {
            Some(upload) => upload,
            None => {
                let id = self.s3.begin_upload(key).await?;
                PartialUpload { key: key.into(), version: handle.version, id, etags: Vec::new() }
            }
        };
        let (id, done) = (upload.id.clone(), upload.etags.len() as u64);
        *self.partial_upload.lock() = Some(upload);
        let at_once = if self.memory.pool_has_room() { PARTS_AT_ONCE } else { 1 };
        let parts =
            (done..handle.size.div_ceil(PART_BYTES)).map(|it| self.put_part(handle, key, &id, it));
        let record = |etag| {
            if let Some(upload) = &mut *self.partial_upload.lock() {
                upload.etags.push(etag);
            }
        };
        let sent = stream::iter(parts).buffered(at_once).map_ok(record).try_collect::<()>().await;
        let etags = self.partial_upload.lock().take().map(|it| it.etags).unwrap_or_default();
        let outcome = match sent {
            Ok(()) => self.s3.finish_upload(key, &id, &etags, condition).await,
            Err(errno) => Err(errno),
        };
        if outcome.is_err() {
            // The failure to report is the first one.
            _ = self.s3.abort_upload(key, &id).await;
        }
        outcome
    }

    async fn put_part(
        &self,
        handle: &Handle,
        key: &str,
        upload: &str,
        index: u64,
    ) -> Result<String> {
        let _charge = self.memory.charge(PART_BYTES);
        let data = self.read_range(handle, index * PART_BYTES..(index + 1) * PART_BYTES).await?;
        self.s3.put_part(key, upload, index + 1, data).await
    }
}
