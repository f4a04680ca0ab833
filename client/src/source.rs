//! What files are read from.

use std::ops::Deref;

/// A sandbox or a snapshot, by id or name. A plain string converts into a sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Sandbox(String),
    Snapshot(String),
}

impl Source {
    pub fn sandbox(sandbox: impl Into<String>) -> Self {
        Self::Sandbox(sandbox.into())
    }

    pub fn snapshot(snapshot: impl Into<String>) -> Self {
        Self::Snapshot(snapshot.into())
    }

    /// The segments of one of its routes.
    pub(crate) fn route<'a>(&'a self, rest: &[&'a str]) -> Vec<&'a str> {
        let own = match self {
            Self::Sandbox(sandbox) => ["sandboxes", sandbox],
            Self::Snapshot(snapshot) => ["snapshots", snapshot],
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
