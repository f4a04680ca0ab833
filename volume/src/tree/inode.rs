//! Inodes and directory entries, and the rows of a volume's table that hold them.

use bytes::Bytes;
use coppice_proto::volumes::Attributes;
use coppice_storage::{Link, Value};
use nix::libc::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};
use prost::Message;

use super::content::Content;
use super::error::{Error, Result};

const INODE_ROWS: u8 = 1;
const ENTRY_ROWS: u8 = 2;
/// The size that a directory shows. Some programs take one of size 0 for empty.
const DIRECTORY_BYTES: u64 = 4096;

#[derive(Clone)]
pub(super) struct Inode {
    pub meta: Metadata,
    /// Empty unless it is a regular file.
    pub content: Content,
}

/// The value of an inode's row, whose link is the content.
#[derive(Clone, Message)]
pub(super) struct Metadata {
    #[prost(uint32, tag = "1")]
    pub mode: u32,
    #[prost(uint32, tag = "2")]
    pub links: u32,
    #[prost(uint32, tag = "3")]
    pub uid: u32,
    #[prost(uint32, tag = "4")]
    pub gid: u32,
    #[prost(uint32, tag = "5")]
    pub device: u32,
    #[prost(sfixed64, tag = "6")]
    pub accessed: i64,
    #[prost(sfixed64, tag = "7")]
    pub modified: i64,
    #[prost(sfixed64, tag = "8")]
    pub changed: i64,
    /// The length of a file's content, or of a symlink's target.
    #[prost(uint64, tag = "9")]
    pub size: u64,
    #[prost(fixed64, tag = "10")]
    pub version: u64,
    #[prost(bytes = "bytes", tag = "11")]
    pub target: Bytes,
    /// The directory that holds this directory.
    #[prost(fixed64, tag = "12")]
    pub parent: u64,
    /// How many names this directory holds.
    #[prost(uint64, tag = "13")]
    pub entries: u64,
}

impl Inode {
    /// An inode with no content.
    pub fn new(meta: Metadata) -> Self {
        Self { meta, content: Content::stored(0, None) }
    }

    /// The root of a volume that has no row for it yet. Any user may write there.
    pub fn empty_root() -> Self {
        Self::new(Metadata { mode: S_IFDIR | 0o777, links: 2, ..Metadata::default() })
    }

    pub fn is_directory(&self) -> bool {
        self.meta.mode & S_IFMT == S_IFDIR
    }

    pub fn is_file(&self) -> bool {
        self.meta.mode & S_IFMT == S_IFREG
    }

    pub fn is_symlink(&self) -> bool {
        self.meta.mode & S_IFMT == S_IFLNK
    }

    pub fn attributes(&self, inode: u64) -> Attributes {
        let Metadata { mode, links, uid, gid, device, version, .. } = self.meta;
        let Metadata { accessed, modified, changed, .. } = self.meta;
        let size = if self.is_directory() { DIRECTORY_BYTES } else { self.meta.size };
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

    pub fn key(number: u64) -> Bytes {
        [&[INODE_ROWS][..], &number.to_be_bytes()].concat().into()
    }

    /// `link` is where the content was written.
    pub fn encode(&self, link: Option<Link>) -> Value {
        Value { bytes: self.meta.encode_to_vec().into(), link }
    }

    pub fn decode(value: Value) -> Result<Self> {
        let meta: Metadata = decode(value.bytes)?;
        let size = if meta.mode & S_IFMT == S_IFREG { meta.size } else { 0 };
        Ok(Self { meta, content: Content::stored(size, value.link) })
    }
}

/// What a name in a directory leads to.
#[derive(Clone, Copy, Message)]
pub(super) struct Entry {
    #[prost(fixed64, tag = "1")]
    pub inode: u64,
    /// The type's bits of the inode's mode, so that a listing reads no inode.
    #[prost(uint32, tag = "2")]
    pub kind: u32,
}

impl Entry {
    /// The length of a key without its name.
    pub const PREFIX_LEN: usize = 1 + size_of::<u64>();

    pub fn to(number: u64, inode: &Inode) -> Self {
        Self { inode: number, kind: inode.meta.mode & S_IFMT }
    }

    pub fn is_directory(self) -> bool {
        self.kind == S_IFDIR
    }

    pub fn key(directory: u64, name: &[u8]) -> Bytes {
        [&[ENTRY_ROWS][..], &directory.to_be_bytes(), name].concat().into()
    }

    pub fn to_value(self) -> Value {
        Value { bytes: self.encode_to_vec().into(), link: None }
    }
}

/// Decodes the value of a row.
pub(super) fn decode<M: Message + Default>(bytes: Bytes) -> Result<M> {
    M::decode(bytes).map_err(Error::Malformed)
}
