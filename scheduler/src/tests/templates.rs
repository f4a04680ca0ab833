use coppice_proto::cluster::{build_file_part::Part, catalog_client::CatalogClient};

use super::*;

macro_rules! catalog {
    ($cluster:expr, $($call:tt)*) => { send!(CatalogClient::new($cluster.channel()), $($call)*) };
}

pub fn steps(template: &str, text: &str) -> StartBuildRequest {
    let file = disk_spec::Dockerfile { text: text.replace(' ', "\n"), ..Default::default() };
    let source = Some(disk_spec::Source::Dockerfile(file));
    StartBuildRequest {
        template: template.into(),
        disk_spec: Some(DiskSpec { source, ..DiskSpec::default() }),
        timeout_s: 600,
        ..StartBuildRequest::default()
    }
}

fn reading(name: &str) -> StartBuildRequest {
    let mut request = steps("new", "a");
    let source = &mut request.disk_spec.as_mut().unwrap().source;
    let Some(disk_spec::Source::Dockerfile(file)) = source else { unreachable!() };
    file.context.push(name.into());
    request
}

fn from(template: &str) -> CreateRequest {
    let source = Some(create_request::Source::Template(template.into()));
    CreateRequest { source, ..CreateRequest::default() }
}

fn tag(tag: &str, target: &str) -> TagRequest {
    TagRequest { template: "app".into(), tag: tag.into(), target: target.into() }
}

fn app() -> TemplateRequest {
    TemplateRequest { template: "app".into() }
}

impl TestCluster {
    /// The build at its end, and the steps that it took.
    pub async fn build(&self, request: StartBuildRequest) -> (Build, Vec<String>) {
        self.ended(&catalog!(self, start_build, request).await.unwrap().id).await
    }

    pub async fn put_file(&self, name: &str, is_connected: bool) -> Result<BuildFile, Error> {
        let parts = [Part::Name(name.into()), Part::Data(vec![7; 5000].into())];
        let parts = parts.into_iter().chain(is_connected.then_some(Part::End(Empty {})));
        let parts = futures::stream::iter(parts.map(|part| BuildFilePart { part: Some(part) }));
        catalog!(self, put_build_file, parts).await
    }

    async fn ended(&self, id: &str) -> (Build, Vec<String>) {
        let read = ReadBuildRequest { build: id.into(), from: Some(0), wait_ms: 0 };
        let log = until("the build's end", async || {
            let log = catalog!(self, read_build, read.clone()).await.unwrap();
            Some(log).filter(|log| log.build.as_ref().unwrap().state() != build::State::Building)
        });
        let BuildLog { build, lines } = log.await;
        let steps = lines.into_iter().filter(|line| line.kind() == build_line::Kind::Step);
        (build.unwrap(), steps.map(|line| line.text).collect())
    }

    async fn version_of(&self, reference: &str) -> Result<String, Error> {
        let sandbox = call!(self, create_sandbox, from(reference)).await?.sandbox.unwrap();
        call!(self, delete_sandbox, of(&sandbox.id)).await?;
        Ok(template_build(&sandbox.template).unwrap().into())
    }
}

#[tokio::test]
async fn a_rebuild_repeats_what_changed_and_with_no_change_boots_nothing() {
    let cluster = TestCluster::new().await;
    assert_eq!(cluster.build(steps("app", "a b")).await.1, ["a", "b", "unpacking"]);
    assert_eq!(cluster.build(steps("app", "a c")).await.1, ["c", "unpacking"]);
    let (same, taken) = cluster.build(steps("app", "a c")).await;
    assert_eq!(taken, [""; 0]);
    assert_eq!(cluster.version_of("app").await.unwrap(), same.id);
    assert_eq!(cluster.worker.builds.lock().len(), 2);

    let start = Some(Argv { items: vec!["serve".into()] });
    assert_eq!(
        cluster.build(StartBuildRequest { start, ..steps("app", "a c") }).await.1,
        ["unpacking"]
    );
}

#[tokio::test]
async fn tags_move_only_when_a_build_is_ready_and_old_versions_can_be_tagged_again() {
    let cluster = TestCluster::new().await;
    let first = cluster.build(steps("app", "a")).await.0;
    *cluster.worker.fault.lock() = Some(Code::BuildFailed.because("no"));
    let failed = cluster.build(steps("app", "a b")).await.0;
    assert_eq!(
        (failed.state(), failed.error.unwrap().message),
        (build::State::Failed, "no".into())
    );
    assert_eq!(cluster.version_of("app").await.unwrap(), first.id);
    let refusal = catalog!(cluster, set_tag, tag("latest", &failed.id)).await.unwrap_err();
    assert_eq!(refusal.code, Code::NotFound);

    let (second, taken) = cluster.build(steps("app", "a b")).await;
    assert_eq!(taken, ["unpacking"]);
    catalog!(cluster, set_tag, tag("v2", "latest")).await.unwrap();
    catalog!(cluster, set_tag, tag("latest", &first.id)).await.unwrap();
    assert_eq!(cluster.version_of("app").await.unwrap(), first.id);
    assert_eq!(cluster.version_of("app:v2").await.unwrap(), second.id);
    catalog!(cluster, delete_tag, tag("v2", "")).await.unwrap();
    assert_eq!(cluster.version_of("app:v2").await.unwrap_err().code, Code::NotFound);
    assert_eq!(cluster.version_of(&format!("app@{}", second.id)).await.unwrap(), second.id);
}

#[tokio::test]
async fn only_tagged_builds_and_the_latest_others_are_kept() {
    let cluster = TestCluster::new().await;
    let tags = vec!["stable".into()];
    let stable = cluster.build(StartBuildRequest { tags, ..steps("app", "a") }).await.0;
    for _ in 0..14 {
        cluster.build(steps("app", "a")).await;
    }
    let kept = catalog!(cluster, list_builds, app()).await.unwrap().items;
    assert_eq!((kept.len(), &kept[11].id), (12, &stable.id));
    let count = |it: &crate::ledger::Ledger| (it.templates.len(), it.warm.len());
    assert_eq!(cluster.scheduler.leader_now().replica.read_local(count), (12, 2));
}

#[tokio::test]
async fn a_version_outlasts_failures_and_its_time_in_service_and_in_a_pool() {
    let cluster = TestCluster::new().await;
    let (pooled, former) =
        (cluster.build(steps("app", "a")).await.0, cluster.build(steps("app", "a")).await.0);
    let template = format!("app@{}", pooled.id);
    admin!(cluster, set_pool, PoolRequest { template, target: 1, ..Default::default() })
        .await
        .unwrap();
    until("its pool", async || cluster.worker.pool_specs.lock().first().cloned()).await;
    cluster.build(steps("app", "a")).await;
    for _ in 0..12 {
        *cluster.worker.fault.lock() = Some(Code::BuildFailed.because("no"));
        cluster.build(steps("app", "a")).await;
    }
    catalog!(cluster, set_tag, tag("latest", &former.id)).await.unwrap();
    for _ in 0..12 {
        cluster.build(StartBuildRequest { tags: vec!["next".into()], ..steps("app", "a") }).await;
    }
    cluster.build(steps("app", "a")).await;
    let kept = catalog!(cluster, list_builds, app()).await.unwrap().items;
    assert!([pooled, former].iter().all(|old| kept.iter().any(|it| it.id == old.id)));
    assert_eq!(kept.iter().filter(|it| it.state() == build::State::Failed).count(), 10);
}

#[tokio::test]
async fn a_build_holds_its_files_from_its_start_and_ends_with_its_secret() {
    let cluster = TestCluster::new().await;
    call!(cluster, set_secret, access::secret("KEY", "value")).await.unwrap();
    let held = |it: &crate::ledger::Ledger| {
        Vec::from_iter(it.uploads.all().flat_map(|it| it.extra_pinned))
    };
    cluster.put_file("context", true).await.unwrap();
    cluster.worker.hold();
    let request = StartBuildRequest { network: access::using("KEY"), ..reading("context") };
    let id = catalog!(cluster, start_build, request).await.unwrap().id;
    let at_first = cluster.scheduler.leader_now().replica.read_local(held);
    cluster.put_file("context", true).await.unwrap();
    cluster.worker.holding().await;
    assert_eq!(
        (at_first.len(), &at_first),
        (1, &cluster.scheduler.leader_now().replica.read_local(held))
    );

    call!(cluster, delete_secret, SecretRequest { name: "KEY".into() }).await.unwrap();
    assert_eq!(cluster.ended(&id).await.0.state(), build::State::Failed);
}

#[tokio::test]
async fn boots_at_new_sizes_are_bounded_and_end_with_their_template() {
    let cluster = TestCluster::new().await;
    cluster.build(steps("app", "a")).await;
    cluster.worker.hold();
    let create = async |more: u32| {
        let size = Some(SizeChoice { disk_mib: Some(4096 + more), ..SizeChoice::default() });
        call!(cluster, create_sandbox, CreateRequest { size, ..from("app") })
            .await
            .unwrap_err()
            .code
    };
    let (first, ()) = tokio::join!(futures::future::join_all((1..=8).map(create)), async {
        until("8 boots", async || (cluster.worker.builds.lock().len() == 9).then_some(())).await;
        assert_eq!(create(9).await, Code::LimitExceeded);
        catalog!(cluster, delete_template, app()).await.unwrap();
    });
    assert_eq!(first, [Code::BuildFailed; 8]);
}

#[tokio::test]
async fn collection_spares_what_a_build_pinned_and_takes_all_that_was_deleted() {
    let cluster = TestCluster::new().await;
    cluster.build(steps("app", "a b")).await;
    cluster.put_file("context", true).await.unwrap();
    cluster.worker.hold();
    let other = catalog!(cluster, start_build, steps("other", "a b")).await.unwrap();
    cluster.worker.holding().await;
    catalog!(cluster, delete_template, app()).await.unwrap();
    catalog!(cluster, clear_build_cache, Empty {}).await.unwrap();
    cluster.collect().await;
    cluster.worker.release();
    assert_eq!(cluster.ended(&other.id).await.0.state(), build::State::Ready);

    let sandbox = view(call!(cluster, create_sandbox, from("other")).await);
    catalog!(cluster, delete_template, TemplateRequest { template: "other".into() }).await.unwrap();
    cluster.collect().await;
    let snapshot = cluster.snapshot(&sandbox.id).await.unwrap().id;
    assert_eq!(cluster.export(&snapshot).await[..3], *b"ab\0");

    cluster.forget(&snapshot).await;
    call!(cluster, delete_sandbox, of(&sandbox.id)).await.unwrap();
    until("an empty store", async || (cluster.collect().await.live_objects == 0).then_some(()))
        .await;
}

#[tokio::test]
async fn a_build_ends_when_cancelled_late_or_left_by_its_leader_and_its_steps_are_kept() {
    let mut cluster = TestCluster::new().await;
    let begin = async |cluster: &TestCluster, request| {
        cluster.worker.hold();
        let id = catalog!(cluster, start_build, request).await.unwrap().id;
        cluster.worker.holding().await;
        id
    };
    let name = begin(&cluster, steps("app", "a")).await;
    let cancelled = catalog!(cluster, cancel_build, BuildName { name }).await.unwrap();
    assert!(cancelled.error.unwrap().message.starts_with("it was cancelled"));

    let late = begin(&cluster, StartBuildRequest { timeout_s: 1, ..steps("app", "a b") }).await;
    assert!(cluster.ended(&late).await.0.error.unwrap().message.contains("timeout_s"));

    let left = begin(&cluster, steps("app", "a b")).await;
    cluster.restart().await;
    cluster.worker.release();
    assert_eq!(cluster.ended(&left).await.0.error.unwrap().code, "unavailable");
    assert_eq!(cluster.ended(&late).await.1.last().unwrap(), "b");
    assert_eq!(cluster.build(steps("app", "a b")).await.1, ["unpacking"]);
}

#[tokio::test]
async fn a_repeated_request_joins_its_build() {
    let cluster = TestCluster::new().await;
    let start = async || catalog!(cluster, start_build, steps("app", "a"), "key").await.unwrap().id;
    let (first, second) = tokio::join!(start(), start());
    assert_eq!(first, second);
    assert_eq!(cluster.ended(&first).await.1, ["a", "unpacking"]);
    assert_eq!(start().await, first);
    assert_eq!(cluster.worker.builds.lock().len(), 1);
}

#[tokio::test]
async fn another_tenant_can_neither_see_nor_use_a_template_or_its_parts() {
    let cluster = TestCluster::new().await;
    admin!(cluster, add_key, tenants::key_for("rival")).await.unwrap();
    let id = cluster.build(steps("app", "a")).await.0.id;
    cluster.put_file("context", true).await.unwrap();
    let pool = PoolRequest { template: "app".into(), target: 1, ..PoolRequest::default() };
    admin!(cluster, set_pool, pool).await.unwrap();

    let rival = Call { tenant: "rival".into(), ..Call::default() };
    let (mut catalog, mut client) = (CatalogClient::new(cluster.channel()), cluster.client());
    let read = ReadBuildRequest { build: id.clone(), ..ReadBuildRequest::default() };
    let name = |name: &str| rival.request(BuildName { name: name.into() });
    let refusals = [
        client.create_sandbox(rival.request(from("app"))).await.err(),
        client.create_sandbox(rival.request(from(&format!("app@{id}")))).await.err(),
        catalog.read_build(rival.request(read)).await.err(),
        catalog.cancel_build(name(&id)).await.err(),
        catalog.get_build_file(name("context")).await.err(),
        catalog.set_tag(rival.request(tag("mine", &id))).await.err(),
        catalog.delete_template(rival.request(app())).await.err(),
    ];
    assert_eq!(refusals.map(|it| Error::from(it.unwrap()).code), [Code::NotFound; 7]);
    let seen = client.list_templates(rival.request(Empty {})).await.unwrap().into_inner().items;
    assert!(seen.iter().all(|template| template.built_in));
    let pools = AdminClient::new(cluster.channel()).list_pools(rival.request(Empty {})).await;
    assert_eq!(pools.unwrap().into_inner().items, []);

    let own = catalog.start_build(rival.request(steps("app", "a"))).await.unwrap().into_inner();
    let read = ReadBuildRequest { build: own.id, from: Some(0), wait_ms: 30_000 };
    let log = catalog.read_build(rival.request(read)).await.unwrap().into_inner();
    assert_eq!(log.lines[0].text, "a");
}

#[tokio::test]
async fn a_pool_follows_its_tag_and_goes_with_its_template() {
    let cluster = TestCluster::new().await;
    cluster.build(steps("app", "a")).await;
    let pool = PoolRequest { template: "app:latest".into(), target: 2, ..PoolRequest::default() };
    admin!(cluster, set_pool, pool).await.unwrap();
    let spec = async || cluster.worker.pool_specs.lock().first().cloned();
    let first = until("a pool", spec).await;
    assert_eq!((first.count, first.keys.len()), (2, 2));

    cluster.build(steps("app", "b")).await;
    until("another", async || spec().await.filter(|spec| spec.head != first.head)).await;
    catalog!(cluster, delete_template, app()).await.unwrap();
    assert_eq!(admin!(cluster, list_pools, Empty {}).await.unwrap().items, []);
    until("no pool", async || spec().await.is_none().then_some(())).await;
}

#[tokio::test]
async fn bad_requests_name_their_cause_and_leave_nothing() {
    let cluster = TestCluster::new().await;
    cluster.build(steps("app", "a")).await;
    assert!(cluster.put_file("cut", false).await.unwrap_err().message.contains("cut short"));
    let requests = [
        (steps("base", "a"), "built in"),
        (steps("a:b", "a"), "name must be"),
        (StartBuildRequest { tags: vec!["a@b".into()], ..steps("new", "a") }, "a tag is"),
        (StartBuildRequest { timeout_s: 0, ..steps("new", "a") }, "timeout_s"),
        (reading("cut"), "no build file cut"),
    ];
    for (request, cause) in requests {
        let error = catalog!(cluster, start_build, request).await.unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
    let size = Some(SizeChoice { disk_mib: Some(1024), ..SizeChoice::default() });
    let small = call!(cluster, create_sandbox, CreateRequest { size, ..from("app") }).await;
    assert!(small.unwrap_err().message.contains("at least the 4096 of template app"));
    let listed = call!(cluster, list_templates, Empty {}).await.unwrap().items;
    assert!(listed.iter().filter(|it| !it.built_in).map(|it| &it.name).eq(["app"]));
}

#[tokio::test]
async fn a_build_from_steps_is_not_given_to_a_worker_that_cannot_read_them() {
    let (cluster, mut request) = (TestCluster::new().await, steps("app", ""));
    request.disk_spec.as_mut().unwrap().source = Some(disk_spec::Source::Steps(Steps::default()));
    let refusal = catalog!(cluster, start_build, request.clone()).await.unwrap_err();
    assert!(refusal.code.retryable() && refusal.message.contains("upgraded worker"), "{refusal}");

    cluster.add_worker("upgraded", |info| info.builds_from_steps = true).await;
    catalog!(cluster, start_build, request).await.unwrap();
}

#[tokio::test]
async fn build_secrets_are_limited_and_go_only_to_a_worker_that_can_mount_them() {
    let cluster = TestCluster::new().await;
    for (id, bytes, cause) in
        [("a b", 1, "a secret's id"), ("a", 600 << 10, "512 KiB"), ("a", 1, "upgraded worker")]
    {
        let mut request = steps("app", "a");
        let secret = coppice_proto::cluster::BuildSecret { value: vec![7u8; bytes].into() };
        request.disk_spec.as_mut().unwrap().secrets.insert(id.into(), secret);
        let refusal = catalog!(cluster, start_build, request).await.unwrap_err();
        assert!(refusal.message.contains(cause), "{refusal}");
    }
}
