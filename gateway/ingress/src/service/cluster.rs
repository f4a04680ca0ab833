//! Administration of the cluster: schedulers, workers, warm pools, and the store's upkeep.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use coppice_mesh::{Callee, Dialer, check_address, check_name};
use coppice_proto::{
    Code, Error, Result,
    api::{
        Backup, ClassUse, Cluster as Overview, Collection, Member, Page, Pool, Revocation,
        Timestamp, Verification, Worker, WorkerChange, WorkerSandbox, WorkerState,
    },
    cluster::{
        self, AddMemberRequest, BackupRequest, Empty, FleetStatus, MemberList, MemberRequest,
        PoolRequest, WorkerRequest, members_client::MembersClient,
    },
};
use futures::future::join_all;
use tokio::time::timeout;

use super::{
    caller::Caller,
    check::invalid,
    leader::{Leader, RetryPolicy, call, scheduler_reply},
    routes::Routes,
};

/// How long a scheduler has to answer a liveness probe.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum WorkerAction {
    Cordon,
    Uncordon,
    Drain,
    DeclareLost,
}

pub struct Cluster {
    pub(super) leader: Leader,
    pub(super) routes: Arc<Routes>,
    pub(super) dialer: Dialer,
}

/// Nodes and pools.
impl Cluster {
    pub async fn overview(&self, caller: &Caller) -> Result<Overview> {
        match self.ask_leader(caller).await {
            Err(error) if matches!(error.code, Code::NoLeader | Code::Unavailable) => {
                Ok(self.last_known(error).await)
            }
            reply => reply,
        }
    }

    pub async fn members(&self, caller: &Caller) -> Result<Page<Member>> {
        Ok(Page::new(Vec::<Member>::from(self.member_list(caller).await?), None))
    }

    pub async fn add_member(&self, caller: &Caller, request: AddMemberRequest) -> Result<Member> {
        caller.require_admin()?;
        check_name(&request.name)?;
        check_address(&request.endpoint)?;
        let name = request.name.clone();
        let list =
            scheduler_reply(self.leader.members().add_member(caller.request(request)).await)?;
        let added = Vec::<Member>::from(list).into_iter().find(|member| member.name == name);
        added.ok_or_else(|| Code::Conflict.because(format!("{name} was removed meanwhile")))
    }

    pub async fn remove_member(&self, caller: &Caller, name: String) -> Result<()> {
        caller.require_admin()?;
        scheduler_reply(
            self.leader.members().remove_member(caller.request(MemberRequest { name })).await,
        )
        .map(drop)
    }

    pub async fn workers(&self, caller: &Caller) -> Result<Page<Worker>> {
        Ok(Page::new(self.fleet(caller).await?.workers, None))
    }

    pub async fn worker(&self, caller: &Caller, name: &str) -> Result<Worker> {
        let found = self.fleet(caller).await?.workers.into_iter().find(|it| it.name == name);
        let missing = || Code::NotFound.because(format!("there is no worker {name:?}"));
        found.map(Into::into).ok_or_else(missing)
    }

    pub async fn sandboxes_on(
        &self,
        caller: &Caller,
        worker: String,
    ) -> Result<Page<WorkerSandbox>> {
        caller.require_admin()?;
        let request = WorkerRequest { worker, dry_run: false };
        let listed =
            call!(self.leader.admin().list_worker_sandboxes, caller, RetryPolicy::Always, request);
        Ok(Page::new(listed.await?.items, None))
    }

    pub async fn change_worker(
        &self,
        caller: &Caller,
        worker: String,
        action: WorkerAction,
        dry_run: bool,
    ) -> Result<WorkerChange> {
        caller.require_admin()?;
        let asked = WorkerRequest { worker, dry_run };
        let change = match action {
            WorkerAction::Cordon => {
                call!(self.leader.admin().cordon, caller, RetryPolicy::Always, asked).await
            }
            WorkerAction::Uncordon => {
                call!(self.leader.admin().uncordon, caller, RetryPolicy::Always, asked).await
            }
            WorkerAction::Drain => {
                call!(self.leader.admin().drain, caller, RetryPolicy::Always, asked).await
            }
            // A retry would report that nothing was lost.
            WorkerAction::DeclareLost => {
                call!(self.leader.admin().declare_lost, caller, RetryPolicy::IfKeyed, asked).await
            }
        };
        change.map(Into::into)
    }

    pub async fn revoke_node(
        &self,
        caller: &Caller,
        role: String,
        name: String,
    ) -> Result<Revocation> {
        caller.require_admin()?;

        if !["worker", "gateway"].contains(&&*role) {
            return Err(invalid(format!("`role` is {role:.40?}; give worker or gateway")));
        }
        check_name(&name)?;
        let is_self =
            self.dialer.node().is_some_and(|it| it.role.name() == role && it.name == name);
        let request = cluster::Revocation { role, name, until_unix_ms: 0 };
        let reply =
            call!(self.leader.admin().revoke_node, caller, RetryPolicy::Always, request.clone());
        match reply.await {
            // Revoking this gateway cuts the connection that the answer would have come on, and
            // the leader then refuses the retry.
            Err(error) if is_self && error.code == Code::Unauthorized => {
                Ok(cluster::Revocation { until_unix_ms: Timestamp::now().unix_ms(), ..request }
                    .into())
            }
            revoked => revoked.map(Into::into),
        }
    }

    pub async fn pools(&self, caller: &Caller) -> Result<Page<Pool>> {
        let pools =
            call!(self.leader.admin().list_pools, caller, RetryPolicy::Always, Empty {}).await?;
        Ok(Page::new(pools.items, None))
    }

    pub async fn set_pool(&self, caller: &Caller, request: PoolRequest) -> Result<Pool> {
        caller.require_admin()?;

        Ok(call!(self.leader.admin().set_pool, caller, RetryPolicy::Always, request).await?.into())
    }

    async fn ask_leader(&self, caller: &Caller) -> Result<Overview> {
        Ok(Overview::new(self.member_list(caller).await?, self.fleet(caller).await?))
    }

    async fn member_list(&self, caller: &Caller) -> Result<MemberList> {
        caller.require_admin()?;
        call!(self.leader.members().list_members, caller, RetryPolicy::Always, Empty {}).await
    }

    async fn fleet(&self, caller: &Caller) -> Result<FleetStatus> {
        caller.require_admin()?;
        call!(self.leader.admin().get_fleet, caller, RetryPolicy::Always, Empty {}).await
    }

    /// The status while there is no leader: which schedulers answer, and where the cached routes
    /// last had the sandboxes.
    async fn last_known(&self, problem: Error) -> Overview {
        let mut cluster = Overview::default();
        cluster.problem = Some(cluster::Reason::from(problem).into());
        let (schedulers, placements) = {
            let routes = self.routes.table();
            (routes.schedulers.clone(), routes.placements().cloned().collect::<Vec<_>>())
        };
        let mut workers = BTreeMap::new();
        for placement in &placements {
            *cluster.sandboxes.entry(placement.sandbox.state().name().into()).or_default() += 1;
            let worker = workers.entry(placement.sandbox.worker()).or_insert_with(|| {
                let mut worker = Worker::from(cluster::WorkerStatus::default());
                worker.name = placement.sandbox.worker().into();
                worker.endpoint.clone_from(&placement.endpoint);
                worker.state = WorkerState::Unknown;
                worker
            });
            worker.sandboxes += 1;
        }
        cluster.workers = workers.into_values().collect();
        cluster.members = join_all(schedulers.into_iter().map(|it| self.probe(it))).await;
        cluster
    }

    async fn probe(&self, endpoint: String) -> Member {
        let list_members = async {
            let link = self.dialer.link(&endpoint, Callee::AnyScheduler)?;
            scheduler_reply(MembersClient::new(link).list_members(Empty {}).await)
        };
        let mut member = Member::default();
        let reply = timeout(PROBE_TIMEOUT, list_members).await;
        member.reachable = matches!(reply, Ok(Ok(_) | Err(Error { code: Code::NoLeader, .. })));
        member.endpoint = endpoint;
        member
    }
}

/// The store.
impl Cluster {
    pub async fn verify(&self, caller: &Caller) -> Result<Verification> {
        caller.require_admin()?;
        Ok(call!(self.leader.scheduler().verify, caller, RetryPolicy::Always, Empty {})
            .await?
            .into())
    }

    pub async fn collect(&self, caller: &Caller) -> Result<Collection> {
        caller.require_admin()?;
        Ok(call!(self.leader.scheduler().collect, caller, RetryPolicy::Always, Empty {})
            .await?
            .into())
    }

    pub async fn release_collection(&self, caller: &Caller) -> Result<()> {
        caller.require_admin()?;
        call!(self.leader.admin().release_collection, caller, RetryPolicy::Always, Empty {})
            .await
            .map(drop)
    }

    pub async fn take_backup(&self, caller: &Caller) -> Result<Backup> {
        caller.require_admin()?;
        Ok(call!(self.leader.admin().take_backup, caller, RetryPolicy::Always, Empty {})
            .await?
            .into())
    }

    pub async fn backups(&self, caller: &Caller) -> Result<Page<Backup>> {
        caller.require_admin()?;
        let backups =
            call!(self.leader.admin().list_backups, caller, RetryPolicy::Always, Empty {}).await?;
        Ok(Page::new(backups.items, None))
    }

    pub async fn delete_backup(&self, caller: &Caller, id: String) -> Result<()> {
        caller.require_admin()?;
        call!(self.leader.admin().delete_backup, caller, RetryPolicy::Always, BackupRequest { id })
            .await
            .map(drop)
    }

    pub async fn classes(&self, caller: &Caller) -> Result<Page<ClassUse>> {
        caller.require_admin()?;
        let classes =
            call!(self.leader.admin().list_classes, caller, RetryPolicy::Always, Empty {}).await?;
        Ok(Page::new(classes.items, None))
    }
}
