//! Packs a directory as a reproducible tar, which depends only on names, content and modes.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use tar::{Builder, EntryType, Header};

use super::Ignore;
use crate::{Budget, Error, Result, error::invalid};

/// Packs a build context. Sockets, FIFOs and devices are left out, and no symlink is followed.
pub fn pack(dir: &Path, ignore: &Ignore, budget: &Budget, out: impl Write) -> Result<()> {
    let mut packer = Packer { tar: Tar::new(out), dir, ignore, budget };
    let mut pending =
        packer.children(Path::new("")).map_err(|it| it.with_context(dir.display()))?;
    while let Some(name) = pending.pop() {
        let children = packer.add(&name);
        pending.extend(children.map_err(|error| error.with_context(dir.join(name).display()))?);
    }
    Ok(packer.tar.finish()?)
}

struct Packer<'a, W: Write> {
    tar: Tar<W>,
    dir: &'a Path,
    ignore: &'a Ignore,
    budget: &'a Budget,
}

impl<W: Write> Packer<'_, W> {
    /// Adds one entry, and returns its children in reverse order.
    fn add(&mut self, name: &Path) -> Result<Vec<PathBuf>> {
        let path = self.dir.join(name);
        let is_excluded = self.ignore.excludes(name);
        if is_excluded && !self.ignore.may_except_inside(name) {
            return Ok(Vec::new());
        }
        let metadata = fs::symlink_metadata(&path)?;
        let mode = metadata.permissions().mode() & 0o7777;
        if !is_excluded {
            self.budget.spend_entry()?;
            if metadata.is_dir() {
                self.tar.dir(name, mode)?;
            } else if metadata.is_symlink() {
                self.tar.symlink(name, &fs::read_link(&path)?)?;
            } else if metadata.is_file() {
                self.budget.spend_bytes(metadata.len())?;
                let mut content = File::open(&path)?.take(metadata.len());
                self.tar.file(name, mode, metadata.len(), &mut content)?;
                if content.limit() > 0 {
                    return Err(invalid!("it shrank while it was read"));
                }
            }
        }
        match metadata.is_dir().then(|| self.children(name)) {
            // An excluded directory may be unreadable, such as a database's that is ignored for
            // that very reason.
            Some(Err(Error::Io(error)))
                if is_excluded && error.kind() == io::ErrorKind::PermissionDenied =>
            {
                Ok(Vec::new())
            }
            children => children.unwrap_or(Ok(Vec::new())),
        }
    }

    fn children(&self, name: &Path) -> Result<Vec<PathBuf>> {
        let children = fs::read_dir(self.dir.join(name))?.map(|it| Ok(name.join(it?.file_name())));
        let mut children = children.collect::<Result<Vec<_>>>()?;
        children.sort_by(|a, b| b.cmp(a));
        Ok(children)
    }
}

/// Writes entries that belong to root and have no time.
pub struct Tar<W: Write>(Builder<W>);

impl<W: Write> Tar<W> {
    pub fn new(out: W) -> Self {
        Self(Builder::new(out))
    }

    pub fn dir(&mut self, name: &Path, mode: u32) -> io::Result<()> {
        self.0.append_data(&mut header(EntryType::Directory, mode, 0), name, io::empty())
    }

    pub fn file(&mut self, name: &Path, mode: u32, size: u64, from: impl Read) -> io::Result<()> {
        self.0.append_data(&mut header(EntryType::Regular, mode, size), name, from)
    }

    pub fn symlink(&mut self, name: &Path, target: &Path) -> io::Result<()> {
        let mut header = header(EntryType::Symlink, 0o777, 0);
        // `append_link` normalises a short target, which must stay as it is.
        match header.set_link_name_literal(target.as_os_str().as_bytes()) {
            Ok(()) => self.0.append_data(&mut header, name, io::empty()),
            Err(_) => self.0.append_link(&mut header, name, target),
        }
    }

    pub fn finish(self) -> io::Result<()> {
        self.0.into_inner()?.flush()
    }
}

/// The entry for a tar's top, which tells a guest that the destination is a directory.
pub fn top() -> io::Result<Header> {
    let mut top = header(EntryType::Directory, 0o755, 0);
    top.set_path(".")?;
    top.set_cksum();
    Ok(top)
}

fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header
}
