//! Builds the `object_store` client that a configuration names.

use std::sync::Arc;

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, RetryConfig, path::Path};
use url::Url;

use super::{Bucket, LocalDir, credentials::SharedCredentials};
use crate::config::NO_CREDENTIALS;
use crate::{Credentials, Result, StoreConfig};

const URL_FORMS: &str = "its URL must be file:///absolute/folder or s3://bucket/prefix";

/// What an S3 store offers beyond the interface that all stores share.
pub(super) struct S3 {
    /// A client of the whole bucket.
    pub client: AmazonS3,
    pub prefix: Path,
}

impl Bucket {
    pub fn connect(config: &StoreConfig) -> Result<Self> {
        let url = Url::parse(&config.url).map_err(|_| config.error(URL_FORMS))?;
        match (url.scheme(), url.host_str()) {
            // `file:folder` parses too, and would mean `/folder`.
            ("file", None) if config.url.starts_with("file:///") => dir(config, &url),
            ("s3", Some(bucket)) => s3(config, bucket, url.path()),
            _ => Err(config.error(URL_FORMS)),
        }
    }
}

fn dir(config: &StoreConfig, url: &Url) -> Result<Bucket> {
    let path = url.to_file_path().map_err(|()| config.error(URL_FORMS))?;
    let dir =
        LocalDir::create(&path).map_err(|e| config.error(format!("cannot create it: {e}")))?;
    let store = LocalFileSystem::new_with_prefix(&path).map_err(|e| config.error(e))?;
    Ok(Bucket { dir: Some(dir), ..Bucket::new(Arc::new(store.with_fsync(true)), config) })
}

fn s3(config: &StoreConfig, bucket: &str, prefix: &str) -> Result<Bucket> {
    let s3 = &config.s3;
    // Retries and time limits are `Bucket`'s, and the same for every kind of store.
    let mut builder = AmazonS3Builder::new()
        .with_bucket_name(bucket)
        .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
        .with_client_options(ClientOptions::new().with_timeout_disabled())
        .with_allow_http(s3.allow_http);
    let credentials = match s3.credentials.clone().ok_or_else(|| config.error(NO_CREDENTIALS))? {
        Credentials::Instance => None,
        keys => Some(SharedCredentials::new(keys)),
    };
    if let Some(credentials) = credentials.clone() {
        builder = builder.with_credentials(credentials);
    }
    if let Some(region) = &s3.region {
        builder = builder.with_region(region);
    }
    if let Some(endpoint) = &s3.endpoint {
        check_endpoint(endpoint, s3.allow_http).map_err(|reason| config.error(reason))?;
        builder = builder.with_endpoint(endpoint.trim_end_matches('/'));
    }
    // This fails only if the process has chosen a provider already, and that one will do.
    #[expect(deprecated, reason = "ring is the only provider that builds without cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client = builder.build().map_err(|e| config.error(e))?;
    let prefix = Path::from_url_path(prefix).map_err(|e| config.error(e))?;
    let objects = Arc::new(PrefixStore::new(client.clone(), prefix.clone()));
    Ok(Bucket { credentials, s3: Some(S3 { client, prefix }), ..Bucket::new(objects, config) })
}

fn check_endpoint(endpoint: &str, allow_http: bool) -> Result<(), String> {
    match Url::parse(endpoint).as_ref().map(Url::scheme) {
        Ok("https") => Ok(()),
        Ok("http") if allow_http => Ok(()),
        Ok("http") => Err(format!("{endpoint} is plain HTTP; set AWS_ALLOW_HTTP=true to use it")),
        _ => Err(format!("its endpoint {endpoint:?} is not an http:// or https:// URL")),
    }
}
