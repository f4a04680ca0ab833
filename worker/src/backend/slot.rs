//! A placement's resources on this host: its directory and its egress attachment.

use std::{convert::Infallible, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use coppice_pager::Sealed;
use coppice_proto::{
    UploadId,
    agent::Exit,
    cluster::{Assignment, Step},
};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{LinuxBackend, running_vm::HostVm, standby::HandedOver};
use crate::{
    history::Recorder,
    host::Host,
    pool::Pool,
    reconciler::{PlacementId, RunningVm, Upload, VmSlot, VmUsage},
    sys::process::Process,
    vm::{
        AssignedMounts, DiskDiff, EgressAttachment, Identity, RESPONSE_TIMEOUT, Vm, VmDir,
        snapshot::{Diff, Keys, Snapshot},
        usage::UsageMeter,
    },
};

pub struct HostVmSlot {
    host: Arc<Host>,
    pool: Arc<Pool>,
    id: Identity,
    mounts: AssignedMounts,
    egress: EgressAttachment,
    history: Arc<Recorder>,
    handed_over: Arc<HandedOver>,
    meter: Mutex<UsageMeter>,
}

impl HostVmSlot {
    pub fn new(backend: &LinuxBackend, assignments: watch::Receiver<Assignment>) -> Self {
        let (host, pool) = (backend.host.clone(), backend.pool.clone());
        let history = backend.histories.open(assignments.clone());
        let assignment = assignments.borrow().clone();
        let dir = VmDir::new(&host.vms, PlacementId::of(&assignment).to_string());
        let egress = EgressAttachment::new(&host, dir.name(), assignments.clone());
        let may_have_run = backend.may_predate_process(&PlacementId::of(&assignment));
        let mounts = AssignedMounts::new(assignments, may_have_run);
        let id = Identity {
            dir,
            hostname: assignment.sandbox,
            size: assignment.size.unwrap_or_default(),
        };
        let (handed_over, meter) = (backend.handed_over.clone(), Mutex::default());
        Self { host, pool, id, mounts, egress, history, handed_over, meter }
    }

    /// Begins to record the history and the usage of a VM that is now this placement's.
    fn attach(&self, vm: Vm, meter: fn(Process, &Path) -> UsageMeter) -> Box<dyn RunningVm> {
        *self.meter.lock() = meter(vm.liveness().vmm().clone(), &self.id.dir.usage_baseline());
        self.history.attach(&vm);
        Box::new(HostVm {
            vm,
            history: self.history.clone(),
            handed_over: self.handed_over.clone(),
        })
    }

    async fn take_or_restore(&self, assignment: &Assignment) -> Result<Vm> {
        let Self { host, pool, id, mounts, egress, .. } = self;
        // A pooled VM has ended its snapshot's mounts, so it cannot carry one on.
        let keeps_a_mount = assignment.mounts.iter().any(|mount| mount.saved.is_some());
        if !keeps_a_mount && let Some(mut vm) = pool.take(assignment, &id.dir)? {
            let assigned = vm.assign_to(id.clone(), egress, mounts).await;
            ensure!(!host.fence.has_killed(&id.dir.placement()).await, "its lease has ended");
            match assigned {
                Ok(()) => return Ok(vm),
                Err(error) => tracing::warn!("a pooled VM was of no use: {error:#}"),
            }
            self.clear().await?;
        }
        let (head, keys) = (Snapshot::head_of(assignment)?, Keys::decode(&assignment.keys)?);
        let template = &assignment.template_memory;
        let vm =
            Vm::start_on_template(host, id.clone(), &head, template, &keys, egress, mounts).await?;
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
        Ok(self.attach(started?, UsageMeter::start))
    }

    async fn claim(&self) -> Result<Box<dyn RunningVm>> {
        let vm = self.handed_over.take(&self.id.dir.placement());
        let mut vm = vm.context("no VM was handed over to it")?;
        vm.wake_as(self.id.clone(), &self.egress, &self.mounts).await?;
        Ok(self.attach(vm, UsageMeter::start))
    }

    async fn adopt(&self, _: &Assignment) -> Result<Box<dyn RunningVm>> {
        let vm = Vm::adopt(&self.host, self.id.clone(), &self.egress, &self.mounts).await?;
        Ok(self.attach(vm, UsageMeter::resume))
    }

    fn capture_disk(&self, assignment: &Assignment, id: &UploadId) -> Result<Upload> {
        let head = Snapshot::head_of(assignment)?;
        let diff = Diff::of_disk(DiskDiff::of_dead_vm(self.id.dir.layers()));
        let upload = Keys::decode(&assignment.keys)?.upload(&self.host.store, id)?;
        let upload = async move { diff.upload(&head, upload).await };
        Ok(Box::pin(self.history.clone().stored_with(id.clone(), upload)))
    }

    async fn follow_head(&self, assignment: &Assignment, holds: Option<u64>) -> Result<()> {
        self.id.dir.follow_head(&self.host, assignment, holds.map(Sealed::from_number)).await
    }

    async fn store_steps(&self, steps: Vec<Step>) -> Result<()> {
        self.id.dir.store_steps(steps).await
    }

    fn append_step(&self, step: Step) -> Result<()> {
        self.id.dir.append_step(step)
    }

    fn stored_steps(&self) -> Vec<Step> {
        self.id.dir.steps()
    }

    async fn wait_for_command(&self, command: &str) -> Exit {
        self.history.wait_for_end(command).await
    }

    async fn enforce_access(&self, enforced: &watch::Sender<u64>) -> Infallible {
        self.egress.follow(enforced).await
    }

    fn usage(&self) -> VmUsage {
        self.meter.lock().read()
    }

    async fn disconnect(&self) {
        self.meter.lock().stop();
        // The history takes the last of the network log from the gateway.
        self.history.detach().await;
        self.egress.disconnect().await;
    }
}
