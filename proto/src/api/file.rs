//! Files in a sandbox.

/// In the answer to a download: the permission bits of the file or folder, in octal.
pub const MODE_HEADER: &str = "coppice-mode";

/// The query of a file or archive request. A plain path converts into one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GuestPath {
    /// A relative path, or one that starts with `~`, resolves against the user's home.
    pub path: String,
    /// The guest user, who owns uploaded files. The default is root.
    pub user: Option<String>,
    /// The permission bits of an uploaded file.
    pub mode: Option<u32>,
}

impl GuestPath {
    pub fn new(path: impl Into<String>) -> Self {
        Self { path: path.into(), user: None, mode: None }
    }

    setters! {
        into user: String;
        mode: u32;
    }
}

impl<T: Into<String>> From<T> for GuestPath {
    fn from(path: T) -> Self {
        Self::new(path)
    }
}
