//! Paths as a process confined to a folder would see them.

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

use super::{found, refusal};

/// How deep folders may nest where they are made, removed or packed.
pub const DEPTH: usize = 256;

const HANDLE: OFlag = OFlag::O_PATH.union(OFlag::O_CLOEXEC);

/// A uid and a gid.
pub type Owner = (u32, u32);

pub struct Root(Folder);

/// An open folder, which no later change to the symlinks that led to it can move.
#[derive(Clone)]
pub struct Folder(Rc<OwnedFd>);

/// One name in an open folder, whether or not anything has that name.
pub struct Place {
    pub folder: Folder,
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
        Ok(Self(Folder(Rc::new(unsafe { OwnedFd::from_raw_fd(fd) }))))
    }

    #[cfg(test)]
    pub fn at(path: &Path) -> io::Result<Self> {
        Ok(Self(Folder(Rc::new(open(path, HANDLE | OFlag::O_DIRECTORY, Mode::empty())?))))
    }

    /// A folder of this root as a root itself.
    pub fn inside(&self, path: &Path) -> io::Result<Self> {
        self.make_folder(path, None).map(Self)
    }

    /// Opens a path. `..` stops at the root, and an absolute symlink starts from it.
    pub fn open(&self, path: &Path, flags: OFlag) -> io::Result<OwnedFd> {
        let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
        let path = Path::new("/").join(path);
        loop {
            let how = OpenHow::new().flags(flags | HANDLE).resolve(resolve);
            match openat2(&*self.0.0, &path, how) {
                // A rename anywhere on the machine makes the kernel doubt a `..`.
                Err(Errno::EAGAIN) => {}
                opened => return Ok(opened?),
            }
        }
    }

    pub fn folder(&self, path: &Path) -> io::Result<Folder> {
        self.open(path, OFlag::O_DIRECTORY).map(|fd| Folder(Rc::new(fd)))
    }

    /// Opens a folder, and first makes for `owner` what is missing of it.
    pub fn make_folder(&self, path: &Path, owner: Option<Owner>) -> io::Result<Folder> {
        let mut allowance = DEPTH;
        self.make_within(path, owner, &mut allowance)
    }

    fn make_within(
        &self,
        path: &Path,
        owner: Option<Owner>,
        left: &mut usize,
    ) -> io::Result<Folder> {
        match self.folder(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            opened => return opened,
        }
        *left = left.checked_sub(1).ok_or_else(too_deep)?;
        let above = path.parent().ok_or(io::ErrorKind::NotFound)?;
        let parent = self.make_within(above, owner, left)?;
        if let Some(name) = path.file_name() {
            let place = parent.place(name);
            if let Ok(target) = fs::read_link(place.path()) {
                self.make_within(&above.join(target), owner, left)?;
            } else {
                fs::create_dir(place.path())?;
                lchown(place.path(), owner.map(|it| it.0), owner.map(|it| it.1))?;
                fs::set_permissions(place.path(), Permissions::from_mode(0o755))?;
            }
        }
        self.folder(path)
    }

    /// Follows symlinks on the way to the path's last part, but not one in that part.
    pub fn place(&self, path: &Path) -> io::Result<Place> {
        Ok(match path.parent().zip(path.file_name()) {
            Some((parent, name)) => self.folder(parent)?.place(name),
            None => self.folder(path)?.place(".".as_ref()),
        })
    }

    /// As [`Self::place`], with missing folders made for `owner`.
    pub fn make_place(&self, path: &Path, owner: Option<Owner>) -> io::Result<Place> {
        match path.parent().zip(path.file_name()) {
            Some((parent, name)) => Ok(self.make_folder(parent, owner)?.place(name)),
            None => self.place(path),
        }
    }
}

/// A path that leads to what the descriptor has open, for the calls that take nothing else.
pub fn path_of(fd: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

pub fn too_deep() -> io::Error {
    refusal(format!("folders nest more than {DEPTH} deep"))
}

impl Folder {
    /// `name` is a single part, and not `..`.
    pub fn place(&self, name: &OsStr) -> Place {
        Place { folder: self.clone(), name: name.to_owned() }
    }

    /// What it holds, in order.
    pub fn children(&self) -> io::Result<Vec<Place>> {
        let children = fs::read_dir(path_of(&self.0))?.map(|it| Ok(self.place(&it?.file_name())));
        let mut children = children.collect::<io::Result<Vec<_>>>()?;
        children.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(children)
    }
}

impl Place {
    /// Only for calls that do not follow a symlink at the end, or where none can be.
    pub fn path(&self) -> PathBuf {
        path_of(&self.folder.0).join(&self.name)
    }

    /// The same for every path that leads here.
    pub fn identity(&self) -> io::Result<(u64, OsString)> {
        Ok((fs::metadata(path_of(&self.folder.0))?.ino(), self.name.clone()))
    }

    pub fn metadata(&self) -> io::Result<Option<Metadata>> {
        found(fs::symlink_metadata(self.path()))
    }

    pub fn is_folder(&self) -> io::Result<bool> {
        Ok(self.metadata()?.is_some_and(|found| found.is_dir()))
    }

    pub fn enter(&self) -> io::Result<Folder> {
        let flags = HANDLE | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW;
        Ok(Folder(Rc::new(open(&self.path(), flags, Mode::empty())?)))
    }

    /// Removes what is here, but for what is `kept` and the folders that lead to that. Says
    /// whether anything stays.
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
