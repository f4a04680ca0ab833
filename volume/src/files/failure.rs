//! Why a call on a volume's files failed, in words that a user can act on.

use coppice_proto::{Code, Error};

use crate::Errno;

/// Messages travel in a header, so a path in one is cut short.
const QUOTED_BYTES: usize = 256;

pub(super) type Result<T> = std::result::Result<T, Failure>;

/// An error that does not yet say which call failed.
#[derive(Debug)]
pub(super) struct Failure(Error);

impl Failure {
    pub fn is_not_found(&self) -> bool {
        self.0.code == Code::NotFound
    }

    /// Names the entry of an archive that it concerns.
    pub fn at(self, entry: &[u8]) -> Self {
        Self(self.0.code.because(format!("{}, at entry {}", self.0.message, quoted(entry))))
    }

    /// `stall` is what the back end says of its store, which may be why it refused.
    pub fn explain(self, verb: &str, path: &[u8], stall: Option<String>) -> Error {
        let stall = stall.map(|stall| format!(" ({stall})")).unwrap_or_default();
        self.0.code.because(format!("cannot {verb} {}: {}{stall}", quoted(path), self.0.message))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error)
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        let (code, cause) = match errno {
            Errno::ENOENT => (Code::NotFound, None),
            Errno::EEXIST | Errno::ENOTEMPTY => (Code::Conflict, None),
            Errno::ESTALE => {
                (Code::Conflict, Some("another writer or a new leader interrupted it"))
            }
            Errno::EDQUOT => (Code::QuotaExceeded, Some("the quota of `volume_bytes` is used up")),
            Errno::ENOSPC => (Code::DiskFull, Some("the volume cannot hold more names")),
            Errno::EFBIG => (Code::TooLarge, None),
            Errno::EROFS | Errno::EACCES => (Code::Forbidden, None),
            Errno::EIO => (Code::Internal, Some("the volume's data is damaged or cannot be read")),
            _ => (Code::InvalidRequest, None),
        };
        Self(code.because(cause.unwrap_or(errno.desc())))
    }
}

pub(super) fn invalid(why: impl Into<String>) -> Failure {
    Failure(Code::InvalidRequest.because(why))
}

fn quoted(path: &[u8]) -> String {
    let mark = if path.len() > QUOTED_BYTES { "…" } else { "" };
    format!("`{}{mark}`", String::from_utf8_lossy(&path[..path.len().min(QUOTED_BYTES)]))
}
