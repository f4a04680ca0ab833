//! Which classes of memory are in use, and so which releases of a VMM the workers must keep.

use std::collections::BTreeMap;

use coppice_proto::{
    Result,
    cluster::{Class, ClassUse, State},
};
use tokio::task::coop::consume_budget;

use super::Leader;
use crate::{ledger::Ledger, stored::worker::Duty};

impl Leader {
    /// Templates' machines are left out, as they are made again for any class.
    pub async fn classes(&self) -> Result<Vec<ClassUse>> {
        let read = |ledger: &Ledger| (ledger.snapshots.detach(), ledger.sandboxes.detach());
        let (snapshots, sandboxes) = self.replica.read(read).await?;
        let mut uses = BTreeMap::<String, ClassUse>::new();
        let mut count = |class: Option<Class>, counter: fn(&mut ClassUse) -> &mut u64| {
            let Some(class) = class else { return };
            let found = uses.entry(class.to_string()).or_default();
            found.class = Some(class);
            *counter(found) += 1;
        };
        for snapshot in snapshots {
            consume_budget().await;
            count(snapshot.about.class, |it| &mut it.snapshots);
        }
        for sandbox in sandboxes {
            consume_budget().await;
            if sandbox.state() != State::Failed {
                count(self.replica.peek(|it| it.class_of(&sandbox)), |it| &mut it.sandboxes);
            }
        }
        self.replica.peek(|ledger| {
            let workers = ledger.hosts.values().map(|host| &host.worker);
            for worker in workers.filter(|worker| worker.duty() != Duty::Lost) {
                let restores =
                    |it: &&mut ClassUse| it.class.iter().any(|it| worker.hello.restores(it));
                uses.values_mut()
                    .filter(restores)
                    .for_each(|it| it.workers.push(worker.hello.name.clone()));
            }
        });
        Ok(uses.into_values().collect())
    }
}
