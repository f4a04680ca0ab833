//! The mark that says which snapshot a VM's unsaved changes lie on.
//!
//! Orders say so too, unless they come from a restored backup. Laid on an earlier snapshot than
//! their own, the changes would make a machine that never existed.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::symlink,
    path::Path,
};

use anyhow::Result;
use coppice_proto::cluster::Images;
use prost::Message;

/// A link, since its text is written whole and takes no room on a full disk.
pub const NAME: &str = "base";
/// Nothing has been dropped yet, so the changes fit any snapshot of this VM.
const START: &str = "start";

fn digest(head: &Images) -> String {
    blake3::hash(&head.encode_to_vec()).to_hex()[..32].to_owned()
}

pub fn mark_start(folder: &Path) -> io::Result<()> {
    symlink(START, folder.join(NAME))
}

/// Comes before the changes that `head` holds are dropped.
pub fn mark(folder: &Path, head: &Images) -> Result<()> {
    match fs::remove_file(folder.join(NAME)) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
        _ => {}
    }
    // With no mark nothing fits, which is safe.
    _ = symlink(digest(head), folder.join(NAME));
    Ok(File::open(folder)?.sync_all()?)
}

pub fn fits(folder: &Path, head: &Images) -> bool {
    let mark = fs::read_link(folder.join(NAME));
    mark.is_ok_and(|mark| mark == Path::new(START) || mark == Path::new(&digest(head)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_fit_no_snapshot_before_the_last_that_took_some_of_them() {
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
