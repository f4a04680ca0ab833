//! Builds the fleet status that operators see.

use std::{collections::BTreeMap, sync::Arc};

use coppice_proto::{
    Result,
    cluster::{Class, ClassUse, FleetStatus, State},
};
use tokio::task::coop::consume_budget;

use super::pools::PoolManager;
use crate::{
    leader::{context::Context, fleet::Fleet},
    ledger::Ledger,
    stored::worker::AdminState,
};

pub struct StatusReporter {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    pools: Arc<PoolManager>,
}

impl StatusReporter {
    pub fn new(cx: &Arc<Context>, fleet: &Arc<Fleet>, pools: &Arc<PoolManager>) -> Self {
        Self { cx: cx.clone(), fleet: fleet.clone(), pools: pools.clone() }
    }

    pub async fn fleet_status(&self) -> Result<FleetStatus> {
        let read = |ledger: &Ledger| {
            let mut state_counts = ledger.state_counts.clone();
            let unreachable_workers = self.fleet.presence.unreachable_workers();
            for sandbox in unreachable_workers.iter().flat_map(|it| ledger.live_on(it)) {
                state_counts.entry(sandbox.state()).and_modify(|count| *count -= 1);
                *state_counts.entry(State::Unreachable).or_default() += 1;
            }
            state_counts.retain(|_, count| *count > 0);
            FleetStatus {
                cluster_id: self.cx.cluster_id.to_string(),
                workers: ledger.hosts.values().map(|host| self.fleet.worker_status(host)).collect(),
                pools: self.pools.pool_statuses(ledger),
                sandboxes: state_counts
                    .into_iter()
                    .map(|(state, count)| (state.name().into(), count))
                    .collect(),
                revocations: ledger.revocations().items,
            }
        };
        self.cx.replica.read(read).await
    }

    /// Counts the memory of each class, which tells an operator which VMM releases to keep.
    /// Templates' machines are left out, as they are made again for any class.
    pub async fn classes(&self) -> Result<Vec<ClassUse>> {
        let read =
            |ledger: &Ledger| (ledger.snapshots.iter_frozen(), ledger.sandboxes.iter_frozen());
        let (snapshots, sandboxes) = self.cx.replica.read(read).await?;
        let mut uses = BTreeMap::<String, ClassUse>::new();
        let mut count = |class: Option<Class>, counter: fn(&mut ClassUse) -> &mut u64| {
            let Some(class) = class else { return };
            let found = uses.entry(class.to_string()).or_default();
            found.class = Some(class);
            *counter(found) += 1;
        };
        for snapshot in snapshots {
            consume_budget().await;
            count(snapshot.info.class, |it| &mut it.snapshots);
        }
        for sandbox in sandboxes {
            consume_budget().await;
            if sandbox.state() != State::Failed {
                count(self.cx.replica.read_local(|it| it.class_of(&sandbox)), |it| {
                    &mut it.sandboxes
                });
            }
        }
        self.cx.replica.read_local(|ledger| {
            let workers = ledger.hosts.values().map(|host| &host.worker);
            for worker in workers.filter(|worker| worker.admin_state() != AdminState::Lost) {
                let restores =
                    |it: &&mut ClassUse| it.class.iter().any(|it| worker.info.restores(it));
                uses.values_mut()
                    .filter(restores)
                    .for_each(|it| it.workers.push(worker.info.name.clone()));
            }
        });
        Ok(uses.into_values().collect())
    }
}
