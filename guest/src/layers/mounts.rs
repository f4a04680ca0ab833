//! The mounts of a `RUN --mount`, which last for one step.
//!
//! A bind mount's files and a cache's directory are on the disk, in [`MOUNT_DIR`], which procfs
//! covers. A secret is only ever on a tmpfs. No other command runs in a build's VM, so the mounts
//! need no namespace of their own.

use std::{
    fs::{self, File, Permissions},
    io,
    os::{
        fd::OwnedFd,
        unix::fs::{PermissionsExt, chown},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use coppice_proto::agent::{
    MOUNT_DIR, MOUNT_UPLOAD_DIR, MountRequest, StepMount, step_mount::Source,
};
use nix::{
    fcntl::{OFlag, open},
    mount::{MntFlags, MsFlags, umount2},
    sys::stat::Mode,
};
use parking_lot::Mutex;

use super::{
    erase, found,
    root::{Root, path_of},
};
use crate::{failure::quoted, user::User};

/// A tmpfs that exists only while mounts are being made. It holds the secrets, and a view of the
/// disk with nothing mounted on it.
const SCRATCH: &str = "/dev/.coppice-mounts";

static CURRENT: Mutex<Mounts> = Mutex::new(Mounts::new());

pub fn mount(request: &MountRequest) -> Result<()> {
    CURRENT.lock().add_all(request, Path::new("/"), Path::new(SCRATCH))
}

pub fn unmount(remove_caches: bool) -> Result<()> {
    CURRENT.lock().remove_all();
    remove_files(&Root::disk()?, remove_caches).context("cannot remove the mounts' files")
}

pub(super) struct Mounts(Vec<Undo>);

enum Undo {
    /// The root of a mount. A descriptor still leads there if the step renames a directory above.
    Mount(OwnedFd),
    /// A mount point, or a directory above one, that did not exist.
    Created(PathBuf),
}

impl Mounts {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn add_all(&mut self, request: &MountRequest, disk: &Path, scratch: &Path) -> Result<()> {
        fs::create_dir_all(scratch)?;
        mount_tmpfs(scratch, "mode=700")?;
        let added = self.add_with_scratch(request, disk, scratch);
        umount2(scratch, MntFlags::MNT_DETACH)?;
        fs::remove_dir(scratch)?;
        added
    }

    fn add_with_scratch(
        &mut self,
        request: &MountRequest,
        disk: &Path,
        scratch: &Path,
    ) -> Result<()> {
        let uncovered = scratch.join("disk");
        fs::create_dir(&uncovered)?;
        bind(disk, &uncovered)?;
        change(scratch, MsFlags::MS_PRIVATE | MsFlags::MS_REC)?;

        let (user, mut read_only) = (User::find(&request.user)?, Vec::new());
        for (index, mount) in request.mounts.iter().enumerate() {
            let root = self.add(mount, &user, &uncovered, &scratch.join(index.to_string()));
            let root = root.with_context(|| format!("cannot mount {}", quoted(&mount.target)))?;
            read_only.extend(mount.read_only.then(|| path_of(&root)));
            self.0.push(Undo::Mount(root));
        }
        // This comes last, since a mount point may have had to be made inside a read-only mount.
        for root in read_only {
            change(&root, MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY)?;
        }
        Ok(())
    }

    /// Returns the root of the new mount.
    fn add(
        &mut self,
        mount: &StepMount,
        user: &User,
        disk: &Path,
        secret: &Path,
    ) -> Result<OwnedFd> {
        let on_disk = |path: &str| disk.join(path.trim_start_matches('/'));
        let target = Path::new(&mount.target);
        if !mount.read_only && !mount.upload.is_empty() {
            erase::hold_files(&on_disk(&mount.upload), &on_disk(MOUNT_UPLOAD_DIR).join("held"))?;
        }
        let source = match &mount.source {
            None => {
                let upload = on_disk(&mount.upload);
                // An upload lacks its top directory's owner, who may have been the step's user.
                if !mount.read_only && upload.is_dir() {
                    chown(&upload, Some(user.uid), Some(user.gid))?;
                }
                Some(upload)
            }
            Some(Source::Cache(name)) => {
                let cache = on_disk(MOUNT_DIR).join(name);
                if !cache.exists() {
                    fs::create_dir_all(on_disk(MOUNT_DIR))?;
                    match mount.upload.as_str() {
                        "" => fs::create_dir(&cache)?,
                        upload => fs::rename(on_disk(upload), &cache)?,
                    }
                    set_owner_and_mode(&cache, mount)?;
                }
                Some(cache)
            }
            Some(Source::Secret(value)) => {
                fs::write(secret, value)?;
                set_owner_and_mode(secret, mount)?;
                Some(secret.to_owned())
            }
            Some(Source::TmpfsBytes(bytes)) => {
                self.make_mount_point(target, true, user)?;
                let size = if *bytes == 0 { String::new() } else { format!(",size={bytes}") };
                mount_tmpfs(target, &format!("mode=1777{size}"))?;
                None
            }
        };
        if let Some(source) = source {
            self.make_mount_point(target, fs::metadata(&source)?.is_dir(), user)?;
            bind(&source, target)?;
        }
        Ok(open(target, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?)
    }

    /// What is missing is made for the step's user, who may need to write beside the mount.
    fn make_mount_point(&mut self, target: &Path, is_dir: bool, user: &User) -> io::Result<()> {
        let missing: Vec<_> = target.ancestors().take_while(|path| !path.exists()).collect();
        for path in missing.into_iter().rev() {
            if is_dir || path != target {
                fs::create_dir(path)?;
            } else {
                File::create_new(path)?;
            }
            self.0.push(Undo::Created(path.to_owned()));
            chown(path, Some(user.uid), Some(user.gid))?;
        }
        Ok(())
    }

    /// Failures are ignored: the step may have unmounted something itself, or put files in a
    /// directory that was made for a mount, which then stays.
    pub fn remove_all(&mut self) {
        for undo in self.0.drain(..).rev() {
            match undo {
                Undo::Mount(root) => _ = umount2(&path_of(&root), MntFlags::MNT_DETACH),
                Undo::Created(path) if path.is_dir() => _ = fs::remove_dir(path),
                Undo::Created(path) => {
                    if fs::symlink_metadata(&path).is_ok_and(|file| file.len() == 0) {
                        _ = fs::remove_file(path);
                    }
                }
            }
        }
    }
}

/// Erases the uploaded files, and all of [`MOUNT_DIR`] unless it holds a cache that is to stay.
pub(super) fn remove_files(disk: &Root, remove_caches: bool) -> io::Result<()> {
    let remove = |path: &str| match found(disk.entry(Path::new(path)))? {
        Some(slot) => {
            erase::zero_files(&slot.path()).and_then(|()| slot.remove(&|_| Ok(false))).map(drop)
        }
        None => Ok(()),
    };
    remove(MOUNT_UPLOAD_DIR)?;
    match found(disk.open_dir(Path::new(MOUNT_DIR)))? {
        Some(dir) if remove_caches || dir.children()?.is_empty() => remove(MOUNT_DIR),
        _ => Ok(()),
    }
}

fn set_owner_and_mode(path: &Path, mount: &StepMount) -> Result<()> {
    let owner = User::find(&mount.owner)?;
    chown(path, Some(owner.uid), Some(owner.gid))?;
    Ok(fs::set_permissions(path, Permissions::from_mode(mount.mode))?)
}

fn mount_tmpfs(target: &Path, options: &str) -> nix::Result<()> {
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    nix::mount::mount(Some("tmpfs"), target, Some("tmpfs"), flags, Some(options))
}

fn bind(source: &Path, target: &Path) -> nix::Result<()> {
    nix::mount::mount(Some(source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)
}

pub(super) fn change(target: &Path, flags: MsFlags) -> nix::Result<()> {
    nix::mount::mount(None::<&str>, target, None::<&str>, flags, None::<&str>)
}
