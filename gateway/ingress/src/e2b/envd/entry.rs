//! A file's description, as E2B's clients read it.

use coppice_proto::{
    agent::{Entry, entry::Kind},
    api::{Map, Timestamp},
};
use serde_json::{Value, json};

/// The prefix, after `user.`, of the extended attributes that hold a file's metadata.
pub const METADATA_PREFIX: &str = "e2b.";

/// A symlink has the type and mode of what it leads to, unless that is missing.
pub fn view(entry: &Entry) -> Value {
    let end = resolved(entry);
    let kind = match end.kind() {
        Kind::Folder => "FILE_TYPE_DIRECTORY",
        Kind::Symlink => "FILE_TYPE_SYMLINK",
        // Clients drop what has no type from their lists.
        Kind::File | Kind::Other => "FILE_TYPE_FILE",
    };
    let target = entry
        .link
        .as_ref()
        .map(|link| link.resolved.as_ref().map_or(&link.target, |end| &end.path));
    json!({
        "name": name(entry),
        "path": entry.path,
        "type": kind,
        "size": entry.size.min(i64::MAX.cast_unsigned()).to_string(),
        "mode": end.mode & 0o777,
        "permissions": permissions(entry),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": Timestamp::from_unix_ms(entry.modified_unix_ms),
        "symlinkTarget": target,
        "isSymlink": target.is_some(),
        "metadata": metadata(entry),
    })
}

pub fn name(entry: &Entry) -> &str {
    entry.path.rsplit('/').next().filter(|name| !name.is_empty()).unwrap_or("/")
}

pub fn metadata(entry: &Entry) -> Map {
    let pairs = resolved(entry).attributes.iter().filter_map(|(name, value)| {
        let key = name.strip_prefix(METADATA_PREFIX)?;
        Some((key.to_owned(), String::from_utf8_lossy(value).into_owned()))
    });
    pairs.collect()
}

fn resolved(entry: &Entry) -> &Entry {
    entry.link.as_ref().and_then(|link| link.resolved.as_deref()).unwrap_or(entry)
}

fn permissions(entry: &Entry) -> String {
    let kind = match entry.kind() {
        Kind::File => '-',
        Kind::Folder => 'd',
        Kind::Symlink => 'L',
        Kind::Other => '?',
    };
    let bits = "rwxrwxrwx".chars().zip((0..9).rev());
    let bits = bits.map(|(letter, bit)| if entry.mode >> bit & 1 == 1 { letter } else { '-' });
    [kind].into_iter().chain(bits).collect()
}
