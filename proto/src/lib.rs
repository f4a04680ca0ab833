//! What crosses a process boundary: protobuf services, the HTTP API's JSON, ids and errors.

pub mod agent;
#[cfg(feature = "api")]
pub mod api;
mod call;
#[cfg(feature = "cluster")]
pub mod cluster;
#[cfg(feature = "cluster")]
pub mod disks;
mod error;
mod generated;
#[cfg(feature = "cluster")]
pub mod history;
#[cfg(feature = "cluster")]
mod id;
#[cfg(feature = "cluster")]
mod key;
pub mod limits;
#[cfg(feature = "cluster")]
pub mod network;
pub mod text;
pub mod volumes;

pub use call::{Call, Idempotency};
pub use error::{Code, Error, Result};
#[cfg(feature = "cluster")]
pub use {
    id::{
        BuildId, ClusterId, CommandId, Epoch, SandboxId, SnapshotId, TenantId, UploadId, VolumeId,
        WebhookId,
    },
    key::ApiKey,
};
