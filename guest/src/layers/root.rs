//! Resolves paths inside a root directory, as a process in a chroot would.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, Metadata, Permissions},
    io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::fs::{MetadataExt, PermissionsExt, lchown},
    },
    path::{Path, PathBuf},
    rc::Rc,
};

use nix::{
    errno::Errno,
    fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2},
    sys::stat::Mode,
};

use super::{found, invalid_input};

/// How deep directories may nest where they are made, removed or packed.
pub const DEPTH: usize = 256;

const HANDLE: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

/// A uid and a gid.
pub type Owner = (u32, u32);

pub struct Root(Dir);

/// An open directory, which no later change to the symlinks that led to it can move.
#[derive(Clone)]
pub struct Dir(Rc<OwnedFd>);

/// One name in an open directory, whether or not anything has that name.
pub struct DirEntry {
    pub dir: Dir,
    pub name: OsString,
}

impl Root {
    /// The root disk without what is mounted on it, since images have a `/dev` and a `/run` too.
    pub fn disk() -> io::Result<Self> {
        const OPEN_TREE_CLONE: libc::c_int = 1;
        let flags = OPEN_TREE_CLONE | libc::O_CLOEXEC;
        // SAFETY: the path is a C string, which the call only reads.
        let fd =
            unsafe { libc::syscall(libc::SYS_open_tree, libc::AT_FDCWD, c"/".as_ptr(), flags) };
        let fd = RawFd::try_from(Errno::result(fd)?).map_err(io::Error::other)?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(Self(Dir(Rc::new(unsafe { OwnedFd::from_raw_fd(fd) }))))
    }

    #[cfg(test)]
    pub fn at(path: &Path) -> io::Result<Self> {
        Ok(Self(Dir(Rc::new(open(path, HANDLE | OFlag::O_DIRECTORY, Mode::empty())?))))
    }

    /// A directory of this root as a root itself.
    pub fn inside(&self, path: &Path) -> io::Result<Self> {
        self.make_dir(path, None).map(Self)
    }

    /// Opens a path. `..` stops at the root, and an absolute symlink starts from it.
    pub fn open(&self, path: &Path, flags: OFlag) -> io::Result<OwnedFd> {
        let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
        let path = Path::new("/").join(path);
        loop {
            let how = OpenHow::new().flags(flags | HANDLE).resolve(resolve);
            match openat2(&*self.0.0, &path, how) {
                // The kernel asks for a retry if any rename raced with resolving a `..`.
                Err(Errno::EAGAIN) => {}
                opened => return Ok(opened?),
            }
        }
    }

    pub fn open_dir(&self, path: &Path) -> io::Result<Dir> {
        self.open(path, OFlag::O_DIRECTORY).map(|fd| Dir(Rc::new(fd)))
    }

    /// Opens a directory, and first makes for `owner` what is missing of it.
    pub fn make_dir(&self, path: &Path, owner: Option<Owner>) -> io::Result<Dir> {
        let mut remaining = DEPTH;
        self.make_within(path, owner, &mut remaining)
    }

    fn make_within(&self, path: &Path, owner: Option<Owner>, left: &mut usize) -> io::Result<Dir> {
        match self.open_dir(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            opened => return opened,
        }
        *left = left.checked_sub(1).ok_or_else(too_deep)?;
        let above = path.parent().ok_or(io::ErrorKind::NotFound)?;
        let parent = self.make_within(above, owner, left)?;
        if let Some(name) = path.file_name() {
            let slot = parent.entry(name);
            if let Ok(target) = fs::read_link(slot.path()) {
                self.make_within(&above.join(target), owner, left)?;
            } else {
                fs::create_dir(slot.path())?;
                lchown(slot.path(), owner.map(|it| it.0), owner.map(|it| it.1))?;
                fs::set_permissions(slot.path(), Permissions::from_mode(0o755))?;
            }
        }
        self.open_dir(path)
    }

    /// Follows symlinks on the way to the path's last part, but not one in that part.
    pub fn entry(&self, path: &Path) -> io::Result<DirEntry> {
        Ok(match path.parent().zip(path.file_name()) {
            Some((parent, name)) => self.open_dir(parent)?.entry(name),
            None => self.open_dir(path)?.entry(".".as_ref()),
        })
    }

    /// As [`Self::entry`], with missing directories made for `owner`.
    pub fn make_dir_entry(&self, path: &Path, owner: Option<Owner>) -> io::Result<DirEntry> {
        match path.parent().zip(path.file_name()) {
            Some((parent, name)) => Ok(self.make_dir(parent, owner)?.entry(name)),
            None => self.entry(path),
        }
    }
}

/// A path that leads to what the descriptor has open, for the calls that take nothing else.
pub fn path_of(fd: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

pub fn too_deep() -> io::Error {
    invalid_input(format!("folders nest more than {DEPTH} deep"))
}

impl Dir {
    /// `name` is a single part, and not `..`.
    pub fn entry(&self, name: &OsStr) -> DirEntry {
        DirEntry { dir: self.clone(), name: name.to_owned() }
    }

    /// What it holds, in order.
    pub fn children(&self) -> io::Result<Vec<DirEntry>> {
        let children = fs::read_dir(path_of(&self.0))?.map(|it| Ok(self.entry(&it?.file_name())));
        let mut children = children.collect::<io::Result<Vec<_>>>()?;
        children.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(children)
    }
}

impl DirEntry {
    /// Use this path only in calls that do not follow a final symlink, or where there can be none.
    pub fn path(&self) -> PathBuf {
        path_of(&self.dir.0).join(&self.name)
    }

    /// A key that is the same for every path that leads to this entry.
    pub fn identity(&self) -> io::Result<(u64, OsString)> {
        Ok((fs::metadata(path_of(&self.dir.0))?.ino(), self.name.clone()))
    }

    pub fn metadata(&self) -> io::Result<Option<Metadata>> {
        found(fs::symlink_metadata(self.path()))
    }

    pub fn is_dir(&self) -> io::Result<bool> {
        Ok(self.metadata()?.is_some_and(|found| found.is_dir()))
    }

    pub fn enter(&self) -> io::Result<Dir> {
        let flags = HANDLE | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW;
        Ok(Dir(Rc::new(open(&self.path(), flags, Mode::empty())?)))
    }

    /// Removes this entry recursively, except what `kept` selects and the directories that lead to
    /// that. Returns whether anything remains.
    pub fn remove(&self, kept: &impl Fn(&Self) -> io::Result<bool>) -> io::Result<bool> {
        self.remove_within(kept, DEPTH)
    }

    fn remove_within(
        &self,
        kept: &impl Fn(&Self) -> io::Result<bool>,
        depth: usize,
    ) -> io::Result<bool> {
        let Some(metadata) = self.metadata()? else { return Ok(false) };
        let mut stays = kept(self)?;
        if metadata.is_dir() {
            let depth = depth.checked_sub(1).ok_or_else(too_deep)?;
            for child in self.enter()?.children()? {
                stays |= child.remove_within(kept, depth)?;
            }
        }
        match (stays, metadata.is_dir()) {
            (true, _) => Ok(true),
            (false, true) => match fs::remove_dir(self.path()) {
                // The guest has mounted something on it, and would make it again at every boot.
                Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Ok(true),
                removed => removed.map(|()| false),
            },
            (false, false) => fs::remove_file(self.path()).map(|()| false),
        }
    }
}
