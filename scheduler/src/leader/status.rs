//! The fleet as an operator sees it.

use coppice_proto::{
    Result,
    cluster::{
        Fate, FleetStatus, Reason, Resources, State, WorkerChange, WorkerStatus, fate::Outcome,
        worker_status::Condition,
    },
};

use super::{Leader, placement::reserved_disk_mib, presence::Standing};
use crate::{
    ledger::{Host, Index, Ledger},
    stored::{Sandbox, worker::Duty},
};

impl Leader {
    pub async fn fleet_status(&self) -> Result<FleetStatus> {
        let read = |ledger: &Ledger| {
            let mut census = ledger.census.clone();
            let silent = self.presence.silent();
            for sandbox in silent.iter().flat_map(|it| ledger.sandboxes.find(Index::Worker(it))) {
                census.entry(sandbox.state()).and_modify(|count| *count -= 1);
                *census.entry(State::Unreachable).or_default() += 1;
            }
            census.retain(|_, count| *count > 0);
            FleetStatus {
                cluster_id: self.cluster_id.clone(),
                workers: ledger.hosts.values().map(|host| self.worker_status(host)).collect(),
                pools: self.pool_statuses(ledger),
                sandboxes: census
                    .into_iter()
                    .map(|(state, count)| (state.name().into(), count))
                    .collect(),
                revocations: ledger.revocations().items,
            }
        };
        self.replica.read(read).await
    }

    pub(super) fn change_to(&self, worker: &str, mut sandboxes: Vec<Fate>) -> Result<WorkerChange> {
        sandboxes.sort_by(|left, right| left.sandbox.cmp(&right.sandbox));
        let worker =
            self.replica.peek(|ledger| ledger.host(worker).map(|it| self.worker_status(it)))?;
        Ok(WorkerChange { worker: Some(worker), sandboxes })
    }

    fn worker_status(&self, Host { worker, load }: &Host) -> WorkerStatus {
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
    pub(super) fn fate(&self, outcome: Outcome, reason: Option<Reason>) -> Fate {
        Fate {
            sandbox: self.id.clone(),
            tenant: self.tenant.clone(),
            outcome: outcome.into(),
            reason,
        }
    }
}
