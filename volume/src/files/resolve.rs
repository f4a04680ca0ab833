//! Finding what a path names. Both `..` and a symlink's absolute target stop at the volume's root.

use bytes::Bytes;
use coppice_proto::agent::entry::Kind;
use coppice_proto::volumes::{Attributes, Create, ROOT_INODE};
use nix::libc::S_IFDIR;

use super::failure::{Result, invalid};
use super::{Files, is_directory, kind_of};
use crate::{Errno, limits};

pub(super) const PATH_BYTES: usize = 4095;
pub(super) const DIRECTORY_MODE: u32 = 0o755;
const MAX_DEPTH: usize = 4 * limits::DEPTH;
/// This is as many as the kernel follows.
const SYMLINK_HOPS: usize = 40;

/// A directory's name and inode.
pub(super) type Ancestor = (Bytes, u64);

/// A name in a directory, with no symlink above it. The root has an empty name.
#[derive(Clone)]
pub(super) struct Location {
    /// The directories from just below the root down to this one's.
    pub parents: Vec<Ancestor>,
    pub name: Bytes,
    pub found: Option<Attributes>,
}

impl Location {
    pub fn parent(&self) -> u64 {
        last_inode(&self.parents)
    }

    pub fn existing(&self) -> Result<Attributes> {
        Ok(self.found.ok_or(Errno::ENOENT)?)
    }

    pub fn unless_root(self) -> Result<Self> {
        if self.name.is_empty() { Err(invalid("it is the root folder")) } else { Ok(self) }
    }

    pub fn path(&self) -> Vec<u8> {
        let names = self.parents.iter().map(|(name, _)| name).chain([&self.name]);
        names.flat_map(|name| [b"/", &name[..]]).flatten().copied().collect()
    }

    /// The `parents` of what this directory holds.
    pub fn inside(&self) -> Result<Vec<Ancestor>> {
        let found = Some(self.existing()?).filter(is_directory).ok_or(Errno::ENOTDIR)?;
        let this = (!self.name.is_empty()).then(|| (self.name.clone(), found.inode));
        Ok(self.parents.iter().cloned().chain(this).collect())
    }
}

/// Whether to follow a symlink that is a path's last name.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Follow {
    Yes,
    No,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    /// Takes `UID` or `UID:GID`, and gives `None` for no text.
    pub fn parse(user: &str) -> Result<Option<Self>> {
        let (uid, gid) = user.split_once(':').unwrap_or((user, user));
        match (uid.parse(), gid.parse()) {
            (Ok(uid), Ok(gid)) => Ok(Some(Self { uid, gid })),
            _ if user.is_empty() => Ok(None),
            _ => Err(invalid("a volume has no names of users; write `user` as UID or UID:GID")),
        }
    }

    /// The request that makes a file of this owner's at `location`.
    pub fn create(self, location: &Location, mode: u32) -> Create {
        let (parent, name, Self { uid, gid }) = (location.parent(), location.name.clone(), self);
        Create { parent, name, mode, uid, gid, ..Create::default() }
    }
}

impl Files {
    /// Only the path's last name may be missing.
    pub(super) async fn locate(&self, path: &[u8], follow: Follow) -> Result<Location> {
        self.resolve(&[], path, follow, None).await
    }

    /// Like [`Self::locate`] from inside `start`, but it makes the directories that are missing.
    pub(super) async fn locate_new(
        &self,
        start: &[Ancestor],
        path: &[u8],
        follow: Follow,
        owner: Owner,
    ) -> Result<Location> {
        self.resolve(start, path, follow, Some((owner, DIRECTORY_MODE))).await
    }

    /// Makes a directory and those above it, and says whether it had to.
    pub(super) async fn make_directories(
        &self,
        start: &[Ancestor],
        path: &[u8],
        owner: Owner,
        mode: u32,
    ) -> Result<(Location, bool)> {
        let mut location = self.resolve(start, path, Follow::Yes, Some((owner, mode))).await?;
        match &location.found {
            Some(found) if is_directory(found) => return Ok((location, false)),
            Some(_) => return Err(Errno::EEXIST.into()),
            None => location.found = Some(self.make_directory(&location, owner, mode).await?),
        }
        Ok((location, true))
    }

    /// `make` is the owner and the mode of the directories to make on the way.
    pub(super) async fn resolve(
        &self,
        start: &[Ancestor],
        path: &[u8],
        follow: Follow,
        make: Option<(Owner, u32)>,
    ) -> Result<Location> {
        if !(1..=PATH_BYTES).contains(&path.len()) {
            return Err(invalid(format!("a path has 1 to {PATH_BYTES} bytes")));
        }
        let mut at = Location { parents: start.to_vec(), name: Bytes::new(), found: None };
        let (mut unread, mut hops) = (Vec::from_iter(names_of(path).rev()), 0);
        while let Some(name) = unread.pop() {
            if name == ".." {
                at.parents.pop();
                continue;
            }
            at.found = self.find(at.parent(), &name).await?;
            at.name = name;
            let is_symlink = at.found.is_some_and(|found| kind_of(&found) == Kind::Symlink);
            if unread.is_empty() && !(is_symlink && follow == Follow::Yes) {
                return Ok(at);
            }
            let found = match make.filter(|_| at.found.is_none()) {
                Some((owner, mode)) => self.make_directory(&at, owner, mode).await?,
                None => at.existing()?,
            };
            if is_directory(&found) {
                descend(&mut at.parents, at.name.clone(), found.inode)?;
            } else if is_symlink && hops < SYMLINK_HOPS {
                let target = self.client.read_link(found.inode).await?;
                at.parents.retain(|_| !target.starts_with(b"/"));
                unread.extend(names_of(&target).rev());
                hops += 1;
            } else {
                return Err(if is_symlink { Errno::ELOOP } else { Errno::ENOTDIR }.into());
            }
        }
        at.found = Some(self.client.attributes(at.parent()).await?);
        at.name = at.parents.pop().map(|(name, _)| name).unwrap_or_default();
        Ok(at)
    }

    pub(super) async fn find(&self, parent: u64, name: &[u8]) -> Result<Option<Attributes>> {
        match self.client.lookup(parent, name).await {
            Err(Errno::ENOENT) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    async fn make_directory(&self, at: &Location, owner: Owner, mode: u32) -> Result<Attributes> {
        Ok(self.client.create(owner.create(at, S_IFDIR | mode)).await?)
    }
}

/// Goes into a directory. Moves can nest directories to any depth, and a path's cost grows with it.
pub(super) fn descend(parents: &mut Vec<Ancestor>, name: Bytes, inode: u64) -> Result<()> {
    if parents.len() >= MAX_DEPTH {
        return Err(invalid(format!("its folders are nested over {MAX_DEPTH} deep")));
    }
    parents.push((name, inode));
    Ok(())
}

/// The inode of the innermost of these directories.
pub(super) fn last_inode(parents: &[Ancestor]) -> u64 {
    parents.last().map_or(ROOT_INODE, |(_, inode)| *inode)
}

/// A path's names, without the empty ones and `.`.
pub(super) fn names_of(path: &[u8]) -> impl DoubleEndedIterator<Item = Bytes> {
    let names = path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
    names.map(Bytes::copy_from_slice)
}
