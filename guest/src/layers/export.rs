//! Packs what a `COPY --from` names, as a tar for [`super::copy`].

use std::{
    collections::{HashMap, hash_map},
    ffi::CString,
    fs::{self, File, Metadata},
    io::{self, Read, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileTypeExt, MetadataExt},
    },
    path::{Path, PathBuf},
};

use coppice_proto::agent::MOUNT_DIR;
use nix::{
    errno::Errno,
    fcntl::OFlag,
    sys::stat::{major, minor},
};
use tar::{Builder, EntryType, Header};

use super::{
    at,
    filter::{Filter, glob_matches, has_wildcard},
    found,
    root::{DEPTH, Dir, Root, path_of, too_deep},
    tar::XATTR,
};

/// Linux holds no list of attributes, and no value, that is longer.
const XATTR_BYTES: usize = 64 << 10;

/// A file goes under its own name, and a directory as its content. Symlinks are followed where the
/// pattern names them, and kept below that.
pub fn pack(root: &Root, pattern: &Path, filter: &Filter, out: impl Write) -> io::Result<()> {
    let paths = matches(root, pattern)?;
    if !has_wildcard(pattern.as_os_str()) {
        for name in filter.required() {
            let path = pattern.join(&name);
            let exists = root.entry(&path).and_then(|slot| fs::symlink_metadata(slot.path()));
            exists.map_err(|error| at(name.as_ref(), &error))?;
        }
    }
    let mut packer = Packer {
        tar: Builder::new(out),
        filter,
        pending: Vec::new(),
        linked: HashMap::new(),
        buffer: vec![0; XATTR_BYTES],
    };
    if paths.len() > 1 || paths.iter().any(|path| root.open_dir(path).is_ok()) {
        let mut top = Header::new_gnu();
        top.set_entry_type(EntryType::Directory);
        top.set_mode(0o755);
        top.set_size(0);
        packer.tar.append_data(&mut top, ".", io::empty())?;
    }
    for path in paths {
        if let Some(dir) = found(root.open_dir(&path))? {
            packer.pack_dir(&dir, Path::new(""), DEPTH)?;
        } else {
            let file = root.open(&path, OFlag::empty())?;
            let (source, name) = (path_of(&file), path.file_name().unwrap_or_default());
            packer.entry(&source, &fs::metadata(&source)?, name.as_ref())?;
        }
    }
    packer.tar.finish()
}

/// A pattern with a wildcard may match nothing. One without always yields itself.
fn matches(root: &Root, pattern: &Path) -> io::Result<Vec<PathBuf>> {
    let (mut paths, mut is_wild) = (vec![PathBuf::new()], false);
    for part in pattern {
        is_wild |= has_wildcard(part);
        if !is_wild {
            paths[0].push(part);
            continue;
        }
        for path in std::mem::take(&mut paths) {
            let Some(dir) = found(root.open_dir(&path))? else { continue };
            for child in dir.children()? {
                if glob_matches(part, &child.name) {
                    paths.push(path.join(child.name));
                }
            }
        }
    }
    Ok(paths)
}

struct Packer<'a, W: Write> {
    tar: Builder<W>,
    filter: &'a Filter,
    /// The source, metadata and name of each directory that is packed only if something in it is.
    pending: Vec<(PathBuf, Metadata, PathBuf)>,
    /// The first name of each file that has several.
    linked: HashMap<u64, PathBuf>,
    buffer: Vec<u8>,
}

impl<W: Write> Packer<'_, W> {
    fn pack_dir(&mut self, dir: &Dir, name: &Path, depth: usize) -> io::Result<()> {
        let depth = depth.checked_sub(1).ok_or_else(too_deep)?;
        for child in dir.children()? {
            let Some(metadata) = child.metadata()? else { continue };
            // A stage's cache mounts are not among its files.
            if Path::new(MOUNT_DIR).file_name() == Some(child.name.as_os_str()) {
                continue;
            }
            let name = name.join(&child.name);
            let is_dir = metadata.is_dir();
            self.pending.push((child.path(), metadata, name.clone()));
            if self.filter.selects(&name) {
                for (source, metadata, name) in std::mem::take(&mut self.pending) {
                    self.entry(&source, &metadata, &name).map_err(|error| at(&name, &error))?;
                }
            }
            if is_dir && self.filter.may_select_below(&name) {
                self.pack_dir(&child.enter()?, &name, depth)?;
            }
            self.pending.pop();
        }
        Ok(())
    }

    fn entry(&mut self, source: &Path, metadata: &Metadata, name: &Path) -> io::Result<()> {
        if metadata.file_type().is_socket() {
            return Ok(());
        }
        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        header.set_device_major(major(metadata.rdev()).try_into().map_err(io::Error::other)?)?;
        header.set_device_minor(minor(metadata.rdev()).try_into().map_err(io::Error::other)?)?;
        let mut records = Vec::new();
        if metadata.is_symlink() {
            records.push(("linkpath".into(), fs::read_link(source)?.as_os_str().as_bytes().into()));
        } else if let Some(first) = self.earlier_name(metadata, name) {
            header.set_entry_type(EntryType::Link);
            header.set_size(0);
            records.push(("linkpath".into(), first.as_os_str().as_bytes().into()));
        } else {
            records = self.xattrs(source)?;
        }
        self.tar.append_pax_extensions(records.iter().map(|(key, value)| (&**key, &**value)))?;
        if header.entry_type().is_file() {
            // The header has fixed the size, so pad or cut the content if the file changes
            // meanwhile.
            let content = File::open(source)?.chain(io::repeat(0)).take(metadata.len());
            self.tar.append_data(&mut header, name, content)
        } else {
            self.tar.append_data(&mut header, name, io::empty())
        }
    }

    fn earlier_name(&mut self, metadata: &Metadata, name: &Path) -> Option<PathBuf> {
        if !metadata.is_file() || metadata.nlink() == 1 {
            return None;
        }
        match self.linked.entry(metadata.ino()) {
            hash_map::Entry::Occupied(first) => return Some(first.get().clone()),
            hash_map::Entry::Vacant(vacant) => vacant.insert(name.into()),
        };
        None
    }

    fn xattrs(&mut self, source: &Path) -> io::Result<Vec<(String, Vec<u8>)>> {
        let path = CString::new(source.as_os_str().as_bytes())?;
        let buffer = &mut self.buffer;
        // SAFETY: the path ends in NUL, and the buffer is as long as the call is told.
        let size =
            unsafe { libc::listxattr(path.as_ptr(), buffer.as_mut_ptr().cast(), buffer.len()) };
        let names = buffer[..Errno::result(size)?.cast_unsigned()].to_vec();
        let mut records = Vec::new();
        for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
            let key = CString::new(name)?;
            // SAFETY: as above, and the key ends in NUL too.
            let size = unsafe {
                libc::getxattr(
                    path.as_ptr(),
                    key.as_ptr(),
                    buffer.as_mut_ptr().cast(),
                    buffer.len(),
                )
            };
            let value = buffer[..Errno::result(size)?.cast_unsigned()].to_vec();
            records.push((format!("{XATTR}{}", key.to_string_lossy()), value));
        }
        Ok(records)
    }
}
