//! Handles the kernel's FUSE requests.
//!
//! A request that needs only memory or the VM's own layers is answered on the thread that received
//! it. Any other runs in a task, so a stalled store holds up no thread. A slow disk holds up at
//! most one thread for each VM, and half of the threads in all.

use std::sync::Arc;

use bytes::Bytes;
use nix::{
    errno::Errno,
    libc::{S_IFDIR, S_IFREG, S_ISUID},
    unistd::{getegid, geteuid},
};
use tokio::sync::Semaphore;

use crate::{
    caller::Caller,
    files::{Content, Files},
    fuse::{
        Reply,
        protocol::{self, Attributes, Operation, Request},
    },
    stall::Detached,
};

/// The kernel reads this much around each fault, wanted or not. Long runs get more from `Source`.
const READAHEAD: u32 = 64 << 10;
/// The set-user-ID bit protects a memory file from writes. The kernel copies a write into the
/// shared pages before it asks the pager. But unless the writer is root, it first asks to clear
/// this bit, and the pager refuses.
const MEMORY_MODE: u32 = S_IFREG | S_ISUID | 0o666;

pub struct Filesystem {
    files: Arc<Files>,
    /// One permit for each FUSE thread that may wait for the host's disk.
    blocking_threads: Semaphore,
}

impl Filesystem {
    pub fn new(files: Arc<Files>, blocking_threads: usize) -> Self {
        Self { files, blocking_threads: Semaphore::new(blocking_threads) }
    }

    pub fn handle(&self, request: &Request) -> Reply {
        let inode = request.inode;
        let result = match request.operation {
            Operation::Read { handle, offset, size } => {
                return self.read(inode, Caller::of(request, handle), offset, size);
            }
            Operation::Write { handle, offset, data } => {
                return self.write(inode, Caller::of(request, handle), offset, data);
            }
            Operation::Sync { handle } => return self.sync(inode, Caller::of(request, handle)),
            Operation::Forget => return Reply::None,
            Operation::Init { max_readahead, features } => {
                Ok(protocol::init_reply(max_readahead.min(READAHEAD), features))
            }
            Operation::Lookup { name } => {
                let found = self.files.find(name).ok_or(Errno::ENOENT);
                found.and_then(|inode| self.attributes(inode)).map(|it| it.lookup_reply())
            }
            Operation::GetAttributes => self.attributes(inode).map(|it| it.reply()),
            Operation::SetAttributes => Err(Errno::EPERM),
            Operation::StatFilesystem => Ok(protocol::statfs_reply()),
            Operation::OpenDirectory => Ok(protocol::open_reply(0, 0)),
            Operation::ReadDirectory { after, size } => Ok(self.list(after, size as usize)),
            Operation::Open => self.open(inode, request.thread),
            Operation::Release => Ok(Vec::new()),
            Operation::Unsupported => Err(Errno::ENOSYS),
        };
        Reply::Now(result.map(Bytes::from))
    }

    /// Only the pager's user may enter the directory. A file is open to whoever is shown it by a
    /// bind mount, since each VMM has a uid of its own.
    fn attributes(&self, inode: u64) -> Result<Attributes, Errno> {
        let (mode, size) = match inode {
            protocol::ROOT => (S_IFDIR | 0o700, 0),
            _ => match self.files.get(inode).ok_or(Errno::ENOENT)? {
                Content::Memory(memory) => (MEMORY_MODE, memory.len()),
                Content::Disk(disk) => (S_IFREG | 0o666, disk.len()),
            },
        };
        Ok(Attributes { inode, size, mode, uid: geteuid().as_raw(), gid: getegid().as_raw() })
    }

    fn list(&self, after: u64, size: usize) -> Vec<u8> {
        let mut listing = Vec::new();
        self.files.list_after(after, |inode, name| {
            let entry = protocol::directory_entry(inode, name);
            let is_full = listing.len() + entry.len() > size;
            if !is_full {
                listing.extend(entry);
            }
            is_full
        });
        listing
    }

    fn open(&self, inode: u64, thread: u32) -> Result<Vec<u8>, Errno> {
        let caching = match self.files.get(inode).ok_or(Errno::ENOENT)? {
            Content::Memory(_) => protocol::KEEP_CACHE,
            Content::Disk(_) => protocol::DIRECT_IO | protocol::PARALLEL_DIRECT_WRITES,
        };
        // A handle is the thread that opened it, so it means the same to a successor.
        Ok(protocol::open_reply(thread.into(), caching | protocol::NO_FLUSH))
    }

    fn read(&self, inode: u64, caller: Caller, offset: u64, size: u32) -> Reply {
        let Some(content) = self.files.get(inode) else { return Reply::Now(Err(Errno::EIO)) };
        let left = content.len().saturating_sub(offset);
        let len = u32::try_from(left).map_or(size, |left| left.min(size)) as usize;
        let at_once = match &content {
            _ if len == 0 => Some(Bytes::new()),
            Content::Memory(memory) => memory.try_read(offset, len),
            Content::Disk(disk) => self.try_blocking(|| disk.try_read(offset, len)).map(Into::into),
        };
        if let Some(data) = at_once {
            return Reply::Now(Ok(data));
        }
        later(caller, async move {
            match content {
                Content::Memory(memory) => memory.read(offset, len).await,
                Content::Disk(disk) => disk.read(offset, len).await.map(Bytes::from),
            }
        })
    }

    fn write(&self, inode: u64, caller: Caller, offset: u64, data: &[u8]) -> Reply {
        let len = data.len() as u64;
        let disk = match self.files.get(inode) {
            Some(Content::Disk(disk)) => disk,
            Some(Content::Memory(_)) => {
                // Root gets past `MEMORY_MODE`, so its bytes are already in pages that VMs map.
                self.files.uncache(inode, offset, len);
                return Reply::Now(Err(Errno::EROFS));
            }
            None => return Reply::Now(Err(Errno::EIO)),
        };
        if offset.saturating_add(len) > disk.len() {
            return Reply::Now(Err(Errno::ENOSPC));
        }
        let written = Bytes::from(protocol::write_reply(data.len()));
        if self.try_blocking(|| disk.try_write(offset, data)).is_some() {
            return Reply::Now(Ok(written));
        }
        let data = Bytes::copy_from_slice(data);
        later(caller, async move { disk.write(offset, data).await.map(|()| written) })
    }

    fn sync(&self, inode: u64, caller: Caller) -> Reply {
        match self.files.get(inode) {
            Some(Content::Disk(disk)) => {
                later(caller, async move { disk.flush().await.map(|()| Bytes::new()) })
            }
            Some(Content::Memory(_)) => Reply::Now(Ok(Bytes::new())),
            None => Reply::Now(Err(Errno::EIO)),
        }
    }

    /// Does work that may wait for the host's disk, unless too many threads already are.
    fn try_blocking<T>(&self, work: impl FnOnce() -> Option<T>) -> Option<T> {
        let _permit = self.blocking_threads.try_acquire().ok()?;
        work()
    }
}

/// Replies with the outcome of `work`, which is an error only for a VM that has been detached or
/// killed.
fn later(
    caller: Caller,
    work: impl Future<Output = Result<Bytes, Detached>> + Send + 'static,
) -> Reply {
    Reply::Later(Box::pin(async move {
        tokio::select! {
            biased;
            done = work => done.map_err(|Detached| Errno::EIO),
            () = caller.wait_until_dying() => Err(Errno::EIO),
        }
    }))
}
