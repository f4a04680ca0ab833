//! Files in a sandbox.

use base64::{Engine, prelude::BASE64_URL_SAFE};

/// In the answer to a download: the permission bits of the file or folder, in octal.
pub const MODE_HEADER: &str = "coppice-mode";
/// In the answer to a read of a stored disk: `true` if the disk may lack its guest's last writes.
pub const BEHIND_HEADER: &str = "coppice-may-be-behind";

/// The query of a file or archive request. A plain path converts into one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GuestPath {
    /// A relative path, or one that starts with `~`, resolves against the user's home.
    pub path: String,
    /// The `path_base64` of an entry whose path is not UTF-8. It replaces `path`, and only reads of
    /// a stored disk take it.
    pub path_base64: Option<String>,
    /// The guest user, who owns uploaded files. The default is root.
    pub user: Option<String>,
    /// The permission bits of an uploaded file.
    pub mode: Option<u32>,
}

impl GuestPath {
    pub fn new(path: impl Into<String>) -> Self {
        Self { path: path.into(), path_base64: None, user: None, mode: None }
    }

    setters! {
        into path_base64: String;
        into user: String;
        mode: u32;
    }
}

impl<T: Into<String>> From<T> for GuestPath {
    fn from(path: T) -> Self {
        Self::new(path)
    }
}

/// The `path_base64` for a message's `raw_path`, which is empty if the path is UTF-8.
pub(super) fn encode_raw_path(raw_path: &[u8]) -> Option<String> {
    (!raw_path.is_empty()).then(|| BASE64_URL_SAFE.encode(raw_path))
}
