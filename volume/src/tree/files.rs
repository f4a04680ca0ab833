//! The operations on open files.

use bytes::Bytes;
use coppice_proto::volumes::{Attributes, Open, OpenFile, Publish, Read, Truncate, Write};

use super::Mount;
use super::change::{Change, NewContent};
use super::error::Result;
use super::handles::Edit;
use super::view::View;
use crate::Errno;
use crate::validate::require;

impl Mount {
    pub(super) async fn open(&self, open: &Open) -> Result<Attributes> {
        // The view stays locked until the handle has the content, so one of the two pins it.
        let view = self.fresh_view().await?;
        let inode = view.inode(open.inode).await?;
        require(inode.is_file(), if inode.is_directory() { Errno::EISDIR } else { Errno::EINVAL })?;
        let quota = self.quota(&view).await;
        let mut handles = self.handles.lock();
        handles.check_room(open.handle, quota)?;
        handles.open(open.handle, open.inode, &inode, false);
        Ok(inode.attributes(open.inode))
    }

    pub(super) async fn read(&self, read: &Read) -> Result<Bytes> {
        let file = self.known_file(read.file).await?;
        let range = read.offset..read.offset.saturating_add(read.length.into());
        let patch = self.handles.lock().update(&file, |handle| {
            self.prefetcher.read_ahead(&mut handle.reads, &handle.draft, range.clone());
            handle.draft.flatten(range.clone())
        })?;
        if let Some(blob) = &patch.base
            && blob.is_blob()
            && !self.tables.is_cached(blob)
            && let Ok(log) = self.log.try_read()
        {
            self.prefetcher.read_neighbours(log.view.table.clone(), file.inode, blob.clone());
        }
        Ok(patch.read(&self.tables, range).await?)
    }

    pub(super) async fn write(&self, write: &Write) -> Result<u64> {
        self.edit(write.file, Edit::Write(write.offset, self.memory.copy(&write.data))).await
    }

    pub(super) async fn truncate(&self, truncate: &Truncate) -> Result<u64> {
        self.edit(truncate.file, Edit::Truncate(truncate.size)).await
    }

    pub(super) async fn publish(&self, publish: &Publish) -> Result<()> {
        let file = self.known_file(publish.file).await?;
        let mut log = self.fresh_log().await?;
        let state = self.handles.lock().update(&file, |handle| handle.state)?;
        require(state.version == file.version, Errno::ESTALE)?;
        let current = log.view.find(file.inode).await?;
        let Some(current) = current.filter(|_| state.version != state.base_version) else {
            return Ok(());
        };
        let quota = self.quota(&log.view).await;
        self.handles.lock().check_publish(&state, current.meta.size, quota)?;
        let change = Change::SetContent(NewContent {
            number: file.inode,
            content: self.handles.lock().update(&file, |handle| handle.draft.seal(&self.memory))?,
            version: state.version,
            modified: publish.modified,
            replaces: state.is_inherited.then_some(state.base_version),
        });
        self.record(&mut log, change, publish.changed).await?;
        self.handles.lock().set_published(&file);
        Ok(())
    }

    /// Changes a handle's draft, and returns its new version.
    async fn edit(&self, file: Option<OpenFile>, edit: Edit) -> Result<u64> {
        let file = self.known_file(file).await?;
        let state = self.handles.lock().update(&file, |handle| handle.state)?;
        require(state.version == file.version, Errno::ESTALE)?;
        if state.is_inherited {
            // `Publish` enforces this. Checking here too tells the program while it can still react.
            let current = self.fresh_view().await?.find(file.inode).await?;
            require(current.is_none_or(|it| it.meta.version == state.base_version), Errno::ESTALE)?;
        }
        let quota = self.quota(&self.log.read().await.view).await;
        let version = self.new_version();
        self.handles.lock().edit(&file, edit, version, quota, &self.memory)?;
        Ok(version)
    }

    /// Makes sure that the handle exists. One that was lost is rebuilt if its file is unchanged.
    async fn known_file(&self, file: Option<OpenFile>) -> Result<OpenFile> {
        let file = file.ok_or(Errno::EINVAL)?;
        if !self.handles.lock().contains(file.handle) {
            self.rebuild(&*self.fresh_view().await?, &file).await?;
        }
        Ok(file)
    }

    async fn rebuild(&self, view: &View, file: &OpenFile) -> Result<()> {
        let inode = view.inode(file.inode).await?;
        require(inode.is_file() && inode.meta.version == file.version, Errno::ESTALE)?;
        let quota = self.quota(view).await;
        let mut handles = self.handles.lock();
        // Another request may have rebuilt it meanwhile, and written to it.
        if !handles.contains(file.handle) {
            handles.check_room(file.handle, quota)?;
            handles.open(file.handle, file.inode, &inode, true);
        }
        Ok(())
    }
}
