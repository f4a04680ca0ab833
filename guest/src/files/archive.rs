//! A directory as a tar, with modes, times and symlinks. Sockets, FIFOs and devices are left out.

use std::{
    cell::Cell,
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, lchown},
    },
    path::{Component, Path, PathBuf},
    time::{Duration, SystemTime},
};

use tar::{Archive, Builder, Entry, EntryType, Header};

use super::{
    NewDirs, UNSYNCED,
    in_place::Staged,
    invalid_input, make_dir, open_regular,
    transfer::{Incoming, Outgoing, Target},
};
use crate::{failure::quoted, user::User};

/// One entry's headers, which the tar reader holds in memory whole.
const HEADER_BYTES: u64 = 1 << 20;

pub fn pack(root: &Path, outgoing: &mut Outgoing) -> io::Result<()> {
    let metadata = fs::metadata(root)?;
    if !metadata.is_dir() {
        return Err(invalid_input("it is not a folder; transfer it as a file"));
    }
    outgoing.get_mut().mode = Some(metadata.permissions().mode() & 0o7777);
    let mut tar = Builder::new(outgoing);
    let mut pending = vec![PathBuf::new()];
    while let Some(name) = pending.pop() {
        match pack_entry(&mut tar, &root.join(&name), &name) {
            Ok(children) => pending.extend(children.into_iter().rev()),
            // Commands go on running, and may remove what was listed.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(at(&name, &error)),
        }
    }
    tar.finish()
}

/// Returns the names inside the entry, in order.
fn pack_entry(
    tar: &mut Builder<&mut Outgoing>,
    path: &Path,
    name: &Path,
) -> io::Result<Vec<PathBuf>> {
    let metadata = fs::symlink_metadata(path)?;
    let mut header = Header::new_gnu();
    header.set_metadata(&metadata);
    header.set_mode(metadata.permissions().mode() & 0o7777);
    let mut children = Vec::new();
    if metadata.is_dir() {
        for child in fs::read_dir(path)? {
            children.push(name.join(child?.file_name()));
        }
        children.sort();
        if name != "" {
            tar.append_data(&mut header, name, io::empty())?;
        }
    } else if metadata.is_symlink() {
        let target = fs::read_link(path)?;
        // `append_link` tidies a short target, which must stay as it is.
        match header.set_link_name_literal(target.as_os_str().as_bytes()) {
            Ok(()) => tar.append_data(&mut header, name, io::empty())?,
            Err(_) => tar.append_link(&mut header, name, target)?,
        }
    } else if metadata.is_file() {
        // The header has fixed the size, so pad or cut the content if the file changes meanwhile.
        let content = open_regular(path)?.chain(io::repeat(0)).take(metadata.len());
        tar.append_data(&mut header, name, content)?;
    }
    Ok(children)
}

pub fn unpack(target: &Target, incoming: &mut Incoming) -> io::Result<()> {
    let is_new = !target.path.exists();
    let dirs = NewDirs::up_to(&target.path, &target.owner)?;
    let root = fs::canonicalize(&target.path)?;
    if !root.is_dir() {
        return Err(invalid_input("it is not a folder"));
    }
    let mut tree = Tree { root, is_new, owner: &target.owner, dir_times: Vec::new() };
    let remaining = Cell::new(HEADER_BYTES);
    let mut archive = Archive::new(LimitedReader { source: &mut *incoming, remaining: &remaining });
    archive.set_preserve_permissions(true);
    for entry in archive.entries()? {
        let mut entry =
            entry.map_err(|error| invalid_input(format!("not a whole tar: {error}")))?;
        remaining.set(u64::MAX);
        let name = entry.path()?.into_owned();
        tree.add(&mut entry, &name).map_err(|error| at(&name, &error))?;
        remaining.set(HEADER_BYTES);
    }
    // Read the padding after the last entry, up to the message that ends the upload.
    io::copy(incoming, &mut io::sink())?;
    for (dir, time) in tree.dir_times {
        File::open(dir)?.set_modified(time)?;
    }
    if let Some(mode) = target.mode {
        fs::set_permissions(tree.root, Permissions::from_mode(mode))?;
    }
    UNSYNCED.add_tree(&target.path);
    dirs.keep();
    Ok(())
}

/// The directory that is being unpacked into.
struct Tree<'a> {
    root: PathBuf,
    is_new: bool,
    owner: &'a User,
    /// These are set last, since each new entry changes its directory's time.
    dir_times: Vec<(PathBuf, SystemTime)>,
}

impl Tree<'_> {
    fn add(&mut self, entry: &mut Entry<impl Read>, name: &Path) -> io::Result<()> {
        let mut parts = Vec::new();
        for component in name.components() {
            match component {
                Component::Normal(part) => parts.push(Path::new(part)),
                Component::ParentDir => return Err(leads_outside()),
                _ => {}
            }
        }
        let Some((last, parents)) = parts.split_last() else {
            // The target directory itself. One that was there before keeps its mode.
            if self.is_new && entry.header().entry_type().is_dir() {
                fs::set_permissions(&self.root, Permissions::from_mode(entry.header().mode()?))?;
            }
            return Ok(());
        };
        match entry.header().entry_type() {
            EntryType::Directory => {
                let dir = self.descend(&parts)?;
                fs::set_permissions(&dir, Permissions::from_mode(entry.header().mode()?))?;
                let age = Duration::from_secs(entry.header().mtime()?);
                self.dir_times.extend(SystemTime::UNIX_EPOCH.checked_add(age).map(|t| (dir, t)));
            }
            kind @ (EntryType::Regular
            | EntryType::Continuous
            | EntryType::GNUSparse
            | EntryType::Symlink) => {
                let path = self.descend(parents)?.join(last);
                let mode = entry.header().mode()?;
                match entry.unpack(&path) {
                    // The old file is a mount point, and none of the entry has been read yet.
                    Err(error)
                        if error.kind() == io::ErrorKind::ResourceBusy && !kind.is_symlink() =>
                    {
                        let staged = Staged::read(entry)?;
                        if staged.bytes != entry.size() {
                            return Err(invalid_input("not a whole tar"));
                        }
                        staged.write_to(&path, None, Some(mode))?;
                    }
                    unpacked => drop(unpacked?),
                }
                lchown(&path, Some(self.owner.uid), Some(self.owner.gid))?;
                // A change of owner clears the setuid and setgid bits.
                if mode & 0o6000 != 0 && !kind.is_symlink() {
                    fs::set_permissions(&path, Permissions::from_mode(mode))?;
                }
            }
            EntryType::Link => {
                // A hard link does not replace what an earlier upload left.
                let _ = fs::remove_file(self.descend(parents)?.join(last));
                entry.unpack_in(&self.root)?;
            }
            _ => drop(io::copy(entry, &mut io::sink())?),
        }
        Ok(())
    }

    /// The real path of a directory inside the tree, made if it is missing.
    fn descend(&self, parts: &[&Path]) -> io::Result<PathBuf> {
        let mut dir = self.root.clone();
        for part in parts {
            dir.push(part);
            if !dir.symlink_metadata().is_ok_and(|found| found.is_dir())
                && !make_dir(&dir, self.owner)?
            {
                dir = fs::canonicalize(dir)?;
                if !dir.starts_with(&self.root) {
                    return Err(leads_outside());
                } else if !dir.is_dir() {
                    return Err(io::ErrorKind::NotADirectory.into());
                }
            }
        }
        Ok(dir)
    }
}

fn leads_outside() -> io::Error {
    invalid_input("it leads outside the folder")
}

/// Names the entry, with the first cause in place of the tar library's wrapping.
fn at(name: &Path, error: &io::Error) -> io::Error {
    let mut cause: &dyn std::error::Error = error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    io::Error::new(error.kind(), format!("{cause}, at entry {}", quoted(name)))
}

/// A reader that fails once it has read `remaining` bytes.
struct LimitedReader<'a, R> {
    source: R,
    remaining: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let left = self.remaining.get().checked_sub(count as u64);
        self.remaining.set(left.ok_or_else(|| invalid_input("an entry's headers exceed 1 MiB"))?);
        Ok(count)
    }
}
