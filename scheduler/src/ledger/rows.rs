//! What can be derived from a row alone: its state, its timers and its index entries.

use coppice_proto::{
    SandboxId,
    cluster::{Size, State, snapshot},
};

use super::table::{Index, Row};
use crate::stored::{
    Capture, Condemned, Flavor, Operation, Placement, Pool, Receipt, Sandbox, Snapshot, Start,
    Template, Upload, WarmMachine, Worker, capture::Purpose, operation::Kind, sandbox::Phase,
    start, suspension,
};

pub fn after(from_ms: u64, seconds: u32) -> u64 {
    from_ms + u64::from(seconds) * 1000
}

/// What a sandbox's timer does when it runs out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timer {
    Expire,
    Suspend(suspension::Cause),
    Checkpoint,
    EndRetention,
    CaptureLastDisk,
    AbandonLastCapture,
    EndHistory,
    Forget,
}

impl Sandbox {
    pub fn id(&self) -> SandboxId {
        SandboxId::from_stored(&self.id)
    }

    pub fn placement(&self) -> Option<&Placement> {
        match &self.phase {
            Some(Phase::Placed(placement)) => Some(placement),
            _ => None,
        }
    }

    pub(super) fn placement_mut(&mut self) -> Option<&mut Placement> {
        match &mut self.phase {
            Some(Phase::Placed(placement)) => Some(placement),
            _ => None,
        }
    }

    pub fn worker(&self) -> Option<&str> {
        Some(&self.placement()?.worker)
    }

    pub fn operation(&self) -> Option<&Operation> {
        self.placement()?.operation.as_ref()
    }

    pub fn state(&self) -> State {
        let placement = match &self.phase {
            Some(Phase::Placed(_)) if self.is_saving_last_disk() => return State::Deleted,
            Some(Phase::Placed(placement)) => placement,
            Some(Phase::SuspendedMs(_)) => return State::Suspended,
            Some(Phase::DeletedMs(_)) | None => return State::Deleted,
        };
        match self.operation().and_then(|operation| operation.kind.as_ref()) {
            Some(Kind::Start(start)) if start.cause() == start::Cause::Create => State::Starting,
            Some(Kind::Start(_)) => State::Resuming,
            Some(Kind::Capture(capture)) if capture.suspends() => State::Suspending,
            _ => placement.settled(),
        }
    }

    /// Whether incoming traffic should resume the sandbox.
    pub fn should_wake(&self) -> bool {
        let is_wakeable = self.state() == State::Suspended
            && self.wakeable
            && self.settings.lifetime.auto_resume
            && self.head.machine.is_some();
        is_wakeable || self.reschedule.is_some()
    }

    /// Whether its head is certain to hold its present disk.
    pub fn is_saved(&self) -> bool {
        self.placement().is_none_or(Placement::saved_at_rest)
    }

    /// The snapshots that it keeps alive.
    pub(super) fn held_snapshots(&self) -> impl Iterator<Item = &str> {
        let holds = self.has_data();
        self.parent.iter().chain(&self.branched_from).filter(move |_| holds).map(String::as_str)
    }

    pub(super) fn restart_ttl(&mut self, now_ms: u64) {
        self.expires_ms = self.settings.lifetime.ttl_s.map(|ttl_s| after(now_ms, ttl_s));
    }

    /// The sandbox's earliest timer, and when it fires.
    pub(super) fn timer(&self) -> Option<(u64, Timer)> {
        let lifetime = &self.settings.lifetime;
        let placement = match self.phase.as_ref()? {
            Phase::Placed(_) if self.is_saving_last_disk() => return self.deletion_timer(),
            // The user may have extended the timer since the backup.
            Phase::Placed(_) if self.is_unconfirmed() => return None,
            Phase::Placed(placement) => placement,
            Phase::SuspendedMs(_) if self.reschedule.is_some() => {
                return Some((
                    self.expires_ms.filter(|_| !lifetime.suspend_on_ttl)?,
                    Timer::Expire,
                ));
            }
            Phase::SuspendedMs(since) => {
                return Some((after(*since, lifetime.retain_s?), Timer::EndRetention));
            }
            Phase::DeletedMs(_) => return self.deletion_timer(),
        };
        let state = self.state();
        let running = state == State::Running;
        let capture = |at: Option<u64>, wanted: bool, timer| {
            let at = at.filter(|_| wanted && placement.operation.is_none())?;
            Some((at.max(placement.retry_ms), timer))
        };
        let expires = !lifetime.suspend_on_ttl && state != State::Suspending;
        let idle = lifetime.idle_suspend_s.map(|_| 0).filter(|_| placement.idle);
        // `failover` takes effect only once a capture shows that the worker knows of it, so force
        // one.
        let unacked = placement.failover_since.filter(|_| !placement.failover_acked()).map(|_| 0);
        [
            self.expires_ms.filter(|_| expires).map(|at| (at, Timer::Expire)),
            capture(
                self.expires_ms,
                lifetime.suspend_on_ttl,
                Timer::Suspend(suspension::Cause::Ttl),
            ),
            capture(idle, running, Timer::Suspend(suspension::Cause::Idle)),
            capture(self.next_checkpoint_ms(), true, Timer::Checkpoint),
            capture(unacked, state != State::Failed, Timer::Checkpoint),
        ]
        .into_iter()
        .flatten()
        .min_by_key(|(at, _)| *at)
    }
}

impl Placement {
    /// The resources that the placement reserves. A failed sandbox has a disk and no VM.
    pub fn footprint(&self) -> Size {
        match self.settled() {
            State::Failed => Size { vcpus: 0, memory_mib: 0, ..self.size },
            _ => self.size,
        }
    }

    /// Whether the worker is certain to have killed the VM once its lease has expired.
    pub fn is_leased(&self) -> bool {
        let starts_so =
            self.operation.as_ref().is_some_and(|it| it.is_start() && self.carried_failover(it));
        self.settled() != State::Failed && (self.failover_acked() || starts_so)
    }

    /// Whether every assignment that carried this operation also had `failover` set.
    pub(super) fn carried_failover(&self, operation: &Operation) -> bool {
        self.failover_since.is_some_and(|since| since <= operation.id)
    }
}

impl Operation {
    pub fn start(&self) -> Option<&Start> {
        match &self.kind {
            Some(Kind::Start(start)) => Some(start),
            _ => None,
        }
    }

    pub fn is_start(&self) -> bool {
        self.start().is_some()
    }

    pub fn is_create(&self) -> bool {
        matches!(&self.kind, Some(Kind::Start(start)) if start.cause() == start::Cause::Create)
    }

    pub fn capture(&self) -> Option<&Capture> {
        match &self.kind {
            Some(Kind::Capture(capture)) => Some(capture),
            _ => None,
        }
    }

    pub fn changes_state(&self) -> bool {
        self.capture().is_none_or(Capture::suspends)
    }
}

impl Capture {
    pub fn suspends(&self) -> bool {
        matches!(
            self.purpose,
            Some(
                Purpose::Suspend(_)
                    | Purpose::Reboot(_)
                    | Purpose::Relocate(_)
                    | Purpose::Undo(_)
                    | Purpose::Last(_)
            )
        )
    }

    pub fn is_last(&self) -> bool {
        matches!(self.purpose, Some(Purpose::Last(_)))
    }

    pub fn move_target(&self) -> Option<&str> {
        match &self.purpose {
            Some(Purpose::Relocate(relocation)) => relocation.worker.as_deref(),
            _ => None,
        }
    }

    pub fn suspension(&self) -> Option<suspension::Cause> {
        match &self.purpose {
            Some(Purpose::Suspend(suspension)) => Some(suspension.cause()),
            _ => None,
        }
    }
}

impl Flavor {
    pub fn key(&self) -> String {
        let Self { template, class, guest_version, size } = self;
        let Size { vcpus, memory_mib, disk_mib } = size;
        format!("{template}\0{class}\0{guest_version}\0{vcpus}\0{memory_mib}\0{disk_mib}")
    }
}

/// Pools are kept by template and size, whatever the class.
pub fn pool_key(template: &str, Size { vcpus, memory_mib, disk_mib }: Size) -> String {
    format!("{template}\0{vcpus:02}\0{memory_mib:06}\0{disk_mib:07}")
}

impl Row for Sandbox {
    /// `head`.
    const IMAGES_FIELD: Option<u32> = Some(12);

    fn key(&self) -> String {
        self.id.clone()
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        let (tenant, state) = (self.tenant.as_str(), self.state());
        let mut listed = vec![Index::State { tenant, state }];
        if state != State::Deleted {
            let (name, labels) = (self.settings.name.iter(), self.settings.labels.iter());
            listed.push(Index::Tenant(tenant));
            listed.extend(name.map(|name| Index::Name { tenant, name }));
            listed.extend(labels.map(|(key, value)| Index::Label { tenant, key, value }));
            listed.extend(self.standby_worker().map(Index::Standby));
        }
        listed.extend(self.held_snapshots().map(Index::Children));
        listed.extend(self.mount_indexes());
        listed.extend(self.keeps_history().then_some(Index::HistoryKept(tenant)));
        if let Some(placement) = self.placement() {
            listed.push(Index::Worker(&placement.worker));
            listed.extend(self.operation().map(|_| Index::Busy(&placement.worker)));
            listed.extend(placement.is_leased().then_some(Index::Leased(&placement.worker)));
            listed.extend(self.checkpoint_error().map(|_| Index::CheckpointsFailing));
            listed.extend(self.secrets().map(|name| Index::Secret { tenant, name }));
        }
        let due = self.timer().map(|(at, _)| (Index::Due, at));
        let reschedule = self
            .reschedule
            .as_ref()
            .map(|reschedule| (Index::PendingReschedule, reschedule.retry_ms));
        let span =
            self.is_reserving().then(|| (Index::Reserving(tenant), self.reserved_since_ms()));
        let listed = listed.into_iter().map(|index| (index, self.serial));
        listed.chain(due).chain(reschedule).chain(span).collect()
    }
}

impl Row for Snapshot {
    /// `images`.
    const IMAGES_FIELD: Option<u32> = Some(3);

    fn key(&self) -> String {
        self.info.id.clone()
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        let (info, tenant) = (&self.info, self.info.tenant.as_str());
        let is_step = info.kind() == snapshot::Kind::Step;
        let list = if is_step { Index::StepSnapshots(tenant) } else { Index::Tenant(tenant) };
        let mut listed = vec![list, Index::TakenOf { tenant, sandbox: &info.sandbox }];
        listed.extend(info.name.iter().map(|name| Index::Name { tenant, name }));
        listed.extend(info.labels.iter().map(|(key, value)| Index::Label { tenant, key, value }));
        listed.extend(info.parent.as_deref().map(Index::Children));
        let due = info.expires_unix_ms.map(|at| (Index::Due, at));
        listed.into_iter().map(|index| (index, self.serial)).chain(due).collect()
    }
}

impl Row for Receipt {
    fn key(&self) -> String {
        self.key.clone()
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        vec![(Index::Due, self.expires_ms)]
    }
}

impl Row for Upload {
    fn key(&self) -> String {
        self.id.clone()
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        vec![(Index::Due, self.expires_ms)]
    }
}

impl Row for WarmMachine {
    fn key(&self) -> String {
        self.flavor.key()
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        vec![(Index::Children(&self.flavor.template), 0)]
    }
}

macro_rules! keyed {
    ($($row:ty: |$this:ident| $key:expr;)*) => {$(
        impl Row for $row {
            fn key(&self) -> String {
                let $this = self;
                $key
            }
        }
    )*};
}

keyed! {
    Condemned: |condemned| condemned.object.clone();
    Pool: |pool| pool_key(&pool.template, pool.size) + pool.tenant();
    Template: |template| template.name.clone();
    Worker: |worker| worker.info.name.clone();
}
