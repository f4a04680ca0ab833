//! The inodes that the kernel holds, which FUSE calls nodes, and the files that are open.
//!
//! A node has one page cache and one size, so while it is open it stands for one version of its
//! file, with this guest's writes. When the host reports another version, the file gets a new node,
//! and the old one lives on for those who have it open.
//!
//! This guest's own writes must never look like that, since locks and shared mappings work only
//! within a node. But replies arrive in any order, and one may describe the file as it was before
//! the last of those writes was published. So each reply comes with the [`Tick`] at which it was
//! asked for, and one that is older than what the node knows is not believed.

use std::{collections::HashMap, mem::replace};

use coppice_proto::volumes::{self, Attributes, ROOT_INODE};
use nix::errno::Errno;

use crate::{
    Result,
    kernel::{Entry, NodeId, ROOT_NODE},
};

/// A reading of a counter that orders events in this guest.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub struct Tick(u64);

/// A file as the host described it.
#[derive(Clone, Copy)]
pub struct AttributeReply {
    pub attributes: Attributes,
    pub asked_at: Tick,
}

pub struct Nodes {
    nodes: HashMap<NodeId, Node>,
    /// The node to which each inode's names lead.
    current: HashMap<u64, NodeId>,
    last_id: NodeId,
    clock: Tick,
    /// The number of open files that have unpublished writes.
    dirty_files: usize,
}

#[derive(Default)]
pub struct Node {
    pub inode: u64,
    /// The inode of the directory in which it was last found.
    pub parent: u64,
    lookups: u64,
    /// The version whose size the kernel has. While the file is open, it leaves out the writes that
    /// are not yet published.
    version: u64,
    version_as_of: Tick,
    /// When the kernel was last given its attributes. It discards those of any request that began
    /// earlier, so such a reply cannot tell it the size of another version.
    reported_at: Tick,
    /// The version that the page cache holds, while the file is not open.
    cached_version: Option<u64>,
    file: Option<Box<OpenFile>>,
}

/// What all who have a node open share.
pub struct OpenFile {
    handle: u64,
    /// Its version, size and times include the writes that are not yet published.
    pub attributes: Attributes,
    /// The link's generation when it was opened.
    pub generation: u64,
    openers: u32,
    pub writers: u32,
    pub is_dirty: bool,
    /// Whether the page cache is known to hold nothing of another version.
    pub is_cache_valid: bool,
}

/// What became of a handle that the host opened for a node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OpenOutcome {
    /// The node now uses the handle.
    Adopted,
    /// The node was already open, and keeps the handle that it had.
    Joined,
    /// The node has learnt of a newer version since the host was asked.
    Overtaken,
    /// The kernel knows another version, and must look the file up again.
    Stale,
}

impl Nodes {
    pub fn new() -> Self {
        let root = Node { inode: ROOT_INODE, parent: ROOT_INODE, lookups: 1, ..Node::default() };
        Self {
            nodes: HashMap::from([(ROOT_NODE, root)]),
            current: HashMap::new(),
            last_id: ROOT_NODE,
            clock: Tick::default(),
            dirty_files: 0,
        }
    }

    pub fn tick(&mut self) -> Tick {
        self.clock.0 += 1;
        self.clock
    }

    pub fn get(&mut self, id: NodeId) -> Result<&mut Node> {
        self.nodes.get_mut(&id).ok_or(Errno::ESTALE)
    }

    pub fn file(&mut self, id: NodeId) -> Result<&mut OpenFile> {
        self.get(id)?.file.as_deref_mut().ok_or(Errno::EBADF)
    }

    pub fn current(&self, inode: u64) -> Option<NodeId> {
        self.current.get(&inode).copied()
    }

    pub fn has_dirty_files(&self) -> bool {
        self.dirty_files > 0
    }

    /// Counts a lookup of the node that stands for this version of the file.
    pub fn enter(&mut self, parent: u64, described: &AttributeReply) -> Entry {
        let inode = described.attributes.inode;
        let fits = |id: &NodeId| self.nodes[id].can_stand_for(described);
        let id = self.current(inode).filter(fits).unwrap_or_else(|| {
            self.last_id += 1;
            self.current.insert(inode, self.last_id);
            self.last_id
        });
        let node = self.nodes.entry(id).or_insert_with(|| Node { inode, ..Node::default() });
        node.parent = parent;
        node.lookups += 1;
        Entry { node: id, attributes: node.update(described, self.clock) }
    }

    /// Takes in what the host says of a node's inode, and returns what to tell the kernel.
    pub fn update(&mut self, id: NodeId, described: &AttributeReply) -> Result<Attributes> {
        let now = self.clock;
        Ok(self.get(id)?.update(described, now))
    }

    pub fn forget(&mut self, id: NodeId, lookups: u64) {
        let Ok(node) = self.get(id) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 && node.file.is_none() && id != ROOT_NODE {
            self.retire(id);
            self.nodes.remove(&id);
        }
    }

    /// Makes sure that no later lookup leads to this node.
    pub fn retire(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get(&id)
            && self.current(node.inode) == Some(id)
        {
            self.current.remove(&node.inode);
        }
    }

    /// Counts one more opener of a node that is open, and says whether it was.
    pub fn join(&mut self, id: NodeId, writes: bool) -> bool {
        let Ok(file) = self.file(id) else { return false };
        file.openers += 1;
        file.writers += u32::from(writes);
        true
    }

    /// Opens a node, given a handle that holds the described version.
    pub fn open(
        &mut self,
        id: NodeId,
        handle: u64,
        described: &AttributeReply,
        generation: u64,
        writes: bool,
    ) -> OpenOutcome {
        let Ok(node) = self.get(id) else { return OpenOutcome::Stale };
        let attributes = described.attributes;
        let opening = match node.file {
            Some(_) if node.can_stand_for(described) => OpenOutcome::Joined,
            None if attributes.version == node.version => OpenOutcome::Adopted,
            None if described.asked_at < node.version_as_of => return OpenOutcome::Overtaken,
            _ => return OpenOutcome::Stale,
        };
        let is_cache_valid = node.cached_version == Some(node.version) || attributes.size == 0;
        node.file.get_or_insert_with(|| {
            let (openers, writers, is_dirty) = (0, 0, false);
            OpenFile { handle, attributes, generation, openers, writers, is_dirty, is_cache_valid }
                .into()
        });
        self.join(id, writes);
        opening
    }

    /// Counts one opener fewer. After the last, it returns the handle for the caller to close.
    pub fn close(&mut self, id: NodeId, writes: bool) -> Option<u64> {
        let node = self.get(id).ok()?;
        let file = node.file.as_mut()?;
        file.openers -= 1;
        file.writers -= u32::from(writes);
        let file = node.file.take_if(|file| file.openers == 0)?;
        node.version = file.attributes.version;
        node.cached_version = file.is_cache_valid.then_some(node.version);
        self.dirty_files -= usize::from(file.is_dirty);
        self.forget(id, 0);
        Some(file.handle)
    }

    /// Records a write or a truncation that the host has answered.
    pub fn mark_written(&mut self, id: NodeId, version: u64, size: u64, now: i64) -> Result<()> {
        let file = self.file(id)?;
        file.attributes =
            Attributes { version, size, modified: now, changed: now, ..file.attributes };
        self.dirty_files += usize::from(!replace(&mut file.is_dirty, true));
        Ok(())
    }

    pub fn mark_published(&mut self, id: NodeId) -> Result<()> {
        let now = self.tick();
        let node = self.get(id)?;
        if let Some(file) = node.file.as_mut().filter(|file| file.is_dirty) {
            file.is_dirty = false;
            (node.version, node.version_as_of) = (file.attributes.version, now);
            self.dirty_files -= 1;
        }
        Ok(())
    }
}

impl Node {
    fn update(&mut self, described: &AttributeReply, now: Tick) -> Attributes {
        let (found, reported_at) = (described.attributes, replace(&mut self.reported_at, now));
        let Some(file) = &mut self.file else {
            if described.asked_at > self.version_as_of && described.asked_at > reported_at {
                (self.version, self.version_as_of) = (found.version, described.asked_at);
            }
            return found;
        };
        let Attributes { version, size, modified, changed, .. } = file.attributes;
        file.attributes = if found.version == version && !file.is_dirty {
            found
        } else {
            Attributes { version, size, modified, changed: changed.max(found.changed), ..found }
        };
        file.attributes
    }

    fn can_stand_for(&self, described: &AttributeReply) -> bool {
        let version = described.attributes.version;
        let is_known = version == self.version || described.asked_at < self.version_as_of;
        is_known
            || match &self.file {
                // The file's own version shows as soon as the host has applied its publication.
                Some(file) => version == file.attributes.version,
                None => described.asked_at > self.reported_at,
            }
    }
}

impl OpenFile {
    /// How a request names it.
    pub fn reference(&self) -> Option<volumes::OpenFile> {
        let Attributes { inode, version, .. } = self.attributes;
        Some(volumes::OpenFile { handle: self.handle, inode, version })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn describe(nodes: &mut Nodes, version: u64) -> AttributeReply {
        let attributes = Attributes { inode: 7, version, size: version, ..Attributes::default() };
        AttributeReply { attributes, asked_at: nodes.tick() }
    }

    fn open_version_1() -> (Nodes, NodeId) {
        let mut nodes = Nodes::new();
        let described = describe(&mut nodes, 1);
        let id = nodes.enter(ROOT_INODE, &described).node;
        assert_eq!(nodes.open(id, 1, &described, 0, true), OpenOutcome::Adopted);
        (nodes, id)
    }

    #[test]
    fn no_order_of_replies_makes_own_writes_look_like_another_writers() {
        let (mut nodes, id) = open_version_1();
        let late = describe(&mut nodes, 1);
        nodes.mark_written(id, 2, 2, 0).unwrap();
        for version_while_publishing in [1, 2] {
            let described = describe(&mut nodes, version_while_publishing);
            let entry = nodes.enter(ROOT_INODE, &described);
            assert_eq!((entry.node, entry.attributes.size), (id, 2));
        }
        nodes.mark_published(id).unwrap();
        let entry = nodes.enter(ROOT_INODE, &late);
        assert_eq!((entry.node, entry.attributes.size), (id, 2));
        assert_eq!(nodes.close(id, true), Some(1));
        assert_eq!(nodes.open(id, 2, &late, 0, true), OpenOutcome::Overtaken);
    }

    #[test]
    fn a_new_version_in_a_reply_that_the_kernel_discards_gets_a_node_of_its_own() {
        let (mut nodes, id) = open_version_1();
        nodes.close(id, true);
        let (first, overlapping) = (describe(&mut nodes, 1), describe(&mut nodes, 9));
        assert_eq!(nodes.enter(ROOT_INODE, &first).node, id);
        nodes.update(id, &overlapping).unwrap();
        assert_eq!(nodes.open(id, 2, &overlapping, 0, true), OpenOutcome::Stale);
        assert_ne!(nodes.enter(ROOT_INODE, &overlapping).node, id);
    }

    #[test]
    fn another_writers_version_gets_a_node_of_its_own_and_both_are_freed() {
        let (mut nodes, old) = open_version_1();
        let described = describe(&mut nodes, 9);
        assert_eq!(nodes.open(old, 2, &described, 0, false), OpenOutcome::Stale);
        let new = nodes.enter(ROOT_INODE, &described).node;
        assert_ne!(new, old);
        assert_eq!(nodes.update(old, &described).unwrap().size, 1);

        nodes.forget(old, 1);
        assert_eq!(nodes.close(old, true), Some(1));
        assert_eq!(nodes.current(7), Some(new));
        nodes.forget(new, 1);
        assert_eq!((nodes.nodes.len(), nodes.current.len()), (1, 0));
    }
}
