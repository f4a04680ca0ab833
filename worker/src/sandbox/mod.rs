//! The life of a sandbox on its worker.
//!
//! ```text
//!  start ─┐      ┌─ capture ─┐
//!         ├─► running ◄─► paused ──── the VM ends ───► failed: only its disk is left
//!  adopt ─┘      └─────┬─────┘                           │
//!                      └── suspend, rollback or delete ──┴──► released: nothing is left
//! ```
//!
//! One task owns each placement, so no lock guards its state. The scheduler says where the last
//! operation left the sandbox and which one is under way. The task makes the first true, carries
//! out the second and reports. A worker that restarts does just the same, after adopting the VM.

mod door;
mod handle;
mod uplink;
mod watch;

use std::{future::pending, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use coppice_proto::{
    Code, Error,
    cluster::{
        Assignment, Captured, Empty, Operation, Reason, State,
        operation::{Capture, Kind},
        sandbox_report::{Finished, Health, News},
    },
};
use tokio::sync::watch::{Receiver, channel};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

pub use self::{
    door::{Door, Visit},
    handle::Handle,
    uplink::Uplink,
};
use crate::{
    error::explain,
    host::Host,
    scheduler::Reporter,
    snapshot::{Diff, Keys, Snapshot},
    vm::{Folder, Identity, Vm},
};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Takes on a placement. The future is its whole life.
pub fn begin(
    host: &Arc<Host>,
    reporter: &Reporter,
    assignment: Assignment,
) -> (Handle, impl Future<Output = ()> + use<>) {
    let Assignment { sandbox, tenant, epoch, size, .. } = &assignment;
    let span = tracing::info_span!("sandbox", id = sandbox, tenant, epoch);
    let folder = Folder::new(&host.vms, format!("{sandbox}-{epoch}"));
    let size = size.unwrap_or_default();
    let id = Identity { folder: folder.clone(), hostname: sandbox.clone(), size };

    let (orders, updates) = channel(assignment.clone());
    let uplink = Uplink::new(host, folder.name(), updates.clone());
    let handle =
        Handle { orders, released: CancellationToken::new(), door: Door::closed(), folder };
    let mut sandbox = Sandbox {
        host: host.clone(),
        reporter: reporter.clone(),
        door: handle.door.clone(),
        uplink: uplink.clone(),
        id,
        order: assignment,
        updates,
        vm: None,
        buried: false,
        finished: None,
        uncommitted: None,
        trouble: None,
    };
    let (released, reporter) = (handle.released.clone(), reporter.clone());
    let life = async move {
        let tasks = async { tokio::join!(sandbox.live(), uplink.follow(&reporter)) };
        released.run_until_cancelled(tasks).await;
        sandbox.vanish().await;
    };
    (handle, life.instrument(span))
}

struct Sandbox {
    host: Arc<Host>,
    reporter: Reporter,
    door: Arc<Door>,
    uplink: Uplink,
    id: Identity,
    order: Assignment,
    updates: Receiver<Assignment>,
    /// Absent before the start, and after the VM's end.
    vm: Option<Vm>,
    buried: bool,
    /// The last operation that was reported. Orders can go on naming it for a moment.
    finished: Option<u64>,
    /// What the last capture uploaded, until orders show whether it was committed.
    uncommitted: Option<(Diff, Captured)>,
    trouble: Option<Reason>,
}

/// What wakes a sandbox that has nothing to do.
enum Event {
    Orders,
    Ended,
    Health(Option<Reason>),
    Idle,
}

impl Sandbox {
    async fn live(&mut self) {
        if self.order.settled() != State::Unspecified {
            self.adopt().await;
        }
        loop {
            self.order = self.updates.borrow_and_update().clone();
            let operation = self.order.operation.clone();
            let stale = operation.as_ref().is_some_and(|it| Some(it.id) == self.finished);
            if !stale && self.has_lost_its_vm() {
                let message = "its start was on record, but no VM came of it";
                self.fail(Reason::new("vm_lost", message)).await;
            }
            let settled = !stale && self.settle().await;
            match operation {
                Some(operation) if !stale => self.perform(operation).await,
                _ => match self.next_event(stale, settled).await {
                    Event::Orders => {}
                    Event::Ended => self.mourn().await,
                    Event::Health(trouble) => {
                        self.trouble.clone_from(&trouble);
                        self.report(News::Health(Health { trouble })).await;
                    }
                    Event::Idle => self.report(News::Idle(Empty {})).await,
                },
            }
        }
    }

    async fn adopt(&mut self) {
        if self.order.settled() == State::Failed {
            return self.bury(Code::SandboxFailed.because("the sandbox has failed")).await;
        }
        match Vm::adopt(&self.host, self.id.clone(), &self.uplink).await {
            Ok(vm) => {
                self.vm = Some(vm);
                // Any trouble on record is the last process's finding, and will be found again.
                self.report(News::Health(Health { trouble: None })).await;
            }
            Err(error) => {
                let message = format!("its VM did not survive a restart of its worker: {error:#}");
                self.fail(Reason::new("vm_lost", message)).await;
            }
        }
    }

    /// Makes the VM match the record, and returns whether it does.
    async fn settle(&mut self) -> bool {
        let outcome = self.try_settle().await;
        outcome.inspect_err(|error| tracing::warn!("matching the record: {error:#}")).is_ok()
    }

    async fn try_settle(&mut self) -> Result<()> {
        let (head, uncommitted) = (self.head()?, self.uncommitted.take());
        let suspending = self.is_suspending();
        let Some(vm) = &mut self.vm else { return Ok(()) };
        if self.order.settled() == State::Paused {
            self.door.close(paused());
            vm.pause().await?;
        } else if !suspending {
            // A suspend that an earlier process began may yet commit, so that guest stays as it is.
            vm.resume().await?;
            self.door.open(vm.agent().channel());
        }
        match uncommitted.filter(|(_, captured)| captured.images == self.order.head) {
            Some((diff, _)) => vm.forget(&diff, &head.disk).await,
            None => vm.follow(&head.disk).await,
        }
    }

    async fn perform(&mut self, operation: Operation) {
        let span = tracing::info_span!("operation", traceparent = operation.traceparent);
        let outcome = async {
            let (code, doing, result) = match &operation.kind {
                Some(Kind::Start(_)) => (Code::StartFailed, "starting", self.start().await),
                Some(Kind::Pause(_)) => (Code::Internal, "pausing", self.pause().await),
                Some(Kind::Unpause(_)) => (Code::Internal, "resuming", self.unpause().await),
                Some(Kind::Capture(capture)) => {
                    (Code::SnapshotFailed, "saving", self.capture(capture).await)
                }
                None => return Err(Code::Internal.because("this worker is too old to do that")),
            };
            result.map_err(|error| explain(code, &format!("{doing} the sandbox"), &error))
        };
        let error = outcome.instrument(span).await.err();
        if let Some(error) = &error {
            tracing::warn!("{error}");
            // The report promises that the sandbox is as it was.
            self.order.operation = None;
            self.settle().await;
        }
        self.finished = Some(operation.id);
        let captured = self.uncommitted.as_ref().map(|(_, captured)| captured.clone());
        let finished = Finished { operation: operation.id, error: error.map(Into::into), captured };
        self.report(News::Finished(finished)).await;
    }

    async fn start(&mut self) -> Result<()> {
        let (head, keys, folder) = (self.head()?, self.keys()?, &self.id.folder);
        if folder.exists() {
            // An earlier process got this far, but no user has seen the result.
            folder.remove(&self.host).await?;
        }
        let vm = Vm::start(&self.host, self.id.clone(), &head, &keys, Some(&self.uplink)).await?;
        self.door.open(self.vm.insert(vm).agent().channel());
        Ok(())
    }

    async fn pause(&mut self) -> Result<()> {
        self.door.close(paused());
        self.vm.as_mut().context("it has no VM")?.pause().await
    }

    async fn unpause(&mut self) -> Result<()> {
        let vm = self.vm.as_mut().context("it has no VM")?;
        vm.resume().await?;
        self.door.open(vm.agent().channel());
        Ok(())
    }

    async fn capture(&mut self, capture: &Capture) -> Result<()> {
        if capture.only_if_idle && !self.door.close_if_idle(suspended()) {
            bail!(Code::NotIdle.because("it is in use again"));
        }
        if capture.suspend {
            self.door.close(suspended());
        }
        let (head, upload) =
            (self.head()?, self.keys()?.upload(&self.host.store, &capture.upload)?);
        let runs_on = !capture.suspend && self.order.settled() == State::Running;
        let diff = match &mut self.vm {
            Some(vm) => vm.freeze().await?,
            None if self.order.settled() == State::Failed => Diff::of_disk(self.id.folder.layers()),
            None => bail!("its VM has ended"),
        };
        let carry_on = async {
            if let Some(vm) = self.vm.as_mut().filter(|_| runs_on) {
                // The snapshot is good even if this fails, and settling tries again.
                _ = vm.resume().await;
            }
        };
        let (captured, ()) = tokio::join!(diff.upload(&head, upload), carry_on);
        self.uncommitted = Some((diff, captured?));
        Ok(())
    }

    /// With `stale` orders, waits for nothing but fresh ones and the VM's end.
    async fn next_event(&mut self, stale: bool, settled: bool) -> Event {
        let orders = async {
            if self.updates.changed().await.is_err() {
                pending().await
            }
        };
        let Some(vm) = &self.vm else {
            orders.await;
            return Event::Orders;
        };
        let (door, agent, vitals) = (&self.door, vm.agent(), vm.vitals());
        let running = settled && self.order.settled() == State::Running;
        let idle_limit = self.order.idle_suspend_s.map(|s| Duration::from_secs(s.into()));
        tokio::select! {
            biased;
            () = vitals.ended() => Event::Ended,
            () = orders => Event::Orders,
            () = tokio::time::sleep(RETRY_INTERVAL), if !stale && !settled => Event::Orders,
            trouble = watch::health(door, agent, vitals, self.trouble.as_ref()), if running => {
                Event::Health(trouble)
            }
            () = watch::idleness(door, agent, idle_limit), if running => Event::Idle,
        }
    }

    async fn mourn(&mut self) {
        if let Some(vm) = self.vm.take() {
            self.fail(vm.vitals().cause_of_death().await).await;
        }
    }

    async fn fail(&mut self, reason: Reason) {
        tracing::warn!(code = reason.code, "{}", reason.message);
        self.bury(reason.clone().into()).await;
        self.report(News::Died(reason)).await;
        // The scheduler has failed whichever operation these orders name.
        self.finished = self.order.operation.as_ref().map(|it| it.id).or(self.finished);
    }

    /// Leaves only the disk.
    async fn bury(&mut self, why: Error) {
        self.buried = true;
        self.door.close(why.clone());
        self.door.evict(why);
        self.uplink.unplug().await;
        if let Err(error) = self.id.folder.end_vm(&self.host).await {
            tracing::error!("clearing a dead VM away: {error:#}");
        }
    }

    async fn vanish(mut self) {
        let deleted = || Code::NotFound.because("the sandbox was deleted or rolled back");
        self.door.close(Code::StaleEpoch.because("the sandbox has left this worker"));
        self.door.evict(if self.is_suspending() { suspended() } else { deleted() });
        self.vm = None;
        self.uplink.unplug().await;
        self.id.folder.discard(&self.host).await;
        self.report(News::Cleared(Empty {})).await;
    }

    /// An earlier process's report of a start can commit while this one repeats it, and fails.
    fn has_lost_its_vm(&self) -> bool {
        self.vm.is_none()
            && !self.buried
            && matches!(self.order.settled(), State::Running | State::Paused)
    }

    fn is_suspending(&self) -> bool {
        let kind = self.order.operation.as_ref().and_then(|it| it.kind.as_ref());
        matches!(kind, Some(Kind::Capture(Capture { suspend: true, .. })))
    }

    fn head(&self) -> Result<Snapshot> {
        Snapshot::decode(
            self.order.head.as_ref().context("its orders name no images")?,
            self.id.size,
        )
    }

    fn keys(&self) -> Result<Keys> {
        Keys::decode(&self.order.keys)
    }

    async fn report(&self, news: News) {
        self.reporter.report(&self.order, news).await;
    }
}

fn paused() -> Error {
    Code::SandboxPaused.because("the sandbox is paused")
}

fn suspended() -> Error {
    Code::SandboxSuspended.because("the sandbox was suspended")
}
