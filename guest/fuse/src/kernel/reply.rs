//! What the kernel is told.

use bytes::{BufMut, Bytes};
use coppice_proto::volumes::{Attributes, DirectoryEntry, NAME_BYTES, Usage};

use super::{MAX_DATA, NANOSECONDS, NodeId};

/// How long the kernel may use a name or attributes without asking again. It never caches that a
/// name is missing.
const CACHE_SECONDS: u64 = 1;
const PAGE_BYTES: u32 = 4096;
/// Programs size their buffers by this, and each write costs a round trip to the host.
const PREFERRED_IO_BYTES: u32 = 128 << 10;
/// The limit on read-ahead, write-back and releases in flight. It is high so that stalled reads do
/// not keep a closed file from being published.
const BACKGROUND_REQUESTS: u16 = 1024;

// Features in the reply to an init.
const ASYNC_READ: u32 = 1;
const BIG_WRITES: u32 = 1 << 5;
const PARALLEL_DIROPS: u32 = 1 << 18;
const MAX_PAGES: u32 = 1 << 22;
const CACHE_SYMLINKS: u32 = 1 << 23;

// Flags in the reply to an open.
const KEEP_CACHE: u32 = 1 << 1;
const NO_FLUSH: u32 = 1 << 5;

pub enum Reply {
    Done,
    Init { offered_features: u32 },
    Usage(Usage),
    Entry(Entry),
    Attributes(Attributes),
    Data(Bytes),
    Written(usize),
    Opened { writes: bool, keeps_cache: bool },
    Created { entry: Entry, writes: bool },
    OpenedDirectory { handle: u64 },
}

/// What a name leads to. The kernel counts each one that it gets as a lookup of the node.
pub struct Entry {
    pub node: NodeId,
    pub attributes: Attributes,
}

impl Reply {
    pub fn encode(&self) -> Bytes {
        let mut out = Vec::new();
        match self {
            Self::Done => {}
            Self::Init { offered_features } => put_init(&mut out, *offered_features),
            Self::Usage(usage) => put_usage(&mut out, usage),
            Self::Entry(entry) => put_entry(&mut out, entry),
            Self::Attributes(attributes) => {
                put_u64s(&mut out, [CACHE_SECONDS, 0]);
                put_attributes(&mut out, attributes);
            }
            Self::Data(data) => return data.clone(),
            Self::Written(len) => put_u32s(&mut out, [length(*len), 0]),
            Self::Opened { writes, keeps_cache } => put_open_file(&mut out, *writes, *keeps_cache),
            Self::Created { entry, writes } => {
                put_entry(&mut out, entry);
                put_open_file(&mut out, *writes, true);
            }
            Self::OpenedDirectory { handle } => put_u64s(&mut out, [*handle, 0]),
        }
        out.into()
    }
}

/// Adds an entry to a listing unless that would exceed `limit`, and says whether it did. The listing
/// continues from `next_offset` after this entry.
pub fn put_directory_entry(
    out: &mut Vec<u8>,
    limit: usize,
    entry: &DirectoryEntry,
    next_offset: u64,
) -> bool {
    let end = (out.len() + 24 + entry.name.len()).next_multiple_of(8);
    if end <= limit {
        put_u64s(out, [entry.inode, next_offset]);
        put_u32s(out, [length(entry.name.len()), (entry.mode & libc::S_IFMT) >> 12]);
        out.put_slice(&entry.name);
        out.resize(end, 0);
    }
    end <= limit
}

fn put_init(out: &mut Vec<u8>, offered_features: u32) {
    let features = ASYNC_READ | BIG_WRITES | PARALLEL_DIROPS | MAX_PAGES | CACHE_SYMLINKS;
    let (major, minor, max_read_ahead, time_granularity) = (7, 31, u32::MAX, 1);
    put_u32s(out, [major, minor, max_read_ahead, features & offered_features]);
    // The second is the number that counts as congestion.
    out.put_u16_ne(BACKGROUND_REQUESTS);
    out.put_u16_ne(BACKGROUND_REQUESTS);
    put_u32s(out, [MAX_DATA, time_granularity]);
    out.put_u16_ne(u16::try_from(MAX_DATA / PAGE_BYTES).expect("it is a few dozen pages"));
    out.resize(64, 0);
}

fn put_usage(out: &mut Vec<u8>, usage: &Usage) {
    let page = u64::from(PAGE_BYTES);
    let (used, free) = (usage.used_bytes.div_ceil(page), usage.free_bytes / page);
    let inodes = usage.used_inodes.saturating_add(usage.free_inodes);
    put_u64s(out, [used + free, free, free, inodes, usage.free_inodes]);
    put_u32s(out, [PAGE_BYTES, length(NAME_BYTES), PAGE_BYTES]);
    out.resize(80, 0);
}

fn put_entry(out: &mut Vec<u8>, entry: &Entry) {
    let (generation, fractions) = (0, 0);
    put_u64s(out, [entry.node, generation, CACHE_SECONDS, CACHE_SECONDS, fractions]);
    put_attributes(out, &entry.attributes);
}

fn put_attributes(out: &mut Vec<u8>, attributes: &Attributes) {
    let Attributes { inode, size, mode, links, uid, gid, device, .. } = *attributes;
    let times = [attributes.accessed, attributes.modified, attributes.changed];
    let fraction = |time: i64| time.rem_euclid(NANOSECONDS).try_into().expect("it is under 10^9");
    put_u64s(out, [inode, size, size.div_ceil(512)]);
    put_u64s(out, times.map(|time| time.div_euclid(NANOSECONDS).cast_unsigned()));
    put_u32s(out, times.map(fraction));
    put_u32s(out, [mode, links, uid, gid, device, PREFERRED_IO_BYTES, 0]);
}

/// The kernel's handle is left at 0, since all who open a node share one handle on the host.
fn put_open_file(out: &mut Vec<u8>, writes: bool, keeps_cache: bool) {
    let flag = |flag, is_set| if is_set { flag } else { 0 };
    put_u64s(out, [0]);
    put_u32s(out, [flag(KEEP_CACHE, keeps_cache) | flag(NO_FLUSH, !writes), 0]);
}

fn put_u32s<const N: usize>(out: &mut Vec<u8>, words: [u32; N]) {
    out.put_slice(words.map(u32::to_ne_bytes).as_flattened());
}

fn put_u64s<const N: usize>(out: &mut Vec<u8>, words: [u64; N]) {
    out.put_slice(words.map(u64::to_ne_bytes).as_flattened());
}

fn length(len: usize) -> u32 {
    u32::try_from(len).expect("it is far under 4 GiB")
}
