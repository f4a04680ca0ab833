//! A key's life, and its tenant's rate.

use std::time::Duration;

use coppice_proto::{
    ApiKey, Code,
    api::{CreateKey, RunCommand, Timestamp},
    cluster::{
        self, ApiKeys, Empty, KeyRequest, ListKeysRequest, Pools, Quota, RouteUpdate, State,
        Tenant, Tenants,
    },
};
use futures::TryStreamExt;
use tokio::{join, time::Instant};

use super::rig::*;
use crate::limits::Limits;

/// Refused by the ingress itself, and only after it has accepted the key.
const PROBE: &str = "GET /v1/sandboxes?limit=0";

fn adding(key: cluster::ApiKey) -> RouteUpdate {
    RouteUpdate { keys: vec![key], ..RouteUpdate::default() }
}

async fn limit(rig: &Rig, requests_per_second: Option<u32>) {
    let quota = Some(Quota { requests_per_second, ..Quota::default() });
    let tenants = vec![Tenant { name: "acme".into(), quota, checkpoint_s: None }];
    rig.tell(RouteUpdate { tenants, ..RouteUpdate::default() }).await;
}

#[tokio::test]
async fn a_new_keys_secret_goes_to_its_maker_and_only_its_digest_to_the_scheduler() {
    let rig = Rig::new().await;
    let (asked, before) = (CreateKey::default().ttl_s(60), Timestamp::now().unix_ms());
    let (new, (_, sent)) = join!(rig.admin.create_key(&asked), async {
        let add = rig.scheduler.expect::<cluster::ApiKey>("AddKey").await;
        let stored = cluster::ApiKey { id: "k9".into(), ..add.request.clone() };
        add.reply(stored)
    });
    let new = new.unwrap();
    assert_eq!(sent.digest, ApiKey::new(&new.secret).digest()[..]);
    assert_eq!((&*new.key.id, &*new.key.tenant, new.key.admin), ("k9", "acme", false));
    let made = sent.expires_unix_ms.unwrap() - 60_000;
    assert!((before..=Timestamp::now().unix_ms()).contains(&made));
}

#[tokio::test]
async fn a_key_made_through_another_gateway_works_before_the_watch_has_told_of_it() {
    let rig = Rig::new().await;
    let secret = ApiKey::random();
    let record = key(secret.expose(), "acme");
    let request = rig.anonymous(PROBE).bearer_auth(secret.expose());
    let (answer, ()) = join!(refusal(request), async {
        let lookup = rig.scheduler.expect::<ListKeysRequest>("ListKeys").await;
        let (_, asked) = lookup.reply(ApiKeys { items: vec![record.clone()] });
        assert_eq!(asked.digest, Some(record.digest.clone()));
        rig.watch.send(adding(record.clone())).await;
    });
    assert_says(&answer, "400", "limit");
}

#[tokio::test]
async fn an_unknown_key_is_called_wrong_only_on_the_leaders_word() {
    let ask = |rig: &Rig| refusal(rig.anonymous(PROBE).bearer_auth(ApiKey::random().expose()));
    let rig = Rig::new().await;
    let (answer, _) = join!(ask(&rig), async {
        rig.scheduler.expect::<()>("ListKeys").await.reply(ApiKeys::default())
    });
    assert_says(&answer, "401 unauthorized", "not valid");

    let rig = Rig::within(Limits { key_time: SHORT, ..Limits::DEFAULT }).await;
    rig.scheduler.crash();
    assert_says(&ask(&rig).await, "503 unavailable", "API key");
}

#[tokio::test]
async fn revoking_a_key_ends_its_streams_and_waits_and_no_others() {
    let rig = Rig::new().await;
    let sleep = RunCommand::shell("sleep 9");
    let (revoked, agent) = join!(rig.client.stream(ID, &sleep), rig.runs());
    let (kept, other_agent) = join!(rig.admin.stream(ID, &sleep), rig.runs());
    let (waited, _call) = join!(rig.client.wait(ID, "cm1", 3600), async {
        let call = rig.worker.expect::<()>("GetCommand").await;
        let revoked = vec![key(KEY, "acme").digest];
        rig.watch.send(RouteUpdate { revoked, ..RouteUpdate::default() }).await;
        call
    });
    assert_says(&waited.unwrap_err().to_string(), "the API key", "revoked");
    assert_eq!(revoked.unwrap().try_next().await.unwrap_err().code(), Some(Code::Unauthorized));
    agent.0.closed().await;

    other_agent.send(exited(1, 0)).await;
    kept.unwrap().finish().await.unwrap();
}

#[tokio::test]
async fn a_key_revoked_while_the_watch_was_broken_ends_with_the_next_whole_copy() {
    let mut rig = Rig::new().await;
    let sleep = RunCommand::shell("sleep 9");
    let (_events, agent) = join!(rig.client.stream(ID, &sleep), rig.runs());
    for revoke in [false, true] {
        rig.watch.0.send(Err(Code::Unavailable.because("deposed").into())).await.unwrap();
        rig.watch = rig.scheduler.expect::<Empty>("WatchRoutes").await.accept().0;
        assert!(!agent.0.is_closed());
        let mut state = whole_state(vec![rig.route(State::Running, 1)]);
        state.keys.retain(|key| !revoke || key.admin);
        rig.tell(state).await;
    }
    agent.0.closed().await;
}

#[tokio::test]
async fn a_key_is_gone_from_the_gateway_that_revoked_it_at_once() {
    let rig = Rig::new().await;
    let (revoked, _) = join!(rig.admin.revoke_key("id-of-user"), async {
        rig.scheduler.expect::<KeyRequest>("RevokeKey").await.reply(Empty {})
    });
    revoked.unwrap();
    assert_says(&refusal(rig.request(PROBE)).await, "401 unauthorized", "not valid");
}

#[tokio::test]
async fn a_key_expires_with_no_word_from_the_scheduler_and_takes_its_streams_along() {
    let rig = Rig::new().await;
    let expires_unix_ms = Some(Timestamp::now().unix_ms() + 2000);
    rig.tell(adding(cluster::ApiKey { expires_unix_ms, ..key("cop_brief", "acme") })).await;
    let (client, sleep) = (rig.client_with("cop_brief"), RunCommand::shell("sleep 9"));
    let (events, _agent) = join!(client.stream(ID, &sleep), rig.runs());
    let error = events.unwrap().try_next().await.unwrap_err();
    assert_says(&error.to_string(), "the API key expired at", "Z");
}

#[tokio::test]
async fn a_rate_limit_binds_one_tenant_and_never_keeps_an_admin_from_lifting_it() {
    let rig = Rig::new().await;
    limit(&rig, Some(0)).await;
    assert_says(&refusal(rig.request(PROBE)).await, "429 rate_limited", "acme");
    assert_says(&refusal(rig.anonymous(PROBE).bearer_auth(STRANGER_KEY)).await, "400", "limit");
    let (tenants, _) = join!(rig.admin.tenants(), async {
        rig.scheduler.expect::<()>("ListTenants").await.reply(Tenants::default())
    });
    tenants.unwrap();
    limit(&rig, None).await;
    assert_says(&refusal(rig.request(PROBE)).await, "400", "limit");
}

#[tokio::test]
async fn the_client_waits_out_retry_after_but_not_for_a_full_fleet() {
    let rig = Rig::new().await;
    let (client, began) = (rig.client.patience(Duration::from_secs(60)), Instant::now());
    let (pools, _) = join!(client.pools(), async {
        rig.scheduler.expect::<()>("ListPools").await.refuse(Code::RateLimited, "slow down");
        rig.scheduler.expect::<()>("ListPools").await.reply(Pools::default())
    });
    assert!(pools.is_ok() && began.elapsed() >= Duration::from_secs(1));

    // A POST with no key is not sent again after a failure that may have had its effect.
    for code in [Code::NoCapacity, Code::StoreUnavailable] {
        let (resumed, ()) = join!(client.resume(ID), async {
            rig.scheduler.expect::<()>("Resume").await.refuse(code, "not now");
        });
        assert_eq!(resumed.unwrap_err().code(), Some(code));
    }
}
