//! The marker that records which snapshot a VM's unsaved changes are based on.
//!
//! An assignment names that snapshot too, but one from a restored backup may name an older one.
//! Applying the changes to that would produce a state that never existed.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::symlink,
    path::Path,
};

use anyhow::Result;
use coppice_proto::cluster::Images;
use prost::Message;

/// The marker is a symlink, since its target is written atomically and needs no space on a full
/// disk.
pub const NAME: &str = "base";
/// The marker's first value. No changes have been dropped yet, so they fit any snapshot of this VM.
const START: &str = "start";

fn digest(head: &Images) -> String {
    blake3::hash(&head.encode_to_vec()).to_hex()[..32].to_owned()
}

pub fn mark_start(dir: &Path) -> io::Result<()> {
    symlink(START, dir.join(NAME))
}

/// Records `head` as the base. Call it before dropping the changes that `head` holds.
pub fn mark(dir: &Path, head: &Images) -> Result<()> {
    match fs::remove_file(dir.join(NAME)) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
        _ => {}
    }
    // A failure is safe: without a marker, no snapshot fits.
    _ = symlink(digest(head), dir.join(NAME));
    Ok(File::open(dir)?.sync_all()?)
}

pub fn fits(dir: &Path, head: &Images) -> bool {
    let mark = fs::read_link(dir.join(NAME));
    mark.is_ok_and(|mark| mark == Path::new(START) || mark == Path::new(&digest(head)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_fit_only_the_last_committed_snapshot() {
        let dir = tempfile::tempdir().unwrap();
        let heads = ["a", "b"].map(|disk| Images { disk: disk.into(), machine: None });
        let fitting = || heads.each_ref().map(|head| fits(dir.path(), head));
        assert_eq!(fitting(), [false, false]);
        mark_start(dir.path()).unwrap();
        assert_eq!(fitting(), [true, true]);
        mark(dir.path(), &heads[1]).unwrap();
        assert_eq!(fitting(), [false, true]);
    }
}
