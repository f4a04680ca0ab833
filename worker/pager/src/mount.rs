//! The FUSE mount, as a value that unmounts itself.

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

/// These only hand requests to tasks, so a few are enough.
const THREADS: usize = 4;

pub struct Mount {
    folder: PathBuf,
    files: Arc<Files>,
    session: Option<BackgroundSession>,
}

impl Mount {
    pub fn new(folder: &Path) -> io::Result<Self> {
        let folder = std::path::absolute(folder)?;
        clear_dead(&folder)?;
        fs::create_dir_all(&folder)?;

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
        let files = Arc::new(Files::new(folder.clone()));
        let filesystem = Filesystem::new(files.clone(), Handle::current());
        let session = Session::new(filesystem, &folder, &config)
            .map_err(|error| io::Error::other(format!("{error}; it takes root and /dev/fuse")))?
            .spawn()?;
        files.notify_through(session.notifier());
        Ok(Self { folder, files, session: Some(session) })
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
        Ok(umount2(&self.folder, MntFlags::MNT_FORCE | MntFlags::MNT_DETACH)?)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        if let Err(error) = self.end() {
            tracing::warn!(%error, folder = %self.folder.display(), "cannot unmount");
        }
    }
}

/// Unlike `stat`, `statfs` is never answered from a cache, so it tells dead from alive.
fn clear_dead(folder: &Path) -> io::Result<()> {
    loop {
        match statfs(folder) {
            Err(Errno::ENOTCONN | Errno::ECONNABORTED) => umount2(folder, MntFlags::MNT_DETACH)?,
            Ok(found) if found.filesystem_type() == FUSE_SUPER_MAGIC => {
                return Err(io::Error::other("a live FUSE mount is there; use another folder"));
            }
            _ => return Ok(()),
        }
    }
}
