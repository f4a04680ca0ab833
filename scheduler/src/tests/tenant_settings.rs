//! A tenant's defaults and maxima on every call that makes or changes a sandbox, and idle times.

use coppice_proto::cluster::{
    sandbox_report::{IdleTime, Payload},
    tenant_settings_client::TenantSettingsClient,
};

use super::*;
use crate::raft::now_ms;

const NEVER: Option<Seconds> = Some(Seconds { value: None });

impl TestCluster {
    async fn set_defaults(&self, defaults: Defaults) -> Result<TenantStatus, Error> {
        let request = SetDefaultsRequest { tenant: TENANT.into(), defaults: Some(defaults) };
        send!(TenantSettingsClient::new(self.channel()), set_defaults, request).await
    }

    async fn set_maxima(&self, maxima: Maxima) -> Result<TenantStatus, Error> {
        let request = SetMaximaRequest { tenant: TENANT.into(), maxima: Some(maxima) };
        send!(TenantSettingsClient::new(self.channel()), set_maxima, request).await
    }
}

fn allowing(host: &str) -> Option<Network> {
    Some(Network { allow: vec![host.into()], ..Network::default() })
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Error>, words: &str) {
    let Error { code, message } = outcome.unwrap_err();
    assert!(code == Code::InvalidRequest && message.contains(words), "{code:?}: {message}");
}

#[tokio::test]
async fn defaults_fill_in_what_a_client_left_out_and_nothing_else() {
    let cluster = TestCluster::new().await;
    let before = cluster.create("before").await;
    let defaults = Defaults {
        ttl_s: Some(600),
        suspend_on_ttl: Some(true),
        idle_suspend_s: Some(60),
        auto_resume: Some(false),
        retain_s: Some(900),
        timeline: Some(5),
        history_s: Some(30),
        network: allowing("default.test"),
    };
    cluster.set_defaults(defaults.clone()).await.unwrap();
    assert_eq!(cluster.set_quota(Quota::default()).await.defaults, Some(defaults));
    assert_eq!(cluster.get("before").await, before);

    let filled = Lifetime {
        ttl_s: Some(600),
        suspend_on_ttl: true,
        idle_suspend_s: Some(60),
        auto_resume: false,
        retain_s: Some(900),
        timeline: Some(5),
        history_s: Some(30),
        ..before.lifetime.unwrap()
    };
    let plain = cluster.create("plain").await;
    assert_eq!((plain.lifetime, plain.network), (Some(filled), allowing("default.test")));

    let own = LifetimeChange { ttl_s: NEVER, auto_resume: Some(true), ..Default::default() };
    let create = CreateRequest { network: allowing("own.test"), ..CreateRequest::default() };
    let request = CreateRequest { lifetime: Some(own), ..create.clone() };
    let chosen = view(call!(cluster, create_sandbox, request).await);
    assert_eq!(chosen.lifetime, Some(Lifetime { ttl_s: None, auto_resume: true, ..filled }));
    assert_eq!(chosen.network, allowing("own.test"));

    let implied = LifetimeChange { ttl_is_implied: true, auto_resume_is_implied: true, ..own };
    let request = CreateRequest { lifetime: Some(implied), network_is_implied: true, ..create };
    let replaced = view(call!(cluster, create_sandbox, request).await);
    assert_eq!((replaced.lifetime, replaced.network), (Some(filled), allowing("default.test")));
}

#[tokio::test]
async fn an_old_gateways_e2b_create_cannot_skip_the_default_policy() {
    let cluster = TestCluster::new().await;
    let open = allowing("public").map(|network| Network { source: "{}".into(), ..network });
    let create = CreateRequest { network: open, ..CreateRequest::default() };
    call!(cluster, create_sandbox, create.clone()).await.unwrap();
    let defaults = Defaults { network: allowing("default.test"), ..Defaults::default() };
    cluster.set_defaults(defaults).await.unwrap();
    assert_eq!(call!(cluster, create_sandbox, create).await.unwrap_err().code, Code::Conflict);
}

#[tokio::test]
async fn defaults_and_maxima_are_checked_as_they_are_set() {
    let cluster = TestCluster::new().await;
    let (no_defaults, no_maxima) = (Defaults::default, Maxima::default());
    assert_refused(cluster.set_maxima(Maxima { ttl_s: Some(0), ..no_maxima }).await, "ttl_s is 0");
    cluster.set_maxima(Maxima { ttl_s: Some(60), ..no_maxima }).await.unwrap();
    let with_secret = Defaults { network: access::using("KEY"), ..no_defaults() };
    let mut literal = with_secret.clone();
    literal.network.as_mut().unwrap().credentials[0].value = "Bearer sk-1".into();
    for (defaults, words) in [
        (literal, "credentials[0] must name a secret"),
        (Defaults { ttl_s: Some(61), ..no_defaults() }, "ttl_s would be 61"),
        (Defaults { timeline: Some(0), ..no_defaults() }, "timeline is 0"),
        (with_secret.clone(), "set it first"),
    ] {
        assert_refused(cluster.set_defaults(defaults).await, words);
    }

    call!(cluster, set_secret, access::secret("KEY", "value")).await.unwrap();
    cluster.set_defaults(with_secret).await.unwrap();
    call!(cluster, delete_secret, SecretRequest { name: "KEY".into() }).await.unwrap();
    assert_refused(call!(cluster, create_sandbox, named("a")).await, "the default policy");

    let request = SetMaximaRequest { tenant: "nobody".into(), maxima: None };
    let refusal = send!(TenantSettingsClient::new(cluster.channel()), set_maxima, request).await;
    assert_eq!(refusal.unwrap_err().code, Code::NotFound);
}

#[tokio::test]
async fn a_time_past_a_maximum_is_refused_by_name_and_one_that_nobody_named_is_shortened() {
    let cluster = TestCluster::new().await;
    cluster.add_worker("roomy", |info| info.memory_mib *= 4).await;
    cluster.set_defaults(Defaults { retain_s: Some(9000), ..Defaults::default() }).await.unwrap();
    let (ttl_s, retain_s, history_s) = (Some(600), Some(900), Some(30));
    cluster.set_maxima(Maxima { ttl_s, retain_s, history_s, ..Maxima::default() }).await.unwrap();
    cluster.create("a").await;
    let each_call = async |change| {
        let (lifetime, sandbox) = (Some(change), || "a".to_owned());
        let create = CreateRequest { lifetime, ..CreateRequest::default() };
        let update = UpdateRequest { sandbox: sandbox(), lifetime, ..Default::default() };
        let branch = BranchRequest { sandbox: sandbox(), count: 1, lifetime, ..Default::default() };
        [
            call!(cluster, create_sandbox, create).await,
            call!(cluster, update_sandbox, update).await,
            call!(cluster, branch, branch).await.map(|mut reply| reply.items.remove(0)),
        ]
    };
    let plain = LifetimeChange::default();
    for (change, words) in [
        (LifetimeChange { ttl_s: seconds(601), ..plain }, "ttl_s would be 601, and the maximum"),
        (LifetimeChange { ttl_s: NEVER, ..plain }, "ttl_s would be null"),
        (LifetimeChange { retain_s: NEVER, ..plain }, "retain_s would be null"),
        (LifetimeChange { history_s: seconds(31), ..plain }, "history_s would be 31"),
    ] {
        each_call(change).await.into_iter().for_each(|outcome| assert_refused(outcome, words));
    }
    for change in [
        plain,
        LifetimeChange { ttl_s: seconds(600), history_s: NEVER, ..plain },
        LifetimeChange { ttl_s: seconds(601), ttl_is_implied: true, ..plain },
    ] {
        for sandbox in each_call(change).await.map(view) {
            let got = sandbox.lifetime.unwrap();
            assert_eq!((got.ttl_s, got.retain_s, got.history_s), (ttl_s, retain_s, None));
            assert!(sandbox.expires_unix_ms.unwrap() <= now_ms() + 600_000);
        }
    }
}

#[tokio::test]
async fn a_sandbox_keeps_its_size_but_nothing_grows_past_a_maximum() {
    let cluster = TestCluster::new().await;
    let memory = |mib| Some(SizeChoice { memory_mib: Some(mib), ..SizeChoice::default() });
    let large = CreateRequest { size: memory(1024), ..named("large") };
    call!(cluster, create_sandbox, large).await.unwrap();
    cluster.create("small").await;
    let snapshot = cluster.snapshot("large").await.unwrap().id;
    cluster.set_maxima(Maxima { memory_mib: Some(512), ..Maxima::default() }).await.unwrap();
    cluster.suspend("large").await.unwrap();
    cluster.resume("large").await.unwrap();

    let words = "memory_mib would be 1024, and the maximum of tenant acme is 512";
    let source = Some(create_request::Source::Snapshot(snapshot.clone()));
    for create in
        [CreateRequest { size: memory(1024), ..named("b") }, CreateRequest { source, ..named("b") }]
    {
        assert_refused(call!(cluster, create_sandbox, create).await, words);
    }
    let branch = BranchRequest { sandbox: "large".into(), count: 1, ..Default::default() };
    assert_refused(call!(cluster, branch, branch).await, words);
    let (sandbox, size) = ("small".to_owned(), memory(1024));
    let resume =
        ResumeRequest { sandbox: sandbox.clone(), disk_only: true, size, as_needed: false };
    assert_refused(call!(cluster, resume, resume).await, words);
    assert_refused(call!(cluster, rollback, RollbackRequest { sandbox, snapshot }).await, words);
}

#[tokio::test]
async fn a_record_says_since_when_its_sandbox_is_idle_and_that_takes_no_entry() {
    let cluster = TestCluster::new().await;
    let retained = LifetimeChange { retain_s: seconds(600), ..LifetimeChange::default() };
    let sandbox = cluster.create_with("a", retained).await;
    let assignment = cluster.worker.assignments.lock()[&sandbox.id].clone();
    let report = async |idle_ms| {
        let payload = Payload::IdleTime(IdleTime { idle_ms });
        cluster.worker.report(&assignment, payload).await.unwrap();
        let since_ms = cluster.get("a").await.idle_since_unix_ms;
        assert_eq!(cluster.list().await[0].idle_since_unix_ms, since_ms);
        since_ms
    };
    let version = async || call!(cluster, get_sandbox, of("a")).await.unwrap().version;
    let (began_ms, first_version) = (now_ms(), version().await);
    assert!(report(Some(0)).await.unwrap() >= began_ms);
    assert_eq!(report(None).await, None);
    assert_eq!(report(Some(u64::MAX)).await, Some(sandbox.created_unix_ms));
    assert_eq!(version().await, first_version);

    let suspended = view(cluster.suspend("a").await);
    let idle_since_ms = suspended.idle_since_unix_ms.unwrap();
    assert!(idle_since_ms >= began_ms);
    assert!(suspended.retained_until_unix_ms.unwrap() >= idle_since_ms + 600_000);
    cluster.resume("a").await.unwrap();
    // That placement has ended.
    assert_eq!(report(Some(0)).await, None);
}
