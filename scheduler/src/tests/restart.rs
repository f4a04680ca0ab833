use std::fs;

use super::*;
use crate::{
    StartError,
    ledger::{Index, Ledger, key_id},
    raft::Member,
    stored::{FORMAT, OLDEST_FORMAT, artifact, worker::AdminState},
};

#[tokio::test]
async fn a_branch_that_a_restart_interrupts_is_finished_and_joined() {
    let mut cluster = TestCluster::new().await;
    cluster.create("a").await;
    let request = BranchRequest { sandbox: "a".into(), count: 2, ..BranchRequest::default() };
    cluster.worker.hold();
    let first = tokio::spawn(call!(cluster, branch, request.clone(), "key"));
    cluster.worker.holding().await;
    cluster.restart().await;
    assert!(first.await.unwrap().unwrap_err().code.retryable());

    let repeat = tokio::spawn(call!(cluster, branch, request, "key"));
    cluster.worker.release();
    assert_eq!(repeat.await.unwrap().unwrap().items.len(), 2);
    let states: Vec<_> = cluster.list().await.iter().map(Sandbox::state).collect();
    assert_eq!(states, [State::Running; 3]);
}

#[tokio::test]
async fn a_build_that_a_restart_interrupts_leaves_nothing() {
    let mut cluster = TestCluster::new().await;
    cluster.worker.hold();
    let create = tokio::spawn(call!(cluster, create_sandbox, named("a")));
    cluster.worker.holding().await;
    cluster.restart().await;
    assert!(create.await.unwrap().is_err());
    let round = call!(cluster, collect, Empty {}).await.unwrap();
    assert_eq!((round.deleted_objects, round.live_objects, cluster.list().await), (1, 0, vec![]));
}

#[tokio::test]
async fn a_start_refuses_a_wrong_key_and_another_clusters_bucket() {
    let dir = tempfile::tempdir().unwrap();
    let config = config(dir.path());
    Scheduler::start(config.clone()).await.unwrap().shutdown().await;

    let wrong_key = Config { cluster_key: ClusterKey::generate(), ..config.clone() };
    assert!(matches!(Scheduler::start(wrong_key).await, Err(StartError::WrongClusterKey { .. })));
    let newcomer = Config { data_dir: dir.path().join("new"), ..config.clone() };
    let refusal = Scheduler::start(newcomer).await.err().unwrap().to_string();
    assert!(refusal.contains("belongs to cluster"), "{refusal}");
    Scheduler::start(config).await.unwrap().shutdown().await;
}

#[tokio::test]
async fn a_store_that_is_down_stops_only_the_first_start() {
    let dir = tempfile::tempdir().unwrap();
    let sound = config(dir.path());
    let mut down = StoreConfig::new(format!("file://{}/down", dir.path().display()));
    down.timeouts.give_up = Duration::from_millis(50);
    let down = Config { store: Store::open(down).unwrap(), ..sound.clone() };
    fs::remove_dir(dir.path().join("down")).unwrap();
    fs::write(dir.path().join("down"), "a file in the folder's place").unwrap();

    assert!(matches!(Scheduler::start(down.clone()).await, Err(StartError::Store(_))));
    Scheduler::start(sound).await.unwrap().shutdown().await;
    let scheduler = Scheduler::start(down).await.unwrap();
    assert_eq!(
        scheduler.leader().await.collector.collect().await.unwrap_err().code,
        Code::StoreUnavailable
    );
    scheduler.shutdown().await;
}

pub fn sample(format: u32) -> std::path::PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("samples/format-{format}"))
}

pub fn snapshots_in_sample(format: u32) -> u64 {
    if format < 4 { 4 } else { 8 }
}

pub fn copy_dir(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() { copy_dir(&from, &to) } else { _ = fs::copy(from, to).unwrap() }
    }
}

/// If this fails, fix the code. A sample must never be regenerated.
#[tokio::test]
async fn the_data_of_every_release_opens() {
    for format in OLDEST_FORMAT..=FORMAT {
        let dir = tempfile::tempdir().unwrap();
        copy_dir(&sample(format), dir.path());
        let (member, replica) = Member::alone(dir.path()).await;
        replica.read_local(|ledger| {
            let sandboxes = ledger.sandboxes.find(Index::Tenant(TENANT));
            let found = sandboxes.map(|it| (it.state(), it.generation, it.settings.name));
            let expected = [
                (State::Suspended, 1, Some("dumped".into())),
                (State::Paused, 2, Some("logged".into())),
                (State::Running, 1, None),
            ];
            assert_eq!(Vec::from_iter(found.take(3)), expected);
            assert_eq!(ledger.snapshots.len() as u64, snapshots_in_sample(format));
            assert!(ledger.key(&key_id(&ApiKey::new("secret").digest())).unwrap().admin);
            assert!(ledger.templates.contains(BASE_TEMPLATE));
            let key = ledger.tenants.get(TENANT).unwrap().data_key;
            config(dir.path()).cluster_key.unwrap(&key).unwrap();
            let (key, secret) = (config(dir.path()).cluster_key, ledger.secret(TENANT, "KEY"));
            let value = key.open("secret\0acme\0KEY", &secret.unwrap().value).unwrap();
            assert_eq!(value, b"value");
            key.open("egress root", &ledger.header.egress_root.as_ref().unwrap().key).unwrap();
            assert_eq!(ledger.users_of_secret(TENANT, "KEY").len(), 2);
            check_fleet(ledger);
            let version = ledger.version(TENANT, "app").unwrap();
            assert!(version.log.is_some() && ledger.templates.contains(&version.version_name()));
            for (kind, name) in [(artifact::Kind::File, "context"), (artifact::Kind::Step, "b")] {
                assert!(ledger.artifact(TENANT, kind, name).is_some());
            }
            if format >= 4 {
                assert_eq!(ledger.sandbox(TENANT, "logged").unwrap().token_generation(), 1);
                assert_eq!(ledger.revocations().items.len(), 2);
                let stepped = ledger.sandbox(TENANT, "stepped").unwrap();
                assert!(stepped.history.is_some() && stepped.base_disk.is_some());
                assert_eq!(Vec::from_iter(ledger.steps.all().map(|it| it.info.undone)), [true]);
            }
        });
        member.shutdown().await;
    }
}

#[tokio::test]
async fn the_sandboxes_of_format_3_are_checkpointed_once_it_is_upgraded() {
    let dir = tempfile::tempdir().unwrap();
    copy_dir(&sample(3), &dir.path().join("scheduler"));
    copy_dir(&sample(3).join("store"), &dir.path().join("store"));
    let scheduler = Scheduler::start(config(dir.path())).await.unwrap();
    scheduler.leader().await.replica.read_local(|ledger| {
        let interval = |name| ledger.sandbox(TENANT, name).unwrap().settings.lifetime.checkpoint_s;
        assert_eq!(["dumped", "logged", "roaming"].map(interval), [300, 300, 3600].map(Some));
    });
    scheduler.shutdown().await;
}

fn check_fleet(ledger: &Ledger) {
    let roaming = ledger.sandbox(TENANT, "roaming").unwrap();
    assert_eq!((roaming.worker(), roaming.generation, roaming.epoch), (Some("stand-in"), 2, 3));
    assert!(roaming.placement().unwrap().is_leased());
    assert_eq!(roaming.settings.public_ports, [80]);
    assert_eq!(ledger.hosts["lost"].worker.admin_state(), AdminState::Lost);
    assert_eq!(ledger.hosts["drained"].worker.admin_state(), AdminState::Draining);
    assert_eq!(Vec::from_iter(ledger.pools.all().map(|it| it.target)), [2]);
    assert_eq!(ledger.tenants.get(TENANT).unwrap().quota.unwrap().sandboxes, Some(9));
    assert_eq!((ledger.keys.len(), ledger.header.longest_lease_ms), (1, Some(1000)));
}

/// Takes a sandbox through a drain and a failover, and writes every other kind of fleet entry.
async fn exercise_fleet_commands(cluster: &TestCluster) {
    admin!(cluster, cordon, worker("stand-in")).await.unwrap();
    cluster.add_worker("drained", |_| {}).await.start_heartbeats();
    let lifetime = Some(liveness::failover());
    let create = CreateRequest { lifetime, public_ports: vec![80], ..named("roaming") };
    call!(cluster, create_sandbox, create).await.unwrap();
    let lost = cluster.add_worker("lost", |_| {}).await;
    lost.start_heartbeats();
    admin!(cluster, drain, worker("drained")).await.unwrap();
    lost.disconnect();
    admin!(cluster, uncordon, worker("stand-in")).await.unwrap();
    until("loss", async || admin!(cluster, declare_lost, worker("lost")).await.ok()).await;
    cluster.reaches("roaming", State::Running).await;
    let id = admin!(cluster, add_key, tenants::key_for(TENANT)).await.unwrap().id;
    admin!(cluster, revoke_key, KeyRequest { id }).await.unwrap();
}

#[tokio::test]
#[ignore = "run it by hand when FORMAT is raised"]
async fn write_the_sample_of_this_format() {
    assert!(!sample(FORMAT).exists(), "a sample is never written again");
    let cluster = TestCluster::with_short_leases().await;
    cluster.set_quota(Quota { sandboxes: Some(9), ..Quota::default() }).await;
    let pool =
        |target| PoolRequest { template: BASE_TEMPLATE.into(), target, ..PoolRequest::default() };
    admin!(cluster, set_pool, pool(1)).await.unwrap();
    call!(cluster, create_sandbox, named("dumped"), "key").await.unwrap();
    cluster.suspend("dumped").await.unwrap();
    call!(cluster, set_secret, access::secret("KEY", "value")).await.unwrap();
    cluster.scheduler.leader().await.replica.dump().await;

    cluster.create("logged").await;
    let policy = SetNetworkRequest { sandbox: "logged".into(), network: access::using("KEY") };
    call!(cluster, set_network, policy).await.unwrap();
    let (sandbox, snapshot) = ("logged".to_owned(), cluster.snapshot("logged").await.unwrap().id);
    call!(cluster, rollback, RollbackRequest { sandbox: sandbox.clone(), snapshot }).await.unwrap();
    call!(cluster, branch, BranchRequest { sandbox, count: 1, ..Default::default() })
        .await
        .unwrap();
    call!(cluster, pause, of("logged")).await.unwrap();
    admin!(cluster, set_pool, pool(2)).await.unwrap();
    cluster.put_file("context", true).await.unwrap();
    cluster.build(templates::steps("app", "a b")).await;
    exercise_fleet_commands(&cluster).await;
    call!(cluster, revoke_tokens, of("logged")).await.unwrap();
    let gateway = Revocation { role: "gateway".into(), name: "old".into(), until_unix_ms: 0 };
    admin!(cluster, revoke_node, gateway).await.unwrap();
    let timeline = LifetimeChange { timeline: seconds(5), ..LifetimeChange::default() };
    cluster.command(&cluster.create_with("stepped", timeline).await, 1).await;
    let snapshot = cluster.undo("stepped", 1).await.unwrap().last_undo.unwrap().snapshot;
    call!(cluster, keep_snapshot, KeepSnapshotRequest { snapshot, ..Default::default() })
        .await
        .unwrap();
    call!(cluster, collect, Empty {}).await.unwrap();
    admin!(cluster, take_backup, Empty {}).await.unwrap();
    admin!(cluster, release_collection, Empty {}).await.unwrap();
    cluster.scheduler.shutdown().await;
    copy_dir(&cluster.config.data_dir, &sample(FORMAT));
    fs::remove_file(sample(FORMAT).join("reserve")).unwrap();
    copy_dir(&cluster.dir.path().join("store"), &sample(FORMAT).join("store"));
}
