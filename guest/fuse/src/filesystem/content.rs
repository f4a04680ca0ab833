//! Reads, writes and publishes open files.

use bytes::Bytes;
use coppice_proto::volumes::{
    Attributes, Publish, Read, Truncate, Write, request::Operation as Call,
};

use super::Filesystem;
use crate::{Result, kernel::NodeId, link::ChangeGuard, nodes::OpenFile, now};

impl Filesystem {
    pub(super) async fn read(&self, node: NodeId, offset: u64, length: u32) -> Result<Bytes> {
        let file = self.nodes.lock().file(node)?.reference();
        self.link.call(Call::Read(Read { file, offset, length })).await
    }

    pub(super) async fn write(&self, node: NodeId, offset: u64, data: Bytes) -> Result<()> {
        let mut guard = self.link.lock_changes().await;
        let (file, size) = self.with_file(node, |file| (file.reference(), file.attributes.size))?;
        let size = size.max(offset + data.len() as u64);
        let version = guard.change(Call::Write(Write { file, offset, data })).await?;
        self.nodes.lock().mark_written(node, version, size, now())
    }

    /// It only extends the file, since a volume reserves no space.
    pub(super) async fn allocate(&self, node: NodeId, size: u64) -> Result<()> {
        let mut guard = self.link.lock_changes().await;
        if size > self.with_file(node, |file| file.attributes.size)? {
            self.resize(&mut guard, node, size).await?;
        }
        Ok(())
    }

    /// Sets the size of a file that need not be open. If a writer has it open, as after `O_TRUNC`,
    /// other sandboxes keep seeing the old content until that writer is done.
    pub(super) async fn truncate(&self, node: NodeId, size: u64) -> Result<Attributes> {
        if !self.nodes.lock().join(node, false) {
            self.open_node(node, None, false).await?;
        }
        let truncate = async {
            let mut guard = self.link.lock_changes().await;
            self.resize(&mut guard, node, size).await?;
            if self.with_file(node, |file| file.writers == 0)? {
                self.publish(&mut guard, node).await?;
            }
            self.with_file(node, |file| file.attributes)
        };
        let truncated = truncate.await;
        self.close(node, false).await;
        truncated
    }

    /// The kernel ignores what a release returns, so this is the last chance to fail a `close`.
    /// Publishing is likely to fail only for a file from before a restore or a lost session.
    ///
    /// A slow upload must end before its program does. An empty file is left to the release, since a
    /// shell closes the file that it redirects to before anything is written.
    pub(super) async fn flush(&self, node: NodeId) -> Result<()> {
        if self.has_inherited_writes(node)? {
            self.sync(node).await?;
        } else if self.link.publishes_slowly()
            && self.with_file(node, |file| file.attributes.size > 0)?
        {
            self.publish_if_dirty(node).await?;
        }
        Ok(())
    }

    /// Commits a file or a directory, and with it all that has been closed on the mount.
    pub(super) async fn sync(&self, node: NodeId) -> Result<()> {
        let mut guard = self.link.lock_changes().await;
        // Publishing an inherited file also checks that what it published earlier was not lost.
        let is_due = |file: &OpenFile| file.is_dirty || file.writers > 0 && self.is_inherited(file);
        if self.with_file(node, is_due) == Ok(true) {
            self.publish(&mut guard, node).await?;
        }
        drop(guard);
        self.link.sync().await
    }

    pub(super) async fn publish_if_dirty(&self, node: NodeId) -> Result<()> {
        let mut guard = self.link.lock_changes().await;
        if self.with_file(node, |file| file.is_dirty) == Ok(true) {
            self.publish(&mut guard, node).await?;
        }
        Ok(())
    }

    async fn publish(&self, guard: &mut ChangeGuard<'_>, node: NodeId) -> Result<()> {
        let publish = self.with_file(node, |file| {
            let Attributes { modified, changed, .. } = file.attributes;
            Publish { file: file.reference(), modified, changed }
        })?;
        guard.change::<()>(Call::Publish(publish)).await?;
        self.nodes.lock().mark_published(node)
    }

    async fn resize(&self, guard: &mut ChangeGuard<'_>, node: NodeId, size: u64) -> Result<()> {
        let file = self.with_file(node, OpenFile::reference)?;
        let version = guard.change(Call::Truncate(Truncate { file, size })).await?;
        self.nodes.lock().mark_written(node, version, size, now())
    }

    pub(super) fn has_inherited_writes(&self, node: NodeId) -> Result<bool> {
        self.with_file(node, |file| file.is_dirty && self.is_inherited(file))
    }

    fn is_inherited(&self, file: &OpenFile) -> bool {
        file.generation != self.link.generation()
    }

    fn with_file<T>(&self, node: NodeId, read: impl FnOnce(&OpenFile) -> T) -> Result<T> {
        Ok(read(self.nodes.lock().file(node)?))
    }
}
