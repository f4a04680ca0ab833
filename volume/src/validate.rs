//! The checks of a request's arguments, which hold for every back end.

use coppice_proto::volumes::{Create, DATA_BYTES, NAME_BYTES, request::Operation};
use nix::libc::{S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFMT, S_IFREG, S_IFSOCK};

use crate::{Errno, limits};

/// The bits of a mode that are not its type.
pub(crate) const PERMISSIONS: u32 = 0o7777;

pub(crate) fn check(operation: &Operation) -> Result<(), Errno> {
    match operation {
        Operation::Lookup(lookup) => check_name(&lookup.name),
        Operation::ReadDirectory(read) => require(read.after.len() <= NAME_BYTES, Errno::EINVAL),
        Operation::Open(open) => require(open.handle != 0, Errno::EINVAL),
        Operation::Read(read) => require(read.length as usize <= DATA_BYTES, Errno::EINVAL),
        Operation::Create(create) => check_name(&create.name).and(check_type(create)),
        Operation::Link(link) => check_name(&link.name),
        Operation::Remove(remove) => check_name(&remove.name),
        Operation::Rename(rename) => check_name(&rename.name).and(check_name(&rename.new_name)),
        Operation::Write(write) => {
            require(write.data.len() <= DATA_BYTES, Errno::EINVAL)?;
            check_size(write.offset.saturating_add(write.data.len() as u64))
        }
        Operation::Truncate(truncate) => check_size(truncate.size),
        Operation::GetAttributes(_)
        | Operation::ReadLink(_)
        | Operation::GetUsage(_)
        | Operation::Close(_)
        | Operation::Sync(_)
        | Operation::SetAttributes(_)
        | Operation::Publish(_) => Ok(()),
    }
}

fn check_name(name: &[u8]) -> Result<(), Errno> {
    require(name.len() <= NAME_BYTES, Errno::ENAMETOOLONG)?;
    let is_special = matches!(name, b"" | b"." | b"..");
    require(!is_special && !name.contains(&b'/') && !name.contains(&0), Errno::EINVAL)
}

fn check_size(size: u64) -> Result<(), Errno> {
    require(size <= limits::FILE_BYTES, Errno::EFBIG)
}

/// Checks that a new file has a known type, and only what that type can have.
fn check_type(create: &Create) -> Result<(), Errno> {
    let Create { mode, target, handle, .. } = create;
    let kind = mode & S_IFMT;
    let is_known =
        matches!(kind, S_IFREG | S_IFDIR | S_IFLNK | S_IFIFO | S_IFSOCK | S_IFCHR | S_IFBLK);
    require(is_known && mode & !(S_IFMT | PERMISSIONS) == 0, Errno::EINVAL)?;
    require(*handle == 0 || kind == S_IFREG, Errno::EINVAL)?;
    require(target.len() <= limits::TARGET_BYTES, Errno::ENAMETOOLONG)?;
    require(target.is_empty() != (kind == S_IFLNK) && !target.contains(&0), Errno::EINVAL)
}

pub(crate) fn require(holds: bool, otherwise: Errno) -> Result<(), Errno> {
    if holds { Ok(()) } else { Err(otherwise) }
}
