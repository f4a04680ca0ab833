//! What the leader knows about workers beyond the ledger: which are connected, when their leases
//! end, and how much capacity they have. A new leader rebuilds all of it from their heartbeats.

pub mod capacity;
pub mod demand;
mod idle_times;
pub mod leases;
pub mod placement;
pub mod presence;

use std::{sync::Arc, time::Duration};

use coppice_proto::{
    Code, Result,
    cluster::{
        Fate, Reason, Resources, Route, WorkerChange, WorkerStatus, fate::Outcome,
        worker_status::Condition,
    },
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use self::{
    capacity::CapacityTracker,
    idle_times::IdleTimes,
    leases::Leases,
    placement::{Placer, reserved_disk_mib},
    presence::{Liveness, Presence},
};
use super::context::Context;
use crate::{
    Config,
    ledger::{Host, Ledger},
    stored::{Sandbox, worker::AdminState},
};

const MIN_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(50);

/// The time between heartbeats. Two can be lost before a lease expires or a worker is unreachable.
pub fn heartbeat_interval(config: &Config) -> Duration {
    (config.lease.min(config.unreachable_after) / 3).max(MIN_HEARTBEAT_INTERVAL)
}

pub struct Fleet {
    cx: Arc<Context>,
    started: Instant,
    pub presence: Presence,
    pub leases: Leases,
    pub idle_times: IdleTimes,
    /// Never held while waiting for the ledger's lock.
    pub capacity: Mutex<CapacityTracker>,
}

impl Fleet {
    pub fn new(cx: &Arc<Context>) -> Self {
        let (known, longest_lease_ms) = cx.replica.read_local(|ledger| {
            (Vec::from_iter(ledger.hosts.keys().cloned()), ledger.header.longest_lease_ms())
        });
        let config = &cx.config;
        Self {
            cx: cx.clone(),
            started: Instant::now(),
            presence: Presence::new(&known, heartbeat_interval(config), config.unreachable_after),
            leases: Leases::new(&known, config.lease, Duration::from_millis(longest_lease_ms)),
            idle_times: IdleTimes::default(),
            capacity: Mutex::default(),
        }
    }

    pub fn placer<'a>(&'a self, ledger: &'a Ledger) -> Placer<'a> {
        Placer::new(self, ledger)
    }

    /// Adds to a route what is known of its sandbox beyond the ledger: how long it has been idle, and
    /// whether its worker is unreachable.
    pub fn annotate(&self, route: Route) -> Route {
        self.presence.mark_if_unreachable(self.idle_times.add_to(route))
    }

    /// Refuses to start a sandbox from a restored backup until every worker has offered its VMs.
    /// Otherwise an early request could replace a running VM with an older state.
    pub fn check_reclaims_done(&self, ledger: &Ledger, sandbox: &Sandbox) -> Result<()> {
        if ledger.may_be_reclaimed(sandbox) { self.check_all_offered(ledger) } else { Ok(()) }
    }

    /// Waits until every worker has offered its VMs to a restored cluster. Releasing garbage
    /// collection any earlier would lose the VMs of those that have not.
    pub async fn wait_for_reclaims(&self) -> Result<()> {
        let deadline = Instant::now() + 2 * self.cx.config.unreachable_after;
        let check = |ledger: &Ledger| match ledger.header.collection_held() {
            true => self.check_all_offered(ledger),
            false => Ok(()),
        };
        loop {
            match self.cx.replica.read_local(check) {
                Err(error) if error.code == Code::Unavailable && Instant::now() < deadline => {
                    sleep(MIN_HEARTBEAT_INTERVAL).await;
                }
                outcome => return outcome,
            }
        }
    }

    fn check_all_offered(&self, ledger: &Ledger) -> Result<()> {
        let wait = || Err(Code::Unavailable.because("the workers are reporting after a restore"));
        // Workers that joined after the backup need time to connect.
        if self.started.elapsed() < self.cx.config.unreachable_after {
            return wait();
        }
        let capacity = self.capacity.lock();
        for (name, _) in
            ledger.hosts.iter().filter(|(_, it)| it.worker.admin_state() != AdminState::Lost)
        {
            let offered_to =
                capacity.of(name).and_then(|usage| usage.heartbeat.as_ref()?.offered_to);
            match (offered_to, self.presence.liveness(name)) {
                (Some(incarnation), _) if incarnation == ledger.incarnation() => {}
                (None, Liveness::Connected) => {}
                (_, Liveness::Connected | Liveness::Disconnected) => return wait(),
                (_, Liveness::Unreachable) => {
                    return Err(Code::WorkerUnreachable.because(format!(
                        "worker {name} has not reported since the cluster was restored, and may \
                         hold later states of sandboxes; bring it back, or declare it lost"
                    )));
                }
            }
        }
        Ok(())
    }

    pub fn worker_change(&self, worker: &str, mut sandboxes: Vec<Fate>) -> Result<WorkerChange> {
        sandboxes.sort_by(|left, right| left.sandbox.cmp(&right.sandbox));
        let worker = self
            .cx
            .replica
            .read_local(|ledger| ledger.host(worker).map(|it| self.worker_status(it)))?;
        Ok(WorkerChange { worker: Some(worker), sandboxes })
    }

    pub fn worker_status(&self, Host { worker, load }: &Host) -> WorkerStatus {
        let info = worker.info.clone();
        let condition = match worker.admin_state() {
            AdminState::Lost => Condition::Lost,
            _ if self.presence.liveness(&info.name) == Liveness::Unreachable => {
                Condition::Unreachable
            }
            AdminState::Draining if load.sandboxes > 0 => Condition::Draining,
            AdminState::Draining | AdminState::Cordoned => Condition::Cordoned,
            AdminState::Serving => Condition::Ready,
        };
        let capacity = self.capacity.lock();
        let usage = capacity.of(&info.name);
        WorkerStatus {
            pooled: usage.map_or(0, |usage| usage.pooled()),
            hardware: usage.and_then(|usage| usage.heartbeat.as_ref()?.hardware.clone()),
            name: info.name,
            condition: condition.into(),
            endpoint: info.endpoint,
            class: info.class,
            release: info.release,
            labels: info.labels,
            capacity: Some(Resources {
                vcpus: info.vcpus,
                memory_mib: info.memory_mib,
                disk_mib: info.disk_mib,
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
