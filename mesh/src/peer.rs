//! Who is at the other end of a connection, and what it may call.

use std::{fmt, str::FromStr};

use coppice_proto::{Code, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Scheduler,
    Worker,
    Gateway,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Scheduler => "scheduler",
            Self::Worker => "worker",
            Self::Gateway => "gateway",
        }
    }

    /// A service that is not listed here is closed to every node.
    fn may_call(self, service: &str) -> bool {
        match service.strip_prefix("coppice.").unwrap_or_default() {
            "cluster.v1.Enrolment" => true,
            "cluster.v1.Fleet" | "cluster.v1.VolumeHeads" => self == Self::Worker,
            "cluster.v1.Builder"
            | "cluster.v1.Assembly"
            | "cluster.v1.VolumePins"
            | "cluster.v1.VolumeTickets"
            | "disks.v1.Grants"
            | "scheduler.v1.Raft" => self == Self::Scheduler,
            "cluster.v1.Scheduler"
            | "cluster.v1.Catalog"
            | "cluster.v1.Admin"
            | "cluster.v1.Members" => self != Self::Worker,
            "cluster.v1.Traffic"
            | "cluster.v1.EventLog"
            | "cluster.v1.Timeline"
            | "cluster.v1.Metering"
            | "cluster.v1.TenantSettings"
            | "cluster.v1.Volumes"
            | "cluster.v1.VolumeFiles"
            | "cluster.v1.Webhooks"
            | "disks.v1.Disks"
            | "disks.v1.DiskReader"
            | "history.v1.History"
            | "agent.v1.Workspace" => self == Self::Gateway,
            _ => false,
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Role {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let roles = [Self::Scheduler, Self::Worker, Self::Gateway];
        roles.into_iter().find(|role| role.name() == text).ok_or_else(|| {
            Code::InvalidRequest
                .because(format!("{text:?} is no role; use scheduler, worker or gateway"))
        })
    }
}

/// The identity in a node's certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub role: Role,
    pub name: String,
    /// When the node's join token was issued. Renewal keeps this time, so renewing does not escape
    /// a revocation.
    pub admitted_unix_ms: u64,
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.role, self.name)
    }
}

/// A node's name becomes one label of a host name in its certificate.
pub fn check_name(name: &str) -> Result<()> {
    let plain = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
    if plain && (1..=63).contains(&name.len()) && name.trim_matches('-') == name {
        return Ok(());
    }
    Err(Code::InvalidRequest.because(format!(
        "{name:.80?} is no node name; use 1 to 63 of a-z, 0-9 and inner hyphens, as in worker-1"
    )))
}

/// The caller. A [`Listener`](crate::Listener) puts it in each request's extensions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Peer {
    /// The caller came through a Unix socket, and may call anything.
    Local,
    Node(Node),
    /// The caller presented no certificate.
    Anonymous,
}

impl Peer {
    pub fn of<T>(request: &tonic::Request<T>) -> &Self {
        request.extensions().get().unwrap_or(&Self::Anonymous)
    }

    /// Fails unless the caller is this node, or is local.
    pub fn must_be(&self, role: Role, name: &str) -> Result<()> {
        match self {
            Self::Local => Ok(()),
            Self::Node(node) if node.role == role && node.name == name => Ok(()),
            _ => Err(Code::Forbidden.because(format!("{self} cannot act as {role} {name:.80}"))),
        }
    }

    /// Fails unless the caller's role may call the gRPC method at `path`.
    pub fn admit(&self, path: &str) -> Result<()> {
        let allowed = match self {
            Self::Local => true,
            Self::Node(node) => node.role.may_call(path.split('/').nth(1).unwrap_or_default()),
            Self::Anonymous => path == "/coppice.cluster.v1.Enrolment/Join",
        };
        let refusal = || Code::Forbidden.because(format!("{self} may not call {path:.200}"));
        allowed.then_some(()).ok_or_else(refusal)
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local => f.write_str("a local caller"),
            Self::Node(node) => node.fmt(f),
            Self::Anonymous => f.write_str("a caller with no certificate"),
        }
    }
}
