//! What a user does.

use std::collections::BTreeMap;

use coppice_proto::cluster::{
    BranchRequest, CreateRequest, CreateSnapshotRequest, LifetimeChange, MapChange,
    RollbackRequest, Route, Snapshot, SnapshotRequest, State, SuspendRequest, UpdateRequest,
    create_request::Source, lifetime_change::Seconds, scheduler_client::SchedulerClient,
};
use tokio::join;

use super::{
    api::rpc,
    expectation::Bounds,
    user::{MADE_BY, STAMP, TrackedSandbox, User, about},
};
use crate::{
    history::{CoveragePoint, cover, note, require},
    random::{chance, one_of, sleep_random, weighted},
};

const MAX_SANDBOXES: usize = 3;
const MAX_SNAPSHOTS: usize = 2;

#[derive(Clone, Copy)]
enum Step {
    Write,
    Update,
    Pause,
    Suspend,
    Snapshot,
    Branch,
    RollBack,
    Undo,
}

impl User {
    pub async fn step(&mut self) {
        let held = self.sandboxes.len();
        if held == 0 || held < MAX_SANDBOXES && chance(20) {
            let source = one_of(self.snapshots.clone()).filter(|_| chance(40));
            return self.create(source).await;
        }
        if self.snapshots.len() > MAX_SNAPSHOTS {
            let (snapshot, _) = self.snapshots.swap_remove(rand::random_range(0..=MAX_SNAPSHOTS));
            return self.delete_snapshot(&snapshot.id).await;
        }
        let mut it = self.sandboxes.swap_remove(rand::random_range(0..held));
        if held > MAX_SANDBOXES || chance(5) {
            return self.delete_and_revive(it).await;
        }
        if it.state() == State::Suspended && chance(15) {
            // It may have a standby VM, which this makes stale.
            self.roll_back(&mut it).await;
        }
        if self.ensure_running(&mut it).await {
            self.use_outdated_route(&mut it).await;
            self.use_running(&mut it).await;
        }
        self.sandboxes.push(it);
    }

    async fn use_running(&mut self, it: &mut TrackedSandbox) {
        use Step::*;
        let has_timeline = about(&it.route).lifetime.is_some_and(|it| it.timeline.is_some());
        let steps = [
            (5, Write),
            (2, Update),
            (1, Pause),
            (3, Suspend),
            (3, Snapshot),
            (1, Branch),
            (2, RollBack),
            (if has_timeline { 4 } else { 0 }, Undo),
        ];
        match weighted(&steps) {
            Write => self.write(it).await,
            Update => self.update(it).await,
            Pause => self.pause(it).await,
            Suspend => self.suspend(it).await,
            Snapshot => self.snapshot(it).await,
            Branch => self.branch(it).await,
            RollBack => self.roll_back(it).await,
            Undo => self.undo(it).await,
        }
    }

    pub async fn create(&mut self, from: Option<(Snapshot, Bounds)>) {
        let key = self.next_name();
        let request = CreateRequest {
            source: from.as_ref().map(|(it, _)| Source::Snapshot(it.id.clone())),
            disk_only: from.as_ref().is_some_and(|(it, _)| it.class.is_none() || chance(20)),
            labels: made_by(&key),
            lifetime: Some(LifetimeChange {
                timeline: seconds(chance(40).then(|| rand::random_range(2..=6))),
                ..lifetime()
            }),
            ..CreateRequest::default()
        };
        let outcome = rpc!(self.api, SchedulerClient::create_sandbox, request.clone(), &*key).await;
        let Some(route) = self.log_outcome(format!("create {key}"), outcome) else { return };
        let it = TrackedSandbox::new(route, from.map(|(_, bounds)| bounds).unwrap_or_default());
        note!(
            "{}: {key} is {}{}",
            self.name,
            it.id,
            if it.fails_over { ", with failover" } else { "" }
        );
        if chance(20) {
            let again = rpc!(self.api, SchedulerClient::create_sandbox, request, &*key).await;
            let again = again.map(|route| about(&route).id.clone());
            require!(
                again.as_ref() == Ok(&it.id),
                Idempotent,
                "{key} gave {}, then {again:?}",
                it.id
            );
        }
        self.made.insert(key, vec![it.id.clone()]);
        self.sandboxes.push(it);
    }

    pub async fn delete(&mut self, it: &TrackedSandbox) -> Route {
        let outcome = rpc!(self.api, SchedulerClient::delete_sandbox, it.request()).await;
        let route = self.log_outcome(format!("delete {}", it.id), outcome);
        require!(route.is_some(), Durable, "{} could not be deleted", it.id);
        self.made.values_mut().for_each(|ids| ids.retain(|id| *id != it.id));
        route.unwrap_or_default()
    }

    pub async fn delete_snapshot(&mut self, id: &str) {
        let (key, request) = (self.next_name(), SnapshotRequest { snapshot: id.into() });
        let outcome = rpc!(self.api, SchedulerClient::delete_snapshot, request, &*key).await;
        let done = self.log_outcome(format!("delete {id}"), outcome).is_some();
        require!(done, Durable, "{id} could not be deleted");
        self.made.values_mut().for_each(|ids| ids.retain(|it| it != id));
    }

    async fn update(&mut self, it: &mut TrackedSandbox) {
        let key = self.next_name();
        let labels = MapChange { set: [(STAMP.into(), key.clone())].into(), ..Default::default() };
        let lifetime = chance(50).then(lifetime);
        let failover = lifetime.and_then(|it| it.failover);
        it.fails_over |= failover == Some(true);
        let (sandbox, labels) = (it.id.clone(), Some(labels));
        let request = UpdateRequest { sandbox, labels, lifetime, ..Default::default() };
        let outcome = rpc!(self.api, SchedulerClient::update_sandbox, request, &*key).await;
        let what = format!("stamp {} {key}, with failover {failover:?}", it.id);
        it.stamp = self.log_outcome(what, outcome).map(|_| key);
    }

    async fn pause(&mut self, it: &mut TrackedSandbox) {
        let key = self.next_name();
        let outcome = rpc!(self.api, SchedulerClient::pause, it.request(), &*key).await;
        self.log_outcome(format!("pause {}", it.id), outcome);
    }

    /// Goes on writing meanwhile. Whatever is acknowledged must be in the snapshot.
    async fn suspend(&mut self, it: &mut TrackedSandbox) {
        let (api, key, before) = (self.api.clone(), self.next_name(), it.expected.now.min.clone());
        let request = SuspendRequest { sandbox: it.id.clone(), ..Default::default() };
        let (outcome, ()) =
            join!(rpc!(api, SchedulerClient::suspend, request, &*key), self.write(it));
        if let Some(route) = self.log_outcome(format!("suspend {}", it.id), outcome) {
            it.route = route;
            if it.is_as_seen() {
                it.expected.durable = before;
            }
        }
    }

    async fn snapshot(&mut self, it: &mut TrackedSandbox) {
        let (api, key, min) = (self.api.clone(), self.next_name(), it.expected.now.min.clone());
        let (sandbox, labels) = (it.id.clone(), made_by(&key));
        let request = CreateSnapshotRequest { sandbox, labels, ..Default::default() };
        let snapshot = rpc!(api, SchedulerClient::create_snapshot, request, &*key);
        let (outcome, ()) = join!(snapshot, self.write(it));
        let what = format!("snapshot {} {key}", it.id);
        let Some(snapshot) = self.log_outcome(what, outcome) else { return };
        self.made.insert(key, vec![snapshot.id.clone()]);
        let bounds = Bounds { min, max: it.expected.now.max.clone() };
        if self.was_saved(it, &bounds).await {
            self.snapshots.push((snapshot, bounds));
        } else {
            self.delete_snapshot(&snapshot.id).await;
        }
    }

    async fn branch(&mut self, it: &mut TrackedSandbox) {
        let (key, count) = (self.next_name(), rand::random_range(1..=2));
        let (sandbox, labels, lifetime) = (it.id.clone(), made_by(&key), Some(lifetime()));
        let request = BranchRequest { sandbox, count, labels, lifetime, ..Default::default() };
        let outcome = rpc!(self.api, SchedulerClient::branch, request, &*key).await;
        let what = format!("branch {} {key}", it.id);
        let Some(reply) = self.log_outcome(what, outcome) else { return };
        cover(CoveragePoint::Branched);
        self.made.insert(key, reply.items.iter().map(|it| about(it).id.clone()).collect());
        let bounds = it.expected.now.clone();
        let is_known = self.was_saved(it, &bounds).await;
        for copy in reply.items.into_iter().map(|route| TrackedSandbox::new(route, bounds.clone()))
        {
            if is_known { self.sandboxes.push(copy) } else { _ = self.delete(&copy).await }
        }
    }

    /// Whether a snapshot that was just taken is known to be within `bounds`. It is not if the
    /// sandbox has changed generation unseen.
    async fn was_saved(&mut self, it: &mut TrackedSandbox, bounds: &Bounds) -> bool {
        self.refresh(it).await;
        let known = it.is_as_seen();
        if known {
            it.expected.durable = bounds.min.clone();
        }
        known
    }

    async fn roll_back(&mut self, it: &mut TrackedSandbox) {
        let Some((snapshot, bounds)) = one_of(self.snapshots.clone()) else { return };
        // The route is old by now, as a slow client's is.
        sleep_random(1..=500).await;
        self.roll_back_to(it, snapshot.id, bounds).await;
    }

    /// Returns whether the rollback was acknowledged.
    pub async fn roll_back_to(
        &mut self,
        it: &mut TrackedSandbox,
        snapshot: String,
        bounds: Bounds,
    ) -> bool {
        let (key, what) = (self.next_name(), format!("roll {} back to {snapshot}", it.id));
        let request = RollbackRequest { sandbox: it.id.clone(), snapshot };
        let outcome = rpc!(self.api, SchedulerClient::rollback, request, &*key).await;
        let Some(route) = self.log_outcome(what, outcome) else {
            it.expected.pending_rollbacks.push(bounds);
            return false;
        };
        cover(CoveragePoint::RolledBack);
        it.expected.went_back(about(&route).generation, bounds);
        it.route = route;
        true
    }
}

pub fn made_by(key: &str) -> BTreeMap<String, String> {
    [(MADE_BY.into(), key.into())].into()
}

fn seconds(value: Option<u32>) -> Option<Seconds> {
    Some(Seconds { value })
}

fn lifetime() -> LifetimeChange {
    let failover = chance(40);
    LifetimeChange {
        ttl_s: seconds(None),
        retain_s: seconds(None),
        history_s: seconds(chance(30).then(|| rand::random_range(5..=15))),
        idle_suspend_s: seconds(chance(15).then_some(2)),
        checkpoint_s: match rand::random_range(0..4) {
            0 if !failover => seconds(None),
            0 | 1 => seconds(Some(rand::random_range(3..=12))),
            _ => None,
        },
        failover: Some(failover),
        ..LifetimeChange::default()
    }
}
