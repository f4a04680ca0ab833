//! The services that read stored images with no VM.

pub use crate::generated::disks::v1::*;

/// A `DiskReader` answer has this in its metadata if a disk's journal could not be replayed whole.
pub const MAY_BE_BEHIND: &str = "coppice-may-be-behind";

impl Subject {
    pub fn snapshot(id_or_name: impl Into<String>) -> Self {
        Self { kind: Some(subject::Kind::Snapshot(id_or_name.into())) }
    }

    pub fn sandbox(id_or_name: impl Into<String>) -> Self {
        Self { kind: Some(subject::Kind::Sandbox(id_or_name.into())) }
    }

    pub fn either(id_or_name: impl Into<String>) -> Self {
        Self { kind: Some(subject::Kind::Either(id_or_name.into())) }
    }
}
