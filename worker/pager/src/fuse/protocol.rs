//! The messages of FUSE 7.31 that the pager uses, laid out as in the kernel's `linux/fuse.h`.

use std::time::Duration;

use bytes::{Buf, BufMut};

pub const ROOT: u64 = 1;
/// The most data in one read or write. The kernel splits longer ones.
const MAX_DATA: u32 = 256 << 10;
/// The longest request. A connection keeps this for life, so a release may not change it.
pub const MAX_REQUEST: usize = MAX_DATA as usize + 4096;
/// The start of a request's header, up to and including its id.
pub const ID_END: usize = 16;

// Flags in the reply to an open.
pub const DIRECT_IO: u32 = 1;
pub const KEEP_CACHE: u32 = 1 << 1;
pub const NO_FLUSH: u32 = 1 << 5;
pub const PARALLEL_DIRECT_WRITES: u32 = 1 << 6;

// Features in the reply to an init.
const ASYNC_READ: u32 = 1;
const BIG_WRITES: u32 = 1 << 5;
const MAX_PAGES: u32 = 1 << 22;

/// Names and attributes never change.
const CACHE_FOR: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Debug, PartialEq, Eq)]
pub struct Request<'a> {
    /// The kernel never uses an id twice on one connection.
    pub id: u64,
    pub inode: u64,
    /// The caller, or 0 if it is outside the mount's pid namespace.
    pub thread: u32,
    pub operation: Operation<'a>,
    /// The whole message.
    pub bytes: &'a [u8],
}

#[derive(Debug, PartialEq, Eq)]
pub enum Operation<'a> {
    Init { max_readahead: u32, features: u32 },
    Lookup { name: &'a [u8] },
    Forget,
    GetAttributes,
    SetAttributes,
    StatFilesystem,
    OpenDirectory,
    ReadDirectory { after: u64, size: u32 },
    Open,
    Read { handle: u64, offset: u64, size: u32 },
    Write { handle: u64, offset: u64, data: &'a [u8] },
    Sync { handle: u64 },
    Release,
    Unsupported,
}

impl<'a> Request<'a> {
    /// Parses the request at the start of `buffer`.
    pub fn parse(buffer: &'a [u8]) -> Option<Self> {
        let bytes = buffer.get(..u32::from_ne_bytes(*buffer.first_chunk()?) as usize)?;
        let (mut header, body) = bytes.split_at_checked(40)?;
        let (_len, opcode) = (header.get_u32_ne(), header.get_u32_ne());
        let (id, inode) = (header.get_u64_ne(), header.get_u64_ne());
        let (_uid, _gid, thread) = (header.get_u32_ne(), header.get_u32_ne(), header.get_u32_ne());
        Some(Self { id, inode, thread, operation: Operation::parse(opcode, body)?, bytes })
    }
}

impl<'a> Operation<'a> {
    fn parse(opcode: u32, body: &'a [u8]) -> Option<Self> {
        let u32_at = |at: usize| Some(u32::from_ne_bytes(*body.get(at..)?.first_chunk()?));
        let u64_at = |at: usize| Some(u64::from_ne_bytes(*body.get(at..)?.first_chunk()?));
        Some(match opcode {
            1 => Self::Lookup { name: body.strip_suffix(&[0])? },
            2 | 42 => Self::Forget,
            3 => Self::GetAttributes,
            4 => Self::SetAttributes,
            14 => Self::Open,
            15 => Self::Read { handle: u64_at(0)?, offset: u64_at(8)?, size: u32_at(16)? },
            16 => Self::Write { handle: u64_at(0)?, offset: u64_at(8)?, data: body.get(40..)? },
            17 => Self::StatFilesystem,
            18 | 29 => Self::Release,
            20 => Self::Sync { handle: u64_at(0)? },
            26 => Self::Init { max_readahead: u32_at(8)?, features: u32_at(12)? },
            27 => Self::OpenDirectory,
            28 => Self::ReadDirectory { after: u64_at(8)?, size: u32_at(16)? },
            _ => Self::Unsupported,
        })
    }
}

pub struct Attributes {
    pub inode: u64,
    pub size: u64,
    /// The type and the permissions, as in `st_mode`.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

impl Attributes {
    pub fn lookup_reply(&self) -> Vec<u8> {
        let (generation, seconds, nanoseconds) = (0, CACHE_FOR.as_secs(), 0);
        self.after(&[self.inode, generation, seconds, seconds, nanoseconds])
    }

    pub fn reply(&self) -> Vec<u8> {
        self.after(&[CACHE_FOR.as_secs(), 0])
    }

    fn after(&self, words: &[u64]) -> Vec<u8> {
        let (times, links, device, block_size, flags) = ([0; 36], 1, 0, 4096, 0);
        let mut out = Vec::new();
        for word in words.iter().chain(&[self.inode, self.size, self.size / 512]) {
            out.put_u64_ne(*word);
        }
        out.put_slice(&times);
        for word in [self.mode, links, self.uid, self.gid, device, block_size, flags] {
            out.put_u32_ne(word);
        }
        out
    }
}

pub fn init_reply(max_readahead: u32, offered_features: u32) -> Vec<u8> {
    let mut out = Vec::new();
    for word in [7, 31, max_readahead, offered_features & (ASYNC_READ | BIG_WRITES | MAX_PAGES)] {
        out.put_u32_ne(word);
    }
    // The limit on background requests, and the number that counts as congestion. All VMs share
    // them, and one's stalled readahead must not reach either.
    out.put_u16_ne(u16::MAX);
    out.put_u16_ne(u16::MAX);
    out.put_u32_ne(MAX_DATA);
    // Timestamps are in nanoseconds.
    out.put_u32_ne(1);
    out.put_u16_ne(u16::try_from(MAX_DATA / 4096).expect("it is a few dozen pages"));
    out.resize(64, 0);
    out
}

pub fn statfs_reply() -> Vec<u8> {
    let (counts, block_size, longest_name) = ([0; 40], 4096, 255);
    let mut out = counts.to_vec();
    out.put_u32_ne(block_size);
    out.put_u32_ne(longest_name);
    out.resize(80, 0);
    out
}

pub fn open_reply(handle: u64, flags: u32) -> Vec<u8> {
    [&handle.to_ne_bytes()[..], &flags.to_ne_bytes(), &[0; 4]].concat()
}

pub fn write_reply(written: usize) -> Vec<u8> {
    [length(written).to_ne_bytes(), [0; 4]].concat()
}

/// A regular file's entry in a listing, which continues after its inode.
pub fn directory_entry(inode: u64, name: &str) -> Vec<u8> {
    let mut out = Vec::new();
    out.put_u64_ne(inode);
    out.put_u64_ne(inode);
    out.put_u32_ne(length(name.len()));
    out.put_u32_ne(nix::libc::DT_REG.into());
    out.put_slice(name.as_bytes());
    out.resize(out.len().next_multiple_of(8), 0);
    out
}

/// The header of a reply, whose `code` is 0 or a negated errno, or of a notification, whose `id`
/// is 0.
pub fn out_header(id: u64, code: i32, body_len: usize) -> [u8; 16] {
    let mut header = [0; 16];
    let mut out = &mut header[..];
    out.put_u32_ne(length(16 + body_len));
    out.put_i32_ne(code);
    out.put_u64_ne(id);
    header
}

/// What the pager tells the kernel unasked.
pub enum Notification<'a> {
    /// Drops part of a file from the page cache.
    Uncache { inode: u64, offset: u64, len: u64 },
    /// Forgets a name in the root directory.
    Unlink { name: &'a str },
    /// Puts data in a file's page cache.
    Store { inode: u64, offset: u64, data: &'a [u8] },
}

impl Notification<'_> {
    /// Returns the header with the arguments, and the data that follows them.
    pub fn encode(&self) -> (Vec<u8>, &[u8]) {
        let mut arguments = Vec::new();
        let (code, data): (_, &[u8]) = match *self {
            Self::Uncache { inode, offset, len } => {
                [inode, offset, len].into_iter().for_each(|word| arguments.put_u64_ne(word));
                (2, &[])
            }
            Self::Unlink { name } => {
                arguments.put_u64_ne(ROOT);
                arguments.put_u32_ne(length(name.len()));
                arguments.put_u32_ne(0);
                arguments.put_slice(name.as_bytes());
                (3, &[0])
            }
            Self::Store { inode, offset, data } => {
                arguments.put_u64_ne(inode);
                arguments.put_u64_ne(offset);
                arguments.put_u32_ne(length(data.len()));
                arguments.put_u32_ne(0);
                (4, data)
            }
        };
        ([&out_header(0, code, arguments.len() + data.len())[..], &arguments].concat(), data)
    }
}

fn length(len: usize) -> u32 {
    u32::try_from(len).expect("a message is shorter than 4 GiB")
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;

    /// A killed process can leave any mix of two requests in the journal.
    #[test]
    fn any_bytes_parse_within_their_length_or_not_at_all() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..20_000 {
            let len = random.random_range(0..120);
            let mut buffer =
                [length(len), random.random_range(0..45)].map(u32::to_ne_bytes).concat();
            buffer.resize_with(random.random_range(0..120), || random.random_range(0..2));
            if let Some(request) = Request::parse(&buffer) {
                assert!(len >= 40 && request.bytes == &buffer[..len]);
            }
        }
    }
}
