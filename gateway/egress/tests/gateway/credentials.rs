//! A credential reaches its host, and nothing else.

use coppice_egress::Access;
use coppice_proto::network::{BasicAuth, Credential, SecretValue};
use http::Request;

use crate::{
    guest::{H1, H2},
    harness::{Harness, allow},
};

const VALUE: &str = "s3cr3t-value";

fn bearer(host: &str, path_prefix: &str) -> Access {
    let mut access = allow(&["*.test"]);
    access.network.credentials.push(Credential {
        host: host.into(),
        path_prefix: path_prefix.into(),
        header: "Authorization".into(),
        value: "Bearer ${secret.KEY}".into(),
        basic: None,
    });
    access.secrets.push(SecretValue {
        name: "KEY".into(),
        value: VALUE.into(),
        hosts: vec![host.into()],
    });
    access
}

/// The `Authorization` headers of the one request that arrived.
#[track_caller]
fn sent(harness: &Harness) -> Vec<String> {
    let request = harness.servers.only_request();
    request.headers.get_all("authorization").iter().map(|it| it.to_str().unwrap().into()).collect()
}

pub async fn a_credential_replaces_the_guests_header() {
    let harness = Harness::new().await;
    let guest = harness.guest(bearer("api.test", "")).await;
    for protocol in [H1, H2] {
        let request = Request::get("https://api.test/").header("x-forwarded-host", "other.test");
        let request = request.header("authorization", "one").header("authorization", "two");
        guest.https("api.test", protocol).await.fetch(request).await.is_served();
        let seen = harness.servers.only_request().headers;
        assert_eq!(Vec::from_iter(seen.get_all("authorization")), ["Bearer s3cr3t-value"]);
        assert!(!seen.contains_key("x-forwarded-host"));
    }
}

pub async fn basic_credentials_work_under_public_and_on_other_ports() {
    let harness = Harness::new().await;
    let mut access = bearer("git.test", "");
    let basic = Some(BasicAuth { username: "git".into(), password: "${secret.KEY}".into() });
    access.network.credentials =
        vec![Credential { host: "git.test".into(), basic, ..Credential::default() }];
    access.network.allow = vec!["public".into()];
    let guest = harness.guest(access).await;
    for url in ["https://git.test/", "https://git.test:8443/"] {
        guest.get(url).await.is_served();
        assert_eq!(sent(&harness), ["Basic Z2l0OnMzY3IzdC12YWx1ZQ=="]);
    }
}

pub async fn a_credential_goes_only_to_its_host_and_path_over_https() {
    let harness = Harness::new().await;
    let guest = harness.guest(bearer("api.test", "/v1")).await;
    for url in [
        "http://api.test/v1/x",
        "https://other.test/v1/x",
        "https://sub.api.test/v1/x",
        "https://api.test/v2?/v1",
        "https://api.test/v10",
        "https://api.test/v1/../admin",
        "https://api.test/v1/%2e%2E%2fadmin",
    ] {
        guest.get(url).await.is_served();
        assert_eq!(sent(&harness), [""; 0], "{url}");
    }
    guest.get("https://api.test/v1/a%2Fb?up=..").await.is_served();
    assert_eq!(sent(&harness).len(), 1);
}

pub async fn a_trace_request_gets_no_credential() {
    let harness = Harness::new().await;
    let guest = harness.guest(bearer("api.test", "")).await;
    let mut client = guest.https("api.test", H1).await;
    for (method, header, value, credentials) in [
        ("TRACE", "accept", "*/*", 0),
        ("POST", "x-http-method-override", "TRACE", 0),
        ("POST", "x_http_method", "get, track", 0),
        ("POST", "x-http-method-override", "PATCH", 1),
    ] {
        let request = Request::builder().method(method).uri("https://api.test/");
        client.fetch(request.header(header, value)).await.is_served();
        assert_eq!(sent(&harness).len(), credentials, "{method} with {header}: {value}");
    }
}

pub async fn a_redirect_is_left_to_the_guest_and_carries_no_credential() {
    let harness = Harness::new().await;
    let guest = harness.guest(bearer("api.test", "")).await;
    guest.get("https://api.test/redirect").await.is(302, "");
    assert_eq!(sent(&harness).len(), 1);
    guest.get_at("api.test", "https://other.test/").await.is_served();
    assert_eq!(sent(&harness), [""; 0]);
}

pub async fn a_credential_grants_no_access_and_is_one_sandboxs_own() {
    let harness = Harness::new().await;
    let mut access = bearer("api.test", "");
    access.network.allow = vec!["other.test".into()];
    let (holder, neighbour) =
        (harness.guest(access).await, harness.guest(allow(&["api.test"])).await);
    holder.get_at("other.test", "https://api.test/").await.is(403, "no rule");
    harness.servers.assert_untouched();
    neighbour.get("https://api.test/").await.is_served();
    assert_eq!(sent(&harness), [""; 0]);
}

pub async fn nothing_is_sent_to_a_server_that_is_not_verified() {
    let harness = Harness::new().await;
    let guest = harness.guest(bearer("*.test", "")).await;
    for name in ["untrusted.test", "misnamed.test"] {
        let answer = guest.get(&format!("https://{name}/")).await;
        answer.is(502, "invalid peer certificate");
        assert!(!answer.text.contains(VALUE) && harness.servers.requests().is_empty());
    }
    guest.get("https://api.test/").await.is_served();
    assert_eq!(sent(&harness).len(), 1);
    assert!(!harness.log(&guest).await.concat().contains(VALUE));
}

pub async fn rotation_and_deletion_reach_an_open_connection() {
    let harness = Harness::new().await;
    let mut access = bearer("api.test", "");
    let guest = harness.guest(access.clone()).await;
    let mut client = guest.https("api.test", H2).await;
    client.get("https://api.test/").await.is_served();
    assert_eq!(sent(&harness), ["Bearer s3cr3t-value"]);

    access.secrets[0].value = "rotated".into();
    harness.update(&guest, access.clone()).await;
    client.get("https://api.test/").await.is_served();
    assert_eq!(sent(&harness), ["Bearer rotated"]);

    access.secrets[0].hosts = vec!["other.test".into()];
    harness.update(&guest, access.clone()).await;
    client.get("https://api.test/").await.is(403, "`KEY`, which may not go to this host");
    access.secrets.clear();
    harness.update(&guest, access).await;
    client.get("https://api.test/").await.is(403, "`KEY`, which does not exist");
    assert!(harness.servers.requests().is_empty());
}

pub async fn a_value_cannot_add_a_header_line() {
    let harness = Harness::new().await;
    let mut access = bearer("api.test", "");
    let guest = harness.guest(access.clone()).await;
    access.secrets[0].value = format!("{VALUE}\r\nX-Extra: 1");
    assert!(!format!("{access:?}").contains(VALUE));
    let error = harness.egress.update(&guest.name, access).await.unwrap_err().to_string();
    assert!(error.contains("line break") && !error.contains(VALUE), "{error}");
    guest.get("https://api.test/").await.is_served();
    assert_eq!(sent(&harness), ["Bearer s3cr3t-value"]);
}
