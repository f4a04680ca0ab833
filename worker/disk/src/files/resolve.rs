//! Follows a path through directories and symlinks, and knows where the guest has mounts.

use super::{Files, join};
use crate::{
    Error, Result,
    ext4::{Filesystem, Inode, Kind},
};

/// These three limits are the kernel's.
pub const PATH_BYTES: usize = 4095;
const NAME_BYTES: usize = 255;
const SYMLINK_HOPS: usize = 40;

/// What every guest mounts over its disk, with the inner mount points first. `/etc/hosts` is
/// mounted too, but each sync copies it to the disk.
const MOUNTS: [&str; 5] = ["/dev/shm", "/dev", "/proc", "/sys", "/etc/hostname"];
/// This is a mount unless the template was built from an image.
const RUN: &str = "/run";

#[derive(Clone, Debug)]
pub struct Resolved {
    /// Absolute, with no `.`, `..` or symlink before its last name.
    pub path: Vec<u8>,
    pub inode: Inode,
}

impl Files {
    /// Finds an absolute path. With `follow_last`, it never ends at a symlink.
    pub fn resolve(&self, path: &[u8], follow_last: bool) -> Result<Resolved> {
        self.resolve_in(&self.budgeted(), path, follow_last)
    }

    /// The mount point that a path with no symlink is at or under. What the disk has there, the
    /// guest's programs never saw.
    pub fn mount_at(&self, path: &[u8]) -> Result<Option<&'static str>> {
        let is_under = |mount: &&str| {
            path.strip_prefix(mount.as_bytes()).is_some_and(|rest| matches!(rest, [] | [b'/', ..]))
        };
        if is_under(&RUN) {
            return Ok(self.defaults()?.is_none().then_some(RUN));
        }
        Ok(MOUNTS.into_iter().find(is_under))
    }

    pub(super) fn resolve_in(
        &self,
        filesystem: &Filesystem,
        path: &[u8],
        follow_last: bool,
    ) -> Result<Resolved> {
        if path.contains(&0) {
            return Err(Error::Invalid("it has a NUL byte".into()));
        } else if path.len() > PATH_BYTES {
            return Err(too_long());
        }
        let root = Resolved { path: b"/".into(), inode: filesystem.root()? };
        let (mut current, mut ancestors) = (root.clone(), Vec::new());
        // The names that are still to be followed, last first.
        let mut pending: Vec<_> = reversed_names(path).collect();
        let mut hops = 0;
        while let Some(name) = pending.pop() {
            // A symlink may hold thousands of dots, which read nothing.
            filesystem.spend(1)?;
            if current.inode.kind != Kind::Directory {
                return Err(Error::NotADirectory);
            } else if matches!(&name[..], b"" | b".") {
                continue;
            } else if name == b".." {
                current = ancestors.pop().unwrap_or(current);
                continue;
            }
            let path = join(&current.path, &name);
            if name.len() > NAME_BYTES || path.len() > PATH_BYTES {
                return Err(too_long());
            } else if let Some(mount) = self.mount_at(&path)? {
                let inner = pending.last().map(|next| self.mount_at(&join(&path, next)));
                return Err(Error::NotOnDisk(inner.transpose()?.flatten().unwrap_or(mount)));
            }
            let inode = child(filesystem, &current.inode, &name)?;
            if inode.kind != Kind::Symlink || pending.is_empty() && !follow_last {
                ancestors.push(std::mem::replace(&mut current, Resolved { path, inode }));
                continue;
            }
            hops += 1;
            if hops > SYMLINK_HOPS {
                return Err(Error::Invalid(
                    "Too many levels of symbolic links (os error 40)".into(),
                ));
            }
            let target = filesystem.read_link(&inode)?;
            if target.starts_with(b"/") {
                (current, ancestors) = (root.clone(), Vec::new());
            }
            pending.extend(reversed_names(&target));
        }
        Ok(current)
    }
}

pub fn child(filesystem: &Filesystem, dir: &Inode, name: &[u8]) -> Result<Inode> {
    filesystem.inode(filesystem.lookup(dir, name)?.ok_or(Error::NotFound)?)
}

fn reversed_names(path: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    path.rsplit(|&byte| byte == b'/').map(<[u8]>::to_vec)
}

fn too_long() -> Error {
    Error::Invalid("File name too long (os error 36)".into())
}
