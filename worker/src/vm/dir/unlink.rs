//! Removes a VM's files without waiting for the filesystem to free their blocks, which takes tens
//! of milliseconds for small files and seconds for a large workspace.
//!
//! A file is freed when it is last closed, so these hold each open while its name goes. After a
//! crash the kernel frees it.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tokio::{sync::oneshot, task::spawn_blocking};

/// Removes files and directory trees, in order, and follows no symlink. Returns when the names are
/// gone. The space is freed later.
pub async fn remove(paths: Vec<PathBuf>) -> Result<()> {
    let (done, outcome) = oneshot::channel();
    spawn_blocking(move || {
        let mut held = Vec::new();
        _ = done.send(paths.iter().try_for_each(|path| {
            unlink(path, &mut held).with_context(|| format!("clearing {}", path.display()))
        }));
        // This is the slow part.
        drop(held);
    });
    outcome.await?
}

/// A path that is already gone is no error.
fn unlink(path: &Path, held: &mut Vec<File>) -> io::Result<()> {
    let flags = libc::O_PATH | libc::O_NOFOLLOW;
    // If this open fails for lack of descriptors, the removal only takes longer.
    held.extend(File::options().read(true).custom_flags(flags).open(path));
    let outcome = fs::remove_file(path).or_else(|error| {
        if error.kind() != ErrorKind::IsADirectory {
            return Err(error);
        }
        fs::read_dir(path)?.try_for_each(|entry| unlink(&entry?.path(), held))?;
        fs::remove_dir(path)
    });
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use nix::{sys::stat::Mode, unistd::mkfifo};

    use super::*;

    #[tokio::test]
    async fn removal_skips_missing_paths_and_follows_no_link() {
        let dir = tempfile::tempdir().unwrap();
        let [doomed, other] = ["doomed", "other"].map(|name| dir.path().join(name));
        for dir in [&doomed, &other] {
            fs::create_dir_all(dir.join("layers")).unwrap();
            fs::write(dir.join("layers/data"), "work").unwrap();
        }
        symlink(&other, doomed.join("link")).unwrap();
        mkfifo(&doomed.join("console"), Mode::S_IRWXU).unwrap();

        remove(vec![doomed.join("missing"), doomed.clone()]).await.unwrap();
        assert!(!doomed.exists());
        assert_eq!(fs::read(other.join("layers/data")).unwrap(), b"work");
    }
}
