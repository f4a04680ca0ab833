//! The HTTP client for tenants' URLs. Every address here is in the test's own namespace.

use coppice_egress::{HttpClient, HttpError};
use http::{Request, StatusCode};
use http_body_util::BodyExt;

use crate::{
    harness::{HOST, Harness, SHARED},
    servers::full,
};

pub async fn get(client: &HttpClient, url: &str) -> Result<StatusCode, HttpError> {
    let (head, body) = client.send(Request::get(url).body(full("")).unwrap()).await?.into_parts();
    body.collect().await.unwrap();
    Ok(head.status)
}

pub async fn it_reaches_public_servers_and_follows_no_redirect() {
    let harness = Harness::new().await;
    let client = harness.client(&[]);
    for url in ["https://a.test/in?a=1", "http://a.test:8080/in?a=1"] {
        assert_eq!(get(&client, url).await.unwrap(), 200);
        assert_eq!(harness.servers.only_request().uri, "/in?a=1");
    }
    assert_eq!(get(&client, "https://a.test/redirect").await.unwrap(), 302);
    assert_eq!(harness.servers.only_request().headers["host"], "a.test");
    assert!(harness.resolver.asked().iter().all(|name| name == "a.test."));
}

pub async fn it_refuses_what_a_guest_may_not_reach() {
    let harness = Harness::new().await;
    let client = harness.client(&["internal=corp.test"]);
    client.set_fleet(vec!["203.0.113.8/32".parse().unwrap()]);
    harness.resolver.set("inside.test", &["10.9.0.5"]);
    for (host, why) in [
        ("127.0.0.1", "loopback"),
        ("[::ffff:10.9.0.5]", "private"),
        ("inside.test", "private"),
        (HOST, "platform's own"),
        ("203.0.113.8", "platform's own"),
        ("git.corp.test", "internal zones"),
        ("0x7f000001", "not valid"),
        ("me:secret@a.test", "password"),
    ] {
        let url = format!("http://{host}/");
        let checked = client.check(&url.parse().unwrap()).await.unwrap_err();
        for error in [checked, get(&client, &url).await.unwrap_err()] {
            assert!(error.is_refusal() && error.to_string().contains(why), "{host}: {error}");
        }
    }
    harness.servers.assert_untouched();
    let opened = harness.client(&["open=10.9.0.0/24"]);
    assert_eq!(get(&opened, "http://inside.test/").await.unwrap(), 200);
}

pub async fn it_checks_a_name_again_for_each_connection() {
    let harness = Harness::new().await;
    let (client, url) = (harness.client(&[]), "http://moving.test/close");
    harness.resolver.set("moving.test", &["10.9.0.5", SHARED]);
    assert_eq!(get(&client, url).await.unwrap(), 200);
    harness.resolver.set("moving.test", &["10.9.0.5"]);
    assert!(get(&client, url).await.unwrap_err().is_refusal());
    assert_eq!(harness.servers.connections(), [SHARED]);
}

pub async fn it_sends_nothing_to_a_server_that_is_not_verified() {
    let harness = Harness::new().await;
    for url in ["https://untrusted.test/", "https://misnamed.test/"] {
        let error = get(&harness.client(&[]), url).await.unwrap_err();
        assert!(!error.is_refusal() && error.to_string().contains("certificate"), "{error}");
    }
    assert!(harness.servers.requests().is_empty());
}
