//! Carries out the kernel's requests. Names and attributes are handled here, opening in `open`, and
//! the content of open files in `content`.

mod content;
mod open;

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use coppice_proto::volumes::{
    Attributes, Create, GetAttributes, GetUsage, Link as HardLink, Lookup, ReadLink, Remove,
    Rename, SetAttributes, request::Operation as Call,
};
use nix::errno::Errno;
use parking_lot::Mutex;

use self::open::Retry;
use crate::{
    Result,
    directory::OpenDirectory,
    kernel::{Device, Entry, NodeId, Operation, Reply},
    link::Link,
    nodes::{AttributeReply, Nodes},
    now,
};

pub struct Filesystem {
    pub device: Device,
    pub link: Arc<Link>,
    nodes: Mutex<Nodes>,
    directories: Mutex<HashMap<u64, Arc<tokio::sync::Mutex<OpenDirectory>>>>,
    /// By thread, the opens that the kernel is about to try again.
    retries: Mutex<HashMap<u32, Retry>>,
}

impl Filesystem {
    pub fn new(device: Device, link: Arc<Link>) -> Self {
        let (directories, retries) = Default::default();
        Self { device, link, nodes: Nodes::new().into(), directories, retries }
    }

    pub fn forget(&self, lookups: &[(NodeId, u64)]) {
        let mut nodes = self.nodes.lock();
        lookups.iter().for_each(|&(node, count)| nodes.forget(node, count));
    }

    pub async fn answer(
        self: &Arc<Self>,
        node: NodeId,
        thread: u32,
        operation: Operation,
    ) -> Result<Reply> {
        let done = |()| Reply::Done;
        match operation {
            Operation::Init { features } => Ok(Reply::Init { offered_features: features }),
            Operation::GetUsage => {
                self.link.call(Call::GetUsage(GetUsage {})).await.map(Reply::Usage)
            }
            Operation::Lookup { name } => self.lookup(node, name, thread).await.map(Reply::Entry),
            Operation::GetAttributes => self.get_attributes(node).await.map(Reply::Attributes),
            Operation::SetAttributes { size, others } => {
                self.set_attributes(node, size, others).await.map(Reply::Attributes)
            }
            Operation::ReadLink => {
                let inode = self.inode(node)?;
                self.link.call(Call::ReadLink(ReadLink { inode })).await.map(Reply::Data)
            }
            Operation::Create(create) => {
                let parent = self.inode(node)?;
                self.add_name(parent, Call::Create(Create { parent, ..create })).await
            }
            Operation::Link { source, name } => {
                let (inode, parent) = (self.inode(source)?, self.inode(node)?);
                self.publish_if_dirty(source).await?;
                self.add_name(parent, Call::Link(HardLink { inode, parent, name })).await
            }
            Operation::Remove { name, is_directory } => {
                let remove = Remove { parent: self.inode(node)?, name, is_directory };
                self.link.change(Call::Remove(remove)).await.map(done)
            }
            Operation::Rename { name, new_parent, new_name, no_replace } => {
                let (parent, new_parent) = (self.inode(node)?, self.inode(new_parent)?);
                let rename = Rename { parent, name, new_parent, new_name, no_replace };
                self.rename(rename).await.map(done)
            }
            Operation::Open { writes } => self.open(node, thread, writes).await,
            Operation::CreateAndOpen { create, writes, is_exclusive } => {
                match self.create_and_open(node, create, writes).await {
                    // Another sandbox made the file after the kernel found it missing.
                    Err(Errno::EEXIST) if !is_exclusive => Err(self.expect_retry(thread, node)),
                    created => created,
                }
            }
            Operation::Read { offset, length } => {
                self.read(node, offset, length).await.map(Reply::Data)
            }
            Operation::Write { offset, data } => {
                let len = data.len();
                self.write(node, offset, data).await.map(|()| Reply::Written(len))
            }
            Operation::Allocate { size } => self.allocate(node, size).await.map(done),
            Operation::Flush => self.flush(node).await.map(done),
            Operation::Sync => self.sync(node).await.map(done),
            Operation::Release { writes } => self.release(node, writes).await.map(done),
            Operation::OpenDirectory => self.open_directory(node),
            Operation::ReadDirectory { handle, offset, length } => {
                let directory = self.directories.lock().get(&handle).cloned();
                let mut directory = directory.ok_or(Errno::EBADF)?.lock_owned().await;
                directory.read(&self.link, offset, length as usize).await.map(Reply::Data)
            }
            Operation::ReleaseDirectory { handle } => {
                self.directories.lock().remove(&handle);
                Ok(Reply::Done)
            }
            Operation::Forget(_) | Operation::Interrupt { .. } => Err(Errno::EINVAL),
        }
    }

    /// Gives up what a reply would have handed to the kernel, which no longer awaits it.
    pub async fn take_back(&self, node: NodeId, reply: Reply) {
        match reply {
            Reply::Entry(entry) => self.forget(&[(entry.node, 1)]),
            Reply::Opened { writes, .. } => self.close(node, writes).await,
            Reply::Created { entry, writes } => {
                self.forget(&[(entry.node, 1)]);
                self.close(entry.node, writes).await;
            }
            Reply::OpenedDirectory { handle } => drop(self.directories.lock().remove(&handle)),
            _ => {}
        }
    }

    fn inode(&self, node: NodeId) -> Result<u64> {
        Ok(self.nodes.lock().get(node)?.inode)
    }

    /// Awaits a request for attributes, and notes when it began.
    async fn describe(
        &self,
        call: impl Future<Output = Result<Attributes>>,
    ) -> Result<AttributeReply> {
        let asked_at = self.nodes.lock().tick();
        Ok(AttributeReply { attributes: call.await?, asked_at })
    }

    async fn find(&self, parent: u64, name: &Bytes) -> Result<AttributeReply> {
        self.describe(self.link.call(Call::Lookup(Lookup { parent, name: name.clone() }))).await
    }

    async fn lookup(&self, parent: NodeId, name: Bytes, thread: u32) -> Result<Entry> {
        let parent = self.inode(parent)?;
        let described = if self.retries.lock().contains_key(&thread) {
            self.find_for_retry(parent, &name, thread).await?
        } else {
            self.find(parent, &name).await?
        };
        Ok(self.nodes.lock().enter(parent, &described))
    }

    async fn add_name(&self, parent: u64, change: Call) -> Result<Reply> {
        let described = self.describe(self.link.change(change)).await?;
        Ok(Reply::Entry(self.nodes.lock().enter(parent, &described)))
    }

    /// A program may rename a file into place before it closes it. The content is published first,
    /// or other sandboxes could find the old file replaced by an empty one.
    async fn rename(&self, rename: Rename) -> Result<()> {
        if self.nodes.lock().has_dirty_files() {
            let inode = self.find(rename.parent, &rename.name).await?.attributes.inode;
            let node = self.nodes.lock().current(inode);
            if let Some(node) = node {
                self.publish_if_dirty(node).await?;
            }
        }
        self.link.change(Call::Rename(rename)).await
    }

    async fn get_attributes(&self, node: NodeId) -> Result<Attributes> {
        let call = Call::GetAttributes(GetAttributes { inode: self.inode(node)? });
        let described = self.describe(self.link.call(call)).await;
        self.update(node, described, &SetAttributes::default())
    }

    async fn set_attributes(
        &self,
        node: NodeId,
        size: Option<u64>,
        others: SetAttributes,
    ) -> Result<Attributes> {
        if let Some(size) = size {
            let truncated = self.truncate(node, size).await?;
            if others == SetAttributes::default() {
                return Ok(truncated);
            }
        }
        let change = Call::SetAttributes(SetAttributes { inode: self.inode(node)?, ..others });
        // The lock is held until the open file has the new time, or a publication could undo it.
        let mut guard = self.link.lock_changes().await;
        if let Some(attributes) = self.set_unpublished_time(node, &others) {
            return Ok(attributes);
        }
        let described = self.describe(guard.change(change)).await;
        self.update(node, described, &others)
    }

    /// Sets the modification time of a file with unpublished writes, if that is all that `set` asks.
    /// The publication carries it, so an archive is unpacked with one request fewer for each file.
    fn set_unpublished_time(&self, node: NodeId, set: &SetAttributes) -> Option<Attributes> {
        let only_time = SetAttributes { modified: Some(set.modified?), ..SetAttributes::default() };
        let mut nodes = self.nodes.lock();
        let file = nodes.file(node).ok().filter(|file| file.is_dirty && *set == only_time)?;
        file.attributes = apply(set, file.attributes);
        Some(file.attributes)
    }

    /// Returns a node's attributes, given the host's answer to a request that set some or none.
    fn update(
        &self,
        node: NodeId,
        described: Result<AttributeReply>,
        set: &SetAttributes,
    ) -> Result<Attributes> {
        let mut nodes = self.nodes.lock();
        match (described, nodes.file(node)) {
            (Ok(described), file) => {
                if let (Ok(file), Some(modified)) = (file, set.modified) {
                    file.attributes.modified = modified;
                }
                nodes.update(node, &described)
            }
            // The file is open but has no name left, so only this guest has its attributes.
            (Err(Errno::ESTALE), Ok(file)) => {
                file.attributes = Attributes { links: 0, ..apply(set, file.attributes) };
                Ok(file.attributes)
            }
            (Err(errno), _) => Err(errno),
        }
    }

    fn open_directory(&self, node: NodeId) -> Result<Reply> {
        let mut nodes = self.nodes.lock();
        let (node, handle) = (nodes.get(node)?, self.link.new_id());
        let directory = OpenDirectory::new(node.inode, node.parent);
        self.directories.lock().insert(handle, Arc::new(directory.into()));
        Ok(Reply::OpenedDirectory { handle })
    }
}

fn apply(set: &SetAttributes, old: Attributes) -> Attributes {
    Attributes {
        mode: set.mode.map_or(old.mode, |mode| old.mode & libc::S_IFMT | mode & !libc::S_IFMT),
        uid: set.uid.unwrap_or(old.uid),
        gid: set.gid.unwrap_or(old.gid),
        accessed: set.accessed.unwrap_or(old.accessed),
        modified: set.modified.unwrap_or(old.modified),
        changed: if *set == SetAttributes::default() { old.changed } else { now() },
        ..old
    }
}
