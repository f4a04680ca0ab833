//! The operator, who drains workers, gives some up, and collects garbage at awkward times.

use coppice_proto::{
    Result,
    cluster::{
        AddMemberRequest, BASE_TEMPLATE, Empty, MemberRequest, PoolRequest, Quota, Tenant,
        WorkerChange, WorkerRequest, WorkerStatus, admin_client::AdminClient, fate::Outcome,
        members_client::MembersClient, scheduler_client::SchedulerClient, worker_status::Condition,
    },
};

use super::{
    api::{Api, TENANT, rpc},
    volume::WRITERS,
};
use crate::{
    history::{CoveragePoint, cover, note, require},
    network::endpoint,
    random::{chance, one_of, sleep_random},
};

pub struct Operator(pub Api);

impl Operator {
    pub async fn set_up(&self) {
        let writers = if self.0.env.has_volume { WRITERS.len() as u64 } else { 0 };
        let quota =
            Quota { sandboxes: Some(writers + rand::random_range(5..=16)), ..Quota::default() };
        let tenant = Tenant { name: TENANT.into(), quota: Some(quota), checkpoint_s: None };
        let outcome = rpc!(self.0, AdminClient::set_tenant, tenant).await;
        require!(outcome.is_ok(), Recovers, "the tenant cannot be made: {outcome:?}");
        self.set_pool(rand::random_range(0..=3)).await;
    }

    pub async fn set_pool(&self, target: u32) {
        let request =
            PoolRequest { template: BASE_TEMPLATE.into(), target, ..PoolRequest::default() };
        let outcome = rpc!(self.0, AdminClient::set_pool, request).await;
        note!("operator: pool of {target}: {:?}", outcome.map(drop));
    }

    pub async fn do_maintenance(&self) {
        sleep_random(500..=4000).await;
        if chance(50) {
            return self.collect().await;
        }
        let workers = self.workers().await.into_iter();
        let Some(worker) = one_of(workers.filter(|it| it.condition() == Condition::Ready)) else {
            return;
        };
        let name = worker.name;
        if chance(30) {
            report("cordon", &name, rpc!(self.0, AdminClient::cordon, about(&name)).await);
        } else {
            note!("operator: drains {name}");
            let outcome = rpc!(self.0, AdminClient::drain, about(&name)).await;
            if report("drain", &name, outcome).contains(&Outcome::Moved) {
                cover(CoveragePoint::Drained);
            }
        }
        sleep_random(1..=5000).await;
        self.uncordon(&name).await;
    }

    /// Declares lost the workers that the nemesis has abandoned, once they are unreachable.
    pub async fn declare_lost_workers(&self) {
        sleep_random(500..=1500).await;
        let abandoned = self.0.env.hosts.abandoned();
        if abandoned.is_empty() {
            return;
        }
        for worker in self.workers().await {
            if worker.condition() == Condition::Unreachable && abandoned.contains(&worker.name) {
                let outcome = rpc!(self.0, AdminClient::declare_lost, about(&worker.name)).await;
                if !report("declare lost", &worker.name, outcome).is_empty() {
                    cover(CoveragePoint::DeclaredLost);
                }
            }
        }
    }

    /// Replaces the scheduler that the nemesis destroys, if it does.
    pub async fn replace_member(&self) {
        let (env, api) = (&self.0.env, &self.0);
        while env.replacement.get().is_none() && !env.faults_ended.is_cancelled() {
            sleep_random(500..=1500).await;
        }
        let Some((old, new)) = env.replacement.get() else { return };
        loop {
            let members = rpc!(api, MembersClient::list_members, Empty {}).await;
            let members = members.unwrap_or_default().items;
            let outcome = if !members.iter().any(|it| it.name == *new && it.voter) {
                let request = AddMemberRequest { name: new.clone(), endpoint: endpoint(new) };
                rpc!(api, MembersClient::add_member, request).await
            } else if members.iter().any(|it| it.name == *old) {
                rpc!(api, MembersClient::remove_member, MemberRequest { name: old.clone() }).await
            } else {
                return cover(CoveragePoint::MemberReplaced);
            };
            note!("operator: a step of replacing {old} with {new}: {:?}", outcome.map(drop));
            sleep_random(100..=1000).await;
        }
    }

    pub async fn uncordon(&self, worker: &str) {
        report("uncordon", worker, rpc!(self.0, AdminClient::uncordon, about(worker)).await);
    }

    pub async fn collect(&self) {
        let outcome = rpc!(self.0, SchedulerClient::collect, Empty {}).await;
        note!("operator: collect: {outcome:?}");
        if outcome.is_ok_and(|it| it.deleted_objects > 0) {
            cover(CoveragePoint::ChunksCollected);
        }
    }

    pub async fn workers(&self) -> Vec<WorkerStatus> {
        rpc!(self.0, AdminClient::get_fleet, Empty {}).await.unwrap_or_default().workers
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
