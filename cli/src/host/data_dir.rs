//! The folder of one `coppice dev`, and the keys and settings that it keeps there.

use std::{
    env,
    fs::{self, DirBuilder, File},
    io::{ErrorKind, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{DirBuilderExt, fchown},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use coppice_proto::ApiKey;
use coppice_storage::ClusterKey;
use tempfile::NamedTempFile;
use url::Url;

const ENV_FILE: &str = "env";
const STORE_FILE: &str = "store.url";

/// Held by one process at a time. Dropping it takes the `env` file away.
pub struct DataDir {
    path: PathBuf,
    _lock: File,
}

impl DataDir {
    pub fn open(path: &Path) -> Result<Self> {
        // Others may pass through, to an `env` file that is theirs.
        let made = DirBuilder::new().recursive(true).mode(0o711).create(path);
        made.with_context(|| format!("making {}", path.display()))?;
        let (path, lock) = (path.canonicalize()?, File::create(path.join("lock"))?);
        ensure!(lock.try_lock().is_ok(), "another `coppice dev` is using {}", path.display());
        _ = fs::remove_file(path.join(ENV_FILE));
        Ok(Self { path, _lock: lock })
    }

    pub fn scheduler(&self) -> PathBuf {
        self.path.join("scheduler")
    }

    pub fn worker(&self) -> PathBuf {
        self.path.join("worker")
    }

    /// A folder for sockets and the pager's mount. A socket's path must be short, and the data
    /// folder's may not be. The key tells this folder from an earlier one at the same path.
    pub fn runtime(&self, key: &ApiKey) -> Result<PathBuf> {
        let digest = blake3::keyed_hash(&key.digest(), self.path.as_os_str().as_bytes());
        let dir = Path::new("/run/coppice").join(&digest.to_hex()[..12]);
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        Ok(dir)
    }

    pub fn api_key(&self) -> Result<ApiKey> {
        Ok(ApiKey::new(self.kept("api.key", || Ok(ApiKey::random().expose().to_owned()))?))
    }

    pub fn cluster_key(&self) -> Result<ClusterKey> {
        let name = "cluster.key";
        let text = self.kept(name, || {
            ensure!(!self.scheduler().exists(), "it is missing, and no snapshot opens without it");
            Ok(hex::encode(ClusterKey::generate().secret()))
        })?;
        let secret = hex::FromHex::from_hex(text);
        let malformed = || anyhow!("{} is not 64 hex digits", self.path.join(name).display());
        secret.map(ClusterKey::from_bytes).map_err(|_| malformed())
    }

    /// The store that was last [remembered](Self::remember_store), or else a folder in here.
    pub fn store_url(&self) -> Result<String> {
        let folder = || Url::from_file_path(self.path.join("store")).map(String::from).ok();
        self.read(STORE_FILE)?.or_else(folder).context("the data folder has no file URL")
    }

    pub fn remember_store(&self, url: &str) -> Result<()> {
        self.write(STORE_FILE, url, None)
    }

    /// Tells clients where the API is, and returns the file. Under sudo it is the caller's.
    pub fn announce(&self, url: &str, key: &ApiKey) -> Result<PathBuf> {
        let text = format!("export COPPICE_URL={url}\nexport COPPICE_API_KEY={}", key.expose());
        let caller = env::var("SUDO_UID").ok().and_then(|uid| uid.parse().ok());
        self.write(ENV_FILE, &text, caller)?;
        Ok(self.path.join(ENV_FILE))
    }

    /// The file's text, which `make` gives the first time.
    fn kept(&self, name: &str, make: impl FnOnce() -> Result<String>) -> Result<String> {
        if let Some(text) = self.read(name)? {
            return Ok(text);
        }
        let text = make().with_context(|| format!("reading {}", self.path.join(name).display()))?;
        self.write(name, &text, None).map(|()| text)
    }

    fn read(&self, name: &str) -> Result<Option<String>> {
        let path = self.path.join(name);
        match fs::read_to_string(&path) {
            Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').trim().to_owned())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error).with_context(|| format!("reading {}", path.display())),
        }
    }

    /// Atomic, durable, and readable by its owner alone.
    fn write(&self, name: &str, text: &str, owner: Option<u32>) -> Result<()> {
        let path = self.path.join(name);
        let write = || {
            let mut file = NamedTempFile::new_in(&self.path)?;
            writeln!(file, "{text}")?;
            fchown(&file, owner, None)?;
            file.persist(&path)?.sync_all()?;
            File::open(&self.path)?.sync_all()
        };
        write().with_context(|| format!("writing {}", path.display()))
    }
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
    fn a_folder_has_one_user_at_a_time() {
        let folder = tempfile::tempdir().unwrap();
        let _first = DataDir::open(folder.path()).unwrap();
        let error = DataDir::open(folder.path()).err().unwrap();
        assert!(error.to_string().contains("another `coppice dev`"));
    }
}
