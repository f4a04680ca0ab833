//! The requests that make and change sandboxes.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Map, Network, OnTtl, VolumeMount, present};
use crate::cluster::{LifetimeChange, lifetime_change};

with_lifetime! {
    /// Makes a sandbox from a template or a snapshot. The tenant's defaults fill in what is left out.
    pub struct CreateSandbox {
        /// `base`, unless this or `snapshot` is given.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub template: Option<String>,
        /// A snapshot's id or name.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub snapshot: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub name: Option<String>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub vcpus: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub memory_mib: Option<u32>,
        #[serde(skip_serializing_if = "Option::is_none")]
        pub disk_mib: Option<u32>,
        /// Laid over the snapshot's, if there is one.
        #[serde(default, skip_serializing_if = "Map::is_empty")]
        #[schema(value_type = BTreeMap<String, String>)]
        pub env: Map,
        #[serde(default, skip_serializing_if = "Map::is_empty")]
        #[schema(value_type = BTreeMap<String, String>)]
        pub labels: Map,
        /// If left out it has its tenant's default, or else reaches nothing, whatever a snapshot's
        /// sandbox could.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub network: Option<Network>,
        /// Boot the source's disk afresh, leaving its memory behind.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub disk_only: Option<bool>,
        /// It is placed only on workers that have all these labels.
        #[serde(default, skip_serializing_if = "Map::is_empty")]
        #[schema(value_type = BTreeMap<String, String>)]
        pub worker_labels: Map,
        /// Ports that need no token.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub public_ports: Option<Vec<u16>>,
        /// Its servers see each request to a port as one for `localhost`, as dev servers require.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub rewrite_host: Option<bool>,
        /// Fixed for the sandbox's life. A snapshot passes on none of its sandbox's.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub volumes: Vec<VolumeMount>,
    }
}

impl CreateSandbox {
    #[must_use]
    pub fn volume(mut self, mount: VolumeMount) -> Self {
        self.volumes.push(mount);
        self
    }

    setters! {
        into template: String;
        into snapshot: String;
        into name: String;
        vcpus: u32;
        memory_mib: u32;
        disk_mib: u32;
        entry env in env;
        entry label in labels;
        network: Network;
        disk_only: bool;
        entry worker_label in worker_labels;
        into public_ports: Vec<u16>;
        rewrite_host: bool;
    }
}

/// A merge patch of a map. `None` removes every entry, and a value of `None` removes its own.
pub type MapPatch = Option<BTreeMap<String, Option<String>>>;

with_lifetime! {
    /// A JSON merge patch: what is left out stays as it is, and null takes a value away.
    pub struct UpdateSandbox {
        #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
        #[schema(value_type = Option<String>)]
        pub name: Option<Option<String>>,
        #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
        #[schema(value_type = Option<BTreeMap<String, Option<String>>>)]
        pub labels: Option<MapPatch>,
        /// Applies to the commands that start afterwards.
        #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
        #[schema(value_type = Option<BTreeMap<String, Option<String>>>)]
        pub env: Option<MapPatch>,
        /// In place of those that it has.
        #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
        #[schema(value_type = Option<Vec<u16>>)]
        pub public_ports: Option<Option<Vec<u16>>>,
        /// Its servers see each request to a port as one for `localhost`, as dev servers require.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub rewrite_host: Option<bool>,
    }
}

impl UpdateSandbox {
    setters! {
        rewrite_host: bool;
    }

    #[must_use]
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(Some(name.into())), ..self }
    }

    #[must_use]
    pub fn remove_name(self) -> Self {
        Self { name: Some(None), ..self }
    }

    #[must_use]
    pub fn label(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { labels: patched(self.labels, name.into(), Some(value.into())), ..self }
    }

    #[must_use]
    pub fn remove_label(self, name: impl Into<String>) -> Self {
        Self { labels: patched(self.labels, name.into(), None), ..self }
    }

    #[must_use]
    pub fn env(self, name: impl Into<String>, value: impl Into<String>) -> Self {
        Self { env: patched(self.env, name.into(), Some(value.into())), ..self }
    }

    #[must_use]
    pub fn remove_env(self, name: impl Into<String>) -> Self {
        Self { env: patched(self.env, name.into(), None), ..self }
    }

    #[must_use]
    pub fn public_ports(self, ports: impl Into<Vec<u16>>) -> Self {
        Self { public_ports: Some(Some(ports.into())), ..self }
    }
}

fn patched(patch: Option<MapPatch>, name: String, value: Option<String>) -> Option<MapPatch> {
    let mut entries = patch.flatten().unwrap_or_default();
    entries.insert(name, value);
    Some(Some(entries))
}

/// Continues a paused or suspended sandbox.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ResumeSandbox {
    /// Boot its disk afresh. This revives a failed sandbox, and only this lets sizes change.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_only: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vcpus: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_mib: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disk_mib: Option<u32>,
}

impl ResumeSandbox {
    setters! {
        disk_only: bool;
        vcpus: u32;
        memory_mib: u32;
        disk_mib: u32;
    }
}

/// Puts a sandbox back to a snapshot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RollbackSandbox {
    /// A snapshot's id or name.
    pub snapshot: String,
}

impl RollbackSandbox {
    pub fn to(snapshot: impl Into<String>) -> Self {
        Self { snapshot: snapshot.into() }
    }
}

with_lifetime! {
    /// Makes running copies of a sandbox. What is left out is as in the source.
    pub struct BranchSandbox {
        /// One, if left out.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub count: Option<u32>,
        /// Copy the source as it was in this snapshot, such as a step's, and not as it is now.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub snapshot: Option<String>,
        /// Laid over the source's.
        #[serde(default, skip_serializing_if = "Map::is_empty")]
        #[schema(value_type = BTreeMap<String, String>)]
        pub labels: Map,
        /// Laid over the source's.
        #[serde(default, skip_serializing_if = "Map::is_empty")]
        #[schema(value_type = BTreeMap<String, String>)]
        pub env: Map,
        /// In place of the source's.
        #[serde(skip_serializing_if = "Option::is_none")]
        pub network: Option<Network>,
    }
}

impl BranchSandbox {
    setters! {
        count: u32;
        into snapshot: String;
        entry label in labels;
        entry env in env;
        network: Network;
    }
}
