//! The machines of a cluster, as an operator sees them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Hardware, Map, Pool, Reason, SandboxState, Timestamp};
use crate::cluster::{self, fate, worker_sandbox::Drain, worker_status::Condition};

/// A cluster at a glance.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Cluster {
    /// Set when no leader answered. The rest is then the little that the gateway knows by itself.
    pub problem: Option<Reason>,
    pub id: Option<String>,
    /// The name of the member that leads.
    pub leader: Option<String>,
    /// Rises with each election.
    pub term: Option<u64>,
    pub members: Vec<Member>,
    pub workers: Vec<Worker>,
    /// What the workers that take sandboxes offer together.
    pub capacity: Resources,
    /// How much of `capacity` is taken.
    pub reserved: Resources,
    /// How many are in each state.
    pub sandboxes: BTreeMap<String, u64>,
    pub pools: Vec<Pool>,
    #[serde(default)]
    pub revocations: Vec<Revocation>,
}

/// Revokes a node's certificates, and the join tokens that have been made for it so far.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct RevokeNode {
    /// `worker` or `gateway`.
    pub role: String,
    /// As in its certificate.
    pub name: String,
}

impl RevokeNode {
    pub fn new(role: impl Into<String>, name: impl Into<String>) -> Self {
        Self { role: role.into(), name: name.into() }
    }
}

/// A node whose calls every other node refuses, until it joins again with a newer token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Revocation {
    /// `worker` or `gateway`.
    pub role: String,
    pub name: String,
    /// The join tokens made until this time are void, with every certificate that came from one.
    pub revoked_at: Timestamp,
}

/// A scheduler in the Raft group.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Member {
    /// Empty when there is no leader to ask.
    pub name: String,
    pub endpoint: String,
    pub leader: bool,
    /// False while it catches up.
    pub voter: bool,
    /// Whether it has answered the leader lately; or the gateway, when there is no leader.
    pub reachable: bool,
    /// How many entries its log lacks.
    pub behind: u64,
}

/// Adds a scheduler that is running, with an empty data directory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AddMember {
    /// As in its certificate.
    pub name: String,
    /// `HOST:PORT`
    pub endpoint: String,
}

impl AddMember {
    pub fn new(name: impl Into<String>, endpoint: impl Into<String>) -> Self {
        Self { name: name.into(), endpoint: endpoint.into() }
    }
}

open_enum! {
    /// Whether a worker takes sandboxes.
    WorkerState {
        Ready = "ready",
        /// It keeps its sandboxes, and gets no more.
        Cordoned = "cordoned",
        /// Its sandboxes are moving to others.
        Draining = "draining",
        Unreachable = "unreachable",
        /// An operator has given it up for good.
        Lost = "lost",
    }
}

/// A machine that runs sandboxes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Worker {
    pub name: String,
    pub state: WorkerState,
    pub endpoint: String,
    /// `firecracker` or `qemu`.
    pub vmm: Option<String>,
    /// Memory restores only on a worker of the same class.
    pub class: Option<String>,
    /// Coppice's version.
    pub release: String,
    #[schema(value_type = BTreeMap<String, String>)]
    pub labels: Map,
    /// With its overcommit included. Zero vCPUs means no limit.
    pub capacity: Resources,
    pub reserved: Resources,
    pub sandboxes: u64,
    /// VMs that wait in warm pools.
    pub pooled: u64,
    /// As of its last heartbeat. Null until the leader has had one.
    pub hardware: Option<Hardware>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Resources {
    pub vcpus: u64,
    pub memory_mib: u64,
    pub disk_mib: u64,
}

/// The options of a cordon, an uncordon, a drain and a declaration of loss.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ChangeWorker {
    /// Change nothing, and answer with what would happen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dry_run: Option<bool>,
}

impl ChangeWorker {
    setters! {
        dry_run: bool;
    }
}

/// A worker, and what a change to it did to its sandboxes, or would do.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct WorkerChange {
    pub worker: Worker,
    pub sandboxes: Vec<Fate>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Fate {
    /// Its id.
    pub sandbox: String,
    pub tenant: String,
    pub outcome: FateOutcome,
    pub reason: Option<Reason>,
}

open_enum! {
    /// What became of one of a worker's sandboxes.
    FateOutcome {
        Moved = "moved",
        /// It stays where it is.
        Stuck = "stuck",
        /// It is back at its last snapshot, or at what it was made from. Its later work is gone.
        RolledBack = "rolled_back",
        /// It had not started yet, so it had no work to lose.
        Lost = "lost",
    }
}

/// A sandbox on a worker, of whichever tenant.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct WorkerSandbox {
    pub id: String,
    pub tenant: String,
    /// Null for another tenant's.
    pub name: Option<String>,
    pub state: SandboxState,
    pub vcpus: u32,
    pub memory_mib: u32,
    /// Null unless the worker is draining.
    pub drain: Option<DrainState>,
    /// The worker that it is moving to.
    pub target: Option<String>,
    /// Why it is stuck.
    pub reason: Option<Reason>,
}

open_enum! {
    /// How far a drain has got with a sandbox that is still on the worker.
    DrainState {
        /// It waits for other moves, or for an operation of its own, to end.
        Queued = "queued",
        Moving = "moving",
        /// The last attempt failed. The drain tries again.
        Stuck = "stuck",
    }
}

impl Cluster {
    pub fn new(members: cluster::MemberList, fleet: cluster::FleetStatus) -> Self {
        let workers: Vec<Worker> = fleet.workers.into_iter().map(Into::into).collect();
        let ready = || workers.iter().filter(|worker| worker.state == WorkerState::Ready);
        Self {
            problem: None,
            id: Some(fleet.cluster_id),
            leader: Some(members.leader.clone()),
            term: Some(members.term),
            members: members.into(),
            capacity: ready().map(|worker| worker.capacity).sum(),
            reserved: ready().map(|worker| worker.reserved).sum(),
            workers,
            sandboxes: fleet.sandboxes,
            pools: fleet.pools.into_iter().map(Into::into).collect(),
            revocations: fleet.revocations.into_iter().map(Into::into).collect(),
        }
    }
}

impl From<cluster::Revocation> for Revocation {
    fn from(cluster::Revocation { role, name, until_unix_ms }: cluster::Revocation) -> Self {
        Self { role, name, revoked_at: Timestamp::from_unix_ms(until_unix_ms) }
    }
}

impl std::iter::Sum for Resources {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, next| Self {
            vcpus: sum.vcpus.saturating_add(next.vcpus),
            memory_mib: sum.memory_mib.saturating_add(next.memory_mib),
            disk_mib: sum.disk_mib.saturating_add(next.disk_mib),
        })
    }
}

impl From<cluster::Resources> for Resources {
    fn from(cluster::Resources { vcpus, memory_mib, disk_mib }: cluster::Resources) -> Self {
        Self { vcpus, memory_mib, disk_mib }
    }
}

impl From<cluster::MemberList> for Vec<Member> {
    fn from(list: cluster::MemberList) -> Self {
        let shown = |member: cluster::Member| Member {
            leader: member.name == list.leader,
            name: member.name,
            endpoint: member.endpoint,
            voter: member.voter,
            reachable: member.reachable,
            behind: member.behind,
        };
        list.items.into_iter().map(shown).collect()
    }
}

impl From<cluster::WorkerStatus> for Worker {
    fn from(status: cluster::WorkerStatus) -> Self {
        let state = match Condition::try_from(status.condition) {
            Ok(Condition::Ready) => WorkerState::Ready,
            Ok(Condition::Cordoned) => WorkerState::Cordoned,
            Ok(Condition::Draining) => WorkerState::Draining,
            Ok(Condition::Unreachable) => WorkerState::Unreachable,
            Ok(Condition::Lost) => WorkerState::Lost,
            Err(_) => WorkerState::Unknown,
        };
        Self {
            name: status.name,
            state,
            endpoint: status.endpoint,
            class: status.class.as_ref().map(ToString::to_string),
            vmm: status.class.map(|class| class.vmm),
            release: status.release,
            labels: status.labels,
            capacity: status.capacity.unwrap_or_default().into(),
            reserved: status.reserved.unwrap_or_default().into(),
            sandboxes: status.sandboxes,
            pooled: status.pooled,
            hardware: status.hardware.map(Into::into),
        }
    }
}

impl From<cluster::WorkerChange> for WorkerChange {
    fn from(change: cluster::WorkerChange) -> Self {
        Self {
            worker: change.worker.unwrap_or_default().into(),
            sandboxes: change.sandboxes.into_iter().map(Into::into).collect(),
        }
    }
}

impl From<cluster::Fate> for Fate {
    fn from(fate: cluster::Fate) -> Self {
        let outcome = match fate::Outcome::try_from(fate.outcome) {
            Ok(fate::Outcome::Moved) => FateOutcome::Moved,
            Ok(fate::Outcome::Stuck) => FateOutcome::Stuck,
            Ok(fate::Outcome::RolledBack) => FateOutcome::RolledBack,
            Ok(fate::Outcome::Lost) => FateOutcome::Lost,
            Err(_) => FateOutcome::Unknown,
        };
        let reason = fate.reason.map(Into::into);
        Self { sandbox: fate.sandbox, tenant: fate.tenant, outcome, reason }
    }
}

impl From<cluster::WorkerSandbox> for WorkerSandbox {
    fn from(record: cluster::WorkerSandbox) -> Self {
        let size = record.size.unwrap_or_default();
        Self {
            state: record.state().into(),
            drain: record.drain.map(|drain| match Drain::try_from(drain) {
                Ok(Drain::Queued) => DrainState::Queued,
                Ok(Drain::Moving) => DrainState::Moving,
                Ok(Drain::Stuck) => DrainState::Stuck,
                Err(_) => DrainState::Unknown,
            }),
            id: record.id,
            tenant: record.tenant,
            name: record.name,
            vcpus: size.vcpus,
            memory_mib: size.memory_mib,
            target: record.target,
            reason: record.reason.map(Into::into),
        }
    }
}
