//! A placement's resources on this host: its directory and its egress attachment.

use std::{any::Any, convert::Infallible, sync::Arc};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use coppice_proto::{UploadId, cluster::Assignment};
use tokio::sync::watch;

use super::standby::HostStandby;
use crate::{
    host::Host,
    pool::Pool,
    reconciler::{PlacementId, RunningVm, StandbyVm, Upload, VmSlot},
    vm::{
        EgressAttachment, Identity, RESPONSE_TIMEOUT, Vm, VmDir,
        snapshot::{Diff, Keys, Snapshot},
    },
};

pub struct HostVmSlot {
    host: Arc<Host>,
    pool: Arc<Pool>,
    id: Identity,
    egress: EgressAttachment,
}

impl HostVmSlot {
    pub fn new(host: Arc<Host>, pool: Arc<Pool>, assignments: watch::Receiver<Assignment>) -> Self {
        let assignment = assignments.borrow().clone();
        let dir = VmDir::new(&host.vms, PlacementId::of(&assignment).to_string());
        let egress = EgressAttachment::new(&host, dir.name(), assignments);
        let id = Identity {
            dir,
            hostname: assignment.sandbox,
            size: assignment.size.unwrap_or_default(),
        };
        Self { host, pool, id, egress }
    }

    async fn take_or_restore(&self, assignment: &Assignment) -> Result<Vm> {
        let Self { host, pool, id, egress } = self;
        if let Some(mut vm) = pool.take(assignment, &id.dir)? {
            let assigned = vm.assign_to(id.clone(), egress).await;
            ensure!(!host.fence.has_killed(&id.dir.placement()).await, "its lease has ended");
            match assigned {
                Ok(()) => return Ok(vm),
                Err(error) => tracing::warn!("a pooled VM was of no use: {error:#}"),
            }
            self.clear().await?;
        }
        let (head, keys) = (Snapshot::head_of(assignment)?, Keys::decode(&assignment.keys)?);
        let template = &assignment.template_memory;
        let vm = Vm::start_on_template(host, id.clone(), &head, template, &keys, egress).await?;
        // A broken start command is only logged, since the user may still want the sandbox's files.
        if head.machine.is_none()
            && let Err(error) =
                vm.liveness().with_timeout(RESPONSE_TIMEOUT, vm.agent().run_start_command()).await
        {
            tracing::warn!("running its template's start command: {error:#}");
        }
        Ok(vm)
    }

    async fn clear(&self) -> Result<()> {
        self.egress.disconnect().await;
        self.id.dir.remove(&self.host).await
    }
}

#[async_trait]
impl VmSlot for HostVmSlot {
    async fn start(&self, assignment: &Assignment) -> Result<Box<dyn RunningVm>> {
        if self.id.dir.exists() {
            // An earlier process began this start, or a standby VM failed it. No user has seen that
            // VM, so it is safe to remove.
            self.clear().await?;
        }
        let started = self.take_or_restore(assignment).await;
        if started.is_err() {
            // Releasing the placement would also remove this, but only once a leader is reachable.
            _ = self.clear().await;
        }
        Ok(Box::new(started?))
    }

    async fn claim(&self, standby: Box<dyn StandbyVm>) -> Result<Box<dyn RunningVm>> {
        let standby = (standby as Box<dyn Any + Send>).downcast::<HostStandby>();
        let mut vm = standby.ok().context("it is another backend's")?.into_vm();
        vm.wake_as(self.id.clone(), &self.egress).await?;
        Ok(vm)
    }

    async fn adopt(&self, _: &Assignment) -> Result<Box<dyn RunningVm>> {
        Ok(Box::new(Vm::adopt(&self.host, self.id.clone(), &self.egress).await?))
    }

    fn capture_disk(&self, assignment: &Assignment, upload: &UploadId) -> Result<Upload> {
        let (head, diff) = (Snapshot::head_of(assignment)?, Diff::of_disk(self.id.dir.layers()));
        let upload = Keys::decode(&assignment.keys)?.upload(&self.host.store, upload)?;
        Ok(Box::pin(async move { diff.upload(&head, upload).await }))
    }

    async fn enforce_access(&self, enforced: &watch::Sender<u64>) -> Infallible {
        self.egress.follow(enforced).await
    }

    async fn disconnect(&self) {
        self.egress.disconnect().await;
    }
}
