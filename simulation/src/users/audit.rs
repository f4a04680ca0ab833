//! The checks that follow the last fault.

use std::{collections::BTreeMap, time::Duration};

use coppice_proto::cluster::{
    Empty, ListSandboxesRequest, ListSnapshotsRequest, Resources, Sandbox, SandboxRequest,
    SnapshotRequest, State, admin_client::AdminClient, scheduler_client::SchedulerClient,
    snapshot::Kind, worker_status::Condition,
};
use coppice_volume::UPLOAD_PREFIX;
use tokio::time::{Instant, sleep};

use super::{
    api::{Api, rpc},
    operator::Operator,
    user::{MADE_BY, User},
};
use crate::history::{CoveragePoint, cover, note, require};

/// How long a healed cluster may take to converge on any one check.
const TIMEOUT: Duration = Duration::from_secs(40);
/// After several failures in a row, the next checkpoint waits for up to a minute.
const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(500);

/// Waits until every worker is in service or has been declared lost, and returns the lost.
pub async fn restore_fleet(operator: &Operator) -> Vec<String> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        let (lost, mut others): (Vec<_>, _) =
            operator.workers().await.into_iter().partition(|it| it.condition() == Condition::Lost);
        others.retain(|it| it.condition() != Condition::Ready);
        let Some(worker) = others.first() else {
            return lost.into_iter().map(|it| it.name).collect();
        };
        let (name, condition) = (&worker.name, worker.condition());
        require!(Instant::now() < deadline, Recovers, "{name} stays {condition:?}");
        operator.uncordon(name).await;
        operator.declare_lost_workers().await;
    }
}

/// Waits until every sandbox that has checkpoints has had all its work saved, unasked.
pub async fn await_checkpoints(api: &Api) {
    let deadline = Instant::now() + CHECKPOINT_TIMEOUT;
    let is_unsaved = |it: &Sandbox| {
        it.lifetime.is_some_and(|lifetime| lifetime.checkpoint_s.is_some())
            && matches!(it.state(), State::Running | State::Paused)
            && api.env.hosts.has_unsaved_work(it.worker(), &it.id)
    };
    for round in 0.. {
        let page =
            rpc!(api, SchedulerClient::list_sandboxes, ListSandboxesRequest::default()).await;
        let Some(unsaved) = page.unwrap_or_default().items.into_iter().find(is_unsaved) else {
            return if round > 0 {
                cover(CoveragePoint::Checkpointed)
            };
        };
        require!(Instant::now() < deadline, Durable, "{} is never checkpointed", unsaved.id);
        sleep(POLL).await;
    }
}

/// Deletes what calls that seemed to fail have made. A call that was answered has made nothing
/// but what its answer named, and what was deleted stays so.
pub async fn delete_orphans(api: &Api, users: &[User]) {
    let made: BTreeMap<_, _> = users.iter().flat_map(|user| &user.made).collect();
    let is_orphan = |id: &String, labels: &BTreeMap<String, String>| {
        let answer = labels.get(MADE_BY).and_then(|key| made.get_key_value(key));
        let Some((key, ids)) = answer else { return true };
        require!(
            ids.contains(id),
            Idempotent,
            "{key} has left {id}, where it should leave {ids:?}"
        );
        false
    };
    let page = rpc!(api, SchedulerClient::list_sandboxes, ListSandboxesRequest::default()).await;
    for it in page.unwrap_or_default().items {
        if is_orphan(&it.id, &it.labels) {
            _ = rpc!(api, SchedulerClient::delete_sandbox, SandboxRequest { sandbox: it.id }).await;
        }
    }
    let page = rpc!(api, SchedulerClient::list_snapshots, ListSnapshotsRequest::default()).await;
    for it in page.unwrap_or_default().items {
        if it.labels.contains_key(MADE_BY) && is_orphan(&it.id, &it.labels) {
            let request = SnapshotRequest { snapshot: it.id };
            _ = rpc!(api, SchedulerClient::delete_snapshot, request).await;
        }
    }
}

/// Reads back every sandbox and snapshot of a user's, and deletes them.
pub async fn read_back(user: &mut User) {
    read_sandboxes(user).await;
    for (snapshot, bounds) in std::mem::take(&mut user.snapshots) {
        let deadline = Instant::now() + TIMEOUT;
        while user.sandboxes.is_empty() {
            require!(Instant::now() < deadline, Durable, "nothing starts from {}", snapshot.id);
            user.create(Some((snapshot.clone(), bounds.clone()))).await;
            sleep(POLL).await;
        }
        read_sandboxes(user).await;
        user.delete_snapshot(&snapshot.id).await;
    }
}

async fn read_sandboxes(user: &mut User) {
    while let Some(mut it) = user.sandboxes.pop() {
        let deadline = Instant::now() + TIMEOUT;
        while !user.ensure_running(&mut it).await {
            require!(Instant::now() < deadline, Recovers, "this will not run: {:?}", it.route);
            sleep(POLL).await;
        }
        user.delete(&it).await;
    }
}

/// With everything deleted, waits until nothing is left.
pub async fn find_no_leak(operator: &Operator, lost: &[String]) {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        operator.collect().await;
        let found = leftovers(&operator.0, lost).await;
        if found.is_empty() {
            return note!("nothing is left");
        }
        require!(Instant::now() < deadline, NoLeaks, "{}", found.join("; "));
        sleep(2 * POLL).await;
    }
}

async fn leftovers(api: &Api, lost: &[String]) -> Vec<String> {
    let mut found = api.env.hosts.leftovers(lost);
    let fleet = rpc!(api, AdminClient::get_fleet, Empty {}).await.expect("the fleet can be read");
    for it in fleet.workers {
        if it.sandboxes > 0 || it.reserved.unwrap_or_default() != Resources::default() {
            found.push(format!("{} is charged {:?} for {}", it.name, it.reserved, it.sandboxes));
        }
    }
    let tenants = rpc!(api, AdminClient::list_tenants, Empty {}).await;
    for it in tenants.expect("tenants can be listed").items {
        if it.sandboxes + it.vcpus + it.memory_mib + it.snapshots > 0 {
            found.push(format!("a tenant is charged: {it:?}"));
        }
    }
    for kind in [None, Some(Kind::Step.into())] {
        let request = ListSnapshotsRequest { kind, ..Default::default() };
        let snapshots = rpc!(api, SchedulerClient::list_snapshots, request).await;
        let snapshots = snapshots.expect("snapshots can be listed").items;
        found.extend(snapshots.iter().map(|it| format!("snapshot {} is on record", it.id)));
    }
    let objects = api.env.store().objects().await.expect("a bucket in memory can be listed");
    let objects = objects.iter().map(|object| object.name.to_string());
    let objects = objects
        .filter(|name| name.starts_with(UPLOAD_PREFIX) || api.env.hosts.made_for_a_sandbox(name));
    let records = api.env.store().object_dir("volumes").names().await;
    let objects = objects.chain(records.expect("a bucket in memory can be listed"));
    found.extend(objects.map(|name| format!("the bucket has {name}")));
    found
}
