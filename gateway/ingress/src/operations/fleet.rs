//! Schedulers, workers and warm pools.

use std::{collections::BTreeMap, time::Duration};

use coppice_mesh::{Callee, check_address, check_name};
use coppice_proto::{
    Code, Error, Result,
    api::{
        AddMember, Cluster, Member, Page, Pool, Revocation, RevokeNode, SetPool, Worker,
        WorkerChange, WorkerState,
    },
    cluster::{
        self, AddMemberRequest, Empty, FleetStatus, MemberList, MemberRequest, PoolRequest,
        SizeChoice, WorkerRequest, members_client::MembersClient,
    },
};
use futures::future::join_all;
use tokio::time::timeout;

use super::{Caller, Operations, Repeat, answer, call, invalid};

/// For a scheduler to show that it lives.
const PROBE_TIME: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum WorkerAction {
    Cordon,
    Uncordon,
    Drain,
    DeclareLost,
}

impl Operations {
    pub async fn cluster(&self, caller: &Caller) -> Result<Cluster> {
        match self.ask_leader(caller).await {
            Err(error) if matches!(error.code, Code::NoLeader | Code::Unavailable) => {
                Ok(self.last_known(error).await)
            }
            answer => answer,
        }
    }

    pub async fn members(&self, caller: &Caller) -> Result<Page<Member>> {
        Ok(Page::new(Vec::<Member>::from(self.member_list(caller).await?), None))
    }

    pub async fn add_member(&self, caller: &Caller, asked: AddMember) -> Result<Member> {
        caller.must_be_admin()?;
        check_name(&asked.name)?;
        check_address(&asked.endpoint)?;
        let request = AddMemberRequest { name: asked.name.clone(), endpoint: asked.endpoint };
        let list = answer(self.group().add_member(caller.request(request)).await)?;
        let added = Vec::<Member>::from(list).into_iter().find(|member| member.name == asked.name);
        added.ok_or_else(|| Code::Conflict.because(format!("{} was removed meanwhile", asked.name)))
    }

    pub async fn remove_member(&self, caller: &Caller, name: String) -> Result<()> {
        caller.must_be_admin()?;
        answer(self.group().remove_member(caller.request(MemberRequest { name })).await).map(drop)
    }

    pub async fn workers(&self, caller: &Caller) -> Result<Page<Worker>> {
        Ok(Page::new(self.fleet(caller).await?.workers, None))
    }

    pub async fn worker(&self, caller: &Caller, name: &str) -> Result<Worker> {
        let found = self.fleet(caller).await?.workers.into_iter().find(|it| it.name == name);
        let missing = || Code::NotFound.because(format!("there is no worker {name:?}"));
        found.map(Into::into).ok_or_else(missing)
    }

    pub async fn change_worker(
        &self,
        caller: &Caller,
        worker: String,
        action: WorkerAction,
        dry_run: bool,
    ) -> Result<WorkerChange> {
        caller.must_be_admin()?;
        let asked = WorkerRequest { worker, dry_run };
        let change = match action {
            WorkerAction::Cordon => call!(self.admin().cordon, caller, Repeat::Safe, asked).await,
            WorkerAction::Uncordon => {
                call!(self.admin().uncordon, caller, Repeat::Safe, asked).await
            }
            WorkerAction::Drain => call!(self.admin().drain, caller, Repeat::Safe, asked).await,
            // A repeat would say that nothing was lost.
            WorkerAction::DeclareLost => {
                call!(self.admin().declare_lost, caller, Repeat::IfKeyed, asked).await
            }
        };
        change.map(Into::into)
    }

    pub async fn revoke_node(&self, caller: &Caller, asked: RevokeNode) -> Result<Revocation> {
        caller.must_be_admin()?;
        let RevokeNode { role, name, .. } = asked;
        if !["worker", "gateway"].contains(&&*role) {
            return Err(invalid(format!("`role` is {role:.40?}; give worker or gateway")));
        }
        check_name(&name)?;
        let request = cluster::Revocation { role, name, until_unix_ms: 0 };
        Ok(call!(self.admin().revoke_node, caller, Repeat::Safe, request).await?.into())
    }

    pub async fn pools(&self, caller: &Caller) -> Result<Page<Pool>> {
        let pools = call!(self.admin().list_pools, caller, Repeat::Safe, Empty {}).await?;
        Ok(Page::new(pools.items, None))
    }

    pub async fn set_pool(
        &self,
        caller: &Caller,
        template: String,
        SetPool { target, vcpus, memory_mib, disk_mib, tenant, .. }: SetPool,
    ) -> Result<Pool> {
        caller.must_be_admin()?;
        let size = Some(SizeChoice { vcpus, memory_mib, disk_mib });
        let request = PoolRequest { template, size, target, tenant };
        Ok(call!(self.admin().set_pool, caller, Repeat::Safe, request).await?.into())
    }

    async fn ask_leader(&self, caller: &Caller) -> Result<Cluster> {
        Ok(Cluster::new(self.member_list(caller).await?, self.fleet(caller).await?))
    }

    async fn member_list(&self, caller: &Caller) -> Result<MemberList> {
        caller.must_be_admin()?;
        call!(self.group().list_members, caller, Repeat::Safe, Empty {}).await
    }

    async fn fleet(&self, caller: &Caller) -> Result<FleetStatus> {
        caller.must_be_admin()?;
        call!(self.admin().get_fleet, caller, Repeat::Safe, Empty {}).await
    }

    /// Which schedulers answer, and where the copy of the routes last had the sandboxes.
    async fn last_known(&self, problem: Error) -> Cluster {
        let mut cluster = Cluster::default();
        cluster.problem = Some(cluster::Reason::from(problem).into());
        let (schedulers, placements) = {
            let routes = self.routes.read();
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
        let ask = async {
            let link = self.dialer.link(&endpoint, Callee::AnyScheduler)?;
            answer(MembersClient::new(link).list_members(Empty {}).await)
        };
        let mut member = Member::default();
        let answer = timeout(PROBE_TIME, ask).await;
        member.reachable = matches!(answer, Ok(Ok(_) | Err(Error { code: Code::NoLeader, .. })));
        member.endpoint = endpoint;
        member
    }
}
