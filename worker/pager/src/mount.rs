//! The FUSE mount, which lives until it is unmounted or no process holds any of its queues.

use std::{
    fs, io,
    num::NonZero,
    os::fd::{AsFd, AsRawFd},
    path::Path,
    thread,
};

use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, umount2},
    sys::statfs::{FUSE_SUPER_MAGIC, statfs},
    unistd::{getegid, geteuid},
};

use crate::fuse::Queue;

const MIN_QUEUES: usize = 2;
/// The kernel hands out all requests under one lock, so still more threads would only contend.
const MAX_QUEUES: usize = 64;

/// Mounts a filesystem that nobody serves yet, and returns a queue for each core.
pub fn mount(dir: &Path) -> io::Result<Vec<Queue>> {
    unmount_stale(dir)?;
    fs::create_dir_all(dir)?;
    let first = mount_first_queue(dir)
        .map_err(|error| io::Error::other(format!("{error}; it takes root and /dev/fuse")))?;
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let siblings = (1..cores.clamp(MIN_QUEUES, MAX_QUEUES)).map(|_| first.sibling());
    let mut queues = siblings.collect::<io::Result<Vec<_>>>()?;
    queues.push(first);
    Ok(queues)
}

fn mount_first_queue(dir: &Path) -> io::Result<Queue> {
    let queue = Queue::open()?;
    let (fd, uid, gid) = (queue.as_fd().as_raw_fd(), geteuid(), getegid());
    let options = format!(
        "fd={fd},rootmode=40000,user_id={uid},group_id={gid},allow_other,default_permissions"
    );
    let flags = MsFlags::MS_NOATIME | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC | MsFlags::MS_NOSUID;
    nix::mount::mount(Some("coppice"), dir, Some("fuse"), flags, Some(options.as_str()))?;
    Ok(queue)
}

/// Unmounts by force, or a bind mount left in some jail would keep the connection alive.
pub fn unmount(dir: &Path) -> io::Result<()> {
    match umount2(dir, MntFlags::MNT_FORCE | MntFlags::MNT_DETACH) {
        Ok(()) | Err(Errno::EINVAL | Errno::ENOENT) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// Unmounts what dead pagers left. Unlike `stat`, `statfs` is never answered from a cache, so it
/// shows whether a mount is alive.
fn unmount_stale(dir: &Path) -> io::Result<()> {
    loop {
        match statfs(dir) {
            Err(Errno::ENOTCONN | Errno::ECONNABORTED) => umount2(dir, MntFlags::MNT_DETACH)?,
            Ok(found) if found.filesystem_type() == FUSE_SUPER_MAGIC => {
                return Err(io::Error::other("a live FUSE mount is there; use another folder"));
            }
            _ => return Ok(()),
        }
    }
}
