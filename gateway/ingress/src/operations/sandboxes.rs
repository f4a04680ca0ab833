//! A sandbox's life, which the scheduler decides.

use coppice_proto::{
    Result, SandboxId,
    api::{
        BranchSandbox, Branches, CreateSandbox, MapPatch, Page, ResumeSandbox, Sandbox,
        SandboxFilter, UpdateSandbox,
    },
    cluster::{
        self, BASE_TEMPLATE, BranchRequest, CreateRequest, ListSandboxesRequest, MapChange,
        ResumeRequest, RollbackRequest, Route, SandboxRequest, SizeChoice, State, SuspendRequest,
        UpdateRequest,
        create_request::Source,
        update_request::{Name, Ports},
    },
};

use super::{Caller, Operations, Paging, Repeat, call, check};

impl Operations {
    pub async fn create_sandbox(&self, caller: &Caller, asked: CreateSandbox) -> Result<Sandbox> {
        let lifetime = Some((&asked).into());
        let source = match (asked.template, asked.snapshot) {
            (Some(_), Some(_)) => {
                return Err(check::invalid("give `template` or `snapshot`, not both"));
            }
            (None, Some(snapshot)) => Source::Snapshot(snapshot),
            (template, None) => Source::Template(template.unwrap_or_else(|| BASE_TEMPLATE.into())),
        };
        let network = asked.network.map(TryInto::try_into).transpose()?;
        let CreateSandbox { name, vcpus, memory_mib, disk_mib, env, labels, disk_only, .. } = asked;
        let request = CreateRequest {
            source: Some(source),
            name,
            size: Some(SizeChoice { vcpus, memory_mib, disk_mib }),
            env,
            labels,
            network,
            lifetime,
            disk_only: disk_only.unwrap_or(false),
            worker_labels: asked.worker_labels,
            public_ports: ports(asked.public_ports)?,
            ..CreateRequest::default()
        };
        Ok(self.create_as(caller, request).await?.into())
    }

    pub async fn sandbox(&self, caller: &Caller, sandbox: String) -> Result<Sandbox> {
        Ok(self.record(caller, sandbox).await?.into())
    }

    pub async fn sandboxes(
        &self,
        caller: &Caller,
        filter: SandboxFilter,
        paging: Paging,
    ) -> Result<Page<Sandbox>> {
        let request = ListSandboxesRequest {
            filter: Some(selection(filter)),
            limit: paging.checked_limit()?,
            cursor: paging.cursor,
            ..ListSandboxesRequest::default()
        };
        let page = self.records(caller, request).await?;
        Ok(Page::new(page.items, page.next_cursor))
    }

    pub async fn update_sandbox(
        &self,
        caller: &Caller,
        sandbox: String,
        patch: UpdateSandbox,
    ) -> Result<Sandbox> {
        let lifetime = Some((&patch).into());
        let repeat = Repeat::if_id(patch.name.is_none() || SandboxId::could_be(&sandbox));
        let request = UpdateRequest {
            sandbox,
            name: patch.name.map(|value| Name { value }),
            labels: patch.labels.map(map_change),
            env: patch.env.map(map_change),
            lifetime,
            public_ports: patch.public_ports.map(ports).transpose()?.map(|value| Ports { value }),
            ..UpdateRequest::default()
        };
        Ok(self.shown(call!(self.scheduler().update_sandbox, caller, repeat, request).await?))
    }

    pub async fn delete_sandbox(&self, caller: &Caller, sandbox: String) -> Result<()> {
        let repeat = Repeat::if_id(SandboxId::could_be(&sandbox));
        let request = SandboxRequest { sandbox };
        self.learn(call!(self.scheduler().delete_sandbox, caller, repeat, request).await?);
        Ok(())
    }

    pub async fn delete_sandboxes(
        &self,
        caller: &Caller,
        filter: SandboxFilter,
    ) -> Result<Page<Sandbox>> {
        if filter == SandboxFilter::default() {
            return Err(check::invalid("say which sandboxes to delete, with `state` or `label`"));
        }
        let request = selection(filter);
        let deleted =
            call!(self.scheduler().delete_sandboxes, caller, Repeat::IfKeyed, request).await?;
        Ok(Page::new(deleted.items.into_iter().map(|route| self.shown(route)), None))
    }

    pub async fn pause(&self, caller: &Caller, sandbox: String) -> Result<Sandbox> {
        let request = SandboxRequest { sandbox };
        Ok(self.shown(call!(self.scheduler().pause, caller, Repeat::Safe, request).await?))
    }

    pub async fn suspend(&self, caller: &Caller, sandbox: String) -> Result<Sandbox> {
        let request = SuspendRequest { sandbox, ..SuspendRequest::default() };
        Ok(self.suspend_as(caller, request).await?.into())
    }

    pub async fn resume(
        &self,
        caller: &Caller,
        sandbox: String,
        ResumeSandbox { disk_only, vcpus, memory_mib, disk_mib, .. }: ResumeSandbox,
    ) -> Result<Sandbox> {
        let request = ResumeRequest {
            sandbox,
            disk_only: disk_only.unwrap_or(false),
            size: Some(SizeChoice { vcpus, memory_mib, disk_mib }),
            as_needed: false,
        };
        Ok(self.resume_as(caller, request).await?.into())
    }

    pub async fn rollback(
        &self,
        caller: &Caller,
        sandbox: String,
        snapshot: String,
    ) -> Result<Sandbox> {
        let request = RollbackRequest { sandbox, snapshot };
        Ok(self.shown(call!(self.scheduler().rollback, caller, Repeat::UnderKey, request).await?))
    }

    pub async fn branch(
        &self,
        caller: &Caller,
        sandbox: String,
        asked: BranchSandbox,
    ) -> Result<Branches> {
        let request = BranchRequest {
            sandbox,
            count: asked.count.unwrap_or(1),
            lifetime: Some((&asked).into()),
            labels: asked.labels,
            env: asked.env,
            network: asked.network.map(TryInto::try_into).transpose()?,
            ..BranchRequest::default()
        };
        Ok(self.branch_as(caller, request).await?.into())
    }

    pub async fn revoke_tokens(&self, caller: &Caller, sandbox: String) -> Result<()> {
        let request = SandboxRequest { sandbox };
        self.learn(call!(self.scheduler().revoke_tokens, caller, Repeat::UnderKey, request).await?);
        Ok(())
    }

    /// Learns the route, and gives its sandbox as the API shows it.
    pub(super) fn shown(&self, route: Route) -> Sandbox {
        self.learn(route).sandbox.clone().into()
    }
}

fn selection(filter: SandboxFilter) -> cluster::SandboxFilter {
    let state = filter.state.map(|state| State::from(state).into());
    cluster::SandboxFilter { state, labels: filter.labels }
}

fn ports(asked: Option<Vec<u16>>) -> Result<Vec<u32>> {
    let checked = |port| check::within("public_ports", port, 1..=u16::MAX).map(u32::from);
    asked.into_iter().flatten().map(checked).collect()
}

fn map_change(patch: MapPatch) -> MapChange {
    let mut change = MapChange { clear: patch.is_none(), ..MapChange::default() };
    for (name, value) in patch.into_iter().flatten() {
        match value {
            Some(value) => drop(change.set.insert(name, value)),
            None => change.remove.push(name),
        }
    }
    change
}
