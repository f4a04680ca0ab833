use coppice_proto::cluster::Empty;

use super::*;
use crate::stored::{Compacted, open_upload::Parent};

const HOME: &str = WORKERS[0];

impl Harness {
    fn offering_standby(version: u32) -> Self {
        Self { offers_standby: true, from_standby: true, ..Self::at_format(version) }
    }

    /// Returns it with the images that its VM was started from.
    fn with_standby(id: &str) -> (Self, Images) {
        let mut harness = Self::offering_standby(FORMAT);
        harness.running(id, Lifetime::default());
        // After this, nothing but the VM needs the images that it started from.
        harness.warm(SIZE);
        let origin = harness.get(id).head;
        harness.suspend_fully(id);
        assert_eq!(harness.get(id).standby_worker(), Some(HOME));
        (harness, origin)
    }

    fn suspend_fully(&mut self, id: &str) {
        self.suspend(id).unwrap();
        self.succeed(id);
    }

    fn keeps(&self, images: &Images) -> bool {
        self.ledger.roots(Holders::First)().images.iter().any(|(_, it)| it == images)
    }
}

#[test]
fn a_standby_holds_no_quota_and_no_capacity() {
    let (harness, _) = Harness::with_standby("a");
    assert_eq!(harness.state("a"), State::Suspended);
    assert_eq!(harness.ledger.hosts[HOME].load, Load::default());
    assert_eq!(harness.ledger.usage_of(TENANT).vcpus, 0);
}

#[test]
fn the_images_that_a_vm_maps_are_kept_through_any_number_of_standbys() {
    let (mut harness, origin) = Harness::with_standby("a");
    for _ in 0..4 {
        let suspended = harness.get("a");
        assert!(harness.keeps(&origin));
        assert_eq!(suspended.standby_roots().count(), 1, "the list must not grow");
        harness.resume("a", None).unwrap();
        assert_eq!(harness.get("a").claimed_standby(), Some(suspended.epoch));
        assert!(harness.keeps(&origin));
        harness.succeed("a");
        assert_eq!(harness.get("a").claimed_standby(), None);
        assert!(harness.keeps(&origin));
        harness.suspend_fully("a");
    }
}

#[test]
fn a_start_that_restores_after_all_maps_the_head() {
    let (mut harness, origin) = Harness::with_standby("a");
    let head = harness.get("a").head;
    harness.from_standby = false;
    harness.resume("a", None).unwrap();
    harness.succeed("a");
    assert!(!harness.keeps(&origin));
    harness.suspend_fully("a");
    assert!(harness.get("a").standby_roots().eq([&head]));
}

#[test]
fn a_standby_keeps_the_templates_memory_that_its_vm_was_restored_over() {
    let (mut harness, _) = Harness::with_standby("a");
    let info = harness.ledger.hosts[HOME].worker.info.clone();
    let guest_version = flavor(SIZE).guest_version;
    harness.apply(Command::Register(WorkerInfo { guest_version, ..info })).unwrap();
    harness.from_standby = false;
    harness.resume("a", None).unwrap();
    harness.succeed("a");
    let template = harness.get("a").placement().unwrap().template_root().unwrap();
    harness.from_standby = true;
    for _ in 0..2 {
        harness.suspend_fully("a");
        assert!(harness.get("a").standby_roots().any(|it| *it == template));
        harness.resume("a", None).unwrap();
        harness.succeed("a");
        assert!(harness.get("a").standby_roots().any(|it| *it == template));
    }
}

/// A worker reported a claim and was killed. Its successor restored the sandbox before that report
/// was committed.
#[test]
fn the_suspend_and_not_the_start_says_which_images_the_vm_maps() {
    let (mut harness, _) = Harness::with_standby("a");
    let head = harness.get("a").head;
    harness.resume("a", None).unwrap();
    harness.succeed("a");
    harness.from_standby = false;
    harness.suspend_fully("a");
    assert!(harness.get("a").standby_roots().eq([&head]));
}

#[test]
fn everything_but_a_resume_on_its_worker_ends_a_standby() {
    type Ending = fn(&mut Harness);
    let endings: [(&str, Ending); 10] = [
        ("delete", |it| _ = it.delete("a").unwrap()),
        ("cordon", |it| _ = it.set_admin_state(HOME, AdminState::Cordoned).unwrap()),
        ("drain", |it| _ = it.set_admin_state(HOME, AdminState::Draining).unwrap()),
        ("loss", |it| _ = it.apply(Command::DeclareLost(HOME.into())).unwrap()),
        ("report", |it| _ = it.report("a", Payload::StandbyEnded(Empty {})).unwrap()),
        ("disk only", |it| _ = it.resume("a", Some(SIZE)).unwrap()),
        ("restored backup", |it| it.ledger.start_incarnation(1, 0)),
        ("resume elsewhere", |it| {
            let (sandbox, worker) = ("a".into(), Some(WORKERS[1].into()));
            it.apply(Command::Resume(Resume { sandbox, worker, ..Resume::default() })).unwrap();
        }),
        ("rollback to its own head", |it| {
            let (snapshot, worker) = (it.get("a").parent.unwrap(), HOME.into());
            it.apply(Command::Rollback(Rollback { sandbox: "a".into(), snapshot, worker }))
                .unwrap();
        }),
        ("compaction", |it| {
            let (id, snapshot) = (it.id("up"), it.get("a").parent.unwrap());
            let parent = Some(Parent::Snapshot(snapshot.clone()));
            let open = OpenUpload { id: id.clone(), expires_ms: u64::MAX, parent };
            it.apply(Command::OpenUpload(open)).unwrap();
            let product = Some(Product::Compacted(Compacted { snapshot, images: images(&id) }));
            it.apply(Command::CloseUpload(CloseUpload { id, product })).unwrap();
        }),
    ];
    for (name, end) in endings {
        let (mut harness, origin) = Harness::with_standby("a");
        end(&mut harness);
        let sandbox = harness.get("a");
        assert_eq!((sandbox.standby_worker(), sandbox.claimed_standby()), (None, None), "{name}");
        assert!(!harness.keeps(&origin), "{name}");
        assert!(!harness.ledger.sandboxes.any(Index::Standby(HOME)), "{name}");
    }
}

#[test]
fn a_snapshot_or_a_branch_of_the_suspended_sandbox_leaves_its_standby() {
    let (mut harness, _) = Harness::with_standby("a");
    harness.snapshot("a", None).unwrap();
    harness.branch("a", &["b"]).unwrap();
    assert_eq!(harness.get("a").standby_worker(), Some(HOME));
    assert_eq!(harness.get("b").standby_roots().count(), 0);
}

#[test]
fn the_worker_hears_of_a_delete_and_the_delete_waits_for_it() {
    let (mut harness, _) = Harness::with_standby("a");
    let (sandbox, command) = (harness.get("a"), Some(Command::Delete("a".into())));
    let (_, effects) =
        harness.ledger.apply(Entry { tenant: TENANT.into(), command, ..Entry::default() });
    assert_eq!(effects.changed, [(sandbox.id(), vec![HOME.to_owned()])]);
    assert_eq!(effects.pending_cleanups, [(sandbox.id(), HOME.into(), Epoch(sandbox.epoch))]);
}

#[test]
fn only_a_suspend_by_request_or_for_idleness_leaves_a_standby() {
    use suspension::Cause::*;
    let leaves_one = |mut harness: Harness, suspension: Suspension, admin_state| {
        harness.running("a", Lifetime::default());
        let (sandbox, capture_ids) = ("a".into(), harness.capture_ids());
        harness.apply(Command::Suspend(Suspend { sandbox, capture_ids, suspension })).unwrap();
        harness.set_admin_state(HOME, admin_state).unwrap();
        harness.succeed("a");
        harness.get("a").standby.is_some()
    };
    let (offering, serving) = (|| Harness::offering_standby(FORMAT), AdminState::Serving);
    for cause in [Request, Ttl, Idle, Shutdown, HostShutdown, MemoryPressure] {
        let expected = matches!(cause, Request | Idle);
        assert_eq!(leaves_one(offering(), cause.into(), serving), expected, "{cause:?}");
    }
    let without_memory = Suspension { drop_memory: Some(true), ..Request.into() };
    assert!(!leaves_one(offering(), without_memory, serving));
    assert!(!leaves_one(offering(), Request.into(), AdminState::Cordoned));
    assert!(!leaves_one(Harness::new(), Request.into(), serving), "it was not offered");
    assert!(!leaves_one(Harness::offering_standby(3), Request.into(), serving));
}
