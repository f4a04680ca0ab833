//! Why a disk could not be read, and the API error that says so.

use std::io;

use coppice_proto::Code;

pub type Result<T> = std::result::Result<T, Error>;

/// The errors that a running guest gives too have the agent's words.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The [`Image`](crate::Image) failed, which says nothing about the filesystem.
    #[error("the disk could not be fetched: {0}")]
    Io(#[from] io::Error),
    #[error("the filesystem is corrupt: {0}")]
    Corrupt(String),
    #[error("only a running sandbox can read it, since {0}")]
    Unsupported(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("No such file or directory (os error 2)")]
    NotFound,
    #[error("Not a directory (os error 20)")]
    NotADirectory,
    /// The path leads to this mount point, or under it.
    #[error("`{0}` is not on the disk, so only a running sandbox has it")]
    NotOnDisk(&'static str),
    #[error("{0}")]
    Invalid(String),
    #[error("the caller has gone")]
    Cancelled,
}

impl Error {
    /// Describes the failure to `verb` a path.
    pub fn cannot(self, verb: &str, path: &[u8]) -> coppice_proto::Error {
        self.code().because(format!("cannot {verb} {}: {self}", quoted(path)))
    }

    /// Names the entry of a directory at which a walk failed.
    pub(crate) fn at(mut self, path: &[u8]) -> Self {
        if let Self::Corrupt(why) | Self::TooLarge(why) | Self::Unsupported(why) = &mut self
            && !path.is_empty()
        {
            why.push_str(&format!(", at entry {}", quoted(path)));
        }
        self
    }

    fn code(&self) -> Code {
        match self {
            Self::Io(_) => Code::StoreUnavailable,
            Self::Corrupt(_) | Self::Unsupported(_) => Code::DiskUnreadable,
            Self::TooLarge(_) => Code::TooLarge,
            Self::NotFound => Code::NotFound,
            Self::NotOnDisk(_) => Code::NotOnDisk,
            Self::NotADirectory | Self::Invalid(_) => Code::InvalidRequest,
            Self::Cancelled => Code::Unavailable,
        }
    }
}

impl From<Error> for coppice_proto::Error {
    fn from(error: Error) -> Self {
        error.code().because(error.to_string())
    }
}

/// A name, fit for a message. Messages travel in a header, so it is cut short.
pub(crate) fn quoted(name: &[u8]) -> String {
    format!("`{}`", shortened(&String::from_utf8_lossy(name), 256))
}

/// At most `bytes` of `text`, and a mark if there was more.
pub(crate) fn shortened(text: &str, bytes: usize) -> String {
    let (kept, rest) = text.split_at(text.floor_char_boundary(bytes));
    if rest.is_empty() { kept.to_owned() } else { format!("{kept}…") }
}
