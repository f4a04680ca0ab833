//! Random histories, in which every entry must preserve the ledger's invariants.

use std::collections::{BTreeSet, HashSet};

use coppice_proto::cluster::{Empty, snapshot::Kind};
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IteratorRandom};

use super::{timeline::Saved, *};
use crate::stored::{Start, Update, operation::Kind as Doing};

const SEEDS: u64 = 32;
const STEPS: usize = 250;
const QUOTA: Quota = Quota {
    sandboxes: Some(9),
    vcpus: Some(6),
    memory_mib: None,
    snapshots: Some(3),
    requests_per_second: None,
    volume_bytes: None,
};

struct History {
    seed: u64,
    rng: SmallRng,
    harness: Harness,
    calls: HashSet<Ticket>,
    /// The highest epoch that each sandbox has had.
    epochs: HashMap<String, u64>,
    /// The situations that the histories have reached, so that a gap in coverage is noticed.
    reached: BTreeSet<String>,
}

impl History {
    fn settings(&mut self) -> Settings {
        let rng = &mut self.rng;
        let mut time = || rng.random_bool(0.3).then(|| rng.random_range(1..20));
        let (ttl_s, idle_suspend_s, retain_s, checkpoint_s) = (time(), time(), time(), time());
        let (history_s, timeline) = (time(), rng.random_bool(0.6).then(|| rng.random_range(1..5)));
        let (suspend_on_ttl, auto_resume, failover, drop_memory_on_ttl) = rng.random();
        let lifetime = Lifetime {
            ttl_s,
            suspend_on_ttl,
            idle_suspend_s,
            auto_resume,
            retain_s,
            checkpoint_s,
            failover,
            timeline,
            history_s,
            drop_memory_on_ttl,
        };
        Settings { name: self.name(), lifetime, ..Settings::default() }
    }

    /// Picks from so few names that they collide.
    fn name(&mut self) -> Option<String> {
        self.rng.random_bool(0.3).then(|| format!("name-{}", self.rng.random_range(0..3)))
    }

    fn step(&mut self) {
        let (settings, name) = (self.settings(), self.name());
        let Self { rng, harness, .. } = self;
        let is_active = |it: &Sandbox| it.state() != State::Deleted || it.is_saving_last_disk();
        let live = harness.ledger.sandboxes.all().filter(is_active).choose(rng);
        let snapshot = harness.ledger.snapshots.all().choose(rng).unwrap_or_default().info.id;
        let sandbox = live.unwrap_or_default();
        let (id, new) = (sandbox.id.as_str(), [harness.id("sb"), harness.id("sb")]);
        let worker = WORKERS[rng.random_range(0..2)];
        let has_started = sandbox.placement().is_some_and(|it| it.settled() != State::Unspecified);
        if has_started && harness.ledger.timeline_state(&sandbox).is_some() && rng.random() {
            let saved = [Saved::Both, Saved::Both, Saved::Before, Saved::Neither];
            harness.command(id, saved[rng.random_range(0..saved.len())]);
        }
        match rng.random_range(0..20) {
            0..=11 if sandbox.operation().is_some() => return harness.succeed(id),
            12 | 13 if sandbox.operation().is_some() => return harness.fail(id, Code::Internal),
            14 if sandbox.placement().is_some() => return harness.kill(id),
            15 => return harness.advance(rng.random_range(0..10)),
            16 => _ = harness.keyed(&format!("k{}", rng.random_range(0..8)), "d"),
            17 | 18 if sandbox.placement().is_some() && rng.random_bool(0.7) => {
                let from = sandbox.worker().unwrap();
                let to =
                    WORKERS.into_iter().find(|it| *it != from && sandbox.state() != State::Failed);
                harness.set_admin_state(from, AdminState::Draining).unwrap();
                if let Ok(Outcome::Pending(ticket)) = harness.evacuate(id, from, to) {
                    self.calls.insert(ticket);
                }
                harness.set_admin_state(from, AdminState::Serving).unwrap();
                return;
            }
            19 => harness.register(worker),
            0..=2 if harness.ledger.awaits_rebase(&sandbox) => {
                harness.report(id, Payload::Rebased(sandbox.head.clone())).unwrap();
            }
            _ => {}
        }

        let before = harness.ledger.dump();
        let verdict = match rng.random_range(0..24) {
            _ if sandbox.reschedule.is_some() && rng.random() => harness.wake(id, worker),
            20 | 21 => harness.undo(id, rng.random_range(1..=2)),
            22 => harness.keep(&snapshot, name),
            23 => harness.checkpoint(id),
            16 => harness.apply(Command::FailOver(worker.into())),
            17 if rng.random_bool(0.2) => harness.apply(Command::DeclareLost(worker.into())),
            17 | 18 => harness.set_admin_state(
                worker,
                [AdminState::Cordoned, AdminState::Serving][rng.random_range(0..8).min(1)],
            ),
            19 if sandbox.placement().is_some() => {
                harness.report(id, Payload::Died(Reason::new("fenced", "")))
            }
            0 | 1 => harness.create_on(&new[0], worker, settings, Source::Warm(flavor(SIZE))),
            2 => harness.create_on(&new[0], worker, settings, Source::Snapshot(snapshot)),
            3 => harness.apply(Command::Pause(id.into())),
            4 if sandbox.state() != State::Failed => harness.evict(id),
            4 | 5 => harness.suspend(id),
            6 | 7 => harness.resume(id, None),
            8 => harness.resume(id, Some(SIZE)),
            9 => harness.snapshot(id, name.as_deref()),
            10 => harness.rollback(id, &snapshot),
            11 => harness.branch(id, &[&new[0], &new[1]]),
            12 => harness.delete(id),
            13 => harness.apply(Command::DeleteSnapshot(snapshot)),
            14 if sandbox.placement().is_some() => harness.report(
                id,
                if rng.random() { Payload::Idle } else { Payload::CheckpointDue }(Empty {}),
            ),
            _ => {
                let (version, restart_ttl) = (sandbox.version, true);
                let update = Update { sandbox: id.into(), version, settings, restart_ttl };
                harness.apply(Command::Update(update))
            }
        };
        match verdict {
            Ok(Outcome::Pending(ticket)) => _ = self.calls.insert(ticket),
            Ok(Outcome::Done(_)) => {}
            Err(_) => assert_eq!(harness.ledger.dump()[1..], before[1..], "seed {}", self.seed),
        }
    }

    fn check(&mut self) {
        let (ledger, seed) = (&self.harness.ledger, self.seed);
        let sandboxes: Vec<_> = ledger.sandboxes.all().collect();
        let live = || sandboxes.iter().filter(|it| it.state() != State::Deleted);
        for sandbox in &sandboxes {
            let highest = self.epochs.insert(sandbox.id.clone(), sandbox.epoch);
            assert!(highest <= Some(sandbox.epoch), "seed {seed}: an epoch fell");
            assert_ne!(sandbox.state(), State::Unspecified, "seed {seed}");
            let (placed, reschedule) = (sandbox.placement(), sandbox.reschedule.is_some());
            assert!(placed.is_some() || reschedule || sandbox.expires_ms.is_none(), "seed {seed}");
            assert!(!reschedule || sandbox.state() == State::Suspended, "seed {seed}");
            assert!(
                placed.is_none_or(|it| !it.is_leased() || sandbox.settings.lifetime.failover),
                "seed {seed}"
            );
            assert!(
                placed.is_none_or(
                    |it| ledger.hosts[&it.worker].worker.admin_state() != AdminState::Lost
                ),
                "seed {seed}"
            );
            if let Some(worker) = sandbox.standby_worker() {
                let serving = ledger.hosts[worker].worker.admin_state() == AdminState::Serving;
                let rests = sandbox.state() == State::Suspended && !reschedule;
                assert!(serving && rests, "seed {seed}: a standby outlived its suspension");
            }
            check_timeline(ledger, sandbox, seed);
            self.reached.extend(sandbox.last_undo.as_ref().map(|_| "undo".into()));
            self.reached.extend(sandbox.is_saving_last_disk().then(|| "last capture".into()));
            self.reached.extend(sandbox.claimed_standby().map(|_| "standby".into()));
            self.reached.extend(sandbox.reason.iter().map(|reason| reason.code.clone()));
            if let Some(Doing::Start(Start { reschedule: Some(reschedule), .. })) =
                sandbox.operation().and_then(|it| it.kind.as_ref())
            {
                self.reached
                    .insert(if reschedule.home.is_some() { "moved" } else { "restored" }.into());
            }
        }
        let Usage { sandboxes: count, vcpus, snapshots, .. } = ledger.usage_of(TENANT);
        assert_eq!(count, live().count() as u64, "seed {seed}");
        let limits = [(count, QUOTA.sandboxes), (vcpus, QUOTA.vcpus), (snapshots, QUOTA.snapshots)];
        assert!(limits.iter().all(|(used, most)| Some(*used) <= *most), "seed {seed}: {limits:?}");
        for worker in WORKERS {
            let most = CAPACITY * u64::from(SIZE.memory_mib);
            assert!(ledger.hosts[worker].load.memory_mib <= most, "seed {seed}: overfull");
        }
        let mut names = HashSet::new();
        assert!(live().flat_map(|it| &it.settings.name).all(|it| names.insert(it)), "seed {seed}");

        let steps: Vec<_> = ledger.steps.all().collect();
        let mut held: HashSet<_> = sandboxes.iter().flat_map(Sandbox::held_snapshots).collect();
        held.extend(steps.iter().flat_map(Step::snapshots));
        assert!(held.iter().all(|id| ledger.snapshots.contains(id)), "seed {seed}: dangling");
        for Snapshot { info, .. } in ledger.snapshots.all() {
            assert!(info.kind() == Kind::User || held.contains(&*info.id), "seed {seed}: leak");
            assert!(info.parent.is_none_or(|id| ledger.snapshots.contains(&id)), "seed {seed}");
        }

        let operations = live().filter_map(Sandbox::operation);
        let running_build: HashSet<_> = operations.map(|it| Ticket(it.caller.ticket)).collect();
        for call in &self.calls {
            let answered = self.harness.answers.contains_key(call);
            assert_ne!(answered, running_build.contains(call), "seed {seed}: {call:?}");
        }
    }

    /// The uploads whose objects collection must keep. Each disk here begins with its upload's id.
    fn protected(&self) -> BTreeSet<Bytes> {
        let Roots { images, uploads, .. } = self.harness.ledger.roots(Holders::First)();
        let upload_of = |disk: Bytes| disk.slice_ref(disk.split(|it| *it == b'/').next().unwrap());
        let disks = images.into_iter().map(|(_, images)| upload_of(images.disk));
        disks.chain(uploads.into_iter().map(Bytes::from)).filter(|it| !it.is_empty()).collect()
    }
}

/// A timeline is within its limit, and its steps that are not undone lead to the sandbox.
fn check_timeline(ledger: &Ledger, sandbox: &Sandbox, seed: u64) {
    let limit = sandbox.settings.lifetime.timeline.filter(|_| sandbox.has_data()).unwrap_or(0);
    assert!(ledger.latest_steps(&sandbox.id).count() <= limit as usize, "seed {seed}");
    let mut next = sandbox.step;
    for step in ledger.latest_steps(&sandbox.id) {
        assert_eq!(step.info.undone, next != Some(step.info.number), "seed {seed}: {step:?}");
        next = if step.info.undone { next } else { step.parent };
    }
    assert!(sandbox.has_data() || sandbox.roots() == [Images::default()], "seed {seed}");
    assert!(!sandbox.is_saving_last_disk() || sandbox.placement().is_some(), "seed {seed}");
}

fn histories(mut each: impl FnMut(&mut History)) {
    for seed in 0..SEEDS {
        let (rng, mut harness) = (SmallRng::seed_from_u64(seed), Harness::new());
        harness.set_quota(QUOTA);
        harness.tracks_changes = seed % 2 == 0;
        (harness.offers_standby, harness.from_standby) = (seed % 4 != 0, seed % 3 != 0);
        let (calls, epochs, reached) = Default::default();
        each(&mut History { seed, rng, harness, calls, epochs, reached });
    }
}

#[test]
fn invariants_hold_and_collected_images_never_return() {
    let mut reached = BTreeSet::new();
    histories(|history| {
        let (mut protected, mut collected) = (history.protected(), BTreeSet::new());
        for _ in 0..STEPS {
            history.step();
            history.check();
            let now = history.protected();
            assert!(now.is_disjoint(&collected), "seed {}", history.seed);
            collected.extend(protected.difference(&now).cloned());
            protected = now;
        }
        reached.append(&mut history.reached);
    });
    let fleet = ["moved", "restored", "failover", "worker_lost", "fenced", "memory_pressure"];
    for wanted in fleet.into_iter().chain(["standby", "undo", "last capture"]) {
        assert!(reached.contains(wanted), "no history came to {wanted}");
    }
}

#[test]
fn a_dump_and_the_rest_of_the_log_give_the_same_ledger() {
    histories(|history| {
        (0..STEPS / 2).for_each(|_| history.step());
        let (dump, dumped) = (history.harness.ledger.dump(), history.harness.log.len());
        (0..STEPS / 2).for_each(|_| history.step());

        let mut follower = Ledger::load(dump).unwrap();
        for entry in &history.harness.log[dumped..] {
            _ = follower.apply(Entry::decode(&*entry.encode_to_vec()).unwrap());
        }
        assert!(follower == history.harness.ledger, "seed {}", history.seed);
        assert!(Ledger::load(follower.dump()).unwrap() == follower, "seed {}", history.seed);
    });
}

#[test]
fn nothing_is_left_once_all_is_deleted() {
    histories(|history| {
        (0..STEPS).for_each(|_| history.step());
        let harness = &mut history.harness;
        for sandbox in harness.ledger.sandboxes.iter_frozen() {
            harness.delete(&sandbox.id).unwrap();
        }
        for snapshot in harness.ledger.snapshots.iter_frozen() {
            harness.apply(Command::DeleteSnapshot(snapshot.info.id)).unwrap();
        }
        // A sandbox with `history_s` has a timer for each stage of its deletion.
        (0..3).for_each(|_| harness.advance(24 * 3600));
        assert_eq!(harness.ledger.steps, Table::default(), "seed {}", history.seed);
        let Ledger { sandboxes, snapshots, receipts, hosts, usage, state_counts, .. } =
            &harness.ledger;
        let (rows, empty) =
            ((sandboxes, snapshots, receipts, usage, state_counts), Ledger::default());
        let nothing = (
            &empty.sandboxes,
            &empty.snapshots,
            &empty.receipts,
            &empty.usage,
            &empty.state_counts,
        );
        assert_eq!(harness.ledger.receipt_bytes(TENANT), 0, "seed {}", history.seed);
        assert!(hosts.values().all(|it| it.load == Load::default()), "seed {}", history.seed);
        assert_eq!(rows, nothing, "seed {}", history.seed);
    });
}

#[test]
fn reserved_time_is_the_time_for_which_sandboxes_had_vms() {
    histories(|history| {
        let mut expected_s = 0;
        for step in 0..STEPS {
            let has_vm = |it: &Sandbox| match it.state() {
                State::Suspending => it.placement().unwrap().settled() != State::Failed,
                state => matches!(state, State::Running | State::Paused),
            };
            let vms = history.harness.ledger.sandboxes.all().filter(has_vm).count() as u64;
            let before_ms = history.harness.now_ms;
            history.step();
            let harness = &mut history.harness;
            expected_s += vms * u64::from(SIZE.vcpus) * (harness.now_ms - before_ms) / 1000;
            if step % 16 == 0 {
                harness.apply(Command::CutUsage(harness.now_ms / 2)).unwrap();
                let billed_s: f64 = harness.usage("tenant").iter().map(|it| it.vcpu_s).sum();
                assert_eq!(billed_s, expected_s as f64, "seed {}", history.seed);
            }
        }
    });
}
