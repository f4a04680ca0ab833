//! Where the store is, and how to reach it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use url::Url;

use crate::{Credentials, Error, Result, to_usize};

pub(crate) const ALLOW_HTTP: &str = "AWS_ALLOW_HTTP";
pub(crate) const VIRTUAL_HOSTED: &str = "COPPICE_S3_VIRTUAL_HOSTED";

#[derive(Clone, Debug)]
pub struct StoreConfig {
    /// `file:///folder` or `s3://bucket/prefix`.
    pub url: String,
    /// Unused by a `file:` store.
    pub s3: S3Config,
    /// The disk cache of fetched frames. Only one process may use it at a time.
    pub cache: Option<CacheConfig>,
    /// The directory of another process's `cache`, which this one only reads.
    pub borrowed_cache: Option<PathBuf>,
    /// The disk cache of uploaded chunks. Of the processes that share it, only one may upload.
    pub upload_cache: Option<CacheConfig>,
    /// The most memory that decoded frames and manifest nodes may hold.
    pub memory_cache_bytes: u64,
    /// How many requests all prefetches together may have under way. Reads do not count against it,
    /// so prefetching cannot starve them.
    pub prefetch_requests: usize,
    /// How many chunks all uploads together may be sending. The rest queue, because sharing the link
    /// among too many would make each request time out.
    pub upload_requests: usize,
    pub timeouts: Timeouts,
}

#[derive(Clone, Debug, Default)]
pub struct S3Config {
    /// Without any, an `s3:` store does not open.
    pub credentials: Option<Credentials>,
    pub region: Option<String>,
    /// The address of a service other than Amazon's.
    pub endpoint: Option<String>,
    pub allow_http: bool,
    /// Whether requests name the bucket in their host, and not in their path.
    pub virtual_hosted: bool,
}

impl S3Config {
    pub(crate) fn region(&self) -> &str {
        self.region.as_deref().unwrap_or("us-east-1")
    }
}

pub(crate) fn parse_endpoint(endpoint: &str, allow_http: bool) -> Result<Url, String> {
    match Url::parse(endpoint) {
        Ok(url) if url.scheme() == "http" && !allow_http => {
            Err(format!("{endpoint} is plain HTTP; set {ALLOW_HTTP}=true to use it"))
        }
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        _ => Err(format!("its endpoint {endpoint:?} is not an http:// or https:// URL")),
    }
}

/// A directory that may be emptied at any time.
#[derive(Clone, Debug)]
pub struct CacheConfig {
    pub dir: PathBuf,
    pub max_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// The timeout of a read's first attempt. It doubles after each attempt that times out.
    pub first_read: Duration,
    /// How long a request is retried before it fails.
    pub give_up: Duration,
    /// The time that each MiB of a write adds to `give_up`, so that a slow link is not mistaken for
    /// a dead store.
    pub per_written_mib: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            first_read: Duration::from_secs(2),
            give_up: Duration::from_secs(14),
            per_written_mib: Duration::from_secs(8),
        }
    }
}

impl StoreConfig {
    /// A store with no disk cache and no credentials.
    pub fn new(url: impl Into<String>) -> Self {
        Self {
            url: url.into(),
            s3: S3Config::default(),
            cache: None,
            borrowed_cache: None,
            upload_cache: None,
            memory_cache_bytes: 48 << 20,
            prefetch_requests: 32,
            upload_requests: 8,
            timeouts: Timeouts::default(),
        }
    }

    /// Sets the limits for a worker's host with this many cores and this much memory.
    #[must_use]
    pub fn sized_for(self, cores: usize, memory_bytes: u64) -> Self {
        let one_for_each = |mib: u64| to_usize(memory_bytes / (mib << 20));
        Self {
            memory_cache_bytes: (memory_bytes / 128).clamp(32 << 20, 2 << 30),
            // A request mostly waits, and holds at most 3 MiB while it is decoded.
            prefetch_requests: (cores * 64).min(one_for_each(32)).clamp(16, 1024),
            upload_requests: (cores * 4).min(one_for_each(256)).clamp(8, 128),
            ..self
        }
    }

    /// Gives a process that both reads and uploads its own caches in `dir`, a tenth for its uploads.
    #[must_use]
    pub fn with_disk_caches(self, dir: &Path, max_bytes: u64) -> Self {
        let cache = |name, max_bytes| Some(CacheConfig { dir: dir.join(name), max_bytes });
        let sent = max_bytes / 10;
        Self {
            cache: cache("fetched", max_bytes - sent),
            upload_cache: cache("sent", sent),
            ..self
        }
    }

    /// As [`Self::new`], with the S3 settings of the `AWS_*` variables.
    pub fn from_env(url: impl Into<String>) -> Result<Self> {
        Self::from_variables(url.into(), |name| std::env::var(name).ok())
    }

    fn from_variables(url: String, lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let mut config = Self::new(url);
        if !config.url.starts_with("s3:") {
            return Ok(config);
        }
        let credentials = Credentials::from_variables(&lookup).map_err(|why| config.error(why))?;
        config.s3 = S3Config { credentials: Some(credentials), ..Variables(&lookup).s3() };
        Ok(config)
    }

    pub(crate) fn error(&self, reason: impl ToString) -> Error {
        Error::Config { store: self.url.clone(), reason: reason.to_string() }
    }
}

/// Environment variables, of which an empty one counts as unset.
pub(crate) struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    pub fn get(&self, name: &str) -> Option<String> {
        (self.0)(name).filter(|value| !value.is_empty())
    }

    pub fn flag(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true"))
    }

    /// Every S3 setting except the credentials.
    pub fn s3(&self) -> S3Config {
        S3Config {
            credentials: None,
            region: self.get("AWS_REGION").or_else(|| self.get("AWS_DEFAULT_REGION")),
            endpoint: self.get("AWS_ENDPOINT_URL").or_else(|| self.get("AWS_ENDPOINT")),
            allow_http: self.flag(ALLOW_HTTP),
            virtual_hosted: self.flag(VIRTUAL_HOSTED),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn s3_with(variables: &[(&str, &str)]) -> Result<StoreConfig> {
        StoreConfig::from_variables("s3://bucket/prefix".into(), |name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn limits_follow_the_cores_and_the_memory() {
        let limits = |cores, gib: u64| {
            let config = StoreConfig::new("memory:").sized_for(cores, gib << 30);
            (config.memory_cache_bytes >> 20, config.prefetch_requests, config.upload_requests)
        };
        assert_eq!(limits(1, 0), (32, 16, 8));
        assert_eq!(limits(2, 4), (32, 128, 8));
        assert_eq!(limits(64, 4), (32, 128, 16));
        assert_eq!(limits(16, 64), (512, 1024, 64));
        assert_eq!(limits(192, 1024), (2048, 1024, 128));
    }

    #[test]
    fn missing_keys_are_an_error() {
        for variables in [&[][..], &[("AWS_ACCESS_KEY_ID", "id")]] {
            let message = s3_with(variables).unwrap_err().to_string();
            assert!(message.contains("AWS_SECRET_ACCESS_KEY"), "{message}");
        }
    }

    #[test]
    fn instance_credentials_must_be_asked_for() {
        let config = s3_with(&[("COPPICE_S3_INSTANCE_CREDENTIALS", "true")]).unwrap();
        assert!(matches!(config.s3.credentials, Some(Credentials::Instance)));
    }

    #[test]
    fn variables_are_read_and_the_secret_is_never_printed() {
        let config = s3_with(&[
            ("AWS_ACCESS_KEY_ID", "id"),
            ("AWS_SECRET_ACCESS_KEY", "hush"),
            ("AWS_ENDPOINT", "http://127.0.0.1:9000"),
            ("AWS_ALLOW_HTTP", "true"),
        ])
        .unwrap();
        assert_eq!(config.s3.endpoint.as_deref(), Some("http://127.0.0.1:9000"));
        assert!(config.s3.allow_http);
        assert!(!format!("{config:?}").contains("hush"));
    }
}
