//! How a request names a sandbox, a snapshot, a volume or a port.

use std::{fmt, num::NonZeroU16};

use coppice_proto::{Result, SandboxId, cluster::Sandbox};
use serde::Deserialize;

use super::check;

/// A sandbox's id or name. Any text is accepted: one that names nothing is simply not found.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct SandboxRef(String);

impl SandboxRef {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&SandboxId> for SandboxRef {
    fn from(id: &SandboxId) -> Self {
        Self(id.to_string())
    }
}

impl From<&Sandbox> for SandboxRef {
    fn from(record: &Sandbox) -> Self {
        Self(record.id.clone())
    }
}

impl fmt::Display for SandboxRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A snapshot's id or name.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct SnapshotRef(pub String);

/// A volume's id or name. Where files are read, `@VERSION` may follow.
#[derive(Clone, Debug, Deserialize)]
#[serde(transparent)]
pub struct VolumeRef(pub String);

/// One port of one sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub sandbox: SandboxId,
    pub number: NonZeroU16,
}

impl Port {
    /// Where E2B's code interpreter listens. It runs whatever it is sent, so it is not among "all"
    /// ports where those are public.
    pub const INTERPRETER: u16 = 49_999;

    pub fn parse(sandbox: &str, number: &str) -> Result<Self> {
        Ok(Self { sandbox: sandbox.parse()?, number: Self::number(number)? })
    }

    /// Accepts only the canonical spelling, so that each port has one origin.
    pub fn number(text: &str) -> Result<NonZeroU16> {
        let number = text.parse().ok().filter(|_| !text.starts_with(['0', '+']));
        number.ok_or_else(|| check::invalid(format!("{text:?} is not a port; give 1 to 65535")))
    }

    pub fn is_interpreter(&self) -> bool {
        self.number.get() == Self::INTERPRETER
    }

    pub fn is_public(&self, sandbox: &Sandbox) -> bool {
        let all = sandbox.exposure.as_ref().is_some_and(|exposure| exposure.public);
        (all && !self.is_interpreter()) || sandbox.public_ports.contains(&self.number.get().into())
    }
}
