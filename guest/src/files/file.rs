//! One regular file, read or replaced.

use std::{
    ffi::OsStr,
    fs::{self, File, Metadata, Permissions},
    hash::{BuildHasher, RandomState},
    io::{self, BufRead, Read, Seek, SeekFrom, Write},
    os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
};

use coppice_proto::agent::Extent;

use super::{
    NewDirs, UNSYNCED,
    in_place::{self, Staged},
    invalid_input,
    transfer::{Incoming, Outgoing, Target},
};

/// This is as many as the kernel follows.
const SYMLINK_HOPS: usize = 40;
const TEMP_PREFIX: &str = ".coppice-";

/// Opens for reading, and refuses whatever could block or never end.
pub fn open_regular(path: &Path) -> io::Result<File> {
    // Opening a FIFO or a device has effects, so the check comes first. The flags keep the open
    // harmless if the file is swapped in between.
    require_regular(&fs::metadata(path)?)?;
    File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)
}

/// Reads to the end and not to the stated size, which files in `/proc` do not have.
pub fn read_file(path: &Path, outgoing: &mut Outgoing) -> io::Result<()> {
    let mut file = open_regular(path)?;
    outgoing.get_mut().mode = Some(file.metadata()?.mode() & 0o7777);
    io::copy(&mut file, outgoing).map(drop)
}

/// At most `length` bytes from `offset`, or without one from the end.
pub fn read_range(
    path: &Path,
    offset: Option<u64>,
    length: Option<u64>,
    outgoing: &mut Outgoing,
) -> io::Result<()> {
    let mut file = open_regular(path)?;
    let metadata = file.metadata()?;
    let file_size @ 1.. = metadata.len() else { return read_file(path, outgoing) };
    let length = length.unwrap_or(file_size);
    let offset = offset.unwrap_or(file_size.saturating_sub(length)).min(file_size);
    let length = length.min(file_size - offset);
    file.seek(SeekFrom::Start(offset))?;
    outgoing.get_mut().mode = Some(metadata.mode() & 0o7777);
    outgoing.get_mut().extent = Some(Extent { offset, length, file_size });
    if io::copy(&mut file.take(length), outgoing)? < length {
        return Err(io::Error::new(
            io::ErrorKind::ResourceBusy,
            "it is shorter than its size said",
        ));
    }
    Ok(())
}

/// Replaces the file in one step, unless that would change what it is. An upload that is cut short
/// leaves everything as it was.
pub fn write_file(target: &Target, incoming: &mut Incoming) -> io::Result<()> {
    if in_place::is_needed(&target.path) {
        let owner = target.owner_is_named.then_some((target.owner.uid, target.owner.gid));
        return Staged::read(incoming)?.write_to(&target.path, owner, target.mode);
    }
    let (path, old) = follow_symlinks(&target.path)?;
    old.as_ref().map(require_regular).transpose()?;
    let dir = path.parent().ok_or_else(|| invalid_input("it is a folder"))?;
    let dirs = NewDirs::up_to(dir, &target.owner)?;
    let mut temp = TempFile::create(dir)?;
    while let piece @ [_, ..] = incoming.fill_buf()? {
        temp.file.write_all(piece)?;
        let count = piece.len();
        incoming.consume(count);
    }

    let (uid, gid) = match &old {
        Some(old) if !target.owner_is_named => (old.uid(), old.gid()),
        _ => (target.owner.uid, target.owner.gid),
    };
    // Set the owner before the mode, as a change of owner clears the setuid bit.
    fchown(&temp.file, Some(uid), Some(gid))?;
    let mode = target.mode.or(old.map(|old| old.mode())).unwrap_or(0o644);
    temp.file.set_permissions(Permissions::from_mode(mode))?;
    fs::rename(&temp.path, &path)?;
    UNSYNCED.add(&path);
    dirs.keep();
    Ok(())
}

/// Puts a file of the agent's own at `path`, in one step.
pub fn replace_file(path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let mut temp = TempFile::create(path.parent().unwrap_or(path))?;
    temp.file.write_all(content)?;
    temp.file.set_permissions(Permissions::from_mode(mode))?;
    fs::rename(&temp.path, path)
}

fn require_regular(metadata: &Metadata) -> io::Result<()> {
    let kind = match metadata.file_type() {
        kind if kind.is_file() => return Ok(()),
        kind if kind.is_dir() => {
            return Err(invalid_input("it is a folder; transfer it as an archive"));
        }
        kind if kind.is_fifo() => "FIFO",
        kind if kind.is_socket() => "socket",
        _ => "device",
    };
    Err(invalid_input(format!("it is a {kind}, not a regular file; use a command")))
}

/// Where a chain of symlinks ends, and what is there, if anything.
fn follow_symlinks(path: &Path) -> io::Result<(PathBuf, Option<Metadata>)> {
    let mut path = path.to_owned();
    for _ in 0..SYMLINK_HOPS {
        match fs::symlink_metadata(&path) {
            Ok(found) if found.is_symlink() => path = path.with_file_name(fs::read_link(&path)?),
            Ok(found) => return Ok((path, Some(found))),
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok((path, None)),
            Err(error) => return Err(error),
        }
    }
    Err(io::Error::from_raw_os_error(libc::ELOOP))
}

/// Whether this is the temporary name of an unfinished upload.
pub fn is_temp_file(name: &OsStr) -> bool {
    let random = name.to_str().and_then(|name| name.strip_prefix(TEMP_PREFIX));
    random.is_some_and(|digits| digits.len() == 16 && digits.bytes().all(|b| b.is_ascii_hexdigit()))
}

/// A file under a temporary name, which is removed on drop if it still has that name.
pub struct TempFile {
    pub file: File,
    path: PathBuf,
}

impl TempFile {
    pub fn create(dir: &Path) -> io::Result<Self> {
        let path = dir.join(format!("{TEMP_PREFIX}{:016x}", RandomState::new().hash_one(())));
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&path)?;
        Ok(Self { file, path })
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
