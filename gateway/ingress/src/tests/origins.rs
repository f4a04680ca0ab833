//! Which pages a browser lets call the API, and which responses may be pages. The system tests ask a
//! real browser.

use http::HeaderMap;
use tokio::join;

use super::{
    harness::*,
    ports::{EMPTY, GuestServer, port_request, token},
};

const ALLOW_ORIGIN: &str = "access-control-allow-origin";

async fn preflight(harness: &Harness, path: &str, origin: &str) -> HeaderMap {
    let request = harness.anonymous(&format!("OPTIONS {path}")).header("origin", origin);
    let request = request.header("access-control-request-method", "DELETE");
    let request = request.header("access-control-request-headers", "authorization");
    request.send().await.unwrap().error_for_status().unwrap().headers().clone()
}

#[tokio::test]
async fn only_an_allowed_origin_passes_a_preflight_on_either_front() {
    let harness = Harness::new().await;
    for path in ["/v1/sandboxes/web", "/sandboxes/sb1", "/process.Process/Start"] {
        let headers = preflight(&harness, path, ALLOWED_ORIGIN).await;
        assert_eq!(headers[ALLOW_ORIGIN], ALLOWED_ORIGIN);
        assert_eq!(headers["access-control-allow-headers"], "authorization");
        assert!(headers["access-control-allow-methods"].to_str().unwrap().contains("DELETE"));
        assert!(!headers.contains_key("access-control-allow-credentials"));
        for other in ["null", "http://app.test", "https://app.test:8443", "https://a.app.test"] {
            assert!(!preflight(&harness, path, other).await.contains_key(ALLOW_ORIGIN), "{other}");
        }
    }
    assert_eq!(std::fs::read(harness.audit_log()).unwrap(), b"");
}

#[tokio::test]
async fn an_allowed_origin_can_read_errors_and_their_headers() {
    let harness = Harness::new().await;
    let request = harness.anonymous("GET /v1/sandboxes").header("origin", ALLOWED_ORIGIN);
    let answer = request.send().await.unwrap();
    assert_eq!(answer.status(), 401);
    assert_eq!(answer.headers()[ALLOW_ORIGIN], ALLOWED_ORIGIN);
    assert_eq!(answer.headers()["access-control-expose-headers"], "*");
    assert!(answer.headers()["vary"].to_str().unwrap().contains("origin"));
}

#[tokio::test]
async fn a_ports_server_decides_for_itself_which_origins_it_allows() {
    let harness = Harness::new().await;
    let request = port_request(&harness, "/").header("origin", ALLOWED_ORIGIN);
    let request = request.header("coppice-port-token", token(&harness, 80).await);
    let (answer, _) = join!(request.send(), GuestServer::answer(&harness, EMPTY));
    let answer = answer.unwrap();
    assert!(answer.status() == 204 && !answer.headers().contains_key(ALLOW_ORIGIN));
}

#[tokio::test]
async fn an_allowed_origin_can_read_a_port_that_it_chooses_by_headers() {
    let harness = Harness::new().await;
    let request = harness.anonymous("GET /").header("origin", ALLOWED_ORIGIN);
    let request = request.header("coppice-sandbox-id", ID).header("coppice-port", 80);
    let request = request.header("coppice-port-token", token(&harness, 80).await);
    let (answer, _) = join!(request.send(), GuestServer::answer(&harness, EMPTY));
    assert_eq!(answer.unwrap().headers()[ALLOW_ORIGIN], ALLOWED_ORIGIN);
}

#[tokio::test]
async fn nothing_on_the_apis_origin_is_a_page_unless_it_states_a_policy_of_its_own() {
    let harness = Harness::new().await;
    let policy = async |path: &str| {
        let answer = harness.anonymous(&format!("GET {path}")).send().await.unwrap();
        assert_eq!(answer.headers()["x-content-type-options"], "nosniff", "{path}");
        answer.headers()["content-security-policy"].to_str().unwrap().to_owned()
    };
    // Each router that serves a guest's bytes is among these.
    let files = ["/v1/sandboxes/web/files", "/files?path=a.html", "/volumecontent/vo1/file"];
    for path in files.into_iter().chain(["/v1/openapi.json", "/sandboxes", "/nothing"]) {
        assert_contains(&policy(path).await, "sandbox", "default-src 'none'");
    }
    assert_eq!(policy("/extra").await, format!("http://*.localhost:{}", harness.address.port()));
    assert_contains(&error_of(port_request(&harness, "/extra")).await, "401", "coppice url");
}
