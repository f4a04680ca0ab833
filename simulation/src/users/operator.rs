//! The operator, who drains workers, gives some up, and collects garbage at awkward times.

use coppice_proto::{
    Result,
    cluster::{
        AddMemberRequest, BASE_TEMPLATE, Empty, MemberRequest, PoolRequest, Quota, Tenant,
        WorkerChange, WorkerRequest, WorkerStatus, admin_client::AdminClient, fate::Outcome,
        members_client::MembersClient, scheduler_client::SchedulerClient, worker_status::Condition,
    },
};

use super::api::{Api, TENANT, ask};
use crate::{
    dice::{chance, dawdle, one_of},
    history::{Mark, note, reach, require},
    network::endpoint,
};

pub struct Operator(pub Api);

impl Operator {
    pub async fn open_shop(&self) {
        let quota = Quota { sandboxes: Some(rand::random_range(5..=16)), ..Quota::default() };
        let tenant = Tenant { name: TENANT.into(), quota: Some(quota), checkpoint_s: None };
        let outcome = ask!(self.0, AdminClient::set_tenant, tenant).await;
        require!(outcome.is_ok(), Recovers, "the tenant cannot be made: {outcome:?}");
        self.set_pool(rand::random_range(0..=3)).await;
    }

    pub async fn set_pool(&self, target: u32) {
        let request =
            PoolRequest { template: BASE_TEMPLATE.into(), size: None, tenant: None, target };
        let outcome = ask!(self.0, AdminClient::set_pool, request).await;
        note!("operator: pool of {target}: {:?}", outcome.map(drop));
    }

    pub async fn tend(&self) {
        dawdle(500..=4000).await;
        if chance(50) {
            return self.collect().await;
        }
        let workers = self.workers().await.into_iter();
        let Some(worker) = one_of(workers.filter(|it| it.condition() == Condition::Ready)) else {
            return;
        };
        let name = worker.name;
        if chance(30) {
            report("cordon", &name, ask!(self.0, AdminClient::cordon, about(&name)).await);
        } else {
            note!("operator: drains {name}");
            let outcome = ask!(self.0, AdminClient::drain, about(&name)).await;
            if report("drain", &name, outcome).contains(&Outcome::Moved) {
                reach(Mark::Drained);
            }
        }
        dawdle(1..=5000).await;
        self.uncordon(&name).await;
    }

    /// Declares lost the workers that the nemesis has condemned, once they are silent.
    pub async fn mourn(&self) {
        dawdle(500..=1500).await;
        let condemned = self.0.site.hall.condemned();
        if condemned.is_empty() {
            return;
        }
        for worker in self.workers().await {
            if worker.condition() == Condition::Unreachable && condemned.contains(&worker.name) {
                let outcome = ask!(self.0, AdminClient::declare_lost, about(&worker.name)).await;
                if !report("declare lost", &worker.name, outcome).is_empty() {
                    reach(Mark::DeclaredLost);
                }
            }
        }
    }

    /// Replaces the scheduler that the nemesis destroys, if it does.
    pub async fn replace_member(&self) {
        let (site, api) = (&self.0.site, &self.0);
        while site.replacement.get().is_none() && !site.faults_ended.is_cancelled() {
            dawdle(500..=1500).await;
        }
        let Some((old, new)) = site.replacement.get() else { return };
        loop {
            let members = ask!(api, MembersClient::list_members, Empty {}).await;
            let members = members.unwrap_or_default().items;
            let outcome = if !members.iter().any(|it| it.name == *new && it.voter) {
                let request = AddMemberRequest { name: new.clone(), endpoint: endpoint(new) };
                ask!(api, MembersClient::add_member, request).await
            } else if members.iter().any(|it| it.name == *old) {
                ask!(api, MembersClient::remove_member, MemberRequest { name: old.clone() }).await
            } else {
                return reach(Mark::MemberReplaced);
            };
            note!("operator: a step of replacing {old} with {new}: {:?}", outcome.map(drop));
            dawdle(100..=1000).await;
        }
    }

    pub async fn uncordon(&self, worker: &str) {
        report("uncordon", worker, ask!(self.0, AdminClient::uncordon, about(worker)).await);
    }

    pub async fn collect(&self) {
        let outcome = ask!(self.0, SchedulerClient::collect, Empty {}).await;
        note!("operator: collect: {outcome:?}");
        if outcome.is_ok_and(|it| it.deleted_objects > 0) {
            reach(Mark::ChunksCollected);
        }
    }

    pub async fn workers(&self) -> Vec<WorkerStatus> {
        ask!(self.0, AdminClient::get_fleet, Empty {}).await.unwrap_or_default().workers
    }
}

fn about(worker: &str) -> WorkerRequest {
    WorkerRequest { worker: worker.into(), dry_run: false }
}

fn report(what: &str, worker: &str, outcome: Result<WorkerChange>) -> Vec<Outcome> {
    let fates = outcome.map(|change| {
        Vec::from_iter(change.sandboxes.into_iter().map(|fate| (fate.outcome(), fate.sandbox)))
    });
    note!("operator: {what} {worker}: {fates:?}");
    fates.into_iter().flatten().map(|(outcome, _)| outcome).collect()
}
