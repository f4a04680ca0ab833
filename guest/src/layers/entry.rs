//! Creates the file, directory, link or device that one tar entry describes.

use std::{
    ffi::CString,
    fs::{self, File, Permissions},
    io::{self, BufWriter, Read, Write},
    os::unix::{
        ffi::OsStringExt,
        fs::{PermissionsExt, lchown, symlink},
    },
    path::{Path, PathBuf},
};

use nix::{
    errno::Errno,
    fcntl::AT_FDCWD,
    sys::{
        stat::{Mode, SFlag, UtimensatFlags, mknod, utimensat},
        time::TimeSpec,
    },
};

use super::{
    invalid_input,
    root::{DirEntry, Owner, Root},
};

pub struct Entry {
    pub path: PathBuf,
    pub kind: Kind,
    pub mode: u32,
    pub owner: Owner,
    pub modified: TimeSpec,
    pub xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

pub enum Kind {
    File,
    Dir,
    Symlink(PathBuf),
    HardLink(PathBuf),
    /// A device or a FIFO.
    Node(SFlag, libc::dev_t),
}

/// Writes entries into a root.
pub struct Writer<'a> {
    root: &'a Root,
    /// These are set last, since each new entry changes its directory's time.
    dir_times: Vec<(PathBuf, TimeSpec)>,
}

impl<'a> Writer<'a> {
    pub fn new(root: &'a Root) -> Self {
        Self { root, dir_times: Vec::new() }
    }

    /// Replaces what is at `slot`, except that a directory merges with a directory.
    pub fn write(&mut self, entry: &Entry, slot: &DirEntry, content: impl Read) -> io::Result<()> {
        let path = slot.path();
        let clear = || {
            if slot.name == "." {
                return Err(invalid_input("only a folder can take the root's place"));
            }
            slot.remove(&|_| Ok(false)).map(drop)
        };
        match &entry.kind {
            Kind::Dir => {
                if !slot.is_dir()? {
                    clear().and_then(|()| fs::create_dir(&path))?;
                }
                self.dir_times.push((entry.path.clone(), entry.modified));
            }
            Kind::File => clear().and_then(|()| write_file(&path, content))?,
            Kind::Symlink(target) => clear().and_then(|()| symlink(target, &path))?,
            Kind::Node(kind, device) => {
                clear().and_then(|()| Ok(mknod(&path, *kind, Mode::empty(), *device)?))?;
            }
            // The attributes are those of the file, which has them already.
            Kind::HardLink(target) => {
                let target = self.root.entry(target)?;
                if target.identity()? != slot.identity()? {
                    clear().and_then(|()| fs::hard_link(target.path(), &path))?;
                }
                return Ok(());
            }
        }
        // The owner comes first, as changing it clears setuid bits and capabilities.
        lchown(&path, Some(entry.owner.0), Some(entry.owner.1))?;
        if !matches!(entry.kind, Kind::Symlink(_)) {
            fs::set_permissions(&path, Permissions::from_mode(entry.mode))?;
        }
        for (name, value) in &entry.xattrs {
            set_xattr(&path, name, value)?;
        }
        set_time(&path, &entry.modified)
    }

    pub fn finish(self) -> io::Result<()> {
        for (path, time) in &self.dir_times {
            // A later entry may have replaced the directory, or one above it.
            if let Ok(slot) = self.root.entry(path)
                && slot.is_dir()?
            {
                set_time(&slot.path(), time)?;
            }
        }
        Ok(())
    }
}

fn write_file(path: &Path, mut content: impl Read) -> io::Result<()> {
    let mut file = BufWriter::with_capacity(64 << 10, File::create_new(path)?);
    io::copy(&mut content, &mut file)?;
    file.flush()
}

fn set_time(path: &Path, time: &TimeSpec) -> io::Result<()> {
    Ok(utimensat(AT_FDCWD, path, time, time, UtimensatFlags::NoFollowSymlink)?)
}

fn set_xattr(path: &Path, name: &[u8], value: &[u8]) -> io::Result<()> {
    let path = CString::new(path.to_owned().into_os_string().into_vec())?;
    let key = CString::new(name)?;
    // SAFETY: both strings end in NUL, and the value is as long as the call is told.
    let set = unsafe {
        libc::lsetxattr(path.as_ptr(), key.as_ptr(), value.as_ptr().cast(), value.len(), 0)
    };
    match Errno::result(set) {
        // Tars made on other systems carry attributes that Linux has no place for, and it keeps
        // `user.` ones on files and directories alone.
        Ok(_) | Err(Errno::ENOTSUP) => Ok(()),
        Err(Errno::EPERM) if name.starts_with(b"user.") => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}
