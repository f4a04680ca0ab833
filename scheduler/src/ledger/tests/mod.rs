//! The ledger alone, with the test playing leader, clock and workers.

mod api_keys;
mod checkpoints;
mod events;
mod fleet;
mod histories;
mod maxima;
mod memory;
mod metering;
mod rebase;
mod rules;
mod standby;
mod timeline;

use std::collections::HashMap;

use coppice_proto::{
    Code,
    cluster::{
        Captured, Class, Images, Lifetime, Machine, Quota, Reason, SandboxReport, Size, State,
        WorkerInfo,
        sandbox_report::{Finished, Payload},
    },
};

use super::*;
use crate::stored::{
    Branch, CaptureIds, CloseUpload, Cluster, Copies, Create, Evacuate, FORMAT, Flavor,
    Idempotency, OpenUpload, Relocation, Resume, Rollback, SetAdminState, SetTenant, Settings,
    SnapshotOptions, Suspend, Suspension, TakeSnapshot, Target, Tick, close_upload::Product,
    create::Source, resume::DiskOnly, suspension, worker::AdminState,
};

const TENANT: &str = "acme";
const SIZE: Size = Size::DEFAULT;
const WORKERS: [&str; 2] = ["left", "right"];
/// Sandboxes that fit on one worker.
const CAPACITY: u64 = 4;

#[derive(Default)]
struct Harness {
    ledger: Ledger,
    now_ms: u64,
    next_id: u64,
    /// Its workers say when a checkpoint is due.
    tracks_changes: bool,
    /// Its workers offer standby VMs, and take those that a start may claim.
    offers_standby: bool,
    from_standby: bool,
    /// The idempotency key of the next entry.
    key: Option<Idempotency>,
    log: Vec<Entry>,
    answers: HashMap<Ticket, Result<Answer, Error>>,
}

fn class() -> Class {
    Class { vmm: "qemu".into(), ..Class::default() }
}

fn flavor(size: Size) -> Flavor {
    Flavor { template: "base".into(), class: class(), guest_version: "1".into(), size }
}

fn images(tag: &str) -> Images {
    let machine = Machine { class: Some(class()), ..Machine::default() };
    Images { disk: tag.to_owned().into(), machine: Some(machine) }
}

impl Harness {
    fn new() -> Self {
        Self::at_format(FORMAT)
    }

    fn at_format(version: u32) -> Self {
        let mut harness = Self::default();
        harness.apply(Command::Bootstrap(Cluster { version, ..Cluster::default() })).unwrap();
        for name in WORKERS {
            harness.register(name);
        }
        harness.warm(SIZE);
        harness
    }

    fn register(&mut self, name: &str) {
        let info = WorkerInfo {
            name: name.into(),
            class: Some(class()),
            largest: Some(Size { disk_mib: u32::MAX, ..SIZE }),
            memory_mib: CAPACITY * u64::from(SIZE.memory_mib),
            disk_mib: 1 << 20,
            ..WorkerInfo::default()
        };
        self.apply(Command::Register(info)).unwrap();
    }

    fn apply(&mut self, command: Command) -> ApplyResult {
        let (now_ms, idempotency) = (self.now_ms, self.key.take());
        let (tenant, command) = (TENANT.into(), Some(command));
        let entry = Entry { now_ms, tenant, idempotency, command, ..Entry::default() };
        self.log.push(entry.clone());
        let (verdict, effects) = self.ledger.apply(entry);
        for (ticket, answer) in effects.answers {
            // A tick begins many operations under one ticket, which nobody waits on.
            self.answers.insert(ticket, answer);
        }
        verdict
    }

    fn keyed(&mut self, key: &str, digest: &str) -> &mut Self {
        self.key = Some(Idempotency { key: key.into(), digest: digest.into() });
        self
    }

    fn id(&mut self, prefix: &str) -> String {
        self.next_id += 1;
        format!("{prefix}{}", self.next_id)
    }

    fn capture_ids(&mut self) -> CaptureIds {
        CaptureIds { upload: self.id("up"), snapshot: self.id("sn") }
    }

    fn get(&self, id: &str) -> Sandbox {
        self.ledger.sandboxes.get(id).unwrap()
    }

    fn state(&self, id: &str) -> State {
        self.get(id).state()
    }

    fn warm(&mut self, size: Size) {
        let id = self.id("up");
        let open = OpenUpload { id: id.clone(), expires_ms: u64::MAX, parent: None };
        self.apply(Command::OpenUpload(open)).unwrap();
        let warm = WarmMachine { flavor: flavor(size), images: images(&id), used_ms: 0 };
        let close = CloseUpload { id, product: Some(Product::Warm(warm)) };
        self.apply(Command::CloseUpload(close)).unwrap();
    }

    fn create_on(
        &mut self,
        id: &str,
        worker: &str,
        settings: Settings,
        source: Source,
    ) -> ApplyResult {
        let target = Target { sandbox: id.into(), worker: worker.into() };
        self.apply(Command::Create(Create { target, settings, size: SIZE, source: Some(source) }))
    }

    fn create(&mut self, id: &str, settings: Settings) -> ApplyResult {
        self.create_on(id, WORKERS[0], settings, Source::Warm(flavor(SIZE)))
    }

    fn running(&mut self, id: &str, lifetime: Lifetime) {
        self.create(id, Settings { lifetime, ..Settings::default() }).unwrap();
        self.succeed(id);
    }

    fn suspend(&mut self, id: &str) -> ApplyResult {
        let (capture_ids, suspension) = (self.capture_ids(), Suspension::default());
        self.apply(Command::Suspend(Suspend { sandbox: id.into(), capture_ids, suspension }))
    }

    fn evict(&mut self, id: &str) -> ApplyResult {
        let (capture_ids, suspension) =
            (self.capture_ids(), suspension::Cause::MemoryPressure.into());
        self.apply(Command::Suspend(Suspend { sandbox: id.into(), capture_ids, suspension }))
    }

    fn resume(&mut self, id: &str, disk_only: Option<Size>) -> ApplyResult {
        let disk_only = disk_only.map(|size| DiskOnly { size, capture_ids: self.capture_ids() });
        let worker = Some(WORKERS[0].into());
        self.apply(Command::Resume(Resume {
            sandbox: id.into(),
            worker,
            only_wake: false,
            disk_only,
        }))
    }

    fn snapshot(&mut self, id: &str, name: Option<&str>) -> ApplyResult {
        let (capture_ids, options) = (
            self.capture_ids(),
            SnapshotOptions { name: name.map(Into::into), ..SnapshotOptions::default() },
        );
        self.apply(Command::TakeSnapshot(TakeSnapshot { sandbox: id.into(), capture_ids, options }))
    }

    fn rollback(&mut self, id: &str, snapshot: &str) -> ApplyResult {
        let (snapshot, worker) = (snapshot.into(), WORKERS[1].into());
        self.apply(Command::Rollback(Rollback { sandbox: id.into(), snapshot, worker }))
    }

    fn branch(&mut self, id: &str, copies: &[&str]) -> ApplyResult {
        let target = |copy: &&str| Target { sandbox: (*copy).into(), worker: WORKERS[1].into() };
        let copies = Copies { targets: copies.iter().map(target).collect(), ..Copies::default() };
        let capture_ids = self.capture_ids();
        self.apply(Command::Branch(Branch { sandbox: id.into(), capture_ids, copies }))
    }

    fn set_admin_state(&mut self, worker: &str, admin_state: AdminState) -> ApplyResult {
        self.apply(Command::SetAdminState(SetAdminState {
            worker: worker.into(),
            admin_state: admin_state.into(),
        }))
    }

    fn evacuate(&mut self, id: &str, from: &str, to: Option<&str>) -> ApplyResult {
        let (capture_ids, relocation) =
            (self.capture_ids(), Relocation { worker: to.map(Into::into) });
        self.apply(Command::Evacuate(Evacuate {
            sandbox: id.into(),
            from: from.into(),
            capture_ids,
            relocation,
        }))
    }

    fn wake(&mut self, id: &str, worker: &str) -> ApplyResult {
        let (sandbox, worker) = (id.into(), Some(worker.into()));
        self.apply(Command::Resume(Resume { sandbox, worker, only_wake: true, disk_only: None }))
    }

    fn set_quota(&mut self, quota: Quota) {
        self.apply(Command::SetTenant(SetTenant { quota, ..SetTenant::default() })).unwrap();
    }

    fn delete(&mut self, id: &str) -> ApplyResult {
        self.apply(Command::Delete(id.into()))
    }

    fn report(&mut self, id: &str, payload: Payload) -> ApplyResult {
        let (sandbox, epoch) = (id.into(), self.get(id).epoch);
        self.apply(Command::Report(SandboxReport { sandbox, epoch, payload: Some(payload) }))
    }

    /// Reports success as a worker would: with images for a capture, and only the disk for a failed
    /// sandbox.
    fn succeed(&mut self, id: &str) {
        let sandbox = self.get(id);
        let (placement, operation) = (sandbox.placement().unwrap(), sandbox.operation().unwrap());
        let captured = operation.capture().map(|capture| {
            let mut images = images(&capture.capture_ids.upload);
            images.machine.take_if(|_| placement.settled() == State::Failed);
            Captured { images: Some(images), ..Captured::default() }
        });
        let finished = Finished {
            operation: operation.id,
            captured,
            base: Some(sandbox.head.clone()),
            offers_standby: self.offers_standby,
            from_standby: self.from_standby && placement.standby.is_some(),
            ..self.finished()
        };
        self.report(id, Payload::Finished(finished)).unwrap();
    }

    fn fail(&mut self, id: &str, code: Code) {
        let (operation, error) = (self.get(id).operation().unwrap().id, code.because("it broke"));
        let finished = Finished { operation, error: Some(error.into()), ..self.finished() };
        self.report(id, Payload::Finished(finished)).unwrap();
    }

    fn finished(&self) -> Finished {
        Finished { tracks_changes: self.tracks_changes, ..Finished::default() }
    }

    fn kill(&mut self, id: &str) {
        self.report(id, Payload::Died(Reason::new("panic", "the guest panicked"))).unwrap();
    }

    fn advance(&mut self, seconds: u64) {
        self.now_ms += seconds * 1000;
        let due = self.ledger.sandboxes.due(self.now_ms, usize::MAX);
        let sandboxes = due.into_iter().map(|id| (id, self.capture_ids())).collect();
        self.apply(Command::Tick(Tick { sandboxes })).unwrap();
    }

    /// The answer to a call, if it has one yet.
    fn answer(&self, verdict: &ApplyResult) -> Option<Result<Answer, Code>> {
        match verdict {
            Ok(Outcome::Done(answer)) => Some(Ok(*answer.clone())),
            Ok(Outcome::Pending(ticket)) => {
                Some(self.answers.get(ticket)?.clone().map_err(|error| error.code))
            }
            Err(Refusal::Error(error)) => Some(Err(error.code)),
            Err(Refusal::Outdated) => panic!("the call was outdated"),
        }
    }
}
