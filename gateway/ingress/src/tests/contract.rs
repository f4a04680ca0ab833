//! What clients may rely on: the OpenAPI file, the manual, and room to grow.

use std::{env, fs, path::PathBuf};

use coppice_proto::{
    Code,
    api::{Sandbox, SandboxState},
    cluster,
};
use serde_json::{Value, json};

use super::harness::*;

fn doc(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "../../docs", name].iter().collect()
}

async fn served(harness: &Harness) -> String {
    harness.anonymous("GET /v1/openapi.json").send().await.unwrap().text().await.unwrap()
}

#[tokio::test]
async fn the_openapi_file_is_the_one_that_is_served() {
    let served = served(&Harness::new().await).await;
    if env::var_os("UPDATE_OPENAPI").is_some() {
        fs::write(doc("openapi.json"), &served).unwrap();
    }
    assert!(
        fs::read_to_string(doc("openapi.json")).unwrap() == served,
        "docs/openapi.json is out of date; regenerate it with \
         `UPDATE_OPENAPI=1 cargo test -p coppice-ingress openapi`"
    );
}

#[tokio::test]
async fn every_reference_in_the_openapi_file_resolves() {
    let text = served(&Harness::new().await).await;
    let document: Value = serde_json::from_str(&text).unwrap();
    let references: Vec<_> = text.split(r##""$ref": "#"##).skip(1).collect();
    assert!(!references.is_empty());
    for rest in references {
        let (pointer, _) = rest.split_once('"').unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer} is missing");
    }
}

#[tokio::test]
async fn every_route_under_v1_needs_a_key_but_the_one_that_gives_it() {
    let harness = Harness::new().await;
    let document: Value = serde_json::from_str(&served(&harness).await).unwrap();
    let paths = document["paths"].as_object().unwrap();
    assert!(paths.contains_key("/v1/sandboxes"));
    let is_closed = |path: &str| path.starts_with("/v1/") && path != "/v1/sign-in";
    for (path, methods) in paths.iter().filter(|(path, _)| is_closed(path)) {
        for method in methods.as_object().unwrap().keys() {
            let line = format!("{} {}", method.to_uppercase(), path.replace(['{', '}'], ""));
            assert_contains(
                &error_of(harness.anonymous(&line)).await,
                "401 unauthorized",
                "Bearer",
            );
        }
    }
}

#[test]
fn the_manual_lists_every_error_code_with_its_status() {
    let manual = fs::read_to_string(doc("api.md")).unwrap();
    // These two never leave the cluster.
    for code in Code::ALL.iter().filter(|code| !matches!(code, Code::NotIdle | Code::StaleEpoch)) {
        let retry = if code.retryable() { "yes" } else { "no" };
        let row = format!("| {} | `{}` | {retry} |", code.http_status(), code.name());
        assert!(manual.contains(&row), "docs/api.md lacks {row}");
    }
}

#[test]
fn a_client_reads_a_later_servers_fields_and_states() {
    let mut later = json!(Sandbox::from(cluster::Sandbox::default()));
    later["state"] = json!("migrating");
    later["gpus"] = json!(2);
    later["network"] = json!({"proxy": 1, "allow": [{"host": "a.test", "tls": "new", "via": 1}]});
    assert_eq!(serde_json::from_value::<Sandbox>(later).unwrap().state, SandboxState::Unknown);
}
