//! Members, workers, pools and tenants, and who may touch them.

use coppice_proto::{
    Code,
    api::{ChangeWorker, FateOutcome, SetPool, SetQuota, WorkerState},
    cluster::{
        AddMemberRequest, Fate, FleetStatus, Member, MemberList, MemberRequest, Pool, PoolRequest,
        Pools, Quota, Resources, Revocation, RouteUpdate, Tenant, TenantStatus, Tenants,
        WorkerChange, WorkerRequest, WorkerStatus, fate::Outcome, worker_status::Condition,
    },
};
use serde_json::Value;
use tokio::join;

use super::{harness::*, mock_server::MockServer};

fn members() -> MemberList {
    let member = |name: &str| Member { name: name.into(), voter: true, ..Member::default() };
    MemberList {
        items: vec![member("s1"), member("s2")],
        leader: "s2".into(),
        term: 3,
        committed: 9,
    }
}

fn fleet() -> FleetStatus {
    let worker = |name: &str, condition: Condition| WorkerStatus {
        name: name.into(),
        condition: condition.into(),
        capacity: Some(Resources { memory_mib: 1000, ..Resources::default() }),
        ..WorkerStatus::default()
    };
    let conditions = [("w1", Condition::Ready), ("w2", Condition::Ready), ("w3", Condition::Lost)];
    let workers = conditions.map(|(name, condition)| worker(name, condition)).into();
    FleetStatus { workers, ..FleetStatus::default() }
}

#[tokio::test]
async fn the_status_names_the_leader_and_counts_only_workers_that_take_sandboxes() {
    let harness = Harness::new().await;
    let (cluster, ()) = join!(harness.admin.cluster(), async {
        harness.scheduler.expect::<()>("ListMembers").await.reply(members());
        harness.scheduler.expect::<()>("GetFleet").await.reply(fleet());
    });
    let cluster = cluster.unwrap();
    assert_eq!((cluster.leader.as_deref(), cluster.term), (Some("s2"), Some(3)));
    assert_eq!(Vec::from_iter(cluster.members.iter().map(|it| it.leader)), [false, true]);
    assert_eq!((cluster.capacity.memory_mib, cluster.problem), (2000, None));
}

#[tokio::test]
async fn with_no_leader_the_status_says_who_answers_and_where_sandboxes_run() {
    let harness = Harness::new().await;
    let dead = format!("unix://{}", harness.dir.path().join("dead").display());
    let schedulers = vec![harness.scheduler.endpoint.clone(), dead];
    harness.apply_update(RouteUpdate { schedulers, ..RouteUpdate::default() }).await;
    let (cluster, ()) = join!(harness.admin.cluster(), async {
        for _ in ["the call", "the probe"] {
            harness.scheduler.expect::<()>("ListMembers").await.refuse(Code::NoLeader, "no quorum");
        }
    });
    let cluster = cluster.unwrap();
    assert_eq!((cluster.leader, &*cluster.problem.unwrap().code), (None, "no_leader"));
    assert_eq!(Vec::from_iter(cluster.members.iter().map(|it| it.reachable)), [true, false]);
    let worker = &cluster.workers[0];
    assert_eq!((&*worker.name, worker.state, worker.sandboxes), ("w1", WorkerState::Unknown, 1));
}

#[tokio::test]
async fn a_scheduler_learned_from_the_watch_is_used_when_the_first_is_gone() {
    let harness = Harness::new().await;
    let second = MockServer::listen(harness.dir.path().join("second"));
    let schedulers = vec![second.endpoint.clone()];
    harness.apply_update(RouteUpdate { schedulers, ..RouteUpdate::default() }).await;
    harness.scheduler.crash();
    second.expect::<()>("WatchRoutes").await;
}

#[tokio::test]
async fn nothing_under_cluster_is_open_to_a_tenants_key_nor_is_changing_a_pool() {
    let harness = Harness::new().await;
    let document = harness.anonymous("GET /v1/openapi.json").send().await.unwrap();
    let document: Value = document.json().await.unwrap();
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.contains_key("/v1/cluster/keys"));
    for (path, methods) in paths.iter().filter(|(path, _)| path.starts_with("/v1/cluster")) {
        for method in methods.as_object().unwrap().keys() {
            let line = format!("{} {}", method.to_uppercase(), path.replace(['{', '}'], ""));
            assert_contains(&error_of(harness.request(&line)).await, "403 forbidden", "admin key");
        }
    }
    let error = harness.client.set_pool("base", &SetPool::target(1)).await.unwrap_err();
    assert_eq!(error.code(), Some(Code::Forbidden));
    harness.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn a_worker_is_found_by_name() {
    let harness = Harness::new().await;
    let get = async |name| {
        let list = async { harness.scheduler.expect::<()>("GetFleet").await.reply(fleet()) };
        join!(harness.admin.worker(name), list).0
    };
    assert_eq!(get("w3").await.unwrap().state, WorkerState::Lost);
    assert_eq!(get("w9").await.unwrap_err().code(), Some(Code::NotFound));
}

#[tokio::test]
async fn each_change_to_a_worker_is_its_own_call_and_carries_dry_run() {
    let harness = Harness::new().await;
    let answer = async |method| {
        let fate = Fate { outcome: Outcome::Stuck.into(), ..Fate::default() };
        let change = WorkerChange { worker: None, sandboxes: vec![fate] };
        let (_, request) = harness.scheduler.expect::<WorkerRequest>(method).await.reply(change);
        assert_eq!(request, WorkerRequest { worker: "w1".into(), dry_run: true });
    };
    let how = &ChangeWorker::default().dry_run(true);
    for change in [
        join!(harness.admin.cordon("w1", how), answer("Cordon")).0,
        join!(harness.admin.uncordon("w1", how), answer("Uncordon")).0,
        join!(harness.admin.drain("w1", how), answer("Drain")).0,
        join!(harness.admin.declare_lost("w1", how), answer("DeclareLost")).0,
    ] {
        assert_eq!(change.unwrap().sandboxes[0].outcome, FateOutcome::Stuck);
    }
}

#[tokio::test]
async fn a_member_needs_a_valid_name_and_address_and_can_be_removed() {
    let harness = Harness::new().await;
    for (name, endpoint, cause) in [("S 1", "a:1", "node name"), ("s1", "unix:///a", "HOST:PORT")] {
        let error = harness.admin.add_member(name, endpoint).await.unwrap_err();
        assert_contains(&error.to_string(), "", cause);
    }
    let (added, (_, request)) = join!(harness.admin.add_member("s1", "s1.test:7870"), async {
        harness.scheduler.expect::<AddMemberRequest>("AddMember").await.reply(members())
    });
    assert_eq!((&*added.unwrap().name, &*request.endpoint), ("s1", "s1.test:7870"));
    let (removed, (_, request)) = join!(harness.admin.remove_member("s1"), async {
        harness.scheduler.expect::<MemberRequest>("RemoveMember").await.reply(members())
    });
    assert!(removed.is_ok() && request.name == "s1");
}

#[tokio::test]
async fn an_admin_sets_a_pool_and_anyone_sees_it() {
    let harness = Harness::new().await;
    let pool =
        Pool { target: 4, max_target: Some(9), wanted: Some(6), ready: 1, ..Pool::default() };
    let asked = SetPool::target(4).max_target(9).memory_mib(1024);
    let (_, (_, request)) = join!(harness.admin.set_pool("base", &asked), async {
        harness.scheduler.expect::<PoolRequest>("SetPool").await.reply(pool.clone())
    });
    assert_eq!((request.target, request.size.unwrap().memory_mib), (4, Some(1024)));
    assert_eq!(request.max_target, Some(9));
    let (pools, _) = join!(harness.client.pools(), async {
        harness.scheduler.expect::<()>("ListPools").await.reply(Pools { items: vec![pool] })
    });
    let pool = pools.unwrap().remove(0);
    assert_eq!((pool.max_target, pool.wanted, pool.ready), (Some(9), Some(6), 1));
}

#[tokio::test]
async fn a_quota_is_replaced_whole_and_returned_with_its_usage() {
    let harness = Harness::new().await;
    let quota = SetQuota::default().sandboxes(1).vcpus(2).memory_mib(3).requests_per_second(5);
    let (tenant, _) = join!(harness.admin.set_tenant("x", &quota), async {
        let set = harness.scheduler.expect::<Tenant>("SetTenant").await;
        let tenant = Some(set.request.clone());
        set.reply(TenantStatus { tenant, snapshots: 7, ..TenantStatus::default() })
    });
    let tenant = tenant.unwrap();
    assert_eq!((&*tenant.name, tenant.quota.into(), tenant.usage.snapshots), ("x", quota, 7));
}

#[tokio::test]
async fn a_quota_that_leaves_out_volume_bytes_keeps_that_limit() {
    let harness = Harness::new().await;
    let quota = Quota { sandboxes: Some(1), volume_bytes: Some(9), ..Quota::default() };
    let tenant = Some(Tenant { name: "acme".into(), quota: Some(quota), ..Tenant::default() });
    let status = TenantStatus { tenant, ..TenantStatus::default() };
    for (name, volume_bytes) in [("acme", Some(9)), ("new", None)] {
        let put = harness.anonymous(&format!("PUT /v1/cluster/tenants/{name}"));
        let put = put.bearer_auth(ADMIN_KEY).body(r#"{"vcpus": 2}"#);
        let (answer, (_, sent)) = join!(put.send(), async {
            let items = vec![status.clone()];
            harness.scheduler.expect::<()>("ListTenants").await.reply(Tenants { items });
            harness.scheduler.expect::<Tenant>("SetTenant").await.reply(status.clone())
        });
        assert_eq!(answer.unwrap().status(), 200);
        assert_eq!(sent.quota, Some(Quota { vcpus: Some(2), volume_bytes, ..Quota::default() }));
    }
}

#[tokio::test]
async fn a_tenants_checkpoints_are_a_time_or_never_or_the_clusters() {
    let harness = Harness::new().await;
    let plain = SetQuota::default();
    for (asked, on_wire) in
        [(plain, None), (plain.checkpoint_s(None), Some(0)), (plain.checkpoint_s(60), Some(60))]
    {
        let (tenant, (_, sent)) = join!(harness.admin.set_tenant("acme", &asked), async {
            let set = harness.scheduler.expect::<Tenant>("SetTenant").await;
            let tenant = Some(set.request.clone());
            set.reply(TenantStatus { tenant, ..TenantStatus::default() })
        });
        assert_eq!((sent.checkpoint_s, SetQuota::from(tenant.unwrap())), (on_wire, asked));
    }
    let zero = harness.admin.set_tenant("acme", &plain.checkpoint_s(0)).await.unwrap_err();
    assert_contains(&zero.to_string(), "`checkpoint_s` is 0", "must be 1");
}

#[tokio::test]
async fn revoking_a_node_is_audited_and_only_for_workers_and_gateways() {
    let harness = Harness::new().await;
    let (revoked, _) = join!(harness.admin.revoke_node("gateway", "g2"), async {
        let revoke = harness.scheduler.expect::<Revocation>("RevokeNode").await;
        let recorded = Revocation { until_unix_ms: 7000, ..revoke.request.clone() };
        revoke.reply(recorded)
    });
    let revoked = revoked.unwrap();
    assert_eq!(
        (&*revoked.role, &*revoked.name, revoked.revoked_at.unix_ms()),
        ("gateway", "g2", 7000)
    );
    let audited = std::fs::read_to_string(harness.audit_log()).unwrap();
    assert!(audited.contains(r#""action":"revoke_node","target":"gateway/g2""#), "{audited}");
    let wrong = harness.admin.revoke_node("scheduler", "s1").await.unwrap_err();
    assert_contains(&wrong.to_string(), "`role`", "worker or gateway");
}
