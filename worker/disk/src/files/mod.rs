//! The agent's calls that read files, answered from a disk.
//!
//! Requests, answers and errors mean what they do in `guest/src/files`. As there, the work is done
//! as root, and the request's user only gives relative paths their home.

mod accounts;
mod archive;
mod entry;
mod list;
mod read;
mod resolve;
#[cfg(test)]
mod tests;
mod walk;

use std::{
    ffi::OsStr,
    io,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
    sync::OnceLock,
};

use accounts::Accounts;
use coppice_proto::{
    Code,
    agent::{Data, Defaults, Entry, ListRequest, Listing, PathRequest, RangeRequest},
    limits::AGENT_MESSAGE_BYTES,
};
use prost::Message;
use read::Outgoing;
pub use resolve::Resolved;

use crate::{
    Error, Result,
    ext4::{Filesystem, Inode, Kind, to_usize},
};

/// The blocks of metadata that one path, one page of a list or one entry of an archive may read.
/// That is four scans of the largest directory.
const BUDGET_BLOCKS: u64 = 1 << 20;
/// How much of `/etc/passwd` or `/etc/group` is read.
const TABLE_BYTES: usize = 1 << 20;

pub struct Files {
    filesystem: Filesystem,
    /// These are read when first needed, since a read of an absolute path needs neither.
    defaults: OnceLock<Option<Defaults>>,
    accounts: OnceLock<Accounts>,
}

impl Files {
    pub fn new(filesystem: Filesystem) -> Self {
        Self { filesystem, defaults: OnceLock::new(), accounts: OnceLock::new() }
    }

    pub fn filesystem(&self) -> &Filesystem {
        &self.filesystem
    }

    /// Describes a symlink itself, and in `link` what it leads to.
    pub fn stat(&self, request: &PathRequest) -> coppice_proto::Result<Entry> {
        self.at_path(request, "find", |path| {
            let found = self.resolve(path, false)?;
            self.describe(&self.budgeted(), path, &found)
        })
    }

    /// Lists a page, depth first and by name, without following the symlinks that it finds.
    pub fn list(&self, request: &ListRequest) -> coppice_proto::Result<Listing> {
        let folder = request.folder.clone().unwrap_or_default();
        self.at_path(&folder, "list", |path| list::page(self, path, request))
    }

    /// An error from `send` ends the call, here and below.
    pub fn read_file(
        &self,
        request: &PathRequest,
        send: impl FnMut(Data) -> io::Result<()>,
    ) -> coppice_proto::Result<()> {
        self.download(request, send, |file, outgoing| read::whole(self, &file.inode, outgoing))
    }

    pub fn read_range(
        &self,
        request: &RangeRequest,
        send: impl FnMut(Data) -> io::Result<()>,
    ) -> coppice_proto::Result<()> {
        self.download(&request.file.clone().unwrap_or_default(), send, |file, outgoing| {
            read::range(self, &file.inode, request.offset, request.length, outgoing)
        })
    }

    /// Sends a folder's content as a tar, with names relative to the folder.
    pub fn read_archive(
        &self,
        request: &PathRequest,
        send: impl FnMut(Data) -> io::Result<()>,
    ) -> coppice_proto::Result<()> {
        self.download(request, send, |dir, outgoing| archive::pack(self, dir, outgoing))
    }

    /// Makes a request's path absolute. A relative one starts at the template's working directory
    /// or else at the user's home, and one that begins with `~` at home.
    pub fn locate(&self, request: &PathRequest) -> coppice_proto::Result<Vec<u8>> {
        let path =
            if request.raw_path.is_empty() { request.path.as_bytes() } else { &request.raw_path };
        if path.is_empty() {
            return Err(Code::InvalidRequest.because("`path` is empty; name a file or folder"));
        }
        let mut path = PathBuf::from(OsStr::from_bytes(path));
        // A user that the request names must exist, even if the path does not depend on it.
        if path.is_relative() || !(request.user.is_empty() || request.user.starts_with('?')) {
            let (user, workdir) =
                self.defaults()?.map_or(("", ""), |it| (it.user.as_str(), it.workdir.as_str()));
            let home = self.accounts()?.home(&request.user, user)?;
            path = match path.strip_prefix("~") {
                Ok(rest) => Path::new(home).join(rest),
                Err(_) if workdir.is_empty() => Path::new(home).join(&path),
                Err(_) => Path::new("/").join(workdir).join(&path),
            };
        }
        Ok(path.components().collect::<PathBuf>().into_os_string().into_vec())
    }

    /// If `work` fails, the error says that one cannot `verb` the path.
    fn at_path<T>(
        &self,
        request: &PathRequest,
        verb: &str,
        work: impl FnOnce(&[u8]) -> Result<T>,
    ) -> coppice_proto::Result<T> {
        let path = self.locate(request)?;
        work(&path).map_err(|error| error.cannot(verb, &path))
    }

    fn download(
        &self,
        request: &PathRequest,
        mut send: impl FnMut(Data) -> io::Result<()>,
        produce: impl FnOnce(Resolved, &mut Outgoing) -> Result<()>,
    ) -> coppice_proto::Result<()> {
        self.at_path(request, "read", |path| {
            let found = self.resolve(path, true)?;
            let mut outgoing = Outgoing::new(&self.filesystem, found.inode.mode, &mut send);
            produce(found, &mut outgoing)?;
            outgoing.finish()
        })
    }

    fn budgeted(&self) -> Filesystem {
        self.filesystem.with_budget(BUDGET_BLOCKS)
    }

    /// The defaults of a template that was built from an image. The agent keeps them in the disk's
    /// own `/proc`, and ignores a file that it cannot decode.
    fn defaults(&self) -> Result<Option<&Defaults>> {
        let read = || {
            let filesystem = self.budgeted();
            let dir = resolve::child(&filesystem, &filesystem.root()?, b"proc")?;
            let file = resolve::child(&filesystem, &dir, b"coppice-defaults")?;
            self.read_start(&file, AGENT_MESSAGE_BYTES)
        };
        let defaults = cached(&self.defaults, || {
            Ok(if_present(read())?.and_then(|bytes| Defaults::decode(&bytes[..]).ok()))
        });
        Ok(defaults?.as_ref())
    }

    fn accounts(&self) -> Result<&Accounts> {
        let table = |path: &str| -> Result<String> {
            let file = self.resolve(path.as_bytes(), true);
            let bytes = if_present(file.and_then(|it| self.read_start(&it.inode, TABLE_BYTES)))?;
            Ok(String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned())
        };
        cached(&self.accounts, || {
            Ok(Accounts::parse(&table("/etc/passwd")?, &table("/etc/group")?))
        })
    }

    fn read_start(&self, file: &Inode, limit: usize) -> Result<Vec<u8>> {
        if file.kind != Kind::File {
            return Err(Error::NotFound);
        }
        let mut bytes = vec![0; to_usize(file.size).min(limit)];
        self.budgeted().read_at(file, 0, &mut bytes)?;
        Ok(bytes)
    }
}

/// Keeps only a success, so that a failed fetch is tried again.
fn cached<T>(cell: &OnceLock<T>, read: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => read().map(|value| cell.get_or_init(|| value)),
    }
}

/// Tells a path that leads nowhere from a disk that cannot be read.
fn if_present<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(Error::NotFound | Error::NotADirectory | Error::NotOnDisk(_) | Error::Invalid(_)) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// A path in the directory `dir`, which is absolute.
fn join(dir: &[u8], relative: &[u8]) -> Vec<u8> {
    [dir.strip_suffix(b"/").unwrap_or(dir), relative].join(&b'/')
}
