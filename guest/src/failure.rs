//! Turns system errors into API errors that a user can act on.

use std::{error::Error as _, ffi::OsStr, io, path::Path};

use coppice_proto::{Code, Error};

/// A name from a request, fit for a message. Messages travel in a header, so it is cut short.
pub fn quoted(name: impl AsRef<OsStr>) -> String {
    format!("`{}`", shortened(&name.as_ref().to_string_lossy(), 256))
}

/// At most `bytes` of `text`, and a mark if there was more.
pub fn shortened(text: &str, bytes: usize) -> String {
    let (kept, rest) = text.split_at(text.floor_char_boundary(bytes));
    if rest.is_empty() { kept.to_owned() } else { format!("{kept}…") }
}

/// Describes the failure to `verb` a path.
pub fn cannot(verb: &str, path: &Path, error: &io::Error) -> Error {
    use io::ErrorKind::*;
    let code = match error.kind() {
        NotFound => Code::NotFound,
        StorageFull | QuotaExceeded => Code::DiskFull,
        PermissionDenied | ReadOnlyFilesystem => Code::Forbidden,
        FileTooLarge => Code::TooLarge,
        ResourceBusy | ExecutableFileBusy | DirectoryNotEmpty | AlreadyExists => Code::Conflict,
        _ => match error.raw_os_error() {
            Some(libc::EIO | libc::EUCLEAN) => Code::Internal,
            Some(libc::ENOMEM | libc::EMFILE | libc::ENFILE) => Code::LimitExceeded,
            _ => Code::InvalidRequest,
        },
    };
    let mut causes = shortened(&error.to_string(), 256);
    if let Some(root) = std::iter::successors(error.source(), |&cause| cause.source()).last() {
        causes = format!("{causes}: {}", shortened(&root.to_string(), 256));
    }
    code.because(format!("cannot {verb} {}: {causes}", quoted(path)))
}
