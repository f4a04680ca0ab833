//! Applies one image layer on top of those below it.

use std::{
    collections::HashSet,
    ffi::OsStr,
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use super::{
    at,
    entry::Writer,
    found, invalid_input,
    root::{DirEntry, Root},
    tar::Reader,
};

/// The prefix of a whiteout: an entry that deletes the file with the rest of its name.
const WHITEOUT: &[u8] = b".wh.";
/// After the whiteout prefix, this name empties its directory.
const OPAQUE: &[u8] = b".wh..opq";
/// The prefix of AUFS's own metadata files, which are skipped.
const AUFS_METADATA: &[u8] = b".wh..wh.";

pub fn apply(root: &Root, tar: impl Read) -> io::Result<()> {
    let (mut tar, mut writer) = (Reader::new(tar), Writer::new(root));
    // A whiteout hides only what lower layers hold, wherever it comes in this layer.
    let mut written = HashSet::new();
    while let Some(entry) = tar.next()? {
        let name = entry.path.file_name().unwrap_or_default().as_bytes();
        let dir = entry.path.parent().unwrap_or(Path::new(""));
        let outcome = if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            apply_whiteout(root, dir, hidden, &|slot| Ok(written.contains(&slot.identity()?)))
        } else if dir.as_os_str().as_bytes().starts_with(AUFS_METADATA) {
            Ok(())
        } else {
            root.make_dir_entry(&entry.path, None).and_then(|slot| {
                written.insert(slot.identity()?);
                writer.write(&entry, &slot, &mut tar)
            })
        };
        outcome.map_err(|error| at(&entry.path, &error))?;
    }
    writer.finish()
}

fn apply_whiteout(
    root: &Root,
    dir: &Path,
    name: &[u8],
    kept: &impl Fn(&DirEntry) -> io::Result<bool>,
) -> io::Result<()> {
    if matches!(name, b"" | b"." | b"..") {
        return Err(invalid_input("the whiteout names no file"));
    }
    let Some(dir) = found(root.open_dir(dir))? else { return Ok(()) };
    let hidden = match name {
        OPAQUE => dir.children()?,
        name => vec![dir.entry(OsStr::from_bytes(name))],
    };
    hidden.iter().try_for_each(|slot| slot.remove(kept).map(drop))
}
