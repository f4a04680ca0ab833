//! The id of a placement: one stay of a sandbox on a worker.

use std::fmt;

use coppice_proto::{Epoch, SandboxId, cluster::Assignment};

/// `SANDBOX-EPOCH`. It names the VM's directory, and the VM to the fence and the egress gateway.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PlacementId(String);

impl PlacementId {
    pub fn new(sandbox: &str, epoch: Epoch) -> Self {
        Self(format!("{sandbox}-{epoch}"))
    }

    pub fn of(assignment: &Assignment) -> Self {
        Self::new(&assignment.sandbox, Epoch(assignment.epoch))
    }

    /// Takes a name that was found on the machine. Any name is accepted, so that the reconciler
    /// also removes stray directories.
    pub fn from_name(name: impl Into<String>) -> Self {
        Self(name.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub(crate) fn belongs_to(&self, sandbox: &SandboxId) -> bool {
        self.0.split_once('-').is_some_and(|(owner, _)| owner == sandbox.as_str())
    }
}

impl fmt::Display for PlacementId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
