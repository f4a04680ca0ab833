//! A live VM, and the two calls that its agent knows.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use coppice_mesh::Link;
use coppice_proto::{
    Call, Code, UploadId,
    cluster::{Assignment, Reason},
};
use coppice_worker::reconciler::{
    Activity, CaptureKind, ExitCause, GuestHealth, LocalCapture, PendingCapture, PlacementId,
    RunningVm, StandbyVm, Upload,
};
use http::{Request, Response};
use tokio_util::sync::CancellationToken;
use tonic::{Status, body::Body};
use tower::service_fn;

use super::{
    Lines, SimulatedBackend, Vm, local_capture::SimulatedCapture, standby::SimulatedStandby,
};
use crate::{
    history::{CoveragePoint, cover, note, require},
    random::sleep_random,
};

/// A call with this header writes its value, and flushes. One without it only reads.
pub const LINE: &str = "line";
/// The answer's header, with every line that the guest has.
pub const CONTENTS: &str = "contents";
/// What a guest sends for each call. It is enough for its worker to report.
const BYTES_PER_CALL: u64 = 1 << 20;

#[derive(Clone)]
pub struct VmHandle {
    backend: SimulatedBackend,
    sandbox: String,
    epoch: u64,
    placement: String,
    ended: CancellationToken,
    /// The disk's and the memory's changes at the last freeze.
    set_aside: (Lines, Lines),
}

impl VmHandle {
    pub fn attach(backend: &SimulatedBackend, assignment: &Assignment) -> Result<Self> {
        let placement = PlacementId::of(assignment).to_string();
        let ended = backend.host(|it| Some(it.dirs.get(&placement)?.vm.as_ref()?.ended.clone()));
        Ok(Self {
            backend: backend.clone(),
            sandbox: assignment.sandbox.clone(),
            epoch: assignment.epoch,
            placement,
            ended: ended.context("it has no VM")?,
            set_aside: Default::default(),
        })
    }

    /// Gives `work` the VM and its disk's layers.
    fn vm<T>(&self, work: impl FnOnce(&mut Vm, &mut Lines) -> T) -> Result<T> {
        let outcome = self.backend.host(|host| {
            let dir = host.dirs.get_mut(&self.placement)?;
            let vm = dir.vm.as_mut().filter(|_| !self.ended.is_cancelled())?;
            Some(work(vm, &mut dir.layers))
        });
        outcome.context("its VM has ended")
    }

    async fn answer(self, request: Request<Body>) -> Result<Response<Body>> {
        let (call, placement) = (Call::from_headers(request.headers()), &self.placement);
        let meant = call.sandbox == self.sandbox && call.epoch == self.epoch;
        require!(meant, OneCopy, "{placement} was given a call for epoch {}", call.epoch);
        let line =
            request.headers().get(LINE).map(|it| it.to_str().map(String::from)).transpose()?;
        if line.is_none() {
            let (images, keys) = self.vm(|vm, _| vm.origin.clone())?;
            self.backend.load(&images.machine.map_or(images.disk, |it| it.memory), &keys).await?;
            let (head, previous) = self.vm(|vm, _| (vm.head.clone(), vm.previous_head.clone()))?;
            self.backend.load(&head.disk, &keys).await?;
            if let Some(previous) = previous
                && self.backend.load(&previous.disk, &keys).await.is_err()
            {
                cover(CoveragePoint::PreviousHeadCollected);
            }
        }
        while !self.vm(|vm, _| vm.running)? {
            sleep_random(50..=50).await;
        }
        let (memory, disk) = self.vm(|vm, layers| {
            for lines in [&mut vm.memory, &mut vm.dirty, layers] {
                lines.extend(line.clone());
            }
            (vm.memory.clone(), &vm.base | layers)
        })?;
        require!(memory == disk, Durable, "{placement} has memory {memory:?} and disk {disk:?}");
        let sender = (self.sandbox.clone(), self.epoch);
        self.backend.host(|host| *host.sent_bytes.entry(sender).or_default() += BYTES_PER_CALL);
        let contents = Vec::from_iter(disk).join(" ");
        Ok(Response::builder().header(CONTENTS, contents).body(Body::empty())?)
    }

    async fn set_running(&self, running: bool) -> Result<()> {
        if self.vm(|vm, _| vm.running)? != running {
            sleep_random(1..=20).await;
            let on_standby = self.vm(|vm, _| {
                vm.running = running;
                vm.on_standby
            })?;
            require!(!on_standby, OneCopy, "{} runs, though no start claimed it", self.placement);
            note!("{} {}", if running { "resumes" } else { "pauses" }, self.placement);
            self.backend.hosts.check_one_copy(&self.sandbox);
        }
        Ok(())
    }

    async fn head_disk(&self, assignment: &Assignment) -> Result<Lines> {
        let head = assignment.head.as_ref().context("its assignment names no images")?;
        self.backend.load(&head.disk, &assignment.keys).await
    }
}

#[tonic::async_trait]
impl RunningVm for VmHandle {
    fn link(&self) -> Link {
        let handle = self.clone();
        Link::new(service_fn(move |request| {
            let answer = handle.clone().answer(request);
            let failed = |why| Status::from(Code::AgentUnresponsive.because(format!("{why:#}")));
            async move { answer.await.map_err(failed) }
        }))
    }

    async fn pause(&mut self) -> Result<()> {
        self.set_running(false).await
    }

    async fn resume(&mut self) -> Result<()> {
        self.set_running(true).await
    }

    async fn capture(&mut self, assignment: &Assignment, upload: &UploadId) -> Result<Upload> {
        self.pause().await?;
        sleep_random(1..=50).await;
        self.set_aside = self.vm(|vm, layers| (layers.clone(), vm.dirty.clone()))?;
        let (disk, memory) = self.set_aside.clone();
        Ok(self.backend.upload(assignment, upload.as_str(), disk, Some(memory)))
    }

    async fn capture_locally(&mut self, _: CaptureKind) -> Result<PendingCapture> {
        self.pause().await?;
        sleep_random(1..=50).await;
        self.set_aside = self.vm(|vm, layers| (layers.clone(), vm.dirty.clone()))?;
        let (backend, placement) = (self.backend.clone(), self.placement.clone());
        let position = backend.host(|host| host.dirs.get_mut(&placement)?.seal());
        let position = position.context("its VM has ended")?;
        Ok(Box::pin(async move {
            sleep_random(1..=20).await;
            backend.maybe_fail()?;
            Ok(Arc::new(SimulatedCapture { backend, placement, position }) as Arc<dyn LocalCapture>)
        }))
    }

    async fn commit_capture(&mut self, assignment: &Assignment) -> Result<()> {
        let base = self.head_disk(assignment).await?;
        let (disk, memory) = std::mem::take(&mut self.set_aside);
        self.vm(|vm, layers| {
            vm.rebase(assignment.head.clone().unwrap_or_default(), base);
            (*layers, vm.dirty) = (&*layers - &disk, &vm.dirty - &memory);
        })
    }

    async fn rebase(&mut self, assignment: &Assignment) -> Result<()> {
        let base = self.head_disk(assignment).await?;
        self.vm(|vm, _| vm.rebase(assignment.head.clone().unwrap_or_default(), base))
    }

    async fn stand_by(
        mut self: Box<Self>,
        suspended: &Assignment,
        _: bool,
    ) -> Result<Box<dyn StandbyVm>> {
        sleep_random(1..=50).await;
        self.commit_capture(suspended).await?;
        self.backend.maybe_fail()?;
        let standby = SimulatedStandby::enter(self.backend, self.placement, self.ended)?;
        Ok(Box::new(standby))
    }

    async fn check_health(&self) -> GuestHealth {
        GuestHealth::Healthy
    }

    async fn activity(&self) -> Activity {
        let counts = self.vm(|vm, layers| (layers.len() as u64, vm.dirty.len() as u64));
        let (written, dirty) = counts.unwrap_or_default();
        Activity { last_disk_write: Some(written).filter(|it| *it > 0), cpu_us: Some(dirty) }
    }

    /// It works only when it is called, and the reconciler sees the calls.
    async fn is_idle_for(&self, _: Duration) -> bool {
        true
    }

    async fn ended(&self) {
        self.ended.cancelled().await;
    }

    async fn exit_reason(&self) -> Reason {
        ExitCause::VmmDied.because("its VMM exited")
    }
}
