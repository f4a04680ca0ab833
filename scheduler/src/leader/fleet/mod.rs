//! What the leader knows about workers beyond the ledger: which are connected, when their leases
//! end, and how much capacity they have. A new leader rebuilds all of it from their heartbeats.

pub mod leases;
pub mod placement;
pub mod presence;
pub mod rooms;

use std::{sync::Arc, time::Duration};

use coppice_proto::{
    Code, Result,
    cluster::{
        Fate, Reason, Resources, WorkerChange, WorkerStatus, fate::Outcome,
        worker_status::Condition,
    },
};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::{
    leases::Leases,
    placement::{Placer, reserved_disk_mib},
    presence::{Presence, Standing},
    rooms::Rooms,
};
use super::context::Context;
use crate::{
    Config,
    ledger::{Host, Ledger},
    stored::{Sandbox, worker::Duty},
};

const FASTEST_PACE: Duration = Duration::from_millis(50);

/// The time between heartbeats. Two can go astray before a lease ends or a worker seems silent.
pub fn pace(config: &Config) -> Duration {
    (config.lease.min(config.unreachable_after) / 3).max(FASTEST_PACE)
}

pub struct Fleet {
    cx: Arc<Context>,
    started: Instant,
    pub presence: Presence,
    pub leases: Leases,
    /// Never held while waiting for the ledger's lock.
    pub rooms: Mutex<Rooms>,
}

impl Fleet {
    pub fn new(cx: &Arc<Context>) -> Self {
        let (known, longest_lease_ms) = cx.replica.peek(|ledger| {
            (Vec::from_iter(ledger.hosts.keys().cloned()), ledger.header.longest_lease_ms())
        });
        let config = &cx.config;
        Self {
            cx: cx.clone(),
            started: Instant::now(),
            presence: Presence::new(&known, pace(config), config.unreachable_after),
            leases: Leases::new(&known, config.lease, Duration::from_millis(longest_lease_ms)),
            rooms: Mutex::default(),
        }
    }

    pub fn placer<'a>(&'a self, ledger: &'a Ledger) -> Placer<'a> {
        Placer::new(self, ledger)
    }

    /// Holds back the start of a sandbox from a backup until every worker has offered its VMs.
    /// Otherwise an early request would replace one of them with an older state.
    pub fn await_reclaims(&self, ledger: &Ledger, sandbox: &Sandbox) -> Result<()> {
        if !ledger.may_be_reclaimed(sandbox) {
            return Ok(());
        }
        let wait = || Err(Code::Unavailable.because("the workers are reporting after a restore"));
        // This gives a worker that the backup does not know the time to join.
        if self.started.elapsed() < self.cx.config.unreachable_after {
            return wait();
        }
        let rooms = self.rooms.lock();
        for (name, _) in ledger.hosts.iter().filter(|(_, it)| it.worker.duty() != Duty::Lost) {
            let offered_to = rooms.of(name).and_then(|room| room.heartbeat.as_ref()?.offered_to);
            match (offered_to, self.presence.standing(name)) {
                (Some(incarnation), _) if incarnation == ledger.incarnation() => {}
                (None, Standing::Attending) => {}
                (_, Standing::Attending | Standing::Away) => return wait(),
                (_, Standing::Silent) => {
                    return Err(Code::WorkerUnreachable.because(format!(
                        "worker {name} has not reported since the cluster was restored, and may \
                         hold a later state of sandbox {}; bring it back, or declare it lost",
                        sandbox.id
                    )));
                }
            }
        }
        Ok(())
    }

    pub fn change_to(&self, worker: &str, mut sandboxes: Vec<Fate>) -> Result<WorkerChange> {
        sandboxes.sort_by(|left, right| left.sandbox.cmp(&right.sandbox));
        let worker =
            self.cx.replica.peek(|ledger| ledger.host(worker).map(|it| self.worker_status(it)))?;
        Ok(WorkerChange { worker: Some(worker), sandboxes })
    }

    pub fn worker_status(&self, Host { worker, load }: &Host) -> WorkerStatus {
        let hello = worker.hello.clone();
        let condition = match worker.duty() {
            Duty::Lost => Condition::Lost,
            _ if self.presence.standing(&hello.name) == Standing::Silent => Condition::Unreachable,
            Duty::Draining if load.sandboxes > 0 => Condition::Draining,
            Duty::Draining | Duty::Cordoned => Condition::Cordoned,
            Duty::Serving => Condition::Ready,
        };
        let rooms = self.rooms.lock();
        let room = rooms.of(&hello.name);
        WorkerStatus {
            pooled: room.map_or(0, |room| room.pooled()),
            hardware: room.and_then(|room| room.heartbeat.as_ref()?.hardware.clone()),
            name: hello.name,
            condition: condition.into(),
            endpoint: hello.endpoint,
            class: hello.class,
            release: hello.release,
            labels: hello.labels,
            capacity: Some(Resources {
                vcpus: hello.vcpus,
                memory_mib: hello.memory_mib,
                disk_mib: hello.disk_mib,
            }),
            reserved: Some(Resources {
                vcpus: load.vcpus,
                memory_mib: load.memory_mib,
                disk_mib: reserved_disk_mib(*load),
            }),
            sandboxes: load.sandboxes,
        }
    }
}

impl Sandbox {
    pub fn fate(&self, outcome: Outcome, reason: Option<Reason>) -> Fate {
        Fate {
            sandbox: self.id.clone(),
            tenant: self.tenant.clone(),
            outcome: outcome.into(),
            reason,
        }
    }
}
