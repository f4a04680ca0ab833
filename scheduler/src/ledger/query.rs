//! Looks up a tenant's rows, and converts rows to the messages that gateways and workers get.

use std::collections::BTreeMap;

use coppice_proto::{
    Code, Error, Result, SandboxId,
    cluster::{self, Access, Assignment, Class, Empty, Images, Route, State},
};

use super::{Index, Ledger, lifecycle::has_no_memory};
use crate::stored::{
    Answer, Operation, Sandbox, Snapshot, operation::Kind, start::Cause, suspension,
};

impl Ledger {
    /// A tenant's sandbox by id or name. A deleted one is still found by id.
    pub fn sandbox(&self, tenant: &str, id_or_name: &str) -> Result<Sandbox> {
        let by_id = self.sandboxes.get(id_or_name).filter(|sandbox| sandbox.tenant == tenant);
        by_id
            .or_else(|| self.sandboxes.find(Index::Name { tenant, name: id_or_name }).next())
            .ok_or_else(|| no_such_sandbox(id_or_name))
    }

    pub fn live_sandbox(&self, tenant: &str, id_or_name: &str) -> Result<Sandbox> {
        let sandbox = self.sandbox(tenant, id_or_name)?;
        if sandbox.state() != State::Deleted {
            return Ok(sandbox);
        }
        let why = sandbox.reason.unwrap_or_default().message;
        Err(Code::NotFound.because(format!("sandbox {id_or_name} was deleted: {why}")))
    }

    pub fn snapshot(&self, tenant: &str, id_or_name: &str) -> Result<Snapshot> {
        let by_id =
            self.snapshots.get(id_or_name).filter(|snapshot| snapshot.info.tenant == tenant);
        let snapshot = by_id
            .or_else(|| self.snapshots.find(Index::Name { tenant, name: id_or_name }).next())
            .ok_or_else(|| no_such_snapshot(id_or_name))?;
        Ok(match self.sandboxes.get(&snapshot.info.sandbox).filter(Sandbox::has_data) {
            Some(sandbox) => snapshot.completed_by(&sandbox),
            None => snapshot,
        })
    }

    /// Checks that no sandbox but `owner` has this name. The error does not say which has, since the
    /// caller's key may not reach it.
    pub fn check_name(&self, tenant: &str, name: Option<&str>, owner: &str) -> Result<()> {
        let Some(name) = name else { return Ok(()) };
        match self.sandboxes.keys_from(Index::Name { tenant, name }, 0).next() {
            Some((_, other)) if other != owner => Err(Code::NameTaken.because(format!(
                "the name {name:?} belongs to another sandbox; delete or rename that one first"
            ))),
            _ => Ok(()),
        }
    }

    /// The class of a sandbox's memory, live or saved.
    pub fn class_of(&self, sandbox: &Sandbox) -> Option<Class> {
        let Some(placement) = sandbox.placement() else { return class(&sandbox.head).cloned() };
        let own = class(&placement.origin).or(placement.booted_in.as_ref());
        own.or_else(|| self.hosts.get(&placement.worker)?.worker.info.class.as_ref()).cloned()
    }

    /// Whether entries have the effects that format 4 added, such as keeping the sandboxes of a
    /// lost worker. An older log must replay to the same state as it did in its own release.
    pub fn has_format_4(&self) -> bool {
        self.header.cluster.as_ref().is_some_and(|cluster| cluster.version >= 4)
    }

    /// The class that a branch's copies need. Fails if the sandbox has no memory to copy.
    pub fn live_class(&self, sandbox: &Sandbox) -> Result<Class> {
        let class = self.class_of(sandbox).filter(|_| sandbox.state() != State::Failed);
        class.ok_or_else(|| has_no_memory(sandbox))
    }

    /// The ids of the sandboxes that have a worker.
    pub fn placed(&self) -> Vec<SandboxId> {
        self.hosts.keys().flat_map(|worker| self.placed_on(worker)).collect()
    }

    pub fn placed_on(&self, worker: &str) -> Vec<SandboxId> {
        let keys = self.sandboxes.keys_from(Index::Worker(worker), 0);
        keys.map(|(_, id)| SandboxId::from_stored(id)).collect()
    }

    /// The sandboxes on a worker, but for the deleted ones whose last disks it is saving.
    pub fn live_on<'a>(&'a self, worker: &'a str) -> impl Iterator<Item = Sandbox> {
        self.sandboxes.find(Index::Worker(worker)).filter(|it| !it.is_saving_last_disk())
    }

    /// What a client sees of a sandbox, but for its environment and its policy, which may be large.
    pub(super) fn summary(&self, sandbox: &Sandbox) -> cluster::Sandbox {
        let settings = &sandbox.settings;
        cluster::Sandbox {
            id: sandbox.id.clone(),
            tenant: sandbox.tenant.clone(),
            name: settings.name.clone(),
            state: sandbox.state().into(),
            reason: sandbox.reason.clone(),
            generation: sandbox.generation,
            template: sandbox.template.clone(),
            parent_snapshot: sandbox.parent.clone(),
            worker: sandbox.serving_worker().map(str::to_owned),
            vmm: self.class_of(sandbox).map(|class| class.vmm),
            size: Some(sandbox.size),
            labels: settings.labels.clone(),
            env: BTreeMap::new(),
            network: None,
            lifetime: Some(settings.lifetime),
            created_unix_ms: sandbox.created_ms,
            expires_unix_ms: sandbox.expires_ms,
            last_checkpoint_unix_ms: sandbox.last_checkpoint_ms,
            worker_labels: settings.worker_labels.clone(),
            public_ports: settings.public_ports.clone(),
            rewrite_host: settings.rewrite_host.unwrap_or(false),
            exposure: settings.exposure.clone(),
            checkpoint_error: sandbox.checkpoint_error().cloned(),
            last_recovery: sandbox.last_recovery.clone(),
            token_generation: sandbox.token_generation(),
            token_keys: settings.token_keys.clone(),
            created_by: settings.created_by.clone(),
            volumes: settings.mounts.clone(),
            last_undo: sandbox.last_undo.clone().filter(|it| self.snapshots.contains(&it.snapshot)),
            history_until_unix_ms: sandbox.history_until_ms(),
            retained_until_unix_ms: sandbox.retained_until_ms(),
            idle_since_unix_ms: sandbox.idle_since_ms(),
        }
    }

    pub fn route(&self, sandbox: &Sandbox) -> Route {
        let host = sandbox.serving_worker().and_then(|name| self.hosts.get(name));
        let (env, network) = (sandbox.settings.env.clone(), sandbox.network());
        Route {
            sandbox: Some(cluster::Sandbox { env, network, ..self.summary(sandbox) }),
            version: sandbox.version,
            epoch: sandbox.epoch,
            endpoint: host.map(|host| host.worker.info.endpoint.clone()).unwrap_or_default(),
        }
    }

    pub(super) fn answer_with(&self, sandbox: &Sandbox) -> Answer {
        Answer { routes: vec![self.route(sandbox)], ..Answer::default() }
    }
}

pub(super) fn no_such_sandbox(id_or_name: &str) -> Error {
    Code::NotFound.because(format!("there is no sandbox {id_or_name:.80}"))
}

pub(super) fn no_such_snapshot(id_or_name: &str) -> Error {
    Code::NotFound.because(format!("there is no snapshot {id_or_name:.80}"))
}

pub fn has_all(labels: &BTreeMap<String, String>, wanted: &BTreeMap<String, String>) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

pub fn class(images: &Images) -> Option<&Class> {
    images.machine.as_ref()?.class.as_ref()
}

impl Snapshot {
    pub fn size(&self) -> cluster::Size {
        self.info.size.unwrap_or_default()
    }
}

impl Sandbox {
    /// The worker that requests may go to.
    fn serving_worker(&self) -> Option<&str> {
        self.worker().filter(|_| !self.is_saving_last_disk())
    }

    /// The worker's assignment, without the keys, secrets and signed record that the leader adds.
    pub fn assignment(&self) -> Option<Assignment> {
        let placement = self.placement()?;
        let starting = self.operation().is_some_and(Operation::is_start);
        let start = self.operation().and_then(Operation::start);
        let reboots = start.is_some_and(|start| start.cause() == Cause::Reboot);
        Some(Assignment {
            sandbox: self.id.clone(),
            tenant: self.tenant.clone(),
            epoch: self.epoch,
            size: Some(placement.size),
            settled: placement.settled,
            operation: self.operation().map(Operation::to_wire),
            head: Some(if starting { &placement.origin } else { &self.head }.clone()),
            template_memory: placement
                .template_memory
                .clone()
                .filter(|_| starting)
                .unwrap_or_default(),
            keys: Vec::new(),
            idle_suspend_s: self.settings.lifetime.idle_suspend_s,
            access: Some(Access {
                revision: placement.access_revision(),
                network: self.enforced_policy().map(|it| it.network.clone()),
                secrets: Vec::new(),
            }),
            failover: self.settings.lifetime.failover,
            unconfirmed_in: placement.unconfirmed_in(),
            checkpoint_s: self.settings.lifetime.checkpoint_s,
            history: self.history.clone().unwrap_or_default(),
            generation: self.generation + u32::from(reboots),
            ..Assignment::default()
        })
    }
}

impl Operation {
    fn to_wire(&self) -> cluster::Operation {
        use cluster::operation::{Capture, Kind as WireKind};
        let kind = self.kind.as_ref().map(|kind| match kind {
            Kind::Start(_) => WireKind::Start(Empty {}),
            Kind::Pause(_) => WireKind::Pause(Empty {}),
            Kind::Unpause(_) => WireKind::Unpause(Empty {}),
            Kind::Capture(capture) => WireKind::Capture(Capture {
                upload: capture.capture_ids.upload.clone(),
                suspend: capture.suspends(),
                only_if_idle: capture.suspension() == Some(suspension::Cause::Idle),
                last: capture.is_last(),
            }),
        });
        cluster::Operation { id: self.id, kind, ..Default::default() }
    }
}
