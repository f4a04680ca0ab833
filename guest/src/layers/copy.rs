//! Puts files where a `COPY` or an `ADD` says. Unlike a layer, this removes no directory, and
//! leaves symlinks to directories as they are.

use std::{
    io::{self, Read},
    path::Path,
};

use nix::sys::time::TimeSpec;

use super::{
    at,
    entry::{Entry, Kind, Writer},
    invalid_input,
    root::{Owner, Root},
    tar::Reader,
};
use crate::files::Target;

pub struct CopyTarget<'a> {
    pub destination: &'a Path,
    /// These override each entry's own owner and mode.
    pub owner: Option<Owner>,
    pub mode: Option<u32>,
    /// Whether a directory that exists inside the destination takes its entry's attributes.
    pub updates_dirs: bool,
}

impl<'a> CopyTarget<'a> {
    pub fn of(target: &'a Target, updates_dirs: bool) -> Self {
        let owner = target.owner_is_named.then_some((target.owner.uid, target.owner.gid));
        Self { destination: &target.path, owner, mode: target.mode, updates_dirs }
    }
}

/// Entries go inside the destination. Only if that is no directory, and the first entry is a file,
/// does the file take the destination's name.
pub fn unpack(root: &Root, copy_target: &CopyTarget, tar: impl Read) -> io::Result<()> {
    let CopyTarget { destination, owner, mode, .. } = *copy_target;
    let (mut tar, mut writer) = (Reader::new(tar), Writer::new(root));
    let mut may_rename = root.open_dir(destination).is_err();
    while let Some(mut entry) = tar.next()? {
        let name = entry.path;
        let renames = std::mem::take(&mut may_rename) && matches!(entry.kind, Kind::File);
        entry.path = if renames { destination.into() } else { destination.join(&name) };
        entry.owner = owner.unwrap_or(entry.owner);
        entry.mode = mode.unwrap_or(entry.mode);
        // A context holds no times, and an old one would hide a change from `make`.
        if entry.modified == TimeSpec::new(0, 0) {
            entry.modified = TimeSpec::UTIME_NOW;
        }
        if let Kind::HardLink(target) = &mut entry.kind {
            *target = destination.join(&target);
        }
        let outcome = if name == Path::new("") {
            root.make_dir(destination, owner).map(drop)
        } else {
            add(root, &mut writer, &entry, copy_target, &mut tar)
        };
        outcome.map_err(|error| at(&name, &error))?;
    }
    writer.finish()
}

fn add(
    root: &Root,
    writer: &mut Writer,
    entry: &Entry,
    copy_target: &CopyTarget,
    content: impl Read,
) -> io::Result<()> {
    let slot = root.make_dir_entry(&entry.path, copy_target.owner)?;
    match entry.kind {
        Kind::Dir if copy_target.updates_dirs && slot.is_dir()? => {
            writer.write(entry, &slot, content)
        }
        Kind::Dir if root.open_dir(&entry.path).is_ok() => Ok(()),
        _ if slot.is_dir()? => Err(invalid_input("a folder is in its place")),
        _ => writer.write(entry, &slot, content),
    }
}
