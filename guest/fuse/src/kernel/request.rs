//! What the kernel asks.

use bytes::{Buf, Bytes};
use coppice_proto::volumes::{Create, NAME_BYTES, SetAttributes};
use nix::errno::Errno;

use super::{NodeId, nanoseconds};
use crate::Result;

const HEADER_BYTES: usize = 40;

const LOOKUP: u32 = 1;
const FORGET: u32 = 2;
const GETATTR: u32 = 3;
const SETATTR: u32 = 4;
const READLINK: u32 = 5;
const SYMLINK: u32 = 6;
const MKNOD: u32 = 8;
const MKDIR: u32 = 9;
const UNLINK: u32 = 10;
const RMDIR: u32 = 11;
const RENAME: u32 = 12;
const LINK: u32 = 13;
const OPEN: u32 = 14;
const READ: u32 = 15;
const WRITE: u32 = 16;
const STATFS: u32 = 17;
const RELEASE: u32 = 18;
const FSYNC: u32 = 20;
const FLUSH: u32 = 25;
const INIT: u32 = 26;
const OPENDIR: u32 = 27;
const READDIR: u32 = 28;
const RELEASEDIR: u32 = 29;
const FSYNCDIR: u32 = 30;
const CREATE: u32 = 35;
const INTERRUPT: u32 = 36;
const BATCH_FORGET: u32 = 42;
const FALLOCATE: u32 = 43;
const RENAME2: u32 = 45;

pub struct Request {
    pub id: u64,
    pub node: NodeId,
    /// The calling thread's id.
    pub thread: u32,
    /// An error here is the request's answer.
    pub operation: Result<Operation>,
}

/// The host's messages in here lack their inodes, since the kernel names only nodes.
pub enum Operation {
    Init {
        features: u32,
    },
    /// Nodes, each with the number of its lookups that the kernel gives up. It has no reply.
    Forget(Vec<(NodeId, u64)>),
    /// The caller of that request has a signal pending. It has no reply.
    Interrupt {
        id: u64,
    },
    GetUsage,

    Lookup {
        name: Bytes,
    },
    GetAttributes,
    SetAttributes {
        size: Option<u64>,
        others: SetAttributes,
    },
    ReadLink,
    Create(Create),
    Link {
        source: NodeId,
        name: Bytes,
    },
    Remove {
        name: Bytes,
        is_directory: bool,
    },
    Rename {
        name: Bytes,
        new_parent: NodeId,
        new_name: Bytes,
        no_replace: bool,
    },

    Open {
        writes: bool,
    },
    CreateAndOpen {
        create: Create,
        writes: bool,
        is_exclusive: bool,
    },
    Read {
        offset: u64,
        length: u32,
    },
    Write {
        offset: u64,
        data: Bytes,
    },
    Allocate {
        size: u64,
    },
    /// A descriptor of a writer is being closed, but others may share its open file.
    Flush,
    Sync,
    /// The last descriptor or mapping of an open file is gone. Nobody waits for the reply.
    Release {
        writes: bool,
    },

    OpenDirectory,
    ReadDirectory {
        handle: u64,
        offset: u64,
        length: u32,
    },
    ReleaseDirectory {
        handle: u64,
    },
}

impl Request {
    /// Returns `None` if the message has no whole header, which the kernel never sends.
    pub fn parse(mut message: Bytes) -> Option<Self> {
        let mut header = (message.len() >= HEADER_BYTES).then(|| message.split_to(HEADER_BYTES))?;
        let (_len, opcode) = (header.get_u32_ne(), header.get_u32_ne());
        let (id, node) = (header.get_u64_ne(), header.get_u64_ne());
        let (uid, gid, thread) = (header.get_u32_ne(), header.get_u32_ne(), header.get_u32_ne());
        let operation = Operation::parse(opcode, node, (uid, gid), Body(message));
        Some(Self { id, node, thread, operation })
    }
}

impl Operation {
    fn parse(opcode: u32, node: NodeId, (uid, gid): (u32, u32), body: Body) -> Result<Self> {
        let create = |name, mode| Create { name, mode, uid, gid, ..Create::default() };
        let writes = |flags: u32| flags.cast_signed() & libc::O_ACCMODE != libc::O_RDONLY;
        Ok(match opcode {
            LOOKUP => Self::Lookup { name: body.name(0)? },
            FORGET => Self::Forget(vec![(node, body.u64(0)?)]),
            GETATTR => Self::GetAttributes,
            SETATTR => Self::parse_set_attributes(&body)?,
            READLINK => Self::ReadLink,
            SYMLINK => {
                let name = body.name(0)?;
                let target = body.string(name.len() + 1)?;
                Self::Create(Create { target, ..create(name, libc::S_IFLNK | 0o777) })
            }
            MKNOD => Self::Create(Create {
                device: body.u32(4)?,
                ..create(body.name(16)?, body.u32(0)?)
            }),
            MKDIR => Self::Create(create(body.name(8)?, libc::S_IFDIR | body.u32(0)?)),
            UNLINK | RMDIR => Self::Remove { name: body.name(0)?, is_directory: opcode == RMDIR },
            RENAME => Self::parse_rename(&body, 8, 0)?,
            LINK => Self::Link { source: body.u64(0)?, name: body.name(8)? },
            OPEN => Self::Open { writes: writes(body.u32(0)?) },
            READ => Self::Read { offset: body.u64(8)?, length: body.u32(16)? },
            WRITE => Self::Write { offset: body.u64(8)?, data: body.rest(40)? },
            STATFS => Self::GetUsage,
            RELEASE => Self::Release { writes: writes(body.u32(8)?) },
            FSYNC | FSYNCDIR => Self::Sync,
            FLUSH => Self::Flush,
            INIT => Self::Init { features: body.u32(12)? },
            OPENDIR => Self::OpenDirectory,
            READDIR => Self::ReadDirectory {
                handle: body.u64(0)?,
                offset: body.u64(8)?,
                length: body.u32(16)?,
            },
            RELEASEDIR => Self::ReleaseDirectory { handle: body.u64(0)? },
            CREATE => Self::CreateAndOpen {
                create: create(body.name(16)?, body.u32(4)?),
                writes: writes(body.u32(0)?),
                is_exclusive: body.u32(0)?.cast_signed() & libc::O_EXCL != 0,
            },
            INTERRUPT => Self::Interrupt { id: body.u64(0)? },
            BATCH_FORGET => {
                let forget = |index| Ok((body.u64(8 + 16 * index)?, body.u64(16 + 16 * index)?));
                Self::Forget((0..body.u32(0)? as usize).map(forget).collect::<Result<_>>()?)
            }
            FALLOCATE if body.u32(24)? != 0 => return Err(Errno::EOPNOTSUPP),
            FALLOCATE => Self::Allocate { size: body.u64(8)?.saturating_add(body.u64(16)?) },
            RENAME2 => Self::parse_rename(&body, 16, body.u32(8)?)?,
            // The kernel then handles locks, seeks and copies itself, and refuses extended
            // attributes and `O_TMPFILE`.
            _ => return Err(Errno::ENOSYS),
        })
    }

    fn parse_set_attributes(body: &Body) -> Result<Self> {
        let given = body.u32(0)?;
        let has = |bit: u32| given & (1 << bit) != 0;
        let time = |seconds, fraction| -> Result<_> {
            Ok(nanoseconds(body.u64(seconds)?.cast_signed(), body.u32(fraction)?.into()))
        };
        let others = SetAttributes {
            inode: 0,
            mode: has(0).then_some(body.u32(68)?),
            uid: has(1).then_some(body.u32(76)?),
            gid: has(2).then_some(body.u32(80)?),
            accessed: has(4).then_some(time(32, 56)?),
            modified: has(5).then_some(time(40, 60)?),
        };
        Ok(Self::SetAttributes { size: has(3).then_some(body.u64(16)?), others })
    }

    fn parse_rename(body: &Body, names_at: usize, flags: u32) -> Result<Self> {
        if flags & !libc::RENAME_NOREPLACE != 0 {
            return Err(Errno::EINVAL);
        }
        let name = body.name(names_at)?;
        let new_name = body.name(names_at + name.len() + 1)?;
        Ok(Self::Rename { name, new_parent: body.u64(0)?, new_name, no_replace: flags != 0 })
    }
}

/// A request's arguments, read by their offsets.
struct Body(Bytes);

impl Body {
    fn rest(&self, at: usize) -> Result<Bytes> {
        (at <= self.0.len()).then(|| self.0.slice(at..)).ok_or(Errno::EINVAL)
    }

    fn array<const N: usize>(&self, at: usize) -> Result<[u8; N]> {
        self.0.get(at..).and_then(<[u8]>::first_chunk).copied().ok_or(Errno::EINVAL)
    }

    fn u32(&self, at: usize) -> Result<u32> {
        self.array(at).map(u32::from_ne_bytes)
    }

    fn u64(&self, at: usize) -> Result<u64> {
        self.array(at).map(u64::from_ne_bytes)
    }

    fn string(&self, at: usize) -> Result<Bytes> {
        let rest = self.rest(at)?;
        Ok(rest.slice(..rest.iter().position(|&byte| byte == 0).ok_or(Errno::EINVAL)?))
    }

    fn name(&self, at: usize) -> Result<Bytes> {
        Some(self.string(at)?).filter(|name| name.len() <= NAME_BYTES).ok_or(Errno::ENAMETOOLONG)
    }
}
