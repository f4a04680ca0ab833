//! The FUSE mount, which is unmounted on drop.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use fuser::{BackgroundSession, MountOption, Session, SessionACL};
use nix::{
    errno::Errno,
    mount::{MntFlags, umount2},
    sys::statfs::{FUSE_SUPER_MAGIC, statfs},
};
use tokio::runtime::Handle;

use crate::{files::Files, filesystem::Filesystem};

/// The FUSE threads only hand requests to tasks, so a few are enough.
const THREADS: usize = 4;

pub struct Mount {
    dir: PathBuf,
    files: Arc<Files>,
    session: Option<BackgroundSession>,
}

impl Mount {
    pub fn new(dir: &Path) -> io::Result<Self> {
        let dir = std::path::absolute(dir)?;
        unmount_stale(&dir)?;
        fs::create_dir_all(&dir)?;

        let mut config = fuser::Config::default();
        config.acl = SessionACL::All;
        config.n_threads = Some(THREADS);
        config.mount_options = vec![
            MountOption::FSName("coppice".into()),
            MountOption::DefaultPermissions,
            MountOption::NoAtime,
            MountOption::NoDev,
            MountOption::NoExec,
            MountOption::NoSuid,
        ];
        let files = Arc::new(Files::new(dir.clone()));
        let filesystem = Filesystem::new(files.clone(), Handle::current());
        let session = Session::new(filesystem, &dir, &config)
            .map_err(|error| io::Error::other(format!("{error}; it takes root and /dev/fuse")))?
            .spawn()?;
        files.set_notifier(session.notifier());
        Ok(Self { dir, files, session: Some(session) })
    }

    pub fn files(&self) -> Arc<Files> {
        self.files.clone()
    }

    pub fn unmount(mut self) -> io::Result<()> {
        self.end()
    }

    fn end(&mut self) -> io::Result<()> {
        let Some(_session) = self.session.take() else { return Ok(()) };
        // Forced, or a bind mount left in some jail would keep the session alive.
        Ok(umount2(&self.dir, MntFlags::MNT_FORCE | MntFlags::MNT_DETACH)?)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            tracing::warn!(%error, folder = %self.dir.display(), "cannot unmount");
        }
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
