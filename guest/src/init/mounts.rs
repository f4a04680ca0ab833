//! The root disk, and the kernel's filesystems on top of it.

use std::{
    env::set_current_dir,
    fs::{self, File},
    io::{self, Seek, SeekFrom},
    os::{fd::AsRawFd, unix::fs::symlink},
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use nix::{
    errno::Errno,
    mount::{MntFlags, MsFlags, umount2},
    sys::statvfs::fstatvfs,
    unistd::chroot,
};

/// The agent's own files. They are in memory, and the disk holds not even their mount point.
pub const RUNTIME_DIR: &str = "/dev/.coppice";

const DISK: &str = "/dev/vda";
const DISK_WAIT: Duration = Duration::from_secs(10);
const NEW_ROOT: &str = "/disk";
/// - `noinit_itable`: zeroing inode tables in the background would put them all into the next
///   snapshot.
/// - `dioread_lock`: by default ext4 allocates each new extent as unwritten, and converts it after
///   the write in a second transaction. That is two fifths of the time to sync many small files.
const ROOT_OPTIONS: &str = "noinit_itable,nodiscard,dioread_lock";

const NO_DEVICES: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);
const NO_PROGRAMS: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NOEXEC);
const NEITHER: MsFlags = NO_DEVICES.union(NO_PROGRAMS);

/// Kind, mount point, flags and options.
const SYSTEM: [(&str, &str, MsFlags, &str); 9] = [
    ("proc", "/proc", NEITHER, ""),
    ("sysfs", "/sys", NEITHER, ""),
    ("cgroup2", "/sys/fs/cgroup", NEITHER, ""),
    ("devtmpfs", "/dev", MsFlags::MS_NOSUID, ""),
    ("devpts", "/dev/pts", NO_PROGRAMS, "gid=5,mode=620,ptmxmode=666"),
    ("mqueue", "/dev/mqueue", NEITHER, ""),
    // No process can be killed to free these, so together they must not fill the memory.
    ("tmpfs", "/dev/shm", NO_DEVICES, "mode=1777,size=40%"),
    ("tmpfs", "/run", NO_DEVICES, "mode=755,size=10%"),
    ("tmpfs", "/run/lock", NEITHER, "mode=1777,size=1m"),
];

const LINKS: [(&str, &str); 5] = [
    ("/dev/core", "/proc/kcore"),
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// Devices that udev would open to every user.
const SHARED_DEVICES: [&str; 2] = ["/dev/fuse", "/dev/net/tun"];

nix::ioctl_write_ptr!(ext4_resize_fs, b'f', 16, u64);

pub fn enter_root_disk() -> Result<()> {
    mount("devtmpfs", "/dev", "devtmpfs", MsFlags::MS_NOSUID, "")?;
    let disk_bytes = disk_size().with_context(|| format!("cannot open {DISK}"))?;
    mount(DISK, NEW_ROOT, "ext4", MsFlags::MS_NOATIME, ROOT_OPTIONS)?;
    grow(disk_bytes).with_context(|| format!("cannot grow the filesystem on {DISK}"))?;
    umount2("/dev", MntFlags::MNT_DETACH).context("cannot unmount the initrd's /dev")?;

    // The initrd cannot be unmounted, so the disk is moved over it.
    set_current_dir(NEW_ROOT).context("cannot enter the root disk")?;
    nix::mount::mount(Some("."), "/", None::<&str>, MsFlags::MS_MOVE, None::<&str>)
        .and_then(|()| chroot("."))
        .and_then(|()| nix::unistd::chdir("/"))
        .context("cannot switch to the root disk")
}

/// `runtime_dir` is the directory of the initrd that becomes [`RUNTIME_DIR`].
pub fn mount_system(runtime_dir: &File) -> Result<()> {
    for (kind, target, flags, options) in SYSTEM {
        mount(kind, target, kind, flags, options)?;
    }
    let source = format!("/proc/self/fd/{}", runtime_dir.as_raw_fd());
    fs::create_dir(RUNTIME_DIR)
        .and_then(|()| bind(source.as_ref(), RUNTIME_DIR.as_ref()))
        .with_context(|| format!("cannot mount {RUNTIME_DIR}"))?;
    for (link, target) in LINKS {
        symlink(target, link).with_context(|| format!("cannot make {link}"))?;
    }
    for device in SHARED_DEVICES {
        // Whether it exists is up to the kernel's modules.
        let _ = set_mode(device, 0o666);
    }
    if fs::create_dir("/tmp").is_ok() {
        set_mode("/tmp", 0o1777).context("cannot open /tmp to all users")?;
    }
    Ok(())
}

/// Images keep directories in `/run` that their programs need, so theirs stays on the disk.
pub fn unmount_run() -> Result<()> {
    match umount2("/run", MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW) {
        Ok(()) | Err(Errno::EINVAL | Errno::ENOENT) => Ok(()),
        Err(errno) => Err(errno).context("cannot unmount /run"),
    }
}

pub fn bind(source: &Path, target: &Path) -> io::Result<()> {
    Ok(nix::mount::mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
}

fn mount(source: &str, target: &str, kind: &str, flags: MsFlags, options: &str) -> Result<()> {
    fs::create_dir_all(target).with_context(|| format!("cannot make {target}"))?;
    let options = Some(options).filter(|options| !options.is_empty());
    nix::mount::mount(Some(source), target, Some(kind), flags, options)
        .with_context(|| format!("cannot mount {source} on {target}"))
}

fn set_mode(path: &str, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode))
}

/// Waits for the disk, which the kernel may still be probing.
fn disk_size() -> io::Result<u64> {
    let deadline = Instant::now() + DISK_WAIT;
    loop {
        match File::open(DISK) {
            Ok(mut disk) => return disk.seek(SeekFrom::End(0)),
            Err(error) if Instant::now() > deadline => return Err(error),
            Err(_) => sleep(Duration::from_millis(10)),
        }
    }
}

/// Does nothing to a filesystem that fills its disk already.
fn grow(disk_bytes: u64) -> Result<()> {
    let root = File::open(NEW_ROOT)?;
    let blocks = disk_bytes / fstatvfs(&root)?.block_size();
    // SAFETY: the descriptor is open, and the call reads one u64 through the pointer.
    match unsafe { ext4_resize_fs(root.as_raw_fd(), &blocks) } {
        Ok(_) => {}
        // The files of a damaged or full filesystem are still worth booting for.
        Err(errno @ (Errno::EPERM | Errno::ENOSPC)) => {
            super::warn(&anyhow!("the filesystem on {DISK} keeps its size: {errno}"));
        }
        Err(errno) => return Err(errno.into()),
    }
    Ok(())
}
