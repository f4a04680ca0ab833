//! The differences between two disks.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{EntryKind, file::encode_raw_path};
use crate::disks::{self, diff_entry};

/// What a diff compares with, and which paths it covers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiffOptions {
    /// The id or name of a snapshot or a sandbox. The default is what the sandbox was created or
    /// branched from.
    pub from: Option<String>,
    /// Only this file or directory, as an absolute path. A patch's paths are relative to it.
    pub path: Option<String>,
    /// Patterns for paths to leave out, as in `.gitignore` but without `!`.
    pub exclude: Vec<String>,
}

impl DiffOptions {
    setters! {
        into from: String;
        into path: String;
    }

    /// Adds a pattern.
    #[must_use]
    pub fn exclude(mut self, pattern: impl Into<String>) -> Self {
        self.exclude.push(pattern.into());
        self
    }
}

open_enum! {
    /// What happened to a path between two disks.
    DiffChange {
        Added = "added",
        Modified = "modified",
        Removed = "removed",
    }
}

open_enum! {
    /// What differs in a modified path. `owner` covers the group too, and `target` is a symlink's.
    Aspect {
        Kind = "kind",
        Content = "content",
        Mode = "mode",
        Owner = "owner",
        Target = "target",
    }
}

/// A path that differs between two disks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct DiffEntry {
    /// Absolute. Bytes that are not UTF-8 show as U+FFFD.
    pub path: String,
    /// The exact path, in URL-safe base64. It is present only if the path is not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path_base64: Option<String>,
    pub change: DiffChange,
    /// What it is on the later disk, or what it was if it was removed.
    pub kind: EntryKind,
    /// Its size in bytes on that same disk. A directory's is 0.
    pub size: u64,
    /// Empty unless it was modified.
    pub changed: Vec<Aspect>,
    /// Null if it was added.
    pub before: Option<FileAttributes>,
    /// Null if it was removed.
    pub after: Option<FileAttributes>,
}

/// A path's metadata on one of the two disks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct FileAttributes {
    pub kind: EntryKind,
    pub size: u64,
    /// Its permissions, in octal.
    pub mode: String,
    pub uid: u32,
    pub gid: u32,
    /// What a symlink holds.
    pub target: Option<String>,
}

impl DiffEntry {
    /// Returns `None` for an entry that neither disk has, or whose path is not absolute. All else
    /// follows from its two sides, so the fields of the result cannot contradict each other.
    pub fn checked(entry: disks::DiffEntry) -> Option<Self> {
        let before = entry.before.map(FileAttributes::from);
        let after = entry.after.map(FileAttributes::from);
        let (change, changed) = match (&before, &after) {
            (None, _) => (DiffChange::Added, Vec::new()),
            (_, None) => (DiffChange::Removed, Vec::new()),
            (Some(old), Some(new)) => {
                (DiffChange::Modified, old.differences(new, entry.content_changed))
            }
        };
        let &FileAttributes { kind, size, .. } = after.as_ref().or(before.as_ref())?;
        let (path, path_base64) = (entry.path, encode_raw_path(&entry.raw_path));
        let is_absolute = path.starts_with('/');
        is_absolute.then_some(Self {
            path,
            path_base64,
            change,
            kind,
            size,
            changed,
            before,
            after,
        })
    }
}

impl FileAttributes {
    fn differences(&self, later: &Self, content_changed: bool) -> Vec<Aspect> {
        let content = match self.kind {
            kind if kind != later.kind => Some(Aspect::Kind),
            EntryKind::Symlink => content_changed.then_some(Aspect::Target),
            _ => content_changed.then_some(Aspect::Content),
        };
        let mode = (self.mode != later.mode).then_some(Aspect::Mode);
        let owner = ((self.uid, self.gid) != (later.uid, later.gid)).then_some(Aspect::Owner);
        [content, mode, owner].into_iter().flatten().collect()
    }
}

impl From<diff_entry::Attributes> for FileAttributes {
    fn from(attributes: diff_entry::Attributes) -> Self {
        Self {
            kind: attributes.kind().into(),
            size: attributes.size,
            mode: format!("{:o}", attributes.mode & 0o7777),
            uid: attributes.uid,
            gid: attributes.gid,
            target: attributes.target,
        }
    }
}
