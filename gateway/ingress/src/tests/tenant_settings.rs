//! The routes for defaults and maxima, and what the E2B front leaves for a tenant's to decide.

use coppice_proto::{
    Code,
    api::{Network, OnTtl, SetDefaults, SetMaxima},
    cluster::{CreateRequest, SetDefaultsRequest, SetMaximaRequest, TenantStatus},
};
use serde_json::{Value, json};
use tokio::join;

use super::harness::*;

#[tokio::test]
async fn a_tenant_sets_its_own_defaults_and_only_an_admin_sets_maxima() {
    let harness = Harness::new().await;
    let asked = SetDefaults::default().ttl_s(60).on_ttl(OnTtl::Suspend).auto_resume(false);
    let asked = asked.idle_suspend_s(1).retain_s(2).timeline(3).history_s(4);
    let asked = asked.network(Network::default().allow("a.test"));
    let (tenant, (_, sent)) = join!(harness.client.set_own_defaults(&asked), async {
        let set = harness.scheduler.expect::<SetDefaultsRequest>("SetDefaults").await;
        let defaults = set.request.defaults.clone();
        set.reply(TenantStatus { defaults, ..TenantStatus::default() })
    });
    assert_eq!((SetDefaults::from(tenant.unwrap().defaults), &*sent.tenant), (asked, "acme"));

    let asked = SetMaxima::default().ttl_s(60).memory_mib(512);
    let refusal = harness.client.set_maxima("acme", &asked).await.unwrap_err();
    assert_eq!(refusal.code(), Some(Code::Forbidden));
    let (tenant, (_, sent)) = join!(harness.admin.set_maxima("other", &asked), async {
        let set = harness.scheduler.expect::<SetMaximaRequest>("SetMaxima").await;
        let maxima = set.request.maxima;
        set.reply(TenantStatus { maxima, ..TenantStatus::default() })
    });
    assert_eq!((SetMaxima::from(tenant.unwrap().maxima), &*sent.tenant), (asked, "other"));

    let misspelt = harness.request("PUT /v1/tenant/defaults").json(&json!({"ttl": 60}));
    assert_contains(&error_of(misspelt).await, "400", "ttl");
}

/// What the scheduler is sent for an E2B create with these fields.
async fn translated(harness: &Harness, mut fields: Value) -> CreateRequest {
    fields["templateID"] = json!("base");
    let create = harness.request("POST /v2/sandboxes").json(&fields);
    let (answer, request) = join!(create.send(), async {
        let create = harness.scheduler.expect::<CreateRequest>("CreateSandbox").await;
        let request = create.request.clone();
        create.refuse(Code::InvalidRequest, "it is past a maximum");
        request
    });
    assert_eq!(answer.unwrap().status(), 400);
    request
}

#[tokio::test]
async fn e2bs_own_defaults_give_way_to_a_tenants_and_a_clients_choices_do_not() {
    let harness = Harness::new().await;
    let left_open = |request: CreateRequest| {
        let lifetime = request.lifetime.unwrap();
        [
            lifetime.ttl_is_implied,
            lifetime.auto_resume_is_implied,
            lifetime.suspend_on_ttl.is_none(),
            lifetime.retain_s.is_none(),
            request.network_is_implied,
        ]
    };
    for plain in [json!({}), json!({"allow_internet_access": true, "network": {"denyOut": []}})] {
        assert_eq!(left_open(translated(&harness, plain).await), [true; 5]);
    }
    let chosen = json!({
        "timeout": 300,
        "autoResume": {"enabled": false},
        "autoPause": false,
        "pausedRetentionSeconds": 60,
        "allow_internet_access": false,
    });
    assert_eq!(left_open(translated(&harness, chosen).await), [false; 5]);
    let with_rule = json!({"network": {"denyOut": ["203.0.113.0/24"]}});
    assert!(!translated(&harness, with_rule).await.network_is_implied);
}
