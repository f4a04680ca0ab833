//! Sign-in codes and share links.

use coppice_proto::{
    ApiKey, Code,
    api::{CreateShare, KeyScope, NewShare, Timestamp},
    cluster::{
        self, ApiKeys, CreateChildKeyRequest, Grant, RouteUpdate, Scope, SealedKey,
        SignInCodeRequest, SignInDeadline,
    },
};
use serde_json::{Value, json};
use tokio::join;

use super::harness::*;

/// Makes a link as the key, and returns it with what the scheduler was asked and would store.
async fn share(
    harness: &Harness,
    secret: &str,
    body: CreateShare,
) -> (NewShare, CreateChildKeyRequest, cluster::ApiKey) {
    let client = harness.client_with(secret);
    let (made, (asked, record)) = join!(client.create_share("web", &body), async {
        let call = harness.scheduler.expect::<CreateChildKeyRequest>("CreateChildKey").await;
        let scope = call.request.scope().into();
        let record = cluster::ApiKey {
            digest: call.request.digest.clone(),
            is_share: call.request.is_share,
            grant: Some(Grant { scope, sandbox: Some(ID.into()), ..Grant::default() }),
            ..key("cop_link", "acme")
        };
        (call.reply(record.clone()).1, record)
    });
    (made.unwrap(), asked, record)
}

#[tokio::test]
async fn a_sign_in_code_gives_back_its_key_and_the_scheduler_sees_neither() {
    let harness = Harness::new().await;
    let (made, (_, sealed)) = join!(harness.admin.create_sign_in_code(), async {
        harness
            .scheduler
            .expect::<SealedKey>("PutSignInCode")
            .await
            .reply(SignInDeadline::default())
    });
    let code = made.unwrap().code;
    let seen = [&sealed.code_digest[..], &sealed.ciphertext].concat();
    assert!([ADMIN_KEY, &code[4..]].iter().all(|it| !String::from_utf8_lossy(&seen).contains(it)));

    let stranger = harness.client_with("");
    let (signed_in, (_, asked)) = join!(stranger.sign_in(&code), async {
        harness.scheduler.expect::<SignInCodeRequest>("TakeSignInCode").await.reply(sealed.clone())
    });
    let signed_in = signed_in.unwrap();
    assert_eq!((asked.code_digest, &*signed_in.secret), (sealed.code_digest, ADMIN_KEY));
    assert_eq!(signed_in.key, harness.admin.own_key().await.unwrap());
    assert!(signed_in.key.admin);
    let audit_log = std::fs::read_to_string(harness.audit_log()).unwrap();
    let last: Value = serde_json::from_str(audit_log.lines().last().unwrap()).unwrap();
    assert!(last["action"] == "sign_in" && last["key"] == "id-of-admin", "{last}");
    assert!(last["client"].is_string() && !audit_log.contains(&code));
}

#[tokio::test]
async fn only_a_well_formed_code_reaches_the_scheduler() {
    let harness = Harness::new().await;
    let send =
        |code: &str| error_of(harness.anonymous("POST /v1/sign-in").json(&json!({"code": code})));
    for code in ["", KEY, "sig_12", &format!("shr_{}", "z".repeat(40))] {
        assert_contains(&send(code).await, "401 unauthorized", "not valid");
    }
    assert_contains(&send(&"1".repeat(2000)).await, "413 too_large", "limit");
    harness.scheduler.assert_not_called().await;
}

#[tokio::test]
async fn a_share_links_code_is_no_key_and_works_until_its_key_is_revoked() {
    let harness = Harness::new().await;
    let (link, asked, record) = share(&harness, KEY, CreateShare::default()).await;
    assert_eq!((asked.scope, asked.sandbox()), (Some(Scope::Read.into()), "web"));
    let revoked = vec![record.digest.clone()];
    harness.apply_update(RouteUpdate { keys: vec![record], ..RouteUpdate::default() }).await;

    let visitor = harness.client_with(&link.code);
    assert_eq!(visitor.own_key().await.unwrap_err().code(), Some(Code::Unauthorized));
    let signed_in = visitor.sign_in(&link.code).await.unwrap();
    assert_eq!(visitor.sign_in(&link.code).await.unwrap(), signed_in);
    assert!(signed_in.key.share && asked.digest == ApiKey::new(&signed_in.secret).digest()[..]);
    let passed_on = harness.client_with(&signed_in.secret).create_sign_in_code().await;
    assert_eq!(passed_on.unwrap_err().code(), Some(Code::Forbidden));

    harness.apply_update(RouteUpdate { revoked, ..RouteUpdate::default() }).await;
    let (refused, _) = join!(visitor.sign_in(&link.code), async {
        harness.scheduler.expect::<()>("ListKeys").await.reply(ApiKeys::default())
    });
    assert_contains(&refused.unwrap_err().to_string(), "the share link", "revoked");
}

#[tokio::test]
async fn a_code_that_is_sent_in_place_of_a_keys_id_stays_out_of_the_audit_log() {
    let (harness, code) = (Harness::new().await, format!("shr_{}", "a".repeat(40)));
    let refused = error_of(harness.request(&format!("DELETE /v1/keys/{code}"))).await;
    assert_contains(&refused, "400 invalid_request", "share links");
    let audit_log = std::fs::read_to_string(harness.audit_log()).unwrap();
    assert!(audit_log.contains("(a secret)") && !audit_log.contains(&code), "{audit_log}");
}

#[tokio::test]
async fn a_share_link_always_expires_and_never_manages() {
    let harness = Harness::new().await;
    let expires_unix_ms = Some(Timestamp::now().unix_ms() + 3_600_000);
    let keys = vec![cluster::ApiKey { expires_unix_ms, ..key("cop_brief", "acme") }];
    harness.apply_update(RouteUpdate { keys, ..RouteUpdate::default() }).await;
    for (secret, ttl_s) in [(KEY, Some(86_400)), ("cop_brief", None)] {
        assert_eq!(share(&harness, secret, CreateShare::default()).await.1.ttl_s, ttl_s);
    }
    let any = CreateShare::default;
    for body in [any().scope(KeyScope::Manage), any().ttl_s(0), any().ttl_s(31 * 86_400)] {
        let refused = harness.client.create_share("web", &body).await.unwrap_err();
        assert_eq!(refused.code(), Some(Code::InvalidRequest), "{body:?}");
    }
}
