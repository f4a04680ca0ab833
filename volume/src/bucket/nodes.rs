//! The inodes of a mount. A bucket has only keys, so the mount numbers the files that its guest
//! meets, and remembers the name behind each number.
//!
//! The table is bounded. A number that it has forgotten gives `ESTALE`, upon which the guest's kernel
//! looks the path up again. An open file and the directories above any node are never forgotten.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use coppice_proto::volumes::{Attributes, ROOT_INODE};
use nix::libc::{S_IFDIR, S_IFMT, S_IFREG};
use prost::Message;
use tokio::time::Instant;

use super::{Result, s3::Object};
use crate::{Errno, limits, validate::require};

const MAX_NODES: usize = 2 * limits::OPEN_FILES;
/// A bucket has no owners, so every user may do anything.
const DEFAULT_PERMISSIONS: u32 = 0o777;

pub(super) struct Nodes {
    by_inode: HashMap<u64, Slot>,
    by_name: HashMap<(u64, String), u64>,
    /// Counts uses, to tell which nodes were used least recently.
    clock: u64,
}

struct Slot {
    node: Node,
    /// How many handles and named children it has.
    holds: usize,
    used: u64,
    /// When the bucket last confirmed it.
    confirmed: Option<Instant>,
}

/// Snapshots store this.
#[derive(Clone, PartialEq, Message)]
pub(super) struct Node {
    /// Its directory's inode. It is absent for the root, and once the node has lost its name.
    #[prost(fixed64, optional, tag = "1")]
    parent: Option<u64>,
    #[prost(string, tag = "2")]
    name: String,
    /// Absent for a directory.
    #[prost(message, optional, tag = "3")]
    pub object: Option<Object>,
    #[prost(fixed64, tag = "4")]
    pub version: u64,
    /// These three are not in the bucket, and last only as long as the node.
    #[prost(uint32, tag = "5")]
    pub mode: u32,
    #[prost(uint32, tag = "6")]
    pub uid: u32,
    #[prost(uint32, tag = "7")]
    pub gid: u32,
}

impl Node {
    fn new(object: Option<Object>) -> Self {
        let mode = if object.is_some() { S_IFREG } else { S_IFDIR } | DEFAULT_PERMISSIONS;
        Self { version: object.as_ref().map_or(0, version_of), object, mode, ..Self::default() }
    }

    pub fn is_directory(&self) -> bool {
        self.mode & S_IFMT == S_IFDIR
    }

    pub fn attributes(&self, inode: u64) -> Attributes {
        let Self { version, mode, uid, gid, .. } = *self;
        let (size, modified) = self.object.as_ref().map_or((0, 0), |it| (it.size, it.modified));
        let (accessed, changed) = (modified, modified);
        // With one link, `find` draws no conclusion about a directory's subdirectories.
        let (links, device) = (1, 0);
        Attributes {
            inode,
            version,
            size,
            mode,
            links,
            uid,
            gid,
            device,
            accessed,
            modified,
            changed,
        }
    }
}

impl Nodes {
    pub fn new(saved: HashMap<u64, Node>) -> Self {
        let mut nodes = Self { by_inode: HashMap::new(), by_name: HashMap::new(), clock: 0 };
        for (inode, node) in [(ROOT_INODE, Node::new(None))].into_iter().chain(saved.clone()) {
            nodes.by_inode.insert(inode, Slot { node, holds: 0, used: 0, confirmed: None });
        }
        nodes.hold(ROOT_INODE);
        for (inode, node) in saved {
            if let Some(parent) = node.parent {
                nodes.attach(inode, parent, &node.name);
            }
        }
        nodes
    }

    /// The nodes that a restored guest cannot look up again: directories, since a program may be
    /// working in one, and open files.
    pub fn to_save(&self) -> impl Iterator<Item = (u64, &Node)> {
        let kept = self.by_inode.iter().filter(|(_, it)| it.holds > 0 || it.node.is_directory());
        let changed =
            kept.filter(|(inode, it)| **inode != ROOT_INODE || it.node != Node::new(None));
        changed.map(|(inode, slot)| (*inode, &slot.node))
    }

    pub fn get(&mut self, inode: u64) -> Result<&mut Node> {
        let slot = self.by_inode.get_mut(&inode).ok_or(Errno::ESTALE)?;
        self.clock += 1;
        slot.used = self.clock;
        Ok(&mut slot.node)
    }

    pub fn child(&self, parent: u64, name: &str) -> Option<u64> {
        self.by_name.get(&(parent, name.to_owned())).copied()
    }

    pub fn confirmed_at(&self, inode: u64) -> Option<Instant> {
        self.by_inode.get(&inode)?.confirmed
    }

    /// The node's directory and name. The root has none.
    pub fn place(&mut self, inode: u64) -> Result<(u64, String)> {
        let node = self.get(inode)?;
        Ok((node.parent.ok_or(Errno::ESTALE)?, node.name.clone()))
    }

    /// The key of a file, or of a directory without its final slash.
    pub fn key(&mut self, inode: u64) -> Result<String> {
        let (parent, name) = self.place(inode)?;
        Ok(self.directory_key(parent)? + &name)
    }

    /// What the keys in a directory start with.
    pub fn directory_key(&mut self, inode: u64) -> Result<String> {
        require(self.get(inode)?.is_directory(), Errno::ENOTDIR)?;
        Ok(if inode == ROOT_INODE { String::new() } else { self.key(inode)? + "/" })
    }

    /// The number that a name has, or most likely will have.
    pub fn number_for(&self, parent: u64, name: &str) -> u64 {
        self.child(parent, name).unwrap_or_else(|| inode_from(hash((parent, name))))
    }

    /// Records that a name now leads to this object, or to a directory if there is none.
    pub fn confirm(
        &mut self,
        parent: u64,
        name: &str,
        object: Option<Object>,
    ) -> Result<Attributes> {
        let known = self.child(parent, name);
        let known = known.filter(|it| self.by_inode[it].node.object.is_some() == object.is_some());
        let inode = match known {
            Some(inode) => inode,
            None => self.insert(parent, name, Node::new(object.clone()))?,
        };
        self.by_inode.entry(inode).and_modify(|slot| slot.confirmed = Some(Instant::now()));
        let node = self.get(inode)?;
        // While the ETag stays, so does a version that this mount published.
        if let Some(new) = object
            && node.object.as_ref().is_some_and(|old| old.etag != new.etag)
        {
            (node.version, node.object) = (version_of(&new), Some(new));
        }
        Ok(node.attributes(inode))
    }

    /// Takes a name away. Its node stays until it is forgotten, so that its number is not used again.
    pub fn detach(&mut self, parent: u64, name: &str) {
        if let Some(inode) = self.by_name.remove(&(parent, name.to_owned())) {
            self.by_inode.entry(inode).and_modify(|slot| slot.node.parent = None);
            self.release(parent);
        }
    }

    /// Gives a node that has no name this one, in place of any node that had it.
    pub fn attach(&mut self, inode: u64, parent: u64, name: &str) {
        let Some(slot) = self.by_inode.get_mut(&inode) else { return };
        (slot.node.parent, slot.node.name) = (Some(parent), name.to_owned());
        self.hold(parent);
        self.detach(parent, name);
        self.by_name.insert((parent, name.to_owned()), inode);
    }

    pub fn hold(&mut self, inode: u64) {
        self.by_inode.entry(inode).and_modify(|slot| slot.holds += 1);
    }

    pub fn release(&mut self, inode: u64) {
        self.by_inode.entry(inode).and_modify(|slot| slot.holds = slot.holds.saturating_sub(1));
    }

    fn insert(&mut self, parent: u64, name: &str, node: Node) -> Result<u64> {
        self.make_room()?;
        self.get(parent)?;
        let mut inode = self.number_for(parent, name);
        while self.by_inode.contains_key(&inode) {
            inode = inode_from(rand::random());
        }
        self.by_inode.insert(inode, Slot { node, holds: 0, used: 0, confirmed: None });
        self.attach(inode, parent, name);
        Ok(inode)
    }

    /// Forgets the older half of the nodes that nothing holds, if the table is full.
    fn make_room(&mut self) -> Result<()> {
        if self.by_inode.len() < MAX_NODES {
            return Ok(());
        }
        let unheld = self.by_inode.iter().filter(|(_, slot)| slot.holds == 0);
        let mut unheld = Vec::from_iter(unheld.map(|(inode, slot)| (slot.used, *inode)));
        unheld.sort_unstable();
        for (_, inode) in &unheld[..unheld.len() / 2] {
            if let Ok((parent, name)) = self.place(*inode) {
                self.detach(parent, &name);
            }
            self.by_inode.remove(inode);
        }
        require(self.by_inode.len() < MAX_NODES, Errno::ENFILE)
    }
}

/// The number is below 2⁵², since JavaScript holds it in a float, and is never the root's.
fn inode_from(bits: u64) -> u64 {
    bits >> 12 | 1 << 51
}

fn version_of(object: &Object) -> u64 {
    hash((&object.etag, object.size))
}

/// Another release may hash differently, which only makes a guest read a file again.
fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(nodes: &mut Nodes, parent: u64, name: &str) -> u64 {
        nodes.confirm(parent, name, Some(Object::default())).unwrap().inode
    }

    #[test]
    fn a_full_table_keeps_open_files_with_their_directories_and_numbers_a_name_as_before() {
        let mut nodes = Nodes::new(HashMap::new());
        let directory = nodes.confirm(ROOT_INODE, "a", None).unwrap().inode;
        let (open, closed) =
            (file(&mut nodes, directory, "open"), file(&mut nodes, directory, "b"));
        nodes.hold(open);
        for number in 0..MAX_NODES {
            file(&mut nodes, ROOT_INODE, &number.to_string());
        }
        assert!(nodes.by_inode.len() <= MAX_NODES && nodes.by_name.len() < MAX_NODES);
        assert_eq!((nodes.key(open), nodes.key(closed)), (Ok("a/open".into()), Err(Errno::ESTALE)));
        assert_eq!(file(&mut nodes, directory, "b"), closed);
    }

    #[test]
    fn a_new_file_does_not_get_the_number_of_the_one_that_had_its_name() {
        let mut nodes = Nodes::new(HashMap::new());
        let old = file(&mut nodes, ROOT_INODE, "a");
        nodes.detach(ROOT_INODE, "a");
        assert_ne!(file(&mut nodes, ROOT_INODE, "a"), old);
        assert_eq!(nodes.key(old), Err(Errno::ESTALE));
    }
}
