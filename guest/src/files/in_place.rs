//! Writes into a file that a rename would turn into something else.
//!
//! The content is staged first, so that an upload which fails leaves the file as it was.

use std::{
    env::temp_dir,
    ffi::CString,
    fs::{self, File, Permissions},
    io::{self, Read, Seek, Write},
    os::{
        fd::AsFd,
        unix::{
            ffi::OsStrExt,
            fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
        },
    },
    path::Path,
    ptr,
};

use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, fallocate},
    poll::{PollFd, PollFlags, poll},
    sys::statfs::{self, FsType},
};

use super::{UNSYNCED, file::TempFile, invalid_input};
use crate::host_files;

/// This much is staged in memory, so that a kernel setting can be written on a full disk.
const MEMORY_BYTES: u64 = 64 << 10;
/// How long a FIFO or a device may accept nothing.
const STALL_MS: u16 = 10_000;
/// The filesystems whose files are the kernel's settings. No file can be created in them.
const KERNEL_FILESYSTEMS: [FsType; 7] = [
    statfs::PROC_SUPER_MAGIC,
    statfs::SYSFS_MAGIC,
    statfs::CGROUP_SUPER_MAGIC,
    statfs::CGROUP2_SUPER_MAGIC,
    statfs::DEBUGFS_MAGIC,
    statfs::TRACEFS_MAGIC,
    statfs::SECURITYFS_MAGIC,
];

/// Whether what `path` leads to must be written in place.
pub fn is_needed(path: &Path) -> bool {
    let Ok(found) = fs::metadata(path) else { return false };
    let kind = found.file_type();
    if !kind.is_file() {
        return kind.is_fifo() || kind.is_char_device() || kind.is_block_device();
    }
    let is_busy = || found.mode() & 0o111 != 0 && is_running(path);
    let is_shared = found.nlink() != 1 && !is_busy();
    is_shared || is_mount_point(path) || has_acl(path) || is_kernel_setting(path)
}

/// A program cannot be written while it runs, so only a rename can replace it.
fn is_running(path: &Path) -> bool {
    let opened = File::options().write(true).custom_flags(libc::O_NONBLOCK).open(path);
    opened.is_err_and(|error| error.kind() == io::ErrorKind::ExecutableFileBusy)
}

/// It asks nothing of the mounted filesystem, whose server may be stuck.
pub fn is_mount_point(path: &Path) -> bool {
    let Ok(path) = CString::new(path.as_os_str().as_bytes()) else { return false };
    let flags = libc::AT_STATX_DONT_SYNC | libc::AT_NO_AUTOMOUNT;
    // SAFETY: the struct holds only integers.
    let mut found: libc::statx = unsafe { std::mem::zeroed() };
    // SAFETY: the path ends in NUL, and the call writes one `statx`. A failure leaves it zero.
    unsafe { libc::statx(libc::AT_FDCWD, path.as_ptr(), flags, 0, &raw mut found) };
    found.stx_attributes & u64::from(libc::STATX_ATTR_MOUNT_ROOT.cast_unsigned()) != 0
}

fn has_acl(path: &Path) -> bool {
    let Ok(path) = CString::new(path.as_os_str().as_bytes()) else { return false };
    let name = c"system.posix_acl_access";
    // SAFETY: both strings end in NUL, and with a size of zero the call writes nothing.
    unsafe { libc::getxattr(path.as_ptr(), name.as_ptr(), ptr::null_mut(), 0) > 0 }
}

fn is_kernel_setting(path: &Path) -> bool {
    statfs::statfs(path).is_ok_and(|found| KERNEL_FILESYSTEMS.contains(&found.filesystem_type()))
}

/// Content that has arrived whole.
pub struct Staged {
    head: Vec<u8>,
    rest: Option<TempFile>,
    pub bytes: u64,
}

impl Staged {
    pub fn read(content: &mut impl Read) -> io::Result<Self> {
        let mut head = Vec::new();
        let bytes = content.by_ref().take(MEMORY_BYTES).read_to_end(&mut head)? as u64;
        if bytes < MEMORY_BYTES {
            return Ok(Self { head, rest: None, bytes });
        }
        let mut rest = TempFile::create(&temp_dir())?;
        let bytes = bytes + io::copy(content, &mut rest.file)?;
        rest.file.rewind()?;
        Ok(Self { head, rest: Some(rest), bytes })
    }

    /// Only a file that stores its content gets the owner and the mode.
    pub fn write_to(
        self,
        path: &Path,
        owner: Option<(u32, u32)>,
        mode: Option<u32>,
    ) -> io::Result<()> {
        let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = match File::options().write(true).custom_flags(flags).open(path) {
            Err(error) if error.raw_os_error() == Some(libc::ENXIO) => {
                return Err(invalid_input("it is a FIFO or a device that nothing reads"));
            }
            opened => opened?,
        };
        let (old, bytes) = (file.metadata()?, self.bytes);
        if !old.is_file() || is_kernel_setting(path) {
            self.copy_to(&file)?;
            return if old.file_type().is_block_device() { file.sync_all() } else { Ok(()) };
        }
        // With the room reserved, a full disk fails the upload before the old content is touched.
        let room = bytes.try_into().map_err(io::Error::other)?;
        if let Err(errno @ (Errno::ENOSPC | Errno::EDQUOT | Errno::EFBIG)) =
            fallocate(&file, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, room)
        {
            return Err(errno.into());
        }
        self.copy_to(&file)?;
        file.set_len(bytes)?;
        if let Some((uid, gid)) = owner {
            fchown(&file, Some(uid), Some(gid))?;
        }
        // A change of owner clears the setuid bit, so the old mode is set again too.
        if owner.is_some() || mode.is_some() {
            file.set_permissions(Permissions::from_mode(mode.unwrap_or(old.mode())))?;
        }
        UNSYNCED.add(path);
        // A sync would save it too, but could not tell which request to fail.
        if host_files::is_hosts(&old) { host_files::save() } else { Ok(()) }
    }

    fn copy_to(self, file: &File) -> io::Result<()> {
        let mut writer = WaitingWriter(file);
        writer.write_all(&self.head)?;
        if let Some(mut rest) = self.rest {
            io::copy(&mut rest.file, &mut writer)?;
        }
        Ok(())
    }
}

/// Writes to a non-blocking descriptor, and waits a limited time whenever it is full.
struct WaitingWriter<'a>(&'a File);

impl Write for WaitingWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.0.write(bytes) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                written => return written,
            }
            if poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLOUT)], STALL_MS)? == 0 {
                let why = format!("its reader took nothing for {} s", STALL_MS / 1000);
                return Err(io::Error::new(io::ErrorKind::ResourceBusy, why));
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
