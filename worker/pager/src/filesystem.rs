//! Handles the kernel's FUSE requests. Any that may block runs in a task, so it holds up no other.

use std::{
    ffi::OsStr,
    io,
    sync::Arc,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use bytes::Bytes;
use fuser::{
    BsdFileFlags, Errno, FileAttr, FileHandle, FileType, FopenFlags, Generation, INodeNo,
    KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyDirectory, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use nix::unistd::{getegid, geteuid};
use tokio::runtime::Handle;

use crate::{
    caller::Caller,
    files::{Content, Files},
    stall::Detached,
};

/// Names and attributes never change.
const ATTRIBUTE_TTL: Duration = Duration::from_secs(365 * 24 * 3600);
/// The kernel reads this much around each fault, wanted or not. Long runs get more from `Source`.
const READAHEAD: u32 = 64 << 10;
const MAX_WRITE: u32 = 1 << 20;
/// Protects a memory file from writes. The kernel copies a write into the shared pages before it
/// asks the pager. But unless the writer is root, it first asks to clear this bit, and the pager
/// refuses.
const SET_UID: u16 = 0o4000;

pub struct Filesystem {
    files: Arc<Files>,
    runtime: Handle,
}

impl Filesystem {
    pub fn new(files: Arc<Files>, runtime: Handle) -> Self {
        Self { files, runtime }
    }

    /// Only the pager's user may enter the directory. A file is open to whoever is shown it by a
    /// bind mount, since each VMM has a uid of its own.
    fn attributes(&self, ino: INodeNo) -> Option<FileAttr> {
        let (kind, perm, size) = match ino {
            INodeNo::ROOT => (FileType::Directory, 0o700, 0),
            _ => match self.files.get(ino)? {
                Content::Memory(memory) => (FileType::RegularFile, 0o666 | SET_UID, memory.len()),
                Content::Disk(disk) => (FileType::RegularFile, 0o666, disk.len()),
            },
        };
        Some(FileAttr {
            ino,
            size,
            blocks: size / 512,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind,
            perm,
            nlink: 1,
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
            rdev: 0,
            blksize: 4096,
            flags: 0,
        })
    }

    /// Does `work` in a task and passes on the outcome, which is an error only for a VM that has
    /// been detached or killed.
    fn reply_from_task<T: Send>(
        &self,
        request: &Request,
        handle: FileHandle,
        work: impl Future<Output = Result<T, Detached>> + Send + 'static,
        reply: impl FnOnce(Result<T, Errno>) + Send + 'static,
    ) {
        let caller = Caller { thread: request.pid().into(), opener: handle.0 };
        self.runtime.spawn(async move {
            reply(tokio::select! {
                biased;
                done = work => done.map_err(|Detached| Errno::EIO),
                () = caller.wait_until_dying() => Err(Errno::EIO),
            });
        });
    }
}

impl fuser::Filesystem for Filesystem {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // A refusal means that the kernel's own limit is lower, which does no harm.
        let _ = config.set_max_readahead(READAHEAD);
        let _ = config.set_max_write(MAX_WRITE);
        // All VMs share this queue, and one's stalled readahead must not fill it.
        let _ = config.set_max_background(u16::MAX);
        Ok(())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.files.find(name).and_then(|inode| self.attributes(inode)) {
            Some(attributes) => reply.entry(&ATTRIBUTE_TTL, &attributes, Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.attributes(inode) {
            Some(attributes) => reply.attr(&ATTRIBUTE_TTL, &attributes),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn setattr(
        &self,
        _: &Request,
        _: INodeNo,
        _mode: Option<u32>,
        _uid: Option<u32>,
        _gid: Option<u32>,
        _size: Option<u64>,
        _atime: Option<TimeOrNow>,
        _mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        _: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        reply.error(Errno::EPERM);
    }

    fn readdir(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        after: u64,
        mut reply: ReplyDirectory,
    ) {
        self.files.list_after(after, |inode, name| {
            reply.add(inode, inode.0, FileType::RegularFile, name)
        });
        reply.ok();
    }

    fn open(&self, request: &Request, inode: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let caching = match self.files.get(inode) {
            Some(Content::Memory(_)) => FopenFlags::FOPEN_KEEP_CACHE,
            Some(Content::Disk(_)) => {
                FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES
            }
            None => return reply.error(Errno::ENOENT),
        };
        // A handle's only state is the thread that opened it.
        reply.opened(FileHandle(request.pid().into()), caching | FopenFlags::FOPEN_NOFLUSH);
    }

    fn read(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Some(content) = self.files.get(inode) else { return reply.error(Errno::EIO) };
        let left = content.len().saturating_sub(offset);
        let len = u32::try_from(left).map_or(size, |left| left.min(size)) as usize;
        let read = async move {
            match content {
                _ if len == 0 => Ok(Bytes::new()),
                Content::Memory(memory) => memory.read(offset, len).await,
                Content::Disk(disk) => disk.read(offset, len).await.map(Bytes::from),
            }
        };
        self.reply_from_task(request, handle, read, |read| match read {
            Ok(data) => reply.data(&data),
            Err(errno) => reply.error(errno),
        });
    }

    fn write(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let len = u32::try_from(data.len()).expect("FUSE counts a write's bytes in 32 bits");
        let disk = match self.files.get(inode) {
            Some(Content::Disk(disk)) => disk,
            Some(Content::Memory(_)) => {
                reply.error(Errno::EROFS);
                // Root gets past `SET_UID`, so its bytes are already in pages that VMs map.
                let _runtime = self.runtime.enter();
                return self.files.uncache(inode, offset, len.into());
            }
            None => return reply.error(Errno::EIO),
        };
        if offset.saturating_add(len.into()) > disk.len() {
            return reply.error(Errno::ENOSPC);
        }
        let data = Bytes::copy_from_slice(data);
        let write = async move { disk.write(offset, data).await };
        self.reply_from_task(request, handle, write, move |written| match written {
            Ok(()) => reply.written(len),
            Err(errno) => reply.error(errno),
        });
    }

    fn fsync(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let disk = match self.files.get(inode) {
            Some(Content::Disk(disk)) => disk,
            Some(Content::Memory(_)) => return reply.ok(),
            None => return reply.error(Errno::EIO),
        };
        self.reply_from_task(request, handle, async move { disk.flush().await }, |flushed| {
            match flushed {
                Ok(()) => reply.ok(),
                Err(errno) => reply.error(errno),
            }
        });
    }
}
