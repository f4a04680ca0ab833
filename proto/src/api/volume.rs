//! Volumes, their versions, and their mounts in sandboxes.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Timestamp;
use crate::{
    Code, Error,
    cluster::{self, CreateVolumeRequest, CustomerBucket, create_volume_request::Source, mount},
};

/// Files that any number of sandboxes can mount, and that outlive them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Volume {
    pub id: String,
    /// Unique in its tenant. It works wherever the id does. A branch's copy has none.
    pub name: Option<String>,
    /// The size of its files, as of its latest commit. It is 0 for a bucket, as `entries` is.
    pub size_bytes: u64,
    /// How many names it holds.
    pub entries: u64,
    /// Set if its files are the objects in a bucket of your own.
    pub bucket: Option<BucketInfo>,
    /// The id of the volume that it was copied from, which may since have been deleted.
    pub copied_from: Option<String>,
    /// The id of the sandbox that a branch made it for.
    pub made_for: Option<String>,
    /// The ids of up to 100 sandboxes that mount it. Only a get has this, and only if there are any.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounted_by: Vec<String>,
    pub created_at: Timestamp,
    /// The id of the API key that made it.
    pub created_by: Option<String>,
    pub modified_at: Timestamp,
}

/// Makes an empty volume, a copy, or one that stands for a bucket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CreateVolume {
    pub name: String,
    /// Start as a copy of `VOLUME` or of `VOLUME@VERSION`. Not with `bucket`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bucket: Option<VolumeBucket>,
}

impl CreateVolume {
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), from: None, bucket: None }
    }

    setters! {
        into from: String;
        bucket: VolumeBucket;
    }
}

/// Declares a bucket's settings twice, as a request refuses unknown fields and a response must not.
macro_rules! bucket {
    ($(#[$attribute:meta])* $name:ident) => {
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
        $(#[$attribute])*
        #[non_exhaustive]
        pub struct $name {
            /// `s3://BUCKET`, or `s3://BUCKET/PREFIX`.
            pub url: String,
            /// The server's URL. By default it is Amazon's for the region.
            pub endpoint: Option<String>,
            pub region: Option<String>,
            /// The name of the secret that holds its keys. Without one, requests are not signed.
            pub secret: Option<String>,
            /// Put the bucket's name in front of the endpoint's host, and not in its path.
            #[serde(default)]
            pub virtual_hosted: bool,
        }
    };
}

bucket! {
    /// A prefix of your own S3 bucket, to be used as a volume.
    #[serde(deny_unknown_fields)]
    VolumeBucket
}

bucket! {
    /// The prefix of an S3 bucket that a volume stands for.
    BucketInfo
}

impl VolumeBucket {
    pub fn new(url: impl Into<String>) -> Self {
        Self { url: url.into(), endpoint: None, region: None, secret: None, virtual_hosted: false }
    }

    setters! {
        into endpoint: String;
        into region: String;
        into secret: String;
    }

    #[must_use]
    pub fn virtual_hosted(self, virtual_hosted: bool) -> Self {
        Self { virtual_hosted, ..self }
    }
}

/// A volume's content at one moment, which `VOLUME@NAME` refers to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct VolumeVersion {
    pub name: String,
    /// The volume's id.
    pub volume: String,
    pub size_bytes: u64,
    pub entries: u64,
    pub created_at: Timestamp,
}

/// Gives a volume's latest commit a name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CreateVolumeVersion {
    pub name: String,
}

impl CreateVolumeVersion {
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into() }
    }
}

/// Puts a volume back to one of its versions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RollbackVolume {
    /// The version's name.
    pub version: String,
}

impl RollbackVolume {
    pub fn to(version: impl Into<String>) -> Self {
        Self { version: version.into() }
    }
}

open_enum! {
    /// What a branch's copies mount: the same volume, or each a copy of its own.
    OnBranch {
        Share = "share",
        Copy = "copy",
    }
}

/// Mounts a volume in a new sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct VolumeMount {
    /// Its id or name. `VOLUME@VERSION` pins a version, and makes the mount read-only.
    pub volume: String,
    /// An absolute path in the sandbox.
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_only: Option<bool>,
    /// `share`, if left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_branch: Option<OnBranch>,
}

impl VolumeMount {
    pub fn new(volume: impl Into<String>, path: impl Into<String>) -> Self {
        Self { volume: volume.into(), path: path.into(), read_only: None, on_branch: None }
    }

    setters! {
        read_only: bool;
        on_branch: OnBranch;
    }
}

/// A volume in a sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct MountedVolume {
    /// The volume's id.
    pub volume: String,
    pub name: Option<String>,
    /// The version that the mount is pinned to.
    pub version: Option<String>,
    pub path: String,
    pub read_only: bool,
    pub on_branch: OnBranch,
}

impl TryFrom<CreateVolume> for CreateVolumeRequest {
    type Error = Error;

    fn try_from(CreateVolume { name, from, bucket }: CreateVolume) -> Result<Self, Error> {
        let source = match (from, bucket) {
            (Some(_), Some(_)) => {
                return Err(Code::InvalidRequest.because("give `from` or `bucket`, not both"));
            }
            (from, None) => from.map(Source::From),
            (None, Some(VolumeBucket { url, endpoint, region, secret, virtual_hosted })) => {
                Some(Source::Bucket(CustomerBucket {
                    url,
                    endpoint,
                    region,
                    secret,
                    virtual_hosted,
                }))
            }
        };
        Ok(Self { name, source })
    }
}

impl TryFrom<VolumeMount> for cluster::Mount {
    type Error = Error;

    fn try_from(
        VolumeMount { volume, path, read_only, on_branch }: VolumeMount,
    ) -> Result<Self, Error> {
        let on_branch = match on_branch {
            None | Some(OnBranch::Share) => mount::OnBranch::Share,
            Some(OnBranch::Copy) => mount::OnBranch::Copy,
            Some(OnBranch::Unknown) => {
                let known = OnBranch::known();
                return Err(Code::InvalidRequest.because(format!("`on_branch` is none of {known}")));
            }
        };
        if read_only == Some(false) && volume.contains('@') {
            return Err(Code::InvalidRequest.because("a version can only be mounted `read_only`"));
        }
        let (read_only, on_branch) = (read_only.unwrap_or(false), on_branch.into());
        Ok(Self { volume, path, read_only, on_branch, ..Self::default() })
    }
}

impl From<cluster::Mount> for MountedVolume {
    fn from(record: cluster::Mount) -> Self {
        let on_branch = match record.on_branch() {
            mount::OnBranch::Share => OnBranch::Share,
            mount::OnBranch::Copy => OnBranch::Copy,
        };
        let cluster::Mount { volume, name, version, path, read_only, .. } = record;
        Self { volume, name, version, path, read_only, on_branch }
    }
}

impl From<CustomerBucket> for BucketInfo {
    fn from(
        CustomerBucket { url, endpoint, region, secret, virtual_hosted }: CustomerBucket,
    ) -> Self {
        Self { url, endpoint, region, secret, virtual_hosted }
    }
}

impl From<cluster::Volume> for Volume {
    fn from(record: cluster::Volume) -> Self {
        Self {
            id: record.id,
            name: record.name,
            size_bytes: record.bytes,
            entries: record.entries,
            bucket: record.bucket.map(Into::into),
            copied_from: record.copied_from,
            made_for: record.made_for,
            mounted_by: record.mounted_by,
            created_at: Timestamp::from_unix_ms(record.created_unix_ms),
            created_by: record.created_by,
            modified_at: Timestamp::from_unix_ms(record.updated_unix_ms),
        }
    }
}

impl From<cluster::VolumeVersion> for VolumeVersion {
    fn from(record: cluster::VolumeVersion) -> Self {
        Self {
            name: record.name,
            volume: record.volume,
            size_bytes: record.bytes,
            entries: record.entries,
            created_at: Timestamp::from_unix_ms(record.created_unix_ms),
        }
    }
}
