//! Finds out whether deleting a chunk frees its space, from the bucket's versioning and lifecycle
//! settings.

use std::error::Error;

use object_store::ClientOptions;
use object_store::aws::AwsAuthorizer;
use object_store::client::{HttpConnector, HttpRequest, HttpRequestBody, ReqwestConnector};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::{Bucket, CHUNKS, S3};

/// What becomes of a chunk that is deleted.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum Retention {
    Freed,
    /// The bucket keeps versions, and a lifecycle rule removes them after this many days.
    Days(u32),
    /// The bucket keeps versions, and no lifecycle rule removes them all.
    Forever,
    /// The bucket keeps versions, and its lifecycle rules cannot be read, for this reason.
    Unknown(String),
}

impl Bucket {
    /// `has_version` says whether a new object was given a version id. That decides the matter when
    /// the credentials may not read the bucket's settings.
    pub(super) async fn retention(&self, has_version: bool) -> Retention {
        let Some(s3) = &self.s3 else { return Retention::Freed };
        let options = ClientOptions::new()
            .with_allow_http(s3.url.scheme() == "http")
            .with_timeout(self.timeouts.give_up);
        let versioned = match s3.setting::<Versioning>("versioning", &options).await {
            Ok(versioning) => versioning.status == "Enabled",
            Err(_) => has_version,
        };
        if !versioned {
            return Retention::Freed;
        }
        match s3.setting::<Lifecycle>("lifecycle", &options).await {
            Ok(lifecycle) => lifecycle.retention(&format!("{}/", s3.prefix.clone().join(CHUNKS))),
            Err(error) => Retention::Unknown(error.to_string()),
        }
    }
}

impl S3 {
    /// Reads one of the bucket's settings, for which `object_store` has no call.
    async fn setting<T: Default + DeserializeOwned>(
        &self,
        name: &str,
        options: &ClientOptions,
    ) -> Result<T, Box<dyn Error + Send + Sync>> {
        let mut request = HttpRequest::new(HttpRequestBody::empty());
        *request.uri_mut() = format!("{}?{name}=", self.url).parse()?;
        let credential = self.client.credentials().get_credential().await?;
        AwsAuthorizer::new(&credential, "s3", &self.region).try_authorize(&mut request, None)?;
        let client = ReqwestConnector::default().connect(options)?;
        let response = client.execute(request).await?;
        let status = response.status();
        match status.as_u16() {
            200 => Ok(quick_xml::de::from_reader(&response.into_body().bytes().await?[..])?),
            // The setting was never made.
            404 => Ok(T::default()),
            _ => Err(status.to_string().into()),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Versioning {
    status: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Lifecycle {
    #[serde(rename = "Rule")]
    rules: Vec<Rule>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Rule {
    status: String,
    /// The older form of a filter.
    prefix: String,
    filter: Filter,
    noncurrent_version_expiration: Expiration,
}

/// Any condition other than the prefix leaves some chunks out.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Filter {
    prefix: String,
    and: Option<IgnoredAny>,
    tag: Option<IgnoredAny>,
    object_size_greater_than: u64,
    object_size_less_than: u64,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Expiration {
    noncurrent_days: Option<u32>,
    /// How many versions are always kept. A chunk has only one, so keeping any keeps every chunk.
    newer_noncurrent_versions: u32,
}

impl Lifecycle {
    fn retention(&self, prefix: &str) -> Retention {
        let days = self.rules.iter().filter_map(|rule| rule.days_for_all_under(prefix)).min();
        days.map_or(Retention::Forever, Retention::Days)
    }
}

impl Rule {
    fn days_for_all_under(&self, prefix: &str) -> Option<u32> {
        let Self { filter, noncurrent_version_expiration: expiration, .. } = self;
        let covers_all = self.status == "Enabled"
            && prefix.starts_with(&self.prefix)
            && prefix.starts_with(&filter.prefix)
            && filter.and.is_none()
            && filter.tag.is_none()
            && filter.object_size_greater_than == 0
            && filter.object_size_less_than == 0
            && expiration.newer_noncurrent_versions == 0;
        expiration.noncurrent_days.filter(|_| covers_all)
    }
}
