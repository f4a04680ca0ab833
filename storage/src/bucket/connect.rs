//! Builds the `object_store` client that a configuration names.

use std::sync::Arc;

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, RetryConfig, path::Path};
use url::Url;

use super::{Bucket, LocalDir, credentials::SharedCredentials};
use crate::config::{VIRTUAL_HOSTED, parse_endpoint};
use crate::credentials::NO_CREDENTIALS;
use crate::{Result, S3Config, StoreConfig};

const URL_FORMS: &str = "its URL must be file:///absolute/folder or s3://bucket/prefix";

/// What an S3 store offers beyond the interface that all stores share.
pub(super) struct S3 {
    /// A client of the whole bucket.
    pub client: AmazonS3,
    pub prefix: Path,
    /// The URL of the whole bucket.
    pub url: Url,
    pub region: String,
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
    let url = bucket_url(s3, bucket).map_err(|reason| config.error(reason))?;
    install_tls_provider();
    let credentials = s3.credentials.clone().ok_or_else(|| config.error(NO_CREDENTIALS))?;
    let credentials = SharedCredentials::new(credentials).map_err(|reason| config.error(reason))?;
    let builder = AmazonS3Builder::new()
        .with_bucket_name(bucket)
        .with_region(s3.region())
        // This makes the builder use the endpoint as it is, whichever style of address it has.
        .with_virtual_hosted_style_request(true)
        .with_endpoint(url.as_str().trim_end_matches('/'))
        .with_credentials(credentials.clone())
        .with_retry(no_retries())
        .with_client_options(ClientOptions::new().with_timeout_disabled())
        .with_allow_http(s3.allow_http);
    let client = builder.build().map_err(|e| config.error(e))?;
    let prefix = Path::from_url_path(prefix).map_err(|e| config.error(e))?;
    let objects = Arc::new(PrefixStore::new(client.clone(), prefix.clone()));
    let s3 = Some(S3 { client, prefix, url, region: s3.region().into() });
    Ok(Bucket { credentials: Some(credentials), s3, ..Bucket::new(objects, config) })
}

/// Retries and time limits are `Bucket`'s, and the same for every kind of store.
pub(super) fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

pub(super) fn install_tls_provider() {
    // This fails only if the process has chosen a provider already, and that one will do.
    #[expect(deprecated, reason = "ring is the only provider that builds without cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

/// The bucket's name goes at the end of the endpoint's path, or in front of its host's name.
fn bucket_url(s3: &S3Config, bucket: &str) -> Result<Url, String> {
    let amazon = format!("https://s3.{}.amazonaws.com", s3.region());
    let mut url = parse_endpoint(s3.endpoint.as_deref().unwrap_or(&amazon), s3.allow_http)?;
    if !s3.virtual_hosted {
        url.set_path(&format!("{}/{bucket}", url.path().trim_end_matches('/')));
        return Ok(url);
    }
    let Some(domain) = url.domain() else {
        return Err(format!("{VIRTUAL_HOSTED} needs an endpoint with a DNS name, not {url}"));
    };
    let host = format!("{bucket}.{domain}");
    url.set_host(Some(&host)).map_err(|error| format!("{host} is not a DNS name: {error}"))?;
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(endpoint: Option<&str>, virtual_hosted: bool) -> Result<String, String> {
        let (endpoint, region) = (endpoint.map(Into::into), Some("eu-west-1".into()));
        let s3 = S3Config { endpoint, region, virtual_hosted, ..S3Config::default() };
        bucket_url(&s3, "oak").map(Into::into)
    }

    #[test]
    fn the_bucket_is_named_in_the_path_or_in_the_host() {
        for (endpoint, virtual_hosted, expected) in [
            (None, false, "https://s3.eu-west-1.amazonaws.com/oak"),
            (None, true, "https://oak.s3.eu-west-1.amazonaws.com/"),
            (Some("https://s3.test:9000/"), false, "https://s3.test:9000/oak"),
            (Some("https://s3.test/gateway"), false, "https://s3.test/gateway/oak"),
            (Some("https://s3.test:9000"), true, "https://oak.s3.test:9000/"),
        ] {
            assert_eq!(url(endpoint, virtual_hosted).unwrap(), expected);
        }
    }

    #[test]
    fn an_endpoint_that_cannot_work_is_refused() {
        for (endpoint, cause) in [
            ("https://127.0.0.1", "a DNS name"),
            ("http://s3.test", "AWS_ALLOW_HTTP"),
            ("s3.test:9000", "not an http:// or https:// URL"),
        ] {
            let reason = url(Some(endpoint), true).unwrap_err();
            assert!(reason.contains(cause), "{reason}");
        }
    }
}
