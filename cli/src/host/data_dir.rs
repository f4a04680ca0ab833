//! The directory of one node or one `coppice dev`, and the keys and settings that it keeps there.

use std::{
    env,
    fs::{self, DirBuilder, File, Permissions},
    io::{self, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use coppice_proto::ApiKey;
use coppice_storage::ClusterKey;
use url::Url;

use super::config_file::read_text;
use crate::atomic_file;

pub const SCHEDULER_DIR: &str = "scheduler";
const ENV_FILE: &str = "env";
/// A hard link that keeps the `env` file's disk block between starts, so that a start on a full
/// disk can still write it.
const ENV_SPARE: &str = ".env.spare";
const STORE_FILE: &str = "store.url";

/// A data directory, locked by one process at a time. Dropping it removes the `env` file.
pub struct DataDir {
    path: PathBuf,
    lock: File,
}

impl DataDir {
    pub fn open(path: &Path) -> Result<Self> {
        // Other users may traverse it, to reach an `env` file that they own.
        let made = DirBuilder::new().recursive(true).mode(0o711).create(path);
        made.with_context(|| format!("making {}", path.display()))?;
        let (path, lock) = (path.canonicalize()?, File::create(path.join("lock"))?);
        ensure!(lock.try_lock().is_ok(), "another `coppice` is using {}", path.display());
        _ = fs::remove_file(path.join(ENV_FILE));
        Ok(Self { path, lock })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn scheduler(&self) -> PathBuf {
        self.path.join(SCHEDULER_DIR)
    }

    pub fn worker(&self) -> PathBuf {
        self.path.join("worker")
    }

    pub fn audit_log(&self) -> PathBuf {
        self.path.join("audit.log")
    }

    pub fn certificate(&self) -> PathBuf {
        self.path.join("node.pem")
    }

    /// A random id that distinguishes this directory from an earlier one at the same path.
    pub fn instance_id(&self) -> Result<[u8; 32]> {
        let text = self.read_or_create("mark", || Ok(hex::encode(rand::random::<[u8; 16]>())))?;
        Ok(blake3::hash(text.as_bytes()).into())
    }

    /// A directory for sockets and the pager's mount. It is under `/run` because a socket's path
    /// must be short. Each `instance_id` gives a different directory.
    pub fn runtime(&self, instance_id: &[u8; 32]) -> Result<PathBuf> {
        let digest = blake3::keyed_hash(instance_id, self.path.as_os_str().as_bytes());
        let dir = Path::new("/run/coppice").join(&digest.to_hex()[..12]);
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        Ok(dir)
    }

    pub fn api_key(&self) -> Result<ApiKey> {
        Ok(ApiKey::new(
            self.read_or_create("api.key", || Ok(ApiKey::random().expose().to_owned()))?,
        ))
    }

    pub fn cluster_key(&self) -> Result<ClusterKey> {
        let name = "cluster.key";
        self.read_or_create(name, || {
            ensure!(!self.scheduler().exists(), "it is missing, and no snapshot opens without it");
            Ok(hex::encode(ClusterKey::generate().secret()))
        })?;
        read_cluster_key(&self.path.join(name))
    }

    /// The store that was last [remembered](Self::remember_store), or else a directory in here.
    pub fn store_url(&self) -> Result<String> {
        let folder = || Url::from_file_path(self.path.join("store")).map(String::from).ok();
        self.read(STORE_FILE)?.or_else(folder).context("the data directory has no file URL")
    }

    pub fn remember_store(&self, url: &str) -> Result<()> {
        if self.read(STORE_FILE)?.as_deref() == Some(url) {
            return Ok(());
        }
        self.write(STORE_FILE, url)
    }

    /// Writes the API's URL and key to the `env` file, and returns its path. Under sudo, the
    /// calling user owns the file.
    pub fn write_env_file(&self, url: &str, key: &ApiKey) -> Result<PathBuf> {
        let caller = env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok());
        let (spare, path) = (self.path.join(ENV_SPARE), self.path.join(ENV_FILE));
        let text = format!("{}\n", key.exports(url).trim_end());
        let write = || {
            let mut options = File::options();
            let mut file = options.write(true).create(true).mode(0o600).open(&spare)?;
            file.set_permissions(Permissions::from_mode(0o600))?;
            fchown(&file, Some(caller.unwrap_or(self.lock.metadata()?.uid())), None)?;
            file.write_all(text.as_bytes())?;
            file.set_len(text.len() as u64)?;
            fs::hard_link(&spare, &path)
        };
        write().with_context(|| format!("writing {}", path.display()))?;
        Ok(path)
    }

    /// Reads a file, creating it from `make` if it is missing.
    fn read_or_create(&self, name: &str, make: impl FnOnce() -> Result<String>) -> Result<String> {
        if let Some(text) = self.read(name)? {
            return Ok(text);
        }
        let text = make().with_context(|| format!("reading {}", self.path.join(name).display()))?;
        self.write(name, &text).map(|()| text)
    }

    fn read(&self, name: &str) -> Result<Option<String>> {
        let path = self.path.join(name);
        let exists = path.try_exists().with_context(|| format!("reading {}", path.display()))?;
        exists.then(|| Ok(read_text(&path)?.trim().to_owned())).transpose()
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        let path = self.path.join(name);
        write_private(&path, text).with_context(|| format!("writing {}", path.display()))
    }
}

pub fn read_cluster_key(path: &Path) -> Result<ClusterKey> {
    let secret = hex::FromHex::from_hex(read_text(path)?.trim());
    secret
        .map(ClusterKey::from_bytes)
        .map_err(|_| anyhow!("{} is not 64 hex digits", path.display()))
}

/// Writes a file atomically and durably, readable only by its owner.
pub fn write_private(path: &Path, text: &str) -> io::Result<()> {
    atomic_file::write(path, &format!("{}\n", text.trim_end()), 0o600)
}

impl Drop for DataDir {
    fn drop(&mut self) {
        _ = fs::remove_file(self.path.join(ENV_FILE));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_kept_even_after_an_editor_saved_them() {
        let folder = tempfile::tempdir().unwrap();
        let dir = DataDir::open(folder.path()).unwrap();
        let (api_key, secret) = (dir.api_key().unwrap(), *dir.cluster_key().unwrap().secret());
        let saved = format!("\u{feff}{}\r\n", hex::encode_upper(secret));
        fs::write(folder.path().join("cluster.key"), saved).unwrap();
        assert_eq!(dir.api_key().unwrap(), api_key);
        assert_eq!(*dir.cluster_key().unwrap().secret(), secret);
    }

    #[test]
    fn a_lost_cluster_key_is_not_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let dir = DataDir::open(folder.path()).unwrap();
        fs::create_dir(dir.scheduler()).unwrap();
        assert!(format!("{:#}", dir.cluster_key().unwrap_err()).contains("it is missing"));
        assert!(!folder.path().join("cluster.key").exists());
    }

    #[test]
    fn a_later_start_needs_no_new_file() {
        let folder = tempfile::tempdir().unwrap();
        let start = |url| {
            let dir = DataDir::open(folder.path()).unwrap();
            let key = dir.api_key().unwrap();
            dir.remember_store("s3://bucket").unwrap();
            let env = dir.write_env_file(url, &key).unwrap();
            assert_eq!(fs::read_to_string(env).unwrap().trim(), key.exports(url).trim());
            // While a file is open, no other can take its inode's number.
            [ENV_FILE, STORE_FILE].map(|name| File::open(folder.path().join(name)).unwrap())
        };
        let inodes = |files: &[File; 2]| files.each_ref().map(|it| it.metadata().unwrap().ino());
        assert_eq!(inodes(&start("http://127.0.0.1:40000")), inodes(&start("http://[::1]:80")));
        assert!(!folder.path().join(ENV_FILE).exists());
    }

    #[test]
    fn a_folder_has_one_user_at_a_time() {
        let folder = tempfile::tempdir().unwrap();
        let _first = DataDir::open(folder.path()).unwrap();
        let error = DataDir::open(folder.path()).err().unwrap();
        assert!(error.to_string().contains("another `coppice` is using"));
    }
}
