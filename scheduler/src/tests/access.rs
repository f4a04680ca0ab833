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

impl Rig {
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
    let mut rig = Rig::new().await;
    call!(rig, set_secret, secret("USED", "swordfish")).await.unwrap();
    call!(rig, set_secret, secret("IDLE", "marlin")).await.unwrap();
    let (user, other) = (rig.create_using("USED").await, rig.create("other").await);
    rig.scheduler.leader().await.replica.dump().await;
    rig.restart().await;
    until("orders", async || (rig.worker.assignments.lock().len() == 2).then_some(())).await;
    assert_eq!(rig.secrets_sent(&user), [secret("USED", "swordfish")]);
    assert_eq!(rig.secrets_sent(&other), []);

    let dump = std::fs::read(rig.config.data_dir.join("ledger")).unwrap();
    for text in [String::from_utf8_lossy(&dump).into(), format!("{:?}", rig.worker.assignments)] {
        assert!(text.contains("USED") && !text.contains("swordfish"));
    }
}

#[tokio::test]
async fn a_tenant_sees_and_uses_no_secret_of_another() {
    let rig = Rig::new().await;
    rig.scheduler.add_api_key("rival", &ApiKey::new("other"), false).await.unwrap();
    let rival = Call { tenant: "rival".into(), ..Call::default() };
    rig.client().set_secret(rival.request(secret("KEY", "theirs"))).await.unwrap();

    assert_eq!(call!(rig, list_secrets, Empty {}).await.unwrap().items, []);
    let create = call!(rig, create_sandbox, CreateRequest { network: using("KEY"), ..named("a") });
    assert_eq!(create.await.unwrap_err().code, Code::InvalidRequest);
    let delete = call!(rig, delete_secret, SecretRequest { name: "KEY".into() });
    assert_eq!(delete.await.unwrap_err().code, Code::NotFound);
}

#[tokio::test]
async fn a_change_answers_only_once_the_worker_enforces_it() {
    let rig = Rig::new().await;
    call!(rig, set_secret, secret("KEY", "old")).await.unwrap();
    let user = rig.create_using("KEY").await;
    let clear = SetNetworkRequest { sandbox: user.id.clone(), network: None };
    let changes = [
        (call!(rig, set_secret, secret("KEY", "new")).map(|it| it.map(drop)).boxed(), 1),
        (
            call!(rig, delete_secret, SecretRequest { name: "KEY".into() })
                .map(|it| it.map(drop))
                .boxed(),
            0,
        ),
        (call!(rig, set_network, clear).map(|it| it.map(drop)).boxed(), 0),
    ];
    for (change, secrets) in changes {
        rig.worker.hold();
        let change = tokio::spawn(change);
        rig.worker.holding().await;
        rig.get(&user.id).await;
        assert!(!change.is_finished());
        assert_eq!(rig.secrets_sent(&user), vec![secret("KEY", "new"); secrets]);
        rig.worker.release();
        change.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn a_change_that_a_lost_worker_has_not_heard_is_kept_but_not_acknowledged() {
    let rig = Rig::with(|config| config.unreachable_after = Duration::ZERO).await;
    rig.create("a").await;
    rig.worker.leave();
    let network = Some(Network { allow: vec![HOST.into()], ..Network::default() });
    let change = SetNetworkRequest { sandbox: "a".into(), network: network.clone() };
    assert_eq!(call!(rig, set_network, change).await.unwrap_err().code, Code::WorkerUnreachable);
    assert_eq!(rig.get("a").await.network, network);
}

#[tokio::test]
async fn the_root_is_for_ever_and_intermediates_are_renewed() {
    let mut rig = Rig::with(|config| config.intermediate_life = Duration::from_millis(400)).await;
    until("a renewal", async || (rig.worker.trust.lock().len() > 1).then_some(())).await;
    rig.restart().await;
    let before = rig.worker.trust.lock().len();
    until("a renewal", async || (rig.worker.trust.lock().len() > before).then_some(())).await;
    for pair in rig.worker.trust.lock().windows(2) {
        assert_eq!(pair[0].root, pair[1].root);
        assert_ne!(pair[0].intermediate, pair[1].intermediate);
    }
}
