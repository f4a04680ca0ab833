//! What holds the files that are read or written.

use std::ops::Deref;

/// A sandbox, a snapshot or a volume, by id or name. A plain string converts into a sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Sandbox(String),
    /// It can only be read.
    Snapshot(String),
    /// `VOLUME`, or `VOLUME@VERSION`, which can only be read.
    Volume(String),
}

impl Source {
    pub fn sandbox(sandbox: impl Into<String>) -> Self {
        Self::Sandbox(sandbox.into())
    }

    pub fn snapshot(snapshot: impl Into<String>) -> Self {
        Self::Snapshot(snapshot.into())
    }

    pub fn volume(volume: impl Into<String>) -> Self {
        Self::Volume(volume.into())
    }

    /// The segments of one of its routes.
    pub(crate) fn route<'a>(&'a self, rest: &[&'a str]) -> Vec<&'a str> {
        let own = match self {
            Self::Sandbox(sandbox) => ["sandboxes", sandbox],
            Self::Snapshot(snapshot) => ["snapshots", snapshot],
            Self::Volume(volume) => ["volumes", volume],
        };
        [&own, rest].concat()
    }
}

impl From<&str> for Source {
    fn from(sandbox: &str) -> Self {
        Self::sandbox(sandbox)
    }
}

/// Takes what a `&str` parameter would coerce, such as a `&String`.
impl<T: Deref<Target: AsRef<str>>> From<&T> for Source {
    fn from(sandbox: &T) -> Self {
        Self::sandbox((**sandbox).as_ref())
    }
}

impl From<&Self> for Source {
    fn from(source: &Self) -> Self {
        source.clone()
    }
}
