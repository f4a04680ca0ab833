//! What a sandbox's folders hold, and how that changes.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Timestamp, file::encode_raw_path};
use crate::agent::{self, change, entry};

open_enum! {
    /// What an entry is. `other` is a socket, a FIFO or a device.
    EntryKind {
        File = "file",
        Folder = "folder",
        Symlink = "symlink",
        Other = "other",
    }
}

/// A file, a folder or a symlink.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Entry {
    pub name: String,
    /// Absolute. Bytes that are not UTF-8 show as U+FFFD.
    pub path: String,
    /// The exact path, in URL-safe base64. A stored disk gives it if the path is not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_base64: Option<String>,
    pub kind: EntryKind,
    pub size_bytes: u64,
    /// Its permissions, in octal.
    pub mode: String,
    /// A name, or the number where there is none.
    pub owner: String,
    pub group: String,
    pub modified_at: Timestamp,
    /// What a symlink holds.
    pub target: Option<String>,
    /// What a symlink leads to, unless that is missing.
    pub target_kind: Option<EntryKind>,
    /// Present, and true, if it was read from a disk that may lack its guest's last writes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_be_behind: bool,
}

/// Makes a folder, and those above it. One that is there already is no error.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MakeFolder {
    pub path: String,
    /// The guest user. Relative paths start in its home directory, and it owns new files.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
}

impl From<super::GuestPath> for MakeFolder {
    fn from(at: super::GuestPath) -> Self {
        Self { path: at.path, user: at.user }
    }
}

/// Gives a file or folder a new path on the same filesystem, in one step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct MoveFile {
    pub source: String,
    /// The whole new path, not a folder to move into. The folders above it are made.
    pub destination: String,
    /// Replaces a file, or an empty folder, that is in the way.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overwrite: Option<bool>,
    /// The guest user. Relative paths start in its home directory, and it owns new directories.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
}

impl MoveFile {
    pub fn new(source: impl Into<String>, destination: impl Into<String>) -> Self {
        Self { source: source.into(), destination: destination.into(), overwrite: None, user: None }
    }

    setters! {
        overwrite: bool;
        into user: String;
    }
}

open_enum! {
    /// What happened to a path. A move is `renamed` at the old one and `created` at the new.
    /// `overflow` has no path, and means that changes were missed.
    FileChangeKind {
        Created = "created",
        Written = "written",
        Metadata = "metadata",
        Renamed = "renamed",
        Removed = "removed",
        Overflow = "overflow",
    }
}

/// The data of a watch's `change` event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct FileChange {
    pub kind: FileChangeKind,
    /// Relative to the watched folder.
    pub path: String,
    pub is_folder: bool,
}

impl From<entry::Kind> for EntryKind {
    fn from(kind: entry::Kind) -> Self {
        match kind {
            entry::Kind::File => Self::File,
            entry::Kind::Folder => Self::Folder,
            entry::Kind::Symlink => Self::Symlink,
            entry::Kind::Other => Self::Other,
        }
    }
}

impl From<agent::Entry> for Entry {
    fn from(entry: agent::Entry) -> Self {
        let resolved = entry.link.as_ref().and_then(|link| link.resolved.as_ref());
        Self {
            name: entry.path.rsplit('/').next().unwrap_or_default().to_owned(),
            kind: entry.kind().into(),
            target_kind: resolved.map(|end| end.kind().into()),
            target: entry.link.map(|link| link.target),
            path: entry.path,
            path_base64: encode_raw_path(&entry.raw_path),
            size_bytes: entry.size,
            mode: format!("{:o}", entry.mode & 0o7777),
            owner: entry.owner,
            group: entry.group,
            modified_at: Timestamp::from_unix_ms(entry.modified_unix_ms),
            may_be_behind: false,
        }
    }
}

impl From<agent::Change> for FileChange {
    fn from(change: agent::Change) -> Self {
        let kind = match change.kind() {
            change::Kind::Created => FileChangeKind::Created,
            change::Kind::Written => FileChangeKind::Written,
            change::Kind::Metadata => FileChangeKind::Metadata,
            change::Kind::Renamed => FileChangeKind::Renamed,
            change::Kind::Removed => FileChangeKind::Removed,
            change::Kind::Overflow => FileChangeKind::Overflow,
        };
        Self { kind, path: change.path, is_folder: change.is_folder }
    }
}
