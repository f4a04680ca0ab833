//! Opens and closes regular files.
//!
//! The kernel opens a node that it looked up earlier, and the file may have changed or gone since.
//! The open then fails with ESTALE, upon which the kernel looks the path up again and retries, but
//! only once. So that the retry cannot lose the same race, its lookup already opens the file on the
//! host, and the open that follows uses that handle.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::volumes::{Close, Create, Open, request::Operation as Call};
use nix::errno::Errno;
use tokio::time::sleep;

use super::Filesystem;
use crate::{
    Result,
    kernel::{NodeId, Reply},
    nodes::{AttributeReply, OpenOutcome},
};

/// A retry may never reach the filesystem, as when the caller may not read the new file.
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a retry's lookup may find that its file is replaced before it is open.
const LOOKUP_ATTEMPTS: usize = 32;

/// An open that was refused with ESTALE.
pub struct Retry {
    id: u64,
    refused: NodeId,
    opened: Option<Handle>,
}

/// A handle on the host that no node uses yet.
#[derive(Clone, Copy)]
pub struct Handle {
    id: u64,
    file: AttributeReply,
}

impl Filesystem {
    pub(super) async fn open(
        self: &Arc<Self>,
        node: NodeId,
        thread: u32,
        writes: bool,
    ) -> Result<Reply> {
        let retry = self.retries.lock().remove(&thread);
        let was_refused = retry.as_ref().is_some_and(|retry| retry.refused == node);
        match self.open_node(node, retry.and_then(|retry| retry.opened), writes).await {
            // Only a path such as `/proc/self/fd/3` leads to an outdated open file twice.
            Err(Errno::ESTALE) if was_refused && self.nodes.lock().join(node, writes) => {}
            Err(Errno::ESTALE) => {
                // A file that is mounted by itself is not looked up, but this refreshes its size.
                self.device.invalidate_attributes(node);
                return Err(self.expect_retry(thread, node));
            }
            opened => opened?,
        }
        Ok(Reply::Opened { writes, keeps_cache: self.nodes.lock().file(node)?.is_cache_valid })
    }

    /// Opens a node, unless it is outdated. It uses the handle, if that has the node's file.
    pub(super) async fn open_node(
        &self,
        node: NodeId,
        mut opened: Option<Handle>,
        writes: bool,
    ) -> Result<()> {
        let inode = self.inode(node)?;
        if let Some(other) = opened.take_if(|handle| handle.file.attributes.inode != inode) {
            self.close_handle(other.id).await;
        }
        loop {
            let handle = match opened.take() {
                Some(handle) => handle,
                None => self.open_handle(inode).await?,
            };
            let generation = self.link.generation();
            let opening = self.nodes.lock().open(node, handle.id, &handle.file, generation, writes);
            if opening != OpenOutcome::Adopted {
                self.close_handle(handle.id).await;
            }
            match opening {
                OpenOutcome::Adopted => return Ok(()),
                OpenOutcome::Joined => return self.leave_if_lost(node, writes).await,
                OpenOutcome::Stale => return Err(Errno::ESTALE),
                OpenOutcome::Overtaken => {}
            }
        }
    }

    /// If the host has lost an open file's writes, only its earlier openers must fail. A new one
    /// leaves it again, and gets the volume's version on another node.
    async fn leave_if_lost(&self, node: NodeId, writes: bool) -> Result<()> {
        if self.has_inherited_writes(node)? && self.read(node, 0, 0).await == Err(Errno::ESTALE) {
            self.nodes.lock().retire(node);
            self.leave(node, writes).await;
            return Err(Errno::ESTALE);
        }
        Ok(())
    }

    pub(super) async fn create_and_open(
        &self,
        parent: NodeId,
        create: Create,
        writes: bool,
    ) -> Result<Reply> {
        let (parent, handle) = (self.inode(parent)?, self.link.new_id());
        let create = Call::Create(Create { parent, handle, ..create });
        let described = self.describe(self.link.change(create)).await?;
        let mut nodes = self.nodes.lock();
        let entry = nodes.enter(parent, &described);
        nodes.open(entry.node, handle, &described, self.link.generation(), writes);
        Ok(Reply::Created { entry, writes })
    }

    /// Notes that the thread will look its path up again, and returns the error that makes it.
    pub(super) fn expect_retry(self: &Arc<Self>, thread: u32, refused: NodeId) -> Errno {
        let (id, filesystem) = (self.link.new_id(), Arc::downgrade(self));
        let earlier = self.retries.lock().insert(thread, Retry { id, refused, opened: None });
        tokio::spawn(async move {
            sleep(RETRY_TIMEOUT).await;
            let Some(filesystem) = filesystem.upgrade() else { return };
            filesystem.abandon(earlier).await;
            let expired = {
                let mut retries = filesystem.retries.lock();
                let is_pending = retries.get(&thread).is_some_and(|retry| retry.id == id);
                if is_pending { retries.remove(&thread) } else { None }
            };
            filesystem.abandon(expired).await;
        });
        Errno::ESTALE
    }

    /// Looks up a name for a thread that retries an open. A regular file ends the path, so it is
    /// the one to open.
    pub(super) async fn find_for_retry(
        &self,
        parent: u64,
        name: &Bytes,
        thread: u32,
    ) -> Result<AttributeReply> {
        let opened = self.find_and_open(parent, name).await;
        let unused = {
            let mut retries = self.retries.lock();
            match (&opened, retries.get_mut(&thread)) {
                (Ok((_, Some(handle))), Some(retry)) => retry.opened.replace(*handle),
                (Ok((_, handle)), _) => *handle,
                (Err(_), _) => retries.remove(&thread).and_then(|retry| retry.opened),
            }
        };
        if let Some(unused) = unused {
            self.close_handle(unused.id).await;
        }
        opened.map(|(described, _)| described)
    }

    async fn find_and_open(
        &self,
        parent: u64,
        name: &Bytes,
    ) -> Result<(AttributeReply, Option<Handle>)> {
        for _ in 0..LOOKUP_ATTEMPTS {
            let found = self.find(parent, name).await?;
            if found.attributes.mode & libc::S_IFMT != libc::S_IFREG {
                return Ok((found, None));
            }
            match self.open_handle(found.attributes.inode).await {
                Err(Errno::ESTALE) => {}
                opened => return opened.map(|handle| (handle.file, Some(handle))),
            }
        }
        Err(Errno::ESTALE)
    }

    async fn abandon(&self, retry: Option<Retry>) {
        if let Some(handle) = retry.and_then(|retry| retry.opened) {
            self.close_handle(handle.id).await;
        }
    }

    pub(super) async fn release(&self, node: NodeId, writes: bool) -> Result<()> {
        // By now the kernel has dropped any pages that this opener was told not to keep.
        self.nodes.lock().file(node)?.is_cache_valid = true;
        self.close(node, writes).await;
        Ok(())
    }

    /// Ends one opener's use of a node. If that was a writer, it publishes the file.
    pub(super) async fn close(&self, node: NodeId, writes: bool) {
        if writes && let Err(errno) = self.publish_if_dirty(node).await {
            self.link.defer_failure(errno);
        }
        self.leave(node, writes).await;
    }

    async fn leave(&self, node: NodeId, writes: bool) {
        let handle = self.nodes.lock().close(node, writes);
        if let Some(handle) = handle {
            self.close_handle(handle).await;
        }
    }

    async fn open_handle(&self, inode: u64) -> Result<Handle> {
        let id = self.link.new_id();
        let file = self.describe(self.link.call(Call::Open(Open { inode, handle: id }))).await?;
        Ok(Handle { id, file })
    }

    async fn close_handle(&self, handle: u64) {
        // This fails only if the volume is being unmounted.
        _ = self.link.call::<()>(Call::Close(Close { handle })).await;
    }
}
