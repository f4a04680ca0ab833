//! Keys, quotas, and what one tenant hears of its own sandboxes.

use coppice_proto::{SandboxId, cluster::ApiKey as KeyRecord};

use super::*;
use crate::raft::now_ms;

pub fn key_for(tenant: &str) -> KeyRecord {
    let digest = ApiKey::random().digest().to_vec().into();
    KeyRecord { digest, tenant: tenant.into(), description: "ci".into(), ..KeyRecord::default() }
}

impl TestCluster {
    pub async fn set_quota(&self, quota: Quota) -> TenantStatus {
        admin!(
            self,
            set_tenant,
            Tenant { name: TENANT.into(), quota: Some(quota), checkpoint_s: None }
        )
        .await
        .unwrap()
    }
}

#[tokio::test]
async fn gateways_hear_of_new_and_revoked_keys_and_of_quotas() {
    let cluster = TestCluster::new().await;
    let mut watch = call!(cluster, watch_routes, WatchRoutesRequest::default()).await.unwrap();
    let mut next = async || watch.message().await.unwrap().unwrap();
    let first = next().await;
    assert_eq!((first.port_key.len(), &*first.tenants[0].name), (32, TENANT));

    let new = KeyRecord { expires_unix_ms: Some(now_ms() + 60_000), ..key_for("rival") };
    let added = admin!(cluster, add_key, new.clone(), "once").await.unwrap();
    assert_eq!(admin!(cluster, add_key, new.clone(), "once").await.unwrap(), added);
    assert_eq!(
        admin!(cluster, add_key, key_for("rival"), "once").await.unwrap_err().code,
        Code::Conflict
    );
    let update = next().await;
    assert_eq!((update.keys, &*update.tenants[0].name), (vec![added.clone()], "rival"));
    let lookup = ListKeysRequest { digest: Some(new.digest.clone()), ..Default::default() };
    assert_eq!(
        admin!(cluster, list_keys, lookup.clone()).await.unwrap().items,
        std::slice::from_ref(&added)
    );

    let revoke = |id: &str| admin!(cluster, revoke_key, KeyRequest { id: id.into() });
    assert_eq!(revoke(&added.id[..6]).await.unwrap_err().code, Code::NotFound);
    revoke(&added.id).await.unwrap();
    assert_eq!(next().await.revoked, [new.digest]);
    assert_eq!(admin!(cluster, list_keys, lookup).await.unwrap().items, []);
    assert_eq!(
        revoke(&first.keys[0].id).await.unwrap_err().code,
        Code::Conflict,
        "the last admin's"
    );

    let status =
        cluster.set_quota(Quota { requests_per_second: Some(5), ..Quota::default() }).await;
    assert_eq!(next().await.tenants, [status.tenant.unwrap()]);
    for bad in [key_for("No Such"), KeyRecord { expires_unix_ms: Some(1), ..key_for(TENANT) }] {
        assert_eq!(admin!(cluster, add_key, bad).await.unwrap_err().code, Code::InvalidRequest);
    }
}

#[tokio::test]
async fn quotas_hold_in_a_burst_and_come_back() {
    let cluster = TestCluster::new().await;
    let quota =
        Quota { sandboxes: Some(3), vcpus: Some(2), snapshots: Some(1), ..Quota::default() };
    cluster.set_quota(quota).await;
    cluster.create("a").await;
    *cluster.worker.fault.lock() = Some(Code::StartFailed.because("no VMM"));
    assert_eq!(
        call!(cluster, create_sandbox, named("b")).await.unwrap_err().code,
        Code::StartFailed
    );
    let burst = [(); 6].map(|()| call!(cluster, create_sandbox, CreateRequest::default()));
    let refusals = futures::future::join_all(burst).await.into_iter().filter_map(Result::err);
    assert_eq!(Vec::from_iter(refusals.map(|it| it.code)), [Code::QuotaExceeded; 5]);

    let branch = BranchRequest { sandbox: "a".into(), count: 1, ..BranchRequest::default() };
    assert_eq!(call!(cluster, branch, branch).await.unwrap_err().code, Code::QuotaExceeded);
    cluster.suspend("a").await.unwrap();
    cluster.create("c").await;
    assert!(cluster.resume("a").await.unwrap_err().message.contains("from 2 to 3 vcpus"));
    let snapshot = cluster.snapshot("c").await.unwrap().id;
    assert_eq!(cluster.snapshot("c").await.unwrap_err().code, Code::QuotaExceeded);
    call!(cluster, delete_snapshot, SnapshotRequest { snapshot }).await.unwrap();
    let used = admin!(cluster, list_tenants, Empty {}).await.unwrap().items.remove(0);
    assert_eq!((used.sandboxes, used.vcpus, used.memory_mib, used.snapshots), (3, 2, 1024, 0));
}

#[tokio::test]
async fn a_create_is_joined_by_its_id_but_never_from_another_tenant() {
    let cluster = TestCluster::new().await;
    let create = CreateRequest { id: SandboxId::random().into(), ..named("a") };
    let repeats = [(); 4].map(|()| call!(cluster, create_sandbox, create.clone()));
    for route in futures::future::join_all(repeats).await {
        let sandbox = view(route);
        assert_eq!((&sandbox.id, sandbox.state()), (&create.id, State::Running));
    }
    assert_eq!(view(call!(cluster, locate, of(&create.id)).await).tenant, TENANT);
    assert_eq!(call!(cluster, locate, of("a")).await.unwrap_err().code, Code::NotFound);

    admin!(cluster, add_key, key_for("rival")).await.unwrap();
    let rival = Call { tenant: "rival".into(), ..Call::default() };
    let refusal = cluster.client().create_sandbox(rival.request(create)).await.unwrap_err();
    assert_eq!(Error::from(refusal).code, Code::NotFound);
}

#[tokio::test]
async fn events_are_a_tenants_own_and_resume_after_a_restart() {
    let mut cluster = TestCluster::new().await;
    admin!(cluster, add_key, key_for("rival")).await.unwrap();
    let mut all = cluster.watch(None).await.unwrap();
    let labels = BTreeMap::from([("app".to_owned(), "web".to_owned())]);
    let filter = WatchEventsRequest { after: None, labels: labels.clone() };
    let mut filtered = call!(cluster, watch_events, filter).await.unwrap();

    let rival = Call { tenant: "rival".into(), ..Call::default() };
    cluster.client().create_sandbox(rival.request(named("theirs"))).await.unwrap();
    cluster.create("a").await;
    call!(cluster, create_sandbox, CreateRequest { env: labels.clone(), labels, ..named("b") })
        .await
        .unwrap();
    let (started, running) = (next_change(&mut all).await, next_change(&mut all).await);
    assert_eq!((started.1.name(), started.1.state()), ("a", State::Starting));
    let labelled = next_change(&mut filtered).await.1;
    assert_eq!((labelled.name(), labelled.env.len()), ("b", 0));

    drop((all, filtered));
    cluster.restart().await;
    assert_eq!(next_change(&mut cluster.watch(Some(&started.0)).await.unwrap()).await, running);

    cluster.scheduler.leader().await.replica.dump().await;
    cluster.restart().await;
    for (after, code) in [
        (&*started.0, Code::HistoryChanged),
        ("999999", Code::HistoryChanged),
        ("x", Code::InvalidRequest),
    ] {
        assert_eq!(cluster.watch(Some(after)).await.unwrap_err().code, code);
    }
}

#[tokio::test]
async fn the_answers_kept_for_a_tenants_keys_are_bounded() {
    let cluster = TestCluster::with(|config| config.receipt_bytes = 10_000).await;
    let large = CreateRequest { env: [("A".into(), "x".repeat(10_000))].into(), ..named("a") };
    let first = call!(cluster, create_sandbox, large.clone(), "one").await.unwrap();
    let refusal = call!(cluster, create_sandbox, named("b"), "two").await.unwrap_err();
    assert_eq!(refusal.code, Code::LimitExceeded);
    assert_eq!(call!(cluster, create_sandbox, large, "one").await.unwrap(), first);
    cluster.create("b").await;
}

#[tokio::test]
async fn checkpoint_s_is_the_sandboxs_choice_or_else_its_tenants_or_else_the_clusters() {
    let cluster = TestCluster::new().await;
    let interval = |sandbox: Sandbox| sandbox.lifetime.unwrap().checkpoint_s;
    assert_eq!(interval(cluster.create("a").await), Some(300));
    for (name, checkpoint_s, expected) in [("b", 60, Some(60)), ("c", 0, None), ("d", 9, Some(9))] {
        let tenant = Tenant { name: TENANT.into(), quota: None, checkpoint_s: Some(checkpoint_s) };
        admin!(cluster, set_tenant, tenant).await.unwrap();
        assert_eq!(interval(cluster.create(name).await), expected);
    }
    let never =
        LifetimeChange { checkpoint_s: Some(Seconds { value: None }), ..Default::default() };
    assert_eq!(interval(cluster.create_with("e", never).await), None);
}

#[tokio::test]
async fn a_sandbox_lists_the_live_keys_that_obtained_its_tokens_until_they_are_revoked() {
    let cluster = TestCluster::new().await;
    let mut keys = Vec::new();
    for _ in 0..10 {
        keys.push(admin!(cluster, add_key, key_for(TENANT)).await.unwrap().id);
    }
    let create = CreateRequest { token_key: keys[0].clone(), ..named("a") };
    assert_eq!(view(call!(cluster, create_sandbox, create).await).token_keys, keys[..1]);
    let note = |key: &String| {
        let (sandbox, token_key) = ("a".into(), key.clone());
        call!(cluster, update_sandbox, UpdateRequest { sandbox, token_key, ..Default::default() })
    };
    for key in &keys {
        note(key).await.unwrap();
    }
    assert_eq!(cluster.get("a").await.token_keys, keys[2..]);
    admin!(cluster, revoke_key, KeyRequest { id: keys[2].clone() }).await.unwrap();
    assert_eq!(view(note(&keys[9]).await).token_keys, keys[3..]);

    let branch = BranchRequest { sandbox: "a".into(), count: 1, ..Default::default() };
    let copy = call!(cluster, branch, branch).await.unwrap().items.pop().unwrap();
    assert_eq!(copy.sandbox.unwrap().token_keys, [""; 0]);
    cluster.suspend("a").await.unwrap();
    let revoked = view(call!(cluster, revoke_tokens, of("a")).await);
    assert_eq!((revoked.token_generation, revoked.token_keys), (1, vec![]));
}
