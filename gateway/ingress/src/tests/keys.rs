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

use super::harness::*;
use crate::limits::Limits;

/// Refused by the ingress itself, and only after it has accepted the key.
const PROBE: &str = "GET /v1/sandboxes?limit=0";

fn adding(key: cluster::ApiKey) -> RouteUpdate {
    RouteUpdate { keys: vec![key], ..RouteUpdate::default() }
}

async fn limit(harness: &Harness, requests_per_second: Option<u32>) {
    let quota = Some(Quota { requests_per_second, ..Quota::default() });
    let tenants = vec![Tenant { name: "acme".into(), quota, checkpoint_s: None }];
    harness.apply_update(RouteUpdate { tenants, ..RouteUpdate::default() }).await;
}

#[tokio::test]
async fn a_new_keys_secret_goes_to_its_maker_and_only_its_digest_to_the_scheduler() {
    let harness = Harness::new().await;
    let (asked, before) = (CreateKey::default().ttl_s(60), Timestamp::now().unix_ms());
    let (new, (_, sent)) = join!(harness.admin.create_key(&asked), async {
        let add = harness.scheduler.expect::<cluster::ApiKey>("AddKey").await;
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
    let harness = Harness::new().await;
    let secret = ApiKey::random();
    let record = key(secret.expose(), "acme");
    let request = harness.anonymous(PROBE).bearer_auth(secret.expose());
    let (answer, ()) = join!(error_of(request), async {
        let lookup = harness.scheduler.expect::<ListKeysRequest>("ListKeys").await;
        let (_, asked) = lookup.reply(ApiKeys { items: vec![record.clone()] });
        assert_eq!(asked.digest, Some(record.digest.clone()));
        harness.watch.send(adding(record.clone())).await;
    });
    assert_contains(&answer, "400", "limit");
}

#[tokio::test]
async fn an_unknown_key_is_rejected_only_once_the_leader_denies_it() {
    let ask = |harness: &Harness| {
        error_of(harness.anonymous(PROBE).bearer_auth(ApiKey::random().expose()))
    };
    let harness = Harness::new().await;
    let (answer, _) = join!(ask(&harness), async {
        harness.scheduler.expect::<()>("ListKeys").await.reply(ApiKeys::default())
    });
    assert_contains(&answer, "401 unauthorized", "not valid");

    let harness =
        Harness::with_limits(Limits { key_lookup_timeout: SHORT, ..Limits::DEFAULT }).await;
    harness.scheduler.crash();
    assert_contains(&ask(&harness).await, "503 unavailable", "API key");
}

#[tokio::test]
async fn revoking_a_key_ends_its_streams_and_waits_and_no_others() {
    let harness = Harness::new().await;
    let sleep = RunCommand::shell("sleep 9");
    let (revoked, agent) = join!(harness.client.stream(ID, &sleep), harness.expect_run());
    let (kept, other_agent) = join!(harness.admin.stream(ID, &sleep), harness.expect_run());
    let (waited, _call) = join!(harness.client.wait(ID, "cm1", 3600), async {
        let call = harness.worker.expect::<()>("GetCommand").await;
        let revoked = vec![key(KEY, "acme").digest];
        harness.watch.send(RouteUpdate { revoked, ..RouteUpdate::default() }).await;
        call
    });
    assert_contains(&waited.unwrap_err().to_string(), "the API key", "revoked");
    assert_eq!(revoked.unwrap().try_next().await.unwrap_err().code(), Some(Code::Unauthorized));
    agent.0.closed().await;

    other_agent.send(exited(1, 0)).await;
    kept.unwrap().finish().await.unwrap();
}

#[tokio::test]
async fn a_key_revoked_while_the_watch_was_broken_is_dropped_at_the_next_resync() {
    let mut harness = Harness::new().await;
    let sleep = RunCommand::shell("sleep 9");
    let (_events, agent) = join!(harness.client.stream(ID, &sleep), harness.expect_run());
    for revoke in [false, true] {
        harness.watch.0.send(Err(Code::Unavailable.because("deposed").into())).await.unwrap();
        harness.watch = harness.scheduler.expect::<Empty>("WatchRoutes").await.accept().0;
        assert!(!agent.0.is_closed());
        let mut state = full_state(vec![harness.route(State::Running, 1)]);
        state.keys.retain(|key| !revoke || key.admin);
        harness.apply_update(state).await;
    }
    agent.0.closed().await;
}

#[tokio::test]
async fn a_key_is_gone_from_the_gateway_that_revoked_it_at_once() {
    let harness = Harness::new().await;
    let (revoked, _) = join!(harness.admin.revoke_key("id-of-user"), async {
        harness.scheduler.expect::<KeyRequest>("RevokeKey").await.reply(Empty {})
    });
    revoked.unwrap();
    assert_contains(&error_of(harness.request(PROBE)).await, "401 unauthorized", "not valid");
}

#[tokio::test]
async fn a_key_expires_without_the_scheduler_and_ends_its_streams() {
    let harness = Harness::new().await;
    let expires_unix_ms = Some(Timestamp::now().unix_ms() + 2000);
    harness
        .apply_update(adding(cluster::ApiKey { expires_unix_ms, ..key("cop_brief", "acme") }))
        .await;
    let (client, sleep) = (harness.client_with("cop_brief"), RunCommand::shell("sleep 9"));
    let (events, _agent) = join!(client.stream(ID, &sleep), harness.expect_run());
    let error = events.unwrap().try_next().await.unwrap_err();
    assert_contains(&error.to_string(), "the API key expired at", "Z");
}

#[tokio::test]
async fn a_rate_limit_binds_one_tenant_and_never_keeps_an_admin_from_lifting_it() {
    let harness = Harness::new().await;
    limit(&harness, Some(0)).await;
    assert_contains(&error_of(harness.request(PROBE)).await, "429 rate_limited", "acme");
    assert_contains(
        &error_of(harness.anonymous(PROBE).bearer_auth(OTHER_TENANT_KEY)).await,
        "400",
        "limit",
    );
    let (tenants, _) = join!(harness.admin.tenants(), async {
        harness.scheduler.expect::<()>("ListTenants").await.reply(Tenants::default())
    });
    tenants.unwrap();
    limit(&harness, None).await;
    assert_contains(&error_of(harness.request(PROBE)).await, "400", "limit");
}

#[tokio::test]
async fn the_client_waits_out_retry_after_but_not_for_a_full_fleet() {
    let harness = Harness::new().await;
    let (client, began) = (harness.client.patience(Duration::from_secs(60)), Instant::now());
    let (pools, _) = join!(client.pools(), async {
        harness.scheduler.expect::<()>("ListPools").await.refuse(Code::RateLimited, "slow down");
        harness.scheduler.expect::<()>("ListPools").await.reply(Pools::default())
    });
    assert!(pools.is_ok() && began.elapsed() >= Duration::from_secs(1));

    // A POST with no key is not sent again after a failure that may have had its effect.
    for code in [Code::NoCapacity, Code::StoreUnavailable] {
        let (resumed, ()) = join!(client.resume(ID), async {
            harness.scheduler.expect::<()>("Resume").await.refuse(code, "not now");
        });
        assert_eq!(resumed.unwrap_err().code(), Some(code));
    }
}
