//! Filesystems that a test can fill, or cut the power of.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Seek, SeekFrom},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use nix::{
    fcntl::posix_fallocate,
    mount::{MntFlags, MsFlags, mount, umount2},
    sys::statvfs::statvfs,
};
use tempfile::TempDir;

/// A tmpfs over a directory, for as long as this lives.
pub struct SmallDisk(PathBuf);

impl SmallDisk {
    pub fn mount(dir: PathBuf, size: &str) -> Result<Self> {
        fs::create_dir_all(&dir)?;
        mount(
            Some("tmpfs"),
            &dir,
            Some("tmpfs"),
            MsFlags::empty(),
            Some(&*format!("size={size}")),
        )?;
        Ok(Self(dir))
    }

    pub fn fill(&self) -> Result<File> {
        fill(&self.0)
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        _ = umount2(&self.0, MntFlags::MNT_DETACH);
    }
}

nix::ioctl_read!(shut_down_filesystem, b'X', 125, u32);
/// Makes that call drop whatever the journal has not committed.
const NO_LOG_FLUSH: u32 = 2;

/// An ext4 filesystem in a sparse file, which stands in for a directory for as long as this lives.
pub struct LoopDisk {
    dir: PathBuf,
    scratch: TempDir,
}

impl LoopDisk {
    /// Begins with a copy of what the directory holds.
    pub fn take_over(dir: PathBuf) -> Result<Self> {
        let scratch = TempDir::new()?;
        let image = scratch.path().join("image");
        let mut mkfs = Command::new("mkfs.ext4");
        mkfs.args("-q -b 4096 -m 0 -N 20000 -J size=16 -E lazy_journal_init=1 -d".split(' '));
        run(mkfs.args([&dir, &image]).arg("64G"))?;
        run(Command::new("mount").args(["-o", "loop"]).args([&image, &dir]))?;
        Ok(Self { dir, scratch })
    }

    /// Loses all that was not synced. Nothing more reaches the device.
    pub fn cut_power(&self) -> Result<()> {
        let (root, mut how) = (File::open(&self.dir)?, NO_LOG_FLUSH);
        // SAFETY: The descriptor is open, and the call reads one u32 through the pointer.
        unsafe { shut_down_filesystem(root.as_raw_fd(), &mut how) }?;
        Ok(())
    }

    /// Mounts a copy of the device, since a dying process may still hold the old mount.
    pub fn remount(&mut self) -> Result<()> {
        let scratch = TempDir::new()?;
        let [old, new] = [&self.scratch, &scratch].map(|it| it.path().join("image"));
        umount2(&self.dir, MntFlags::MNT_DETACH)?;
        run(Command::new("cp").arg("--sparse=always").args([&old, &new]))?;
        self.scratch = scratch;
        run(Command::new("mount").args(["-o", "loop"]).args([&new, &self.dir]))
    }

    /// Leaves the directory with what the disk holds now.
    pub fn hand_back(self) -> Result<()> {
        let (dir, aside) = (self.dir.clone(), TempDir::new()?);
        run(Command::new("cp").arg("-aT").args([&dir, aside.path()]))?;
        drop(self);
        fs::remove_dir_all(&dir)?;
        run(Command::new("cp").arg("-aT").args([aside.path(), &dir]))
    }
}

impl Drop for LoopDisk {
    fn drop(&mut self) {
        _ = umount2(&self.dir, MntFlags::MNT_DETACH);
    }
}

/// Takes all the room that is left on a test's own filesystem, until the file is closed.
pub fn fill(dir: &Path) -> Result<File> {
    let mut ballast = tempfile::tempfile_in(dir)?;
    // Most of it need not be written.
    if let bulk @ 1.. = free_bytes(dir)?.saturating_sub(8 << 20) {
        posix_fallocate(&ballast, 0, bulk.try_into()?)?;
        ballast.seek(SeekFrom::End(0))?;
    }
    let end = io::copy(&mut io::repeat(1), &mut ballast).err().map(|error| error.kind());
    ensure!(end == Some(ErrorKind::StorageFull), "filling a disk: {end:?}");
    Ok(ballast)
}

pub fn free_bytes(dir: &Path) -> Result<u64> {
    let stats = statvfs(dir)?;
    Ok(stats.blocks_available() * stats.fragment_size())
}

fn run(command: &mut Command) -> Result<()> {
    let output = command.output()?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}
