//! Lays one layer of an image over those below it.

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
    found, refusal,
    root::{Place, Root},
    tar::Reader,
};

/// Begins the name of an entry that removes its namesake.
const WHITEOUT: &[u8] = b".wh.";
/// After that prefix, it empties its folder.
const OPAQUE: &[u8] = b".wh..opq";
/// Begins the names that AUFS kept its own books under.
const BOOKKEEPING: &[u8] = b".wh..wh.";

pub fn apply(root: &Root, tar: impl Read) -> io::Result<()> {
    let (mut tar, mut writer) = (Reader::new(tar), Writer::new(root));
    // A whiteout hides only what lower layers hold, wherever in this one it stands.
    let mut written = HashSet::new();
    while let Some(entry) = tar.next()? {
        let name = entry.path.file_name().unwrap_or_default().as_bytes();
        let folder = entry.path.parent().unwrap_or(Path::new(""));
        let outcome = if let Some(hidden) = name.strip_prefix(WHITEOUT) {
            hide(root, folder, hidden, &|place| Ok(written.contains(&place.identity()?)))
        } else if folder.as_os_str().as_bytes().starts_with(BOOKKEEPING) {
            Ok(())
        } else {
            root.make_place(&entry.path, None).and_then(|place| {
                written.insert(place.identity()?);
                writer.write(&entry, &place, &mut tar)
            })
        };
        outcome.map_err(|error| at(&entry.path, &error))?;
    }
    writer.finish()
}

fn hide(
    root: &Root,
    folder: &Path,
    name: &[u8],
    kept: &impl Fn(&Place) -> io::Result<bool>,
) -> io::Result<()> {
    if matches!(name, b"" | b"." | b"..") {
        return Err(refusal("the whiteout names no file"));
    }
    let Some(folder) = found(root.folder(folder))? else { return Ok(()) };
    let hidden = match name {
        OPAQUE => folder.children()?,
        name => vec![folder.place(OsStr::from_bytes(name))],
    };
    hidden.iter().try_for_each(|place| place.remove(kept).map(drop))
}
