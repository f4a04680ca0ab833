//! Policies, secrets and the egress authority.

use futures::FutureExt;

use super::*;

const HOST: &str = "api.example.test";

pub fn secret(name: &str, value: &str) -> SecretValue {
    SecretValue { name: name.into(), value: value.into(), hosts: vec![HOST.into()] }
}

pub fn using(secret: &str) -> Option<Network> {
    let (host, header, value) = (HOST.into(), "X-Key".into(), format!("${{secret.{secret}}}"));
    let credentials = vec![Credential { host, header, value, ..Credential::default() }];
    Some(Network { allow: vec![HOST.into()], credentials, ..Network::default() })
}

impl TestCluster {
    fn secrets_sent(&self, sandbox: &Sandbox) -> Vec<SecretValue> {
        self.worker.assignments.lock()[&sandbox.id].access.clone().unwrap().secrets
    }

    async fn create_using(&self, name: &str) -> Sandbox {
        let request = CreateRequest { network: using(name), ..CreateRequest::default() };
        view(call!(self, create_sandbox, request).await)
    }
}

#[tokio::test]
async fn a_secret_goes_only_with_the_sandboxes_that_use_it() {
    let mut cluster = TestCluster::new().await;
    call!(cluster, set_secret, secret("USED", "swordfish")).await.unwrap();
    call!(cluster, set_secret, secret("IDLE", "marlin")).await.unwrap();
    let (user, other) = (cluster.create_using("USED").await, cluster.create("other").await);
    cluster.scheduler.leader().await.replica.dump().await;
    cluster.restart().await;
    until("assignments", async || (cluster.worker.assignments.lock().len() == 2).then_some(()))
        .await;
    assert_eq!(cluster.secrets_sent(&user), [secret("USED", "swordfish")]);
    assert_eq!(cluster.secrets_sent(&other), []);

    let dump = std::fs::read(cluster.config.data_dir.join("ledger")).unwrap();
    for text in [String::from_utf8_lossy(&dump).into(), format!("{:?}", cluster.worker.assignments)]
    {
        assert!(text.contains("USED") && !text.contains("swordfish"));
    }
}

#[tokio::test]
async fn a_tenant_sees_and_uses_no_secret_of_another() {
    let cluster = TestCluster::new().await;
    cluster.scheduler.add_api_key("rival", &ApiKey::new("other"), false).await.unwrap();
    let rival = Call { tenant: "rival".into(), ..Call::default() };
    cluster.client().set_secret(rival.request(secret("KEY", "theirs"))).await.unwrap();

    assert_eq!(call!(cluster, list_secrets, Empty {}).await.unwrap().items, []);
    let create =
        call!(cluster, create_sandbox, CreateRequest { network: using("KEY"), ..named("a") });
    assert_eq!(create.await.unwrap_err().code, Code::InvalidRequest);
    let delete = call!(cluster, delete_secret, SecretRequest { name: "KEY".into() });
    assert_eq!(delete.await.unwrap_err().code, Code::NotFound);
}

#[tokio::test]
async fn a_change_answers_only_once_the_worker_enforces_it() {
    let cluster = TestCluster::new().await;
    call!(cluster, set_secret, secret("KEY", "old")).await.unwrap();
    let user = cluster.create_using("KEY").await;
    let clear = SetNetworkRequest { sandbox: user.id.clone(), network: None };
    let changes = [
        (call!(cluster, set_secret, secret("KEY", "new")).map(|it| it.map(drop)).boxed(), 1),
        (
            call!(cluster, delete_secret, SecretRequest { name: "KEY".into() })
                .map(|it| it.map(drop))
                .boxed(),
            0,
        ),
        (call!(cluster, set_network, clear).map(|it| it.map(drop)).boxed(), 0),
    ];
    for (change, secrets) in changes {
        cluster.worker.hold();
        let change = tokio::spawn(change);
        cluster.worker.holding().await;
        cluster.get(&user.id).await;
        assert!(!change.is_finished());
        assert_eq!(cluster.secrets_sent(&user), vec![secret("KEY", "new"); secrets]);
        cluster.worker.release();
        change.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn a_change_that_a_lost_worker_has_not_heard_is_kept_but_not_acknowledged() {
    let cluster = TestCluster::with(|config| config.unreachable_after = Duration::ZERO).await;
    cluster.create("a").await;
    cluster.worker.disconnect();
    let network = Some(Network { allow: vec![HOST.into()], ..Network::default() });
    let change = SetNetworkRequest { sandbox: "a".into(), network: network.clone() };
    assert_eq!(
        call!(cluster, set_network, change).await.unwrap_err().code,
        Code::WorkerUnreachable
    );
    assert_eq!(cluster.get("a").await.network, network);
}

#[tokio::test]
async fn the_root_is_permanent_and_intermediates_are_renewed() {
    let mut cluster =
        TestCluster::with(|config| config.intermediate_life = Duration::from_millis(400)).await;
    until("a renewal", async || (cluster.worker.trust.lock().len() > 1).then_some(())).await;
    cluster.restart().await;
    let before = cluster.worker.trust.lock().len();
    until("a renewal", async || (cluster.worker.trust.lock().len() > before).then_some(())).await;
    for pair in cluster.worker.trust.lock().windows(2) {
        assert_eq!(pair[0].root, pair[1].root);
        assert_ne!(pair[0].intermediate, pair[1].intermediate);
    }
}
