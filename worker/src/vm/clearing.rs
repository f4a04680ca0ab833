//! Removes a VM's files without waiting for the filesystem to free their blocks, which takes tens
//! of milliseconds for small files and seconds for a large workspace.
//!
//! A file is freed when it is last closed, so these hold each open while its name goes. After a
//! crash the kernel frees it.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

/// What has been removed, and takes room until this is dropped.
#[derive(Default)]
pub struct Removed(Vec<File>);

impl Removed {
    /// Removes a file, or a folder with all that is in it. It follows no link.
    pub fn add(&mut self, path: &Path) -> io::Result<()> {
        // Out of descriptors, the removal only takes longer.
        let held =
            File::options().read(true).custom_flags(libc::O_PATH | libc::O_NOFOLLOW).open(path);
        self.0.extend(held);
        if !path.symlink_metadata()?.is_dir() {
            return fs::remove_file(path);
        }
        fs::read_dir(path)?.try_for_each(|entry| self.add(&entry?.path()))?;
        fs::remove_dir(path)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use nix::{sys::stat::Mode, unistd::mkfifo};

    use super::*;

    #[test]
    fn names_go_at_once_and_no_link_is_followed() {
        let dir = tempfile::tempdir().unwrap();
        let [doomed, other] = ["doomed", "other"].map(|name| dir.path().join(name));
        for folder in [&doomed, &other] {
            fs::create_dir_all(folder.join("layers")).unwrap();
            fs::write(folder.join("layers/data"), "work").unwrap();
        }
        symlink(&other, doomed.join("link")).unwrap();
        mkfifo(&doomed.join("console"), Mode::S_IRWXU).unwrap();

        let mut removed = Removed::default();
        removed.add(&doomed).unwrap();
        assert!(!doomed.exists());
        assert_eq!(removed.0.len(), 5);
        assert_eq!(fs::read(other.join("layers/data")).unwrap(), b"work");
    }
}
