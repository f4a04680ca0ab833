//! A filesystem that a test can fill.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use nix::mount::{MntFlags, MsFlags, mount, umount2};

/// A tmpfs over a folder, for as long as this lives.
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

    /// Takes all the room that is left, until the file is closed.
    pub fn fill(&self) -> Result<File> {
        let mut ballast = tempfile::tempfile_in(&self.0)?;
        let end = io::copy(&mut io::repeat(1), &mut ballast).err().map(|error| error.kind());
        ensure!(end == Some(ErrorKind::StorageFull), "filling a disk: {end:?}");
        Ok(ballast)
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        _ = umount2(&self.0, MntFlags::MNT_DETACH);
    }
}
