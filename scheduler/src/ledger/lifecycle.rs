//! Applies the lifecycle commands. Most only begin an operation. The worker's report ends it, in
//! `reports`. Deletes are in `deletion`.
//!
//! ```text
//! starting ─► running ◄─► paused          a VM that dies ─► failed
//!                ▲  └───────┴─► suspending ◄────────────────┘
//!           resuming ◄─► suspended ◄─┘         any state ─► deleted
//! ```

use coppice_proto::{
    Code, Epoch, Error,
    cluster::{Empty, Images, Lifetime, Maxima, Size, State},
};

use super::{ApplyResult, Refusal, Transaction, Usage, query::class};
use crate::stored::{
    Caller, Capture, CaptureIds, Create, Operation, PendingReschedule, Placement, Reboot, Resume,
    Rollback, Sandbox, Settings, Snapshot, Start, Suspend, Update, capture::Purpose,
    create::Source, operation::Kind, resume::DiskOnly, sandbox::Phase, start::Cause, suspension,
};

/// A warm machine's last-use time has this granularity, so that few creates have to write it.
const LAST_USE_GRANULARITY_MS: u64 = 60_000;

impl Transaction<'_> {
    pub(super) fn create(
        &mut self,
        Create { target, settings, size, source }: Create,
    ) -> ApplyResult {
        self.ledger.check_name(&self.tenant, settings.name.as_deref(), &target.sandbox)?;
        self.ledger.check_mounts_exist(&settings)?;
        let mut warm = None;
        let mut sandbox = match source.ok_or(Refusal::Outdated)? {
            Source::Warm(flavor) => {
                let found = self.ledger.warm.get(&flavor.key()).ok_or(Refusal::Outdated)?;
                let head = warm.insert(found).images.clone();
                Sandbox { template: flavor.template, head, disk_synced: true, ..Default::default() }
            }
            Source::Snapshot(id) => child_of(&self.ledger.snapshot(&self.tenant, &id)?),
            Source::SnapshotDisk(id) => {
                let child = child_of(&self.ledger.snapshot(&self.tenant, &id)?);
                Sandbox { head: disk_of(&child.head), ..child }
            }
        };
        if self.ledger.sandboxes.contains(&target.sandbox) {
            return Err(Refusal::Outdated);
        }
        self.ledger.check_quota(&self.tenant, Usage::default(), Usage::running(size, 1))?;
        self.ledger.check_capacity([&target.worker], size, class(&sandbox.head), None)?;

        if let Some(mut warm) =
            warm.filter(|warm| warm.used_ms + LAST_USE_GRANULARITY_MS <= self.now_ms)
        {
            warm.used_ms = self.now_ms;
            self.ledger.warm.put(&warm);
        }
        (sandbox.tenant, sandbox.size) = (self.tenant.clone(), size);
        let start = Start { group: vec![target.sandbox.clone()], ..Start::default() };
        let sandbox = self.init_sandbox(sandbox, target.sandbox, settings);
        self.start(sandbox, target.worker, size, start, self.caller.clone());
        self.pending()
    }

    pub(super) fn update(&mut self, update: Update) -> ApplyResult {
        let mut sandbox = self.ledger.sandbox_with_history(&self.tenant, &update.sandbox)?;
        if sandbox.version != update.version {
            return Err(Refusal::Outdated);
        }
        if sandbox.keeps_history() {
            return self.change_history_s(sandbox, update.settings.lifetime.history_s);
        }
        self.ledger.check_name(&self.tenant, update.settings.name.as_deref(), &sandbox.id)?;

        let idle_changed =
            sandbox.settings.lifetime.idle_suspend_s != update.settings.lifetime.idle_suspend_s;
        let Lifetime { failover, checkpoint_s, timeline, .. } = update.settings.lifetime;
        sandbox.settings = update.settings;
        let maxima = self.ledger.maxima(&self.tenant);
        if update.restart_ttl {
            sandbox.settings.cap(Maxima { ttl_s: maxima.ttl_s, ..Maxima::default() });
        }
        // The sandbox may not have been checked against new maxima yet.
        sandbox.shorten_timers(maxima, self.now_ms);
        if let Some(placement) = sandbox.placement_mut() {
            placement.idle &= !idle_changed;
            if checkpoint_s.is_none() {
                placement.clear_checkpoint();
            }
            if timeline.is_some() {
                placement.step_upload.get_or_insert_default();
            }
            if failover {
                placement.failover_since.get_or_insert(self.ledger.header.revision);
            } else {
                (placement.failover_since, placement.failover_acked) = (None, None);
            }
        }
        if update.restart_ttl && (sandbox.placement().is_some() || sandbox.reschedule.is_some()) {
            sandbox.restart_ttl(self.now_ms);
        }
        self.save(&mut sandbox);
        self.expire_steps(&sandbox);
        self.done(&sandbox)
    }

    pub(super) fn pause(&mut self, id: &str) -> ApplyResult {
        let sandbox = self.without_operation(id)?;
        match sandbox.state() {
            State::Running => self.begin(sandbox, Kind::Pause(Empty {})),
            State::Paused => self.done(&sandbox),
            State::Suspended => Err(Code::SandboxSuspended
                .because(format!("sandbox {id} is suspended; resume it before pausing it"))
                .into()),
            _ => Err(has_no_memory(&sandbox).into()),
        }
    }

    pub(super) fn suspend(
        &mut self,
        Suspend { sandbox, capture_ids, suspension }: Suspend,
    ) -> ApplyResult {
        let mut sandbox = self.without_operation(&sandbox)?;
        if sandbox.placement().is_some() {
            return self.capture(sandbox, capture_ids, Purpose::Suspend(suspension));
        }
        if (sandbox.wakeable || sandbox.reschedule.is_some())
            && suspension.cause() == suspension::Cause::Request
        {
            (sandbox.wakeable, sandbox.reason) = (sandbox.wakeable && suspension.wakeable(), None);
            (sandbox.reschedule, sandbox.expires_ms) = (None, None);
            self.save(&mut sandbox);
        }
        self.done(&sandbox)
    }

    pub(super) fn resume(&mut self, resume: Resume) -> ApplyResult {
        let sandbox = self.without_operation(&resume.sandbox)?;
        if resume.only_wake && !sandbox.should_wake() {
            return self.done(&sandbox);
        }
        if resume.only_wake && sandbox.reschedule.is_some() {
            return self.restore(sandbox, resume.worker.ok_or(Refusal::Outdated)?);
        }
        if let Some(disk_only) = resume.disk_only {
            return self.reboot(sandbox, resume.worker.ok_or(Refusal::Outdated)?, disk_only);
        }
        match sandbox.state() {
            State::Running => self.done(&sandbox),
            State::Paused => self.begin(sandbox, Kind::Unpause(Empty {})),
            State::Suspended if sandbox.head.machine.is_some() => {
                let (worker, size) = (resume.worker.ok_or(Refusal::Outdated)?, sandbox.size);
                self.ledger.check_growth(&sandbox, size)?;
                self.ledger.check_capacity([&worker], size, class(&sandbox.head), None)?;
                // If the start fails, an evicted sandbox must still be rescheduled.
                let reschedule =
                    sandbox.reschedule.clone().filter(|reschedule| reschedule.evicted.is_some());
                let reschedule =
                    reschedule.map(|reschedule| PendingReschedule { paused: false, ..reschedule });
                let start = Start { reschedule, ..Cause::Resume.into() };
                self.start(sandbox, worker, size, start, self.caller.clone());
                self.pending()
            }
            _ => Err(has_no_memory(&sandbox).into()),
        }
    }

    fn reboot(&mut self, sandbox: Sandbox, worker: String, disk_only: DiskOnly) -> ApplyResult {
        let DiskOnly { size, capture_ids } = disk_only;
        if size.disk_mib < sandbox.size.disk_mib {
            return Err(Refusal::Outdated);
        }
        self.ledger.check_growth(&sandbox, size)?;
        self.ledger.check_capacity([&worker], size, None, sandbox.placement())?;
        if sandbox.placement().is_some() {
            return self.capture(sandbox, capture_ids, Purpose::Reboot(Reboot { worker, size }));
        }
        self.start(sandbox, worker, size, Cause::Reboot.into(), self.caller.clone());
        self.pending()
    }

    pub(super) fn rollback(
        &mut self,
        Rollback { sandbox, snapshot, worker }: &Rollback,
    ) -> ApplyResult {
        let sandbox = self.without_operation(sandbox)?;
        let snapshot = self.ledger.snapshot(&self.tenant, snapshot)?;
        let size = snapshot.size();
        self.ledger.check_growth(&sandbox, size)?;
        self.ledger.check_capacity([worker], size, class(&snapshot.images), sandbox.placement())?;

        let caller = self.caller.clone();
        self.start_from(sandbox, &snapshot, worker.clone(), Cause::Rollback.into(), caller);
        self.pending()
    }

    /// Replaces a sandbox's machine with a snapshot's, in a new generation.
    pub(super) fn start_from(
        &mut self,
        mut sandbox: Sandbox,
        snapshot: &Snapshot,
        worker: String,
        start: Start,
        caller: Caller,
    ) {
        self.roll_back_volumes(&mut sandbox, &snapshot.images);
        let Sandbox { template, head, disk_synced, parent, size, .. } = child_of(snapshot);
        sandbox = Sandbox { template, head, disk_synced, parent, size, wakeable: false, ..sandbox };
        sandbox.generation += 1;
        let step = snapshot.step.filter(|_| snapshot.info.sandbox == sandbox.id);
        self.move_to_step(&mut sandbox, step);
        self.start(sandbox, worker, size, start, caller);
    }

    /// Returns a live sandbox. The plan is outdated if the sandbox has an operation under way.
    pub(super) fn without_operation(&self, id: &str) -> Result<Sandbox, Refusal> {
        let sandbox = self.ledger.live_sandbox(&self.tenant, id)?;
        if sandbox.operation().is_some() { Err(Refusal::Outdated) } else { Ok(sandbox) }
    }

    pub(super) fn init_sandbox(
        &mut self,
        sandbox: Sandbox,
        id: String,
        mut settings: Settings,
    ) -> Sandbox {
        settings.cap(self.ledger.maxima(&sandbox.tenant));
        let serial = self.next_serial();
        let base_disk = self.ledger.has_format_4().then(|| sandbox.head.disk.clone());
        let created_ms = self.now_ms;
        Sandbox { id, settings, serial, created_ms, generation: 1, base_disk, ..sandbox }
    }

    /// Gives a sandbox a new placement, in place of any that it has.
    pub(super) fn start(
        &mut self,
        mut sandbox: Sandbox,
        worker: String,
        size: Size,
        start: Start,
        caller: Caller,
    ) {
        let (header, incarnation) = (&self.ledger.header, self.ledger.incarnation());
        sandbox.epoch = Epoch(sandbox.epoch).next(incarnation.try_into().unwrap_or(u16::MAX)).0;
        // The sandbox keeps its own head and size until the start succeeds.
        let origin = match start.cause() {
            Cause::Reboot => disk_of(&sandbox.head),
            _ => sandbox.head.clone(),
        };
        let standby = sandbox.standby.take();
        let standby = standby.filter(|it| start.cause() == Cause::Resume && it.worker == worker);
        let template_memory = self.ledger.template_memory(&sandbox, &worker, start.cause());
        let kind = Some(Kind::Start(start));
        let operation = Some(Operation { id: header.revision, caller, kind });
        let failover_since = sandbox.settings.lifetime.failover.then_some(header.revision);
        let host = self.ledger.hosts.get(&worker).filter(|_| origin.machine.is_none());
        let booted_in = host.and_then(|host| host.worker.info.class.clone());
        let step_upload = sandbox.settings.lifetime.timeline.map(|_| String::new());
        let since_ms = sandbox.placement().map_or(Some(self.now_ms), |it| it.since_ms);
        let since_ms = since_ms.filter(|_| self.ledger.has_format_4());
        let placement = Placement {
            worker,
            size,
            origin,
            operation,
            step_upload,
            since_ms,
            ..Placement::default()
        };
        let placement =
            Placement { failover_since, booted_in, standby, template_memory, ..placement };
        sandbox.phase = Some(Phase::Placed(placement));
        (sandbox.reason, sandbox.reschedule, sandbox.last_worker) = (None, None, None);
        self.save(&mut sandbox);
    }

    pub(super) fn capture(
        &mut self,
        sandbox: Sandbox,
        capture_ids: CaptureIds,
        purpose: Purpose,
    ) -> ApplyResult {
        let began_ms = self.ledger.has_format_4().then_some(self.now_ms);
        self.begin(
            sandbox,
            Kind::Capture(Capture { capture_ids, purpose: Some(purpose), began_ms }),
        )
    }

    fn begin(&mut self, mut sandbox: Sandbox, kind: Kind) -> ApplyResult {
        let (id, caller) = (self.ledger.header.revision, self.caller.clone());
        let placement = sandbox.placement_mut().ok_or(Refusal::Outdated)?;
        if matches!(kind, Kind::Unpause(_)) {
            placement.saved_at_rest = None;
        }
        placement.operation = Some(Operation { id, caller, kind: Some(kind) });
        self.save(&mut sandbox);
        self.pending()
    }
}

impl From<Cause> for Start {
    fn from(cause: Cause) -> Self {
        Self { cause: cause.into(), ..Self::default() }
    }
}

/// What a sandbox takes from the snapshot that it starts from.
pub(super) fn child_of(snapshot: &Snapshot) -> Sandbox {
    Sandbox {
        tenant: snapshot.info.tenant.clone(),
        template: snapshot.info.template.clone(),
        size: snapshot.size(),
        head: snapshot.images.clone(),
        disk_synced: snapshot.info.disk_synced,
        parent: Some(snapshot.info.id.clone()),
        ..Sandbox::default()
    }
}

pub(super) fn disk_of(images: &Images) -> Images {
    Images { disk: images.disk.clone(), machine: None }
}

pub(super) fn has_no_memory(sandbox: &Sandbox) -> Error {
    let (code, what) = match sandbox.state() {
        State::Failed => (Code::SandboxFailed, "has failed"),
        _ => (Code::Conflict, "was saved without its memory"),
    };
    let id = &sandbox.id;
    code.because(format!("sandbox {id} {what}; resume it with disk_only to boot its disk afresh"))
}
