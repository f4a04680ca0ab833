//! Files and directories in and out. The agent does this as root; the request's user gives relative
//! paths their home and new files their owner.
//!
//! The work is plain blocking code, and `transfer` connects it to the calls' streams.

mod archive;
mod attributes;
mod entry;
mod file;
mod in_place;
mod list;
#[cfg(test)]
mod tests;
mod transfer;
mod unsynced;

use std::{
    fs, io,
    os::unix::fs::lchown,
    path::{Path, PathBuf},
};

pub use archive::{pack, unpack};
use coppice_proto::{Code, Result, agent::PathRequest};
pub use entry::{create_dir, describe, rename, set_attributes, stat};
pub use file::{is_temp_file, open_regular, read_file, read_range, replace_file, write_file};
pub use in_place::is_mount_point;
pub use list::list;
pub use transfer::{Target, download, upload};
pub use unsynced::UNSYNCED;

use crate::{failure::cannot, user::User};

/// Removes a file, a symlink itself, or a directory with all that it holds.
pub async fn remove(request: PathRequest) -> Result<()> {
    at_path(request, "remove", |path, _| {
        if !fs::symlink_metadata(path)?.is_dir() {
            fs::remove_file(path)?;
        } else if fs::canonicalize(path)?.parent().is_none() {
            return Err(invalid_input("it is the root folder"));
        } else {
            fs::remove_dir_all(path)?;
        }
        UNSYNCED.add_parent_of(path);
        Ok(())
    })
    .await
}

/// Does `work` on a thread of its own. If it fails, the error says that one cannot `verb` the path.
pub async fn at_path<T: Send + 'static>(
    request: PathRequest,
    verb: &'static str,
    work: impl FnOnce(&Path, &User) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(move || {
        let (path, user) = locate(&request.path, &request.user)?;
        work(&path, &user).map_err(|error| cannot(verb, &path, &error))
    })
    .await
    .map_err(|error| Code::Internal.because(format!("the work was interrupted: {error}")))?
}

fn locate(path: &str, user: &str) -> Result<(PathBuf, User)> {
    if path.is_empty() {
        return Err(Code::InvalidRequest.because("`path` is empty; name a file or folder"));
    }
    let user = User::find(user)?;
    Ok((user.resolve(path), user))
}

fn invalid_input(why: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, why.into())
}

/// Makes one directory for `owner`, and says whether it had to.
fn make_dir(path: &Path, owner: &User) -> io::Result<bool> {
    match fs::create_dir(path) {
        Ok(()) => lchown(path, Some(owner.uid), Some(owner.gid)).map(|()| true),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        Err(error) => Err(error),
    }
}

/// The directories made on the way to a target. Unless kept, those still empty are removed again.
struct NewDirs(Vec<PathBuf>);

impl NewDirs {
    fn up_to(dir: &Path, owner: &User) -> io::Result<Self> {
        let missing: Vec<_> = dir.ancestors().take_while(|path| !path.exists()).collect();
        let mut made = Self(Vec::new());
        for path in missing.into_iter().rev() {
            if make_dir(path, owner)? {
                made.0.push(path.to_owned());
            }
        }
        Ok(made)
    }

    fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for NewDirs {
    fn drop(&mut self) {
        for path in self.0.iter().rev() {
            let _ = fs::remove_dir(path);
        }
    }
}
