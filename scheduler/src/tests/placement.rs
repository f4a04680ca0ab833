//! Where sandboxes go, and warm pools.

use futures::future::join_all;

use super::{fake_worker::CAPACITY, *};

fn on(worker: &str, name: &str) -> CreateRequest {
    CreateRequest { worker_labels: [("name".into(), worker.into())].into(), ..named(name) }
}

impl TestCluster {
    async fn set_pool(&self, target: u32) {
        let request =
            PoolRequest { template: BASE_TEMPLATE.into(), target, ..PoolRequest::default() };
        admin!(self, set_pool, request).await.unwrap();
    }

    async fn pool_is_ready(&self, ready: u32) {
        let pool = async || admin!(self, list_pools, Empty {}).await.unwrap().items.pop();
        until("ready pool", async || pool().await.filter(|it| it.ready == ready)).await;
    }
}

async fn pool_counts_become(workers: &[&FakeWorker], counts: &[u32]) {
    let count =
        |worker: &&FakeWorker| worker.pool_specs.lock().iter().map(|it| it.count).sum::<u32>();
    until("the pools' counts", async || {
        workers.iter().map(count).eq(counts.iter().copied()).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_burst_spreads_out_and_wastes_no_entries() {
    let cluster = TestCluster::new().await;
    for n in 1..12 {
        cluster.add_worker(&format!("w{n}"), |_| {}).await;
    }
    cluster.create("first").await;
    let before = cluster.entries();
    let burst = (0..47).map(|_| call!(cluster, create_sandbox, CreateRequest::default()));
    assert!(join_all(burst).await.iter().all(Result::is_ok));
    assert_eq!(cluster.entries() - before, 2 * 47);
    let loads = Vec::from_iter(cluster.fleet().await.workers.iter().map(|it| it.sandboxes));
    assert!(loads.iter().all(|load| (2..=6).contains(load)), "{loads:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn calls_that_race_count_each_other_exactly_once() {
    let cluster = TestCluster::new().await;
    let other = cluster.add_worker("other", |_| {}).await;
    call!(cluster, delete_sandbox, of(&cluster.create("warms").await.id)).await.unwrap();
    for _ in 0..25 {
        // Each start stays under way, so that none is cheaper to join than another.
        cluster.worker.hold();
        other.hold();
        let create = || tokio::spawn(call!(cluster, create_sandbox, CreateRequest::default()));
        let burst = [(); 6].map(|()| create());
        until("every start", async || (cluster.list().await.len() == burst.len()).then_some(()))
            .await;
        assert_eq!(
            Vec::from_iter(cluster.fleet().await.workers.iter().map(|it| it.sandboxes)),
            [3, 3]
        );
        cluster.worker.release();
        other.release();
        for created in join_all(burst).await {
            call!(cluster, delete_sandbox, of(&view(created.unwrap()).id)).await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_full_fleet_names_what_it_lacks_and_writes_nothing() {
    let cluster = TestCluster::new().await;
    let memory_mib = u64::from(Size::DEFAULT.memory_mib);
    cluster.add_worker("cpu", |info| info.vcpus = 1).await;
    // Enough for two disks, but not for the changed memory of both.
    cluster.add_worker("disk", |info| info.disk_mib = 2 * 4096 + memory_mib).await;
    for (worker, lack) in [("cpu", "short of vCPUs"), ("disk", "short of disk")] {
        call!(cluster, create_sandbox, on(worker, worker)).await.unwrap();
        let before = cluster.entries();
        let refusal = call!(cluster, create_sandbox, on(worker, "more")).await.unwrap_err();
        assert!(refusal.code == Code::NoCapacity && refusal.message.contains(lack), "{refusal}");
        assert_eq!(cluster.entries(), before);
    }

    let heartbeat = Heartbeat { free_memory_mib: 64, ..cluster.worker.heartbeat() };
    cluster.worker.fleet().renew(heartbeat).await.unwrap();
    let refusal = call!(cluster, create_sandbox, on("stand-in", "more")).await.unwrap_err();
    assert_eq!(refusal.code, Code::NoCapacity);
}

#[tokio::test]
async fn labels_bind_a_sandbox_and_its_copies_but_public_ports_stay_behind() {
    let cluster = TestCluster::new().await;
    cluster.add_worker("gpu", |_| {}).await;
    let request = CreateRequest { public_ports: vec![443, 80, 443], ..on("gpu", "a") };
    assert_eq!(view(call!(cluster, create_sandbox, request).await).public_ports, [80, 443]);
    let branch = BranchRequest { sandbox: "a".into(), count: 6, ..BranchRequest::default() };
    for copy in
        call!(cluster, branch, branch).await.unwrap().items.into_iter().flat_map(|it| it.sandbox)
    {
        assert_eq!((copy.worker(), &copy.public_ports[..]), ("gpu", &[][..]));
    }
    let refusal = call!(cluster, create_sandbox, on("tpu", "b")).await.unwrap_err();
    assert_eq!(refusal.code, Code::NoCompatibleWorker);

    let patch = |value| {
        let public_ports = Some(update_request::Ports { value });
        call!(
            cluster,
            update_sandbox,
            UpdateRequest { sandbox: "a".into(), public_ports, ..Default::default() }
        )
    };
    assert!(patch(vec![65_536]).await.unwrap_err().message.contains("public_ports"));
    assert!(patch(Vec::from_iter(1..=65)).await.unwrap_err().message.contains("at most 64"));
    assert_eq!(view(patch(vec![8080]).await).public_ports, [8080]);
}

#[tokio::test]
async fn a_restore_prefers_the_worker_with_the_chunks_unless_it_is_cordoned() {
    let cluster = TestCluster::new().await;
    cluster.create("a").await;
    cluster.create("ballast").await;
    cluster.add_worker("empty", |_| {}).await;
    cluster.suspend("a").await.unwrap();
    assert_eq!(view(cluster.resume("a").await).worker(), "stand-in");

    let source = Some(create_request::Source::Snapshot(cluster.snapshot("a").await.unwrap().id));
    cluster.suspend("a").await.unwrap();
    let child = call!(cluster, create_sandbox, CreateRequest { source, ..named("b") });
    assert_eq!(view(child.await).worker(), "stand-in");

    admin!(cluster, cordon, worker("stand-in")).await.unwrap();
    assert_eq!(view(cluster.resume("a").await).worker(), "empty");
    admin!(cluster, cordon, worker("empty")).await.unwrap();
    assert!(
        call!(cluster, create_sandbox, named("c")).await.unwrap_err().message.contains("cordoned")
    );
    admin!(cluster, uncordon, worker("stand-in")).await.unwrap();
    assert_eq!(cluster.create("c").await.worker(), "stand-in");
}

#[tokio::test]
async fn a_rollback_to_another_worker_stops_the_old_vm_first() {
    let cluster = TestCluster::new().await;
    let large = Some(SizeChoice { memory_mib: Some(1024), ..SizeChoice::default() });
    call!(cluster, create_sandbox, CreateRequest { size: large, ..named("large") }).await.unwrap();
    let snapshot = cluster.snapshot("large").await.unwrap().id;
    for n in 2..CAPACITY {
        cluster.create(&format!("s{n}")).await;
    }
    cluster.add_worker("other", |_| {}).await;
    cluster.worker.hold();
    let rollback =
        tokio::spawn(call!(cluster, rollback, RollbackRequest { sandbox: "s2".into(), snapshot }));
    cluster.worker.holding().await;
    assert_eq!(cluster.get("s2").await.worker(), "stand-in");
    cluster.worker.release();
    let rolled_back = view(rollback.await.unwrap());
    assert_eq!((rolled_back.worker(), rolled_back.state()), ("other", State::Running));
}

#[tokio::test]
async fn a_pool_keeps_its_target_as_workers_come_and_go() {
    let mut cluster =
        TestCluster::with(|config| config.unreachable_after = Duration::from_secs(1)).await;
    cluster.set_pool(4).await;
    pool_counts_become(&[&cluster.worker], &[4]).await;
    let other = cluster.add_worker("other", |_| {}).await;
    pool_counts_become(&[&cluster.worker, &other], &[2, 2]).await;
    admin!(cluster, cordon, worker("stand-in")).await.unwrap();
    pool_counts_become(&[&cluster.worker, &other], &[0, 4]).await;
    admin!(cluster, uncordon, worker("stand-in")).await.unwrap();
    other.disconnect();
    pool_counts_become(&[&cluster.worker], &[4]).await;

    cluster.restart().await;
    pool_counts_become(&[&cluster.worker], &[4]).await;
    cluster.set_pool(0).await;
    pool_counts_become(&[&cluster.worker], &[0]).await;
    assert_eq!(cluster.fleet().await.pools, []);
}

#[tokio::test]
async fn a_create_goes_to_a_ready_vm_and_a_pool_yields_to_sandboxes() {
    let cluster = TestCluster::new().await;
    cluster.create("ballast").await;
    let empty = cluster.add_worker("empty", |_| {}).await;
    cluster.set_pool(100).await;
    pool_counts_become(&[&cluster.worker, &empty], &[7, 8]).await;
    cluster.worker.fleet().renew(cluster.worker.heartbeat()).await.unwrap();
    cluster.pool_is_ready(7).await;

    let pooled = cluster.create("pooled").await;
    let (assignment, spec) = (
        cluster.worker.assignments.lock()[&pooled.id].clone(),
        cluster.worker.pool_specs.lock()[0].clone(),
    );
    assert_eq!((assignment.size, assignment.head), (spec.size, spec.head));
    cluster.pool_is_ready(6).await;
    pool_counts_become(&[&cluster.worker], &[6]).await;

    let heartbeat = Heartbeat { free_memory_mib: 0, ..cluster.worker.heartbeat() };
    cluster.worker.fleet().renew(heartbeat).await.unwrap();
    until("less", async || {
        cluster.worker.pool_specs.lock().iter().all(|it| it.count < 6).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_pool_grows_with_demand_and_writes_nothing_to_the_log_for_it() {
    let cluster = TestCluster::new().await;
    let bounds = |target, max_target| PoolRequest {
        template: BASE_TEMPLATE.into(),
        target,
        max_target: Some(max_target),
        ..PoolRequest::default()
    };
    for (target, max_target) in [(0, 3), (4, 3), (1, 10_001)] {
        let refusal = admin!(cluster, set_pool, bounds(target, max_target)).await.unwrap_err();
        assert!(refusal.code == Code::InvalidRequest && refusal.message.contains("max_target"));
    }
    assert_eq!(admin!(cluster, set_pool, bounds(1, 3)).await.unwrap().wanted, Some(1));
    pool_counts_become(&[&cluster.worker], &[1]).await;

    let before = cluster.entries();
    let burst = (0..4).map(|_| call!(cluster, create_sandbox, CreateRequest::default()));
    assert!(join_all(burst).await.iter().all(Result::is_ok));
    pool_counts_become(&[&cluster.worker], &[3]).await;
    assert!(cluster.entries() - before <= 2 * 4, "a create takes two entries");
    let pool = cluster.fleet().await.pools.remove(0);
    assert_eq!((pool.target, pool.wanted, pool.max_target), (1, Some(3), Some(3)));

    cluster.set_pool(2).await;
    pool_counts_become(&[&cluster.worker], &[2]).await;
}

#[tokio::test]
async fn large_updates_come_in_pages() {
    let cluster = TestCluster::new().await;
    let roomy = cluster.add_worker("roomy", |info| info.memory_mib = 1 << 20).await;
    let mut network = Network::default();
    for n in 0..16 {
        let name = format!("KEY{n}");
        call!(cluster, set_secret, access::secret(&name, &"x".repeat(8000))).await.unwrap();
        let mut using = access::using(&name).unwrap();
        using.credentials[0].header = format!("X-{name}");
        network.allow = using.allow;
        network.credentials.extend(using.credentials);
    }
    for n in 0..12 {
        let create =
            CreateRequest { network: Some(network.clone()), ..on("roomy", &format!("s{n}")) };
        call!(cluster, create_sandbox, create).await.unwrap();
    }
    roomy.disconnect();
    let mut updates = roomy.fleet().attend(roomy.info.clone()).await.unwrap().into_inner();
    let (first, last) =
        (updates.message().await.unwrap().unwrap(), updates.message().await.unwrap().unwrap());
    assert!(first.more && !first.complete && last.complete && !last.more);
    assert_eq!(first.assignments.len() + last.assignments.len(), 12);
}
