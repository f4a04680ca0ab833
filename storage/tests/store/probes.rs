//! What `coppice doctor --store` finds out about a store.

use coppice_storage::{Probe, Retention, Store, StoreConfig};
use object_store::ClientOptions;
use object_store::aws::{AwsAuthorizer, AwsCredential};
use object_store::client::{HttpConnector, HttpRequest, ReqwestConnector};

use crate::fixture::{Fixture, s3_config};
use crate::mock::{self, Mock};
use crate::servers::{self, ACCESS_KEY, SECRET_KEY, SPARE_BUCKET};

on_each_backend!(a_good_store_passes_and_keeps_nothing_of_the_probe);

async fn a_good_store_passes_and_keeps_nothing_of_the_probe(fixture: Fixture) {
    let store = fixture.open();
    let probe = store.probe().await.unwrap();
    assert!(probe.conditional_writes);
    assert_eq!(probe.retention, Retention::Freed);
    assert_eq!(store.object_dir("probes").names().await.unwrap(), [""; 0]);
    assert_eq!(store.object_dir("probes").get("none").await.unwrap(), None);
}

#[tokio::test]
async fn versioning_on_seaweedfs_is_noticed() {
    versioning_is_noticed(&servers::seaweedfs()).await;
}

#[tokio::test]
async fn versioning_on_minio_is_noticed() {
    versioning_is_noticed(&servers::minio()).await;
}

async fn versioning_is_noticed(endpoint: &str) {
    let url = format!("s3://{SPARE_BUCKET}/fleet");
    let store = Store::open(StoreConfig { url, ..s3_config(endpoint, "") }).unwrap();

    let body = "<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>";
    let mut request = HttpRequest::new(body.to_owned().into());
    *request.method_mut() = reqwest::Method::PUT;
    *request.uri_mut() = format!("{endpoint}/{SPARE_BUCKET}?versioning=").parse().unwrap();
    let keys =
        AwsCredential { key_id: ACCESS_KEY.into(), secret_key: SECRET_KEY.into(), token: None };
    AwsAuthorizer::new(&keys, "s3", "us-east-1").try_authorize(&mut request, None).unwrap();
    let client = ReqwestConnector::default().connect(&ClientOptions::new().with_allow_http(true));
    assert_eq!(client.unwrap().execute(request).await.unwrap().status(), 200);

    let probe = store.probe().await.unwrap();
    assert!(probe.conditional_writes);
    assert_eq!(probe.retention, Retention::Forever);
}

/// Probes a versioned bucket that gives `conditional` as the status of every conditional write.
async fn probe(conditional: u16, lifecycle: (u16, String)) -> Probe {
    let mut object = None::<(String, String)>;
    let s3 = Mock::start(move |request| {
        let asks = |name: &str| request.query.contains_key(name);
        match &*request.method {
            "PUT" if request.headers.contains_key("if-none-match") => (conditional, String::new()),
            "PUT" => {
                object = Some((request.path.replace("/coppice/", ""), request.body.clone()));
                (200, String::new())
            }
            "GET" if asks("versioning") => (200, "<V><Status>Enabled</Status></V>".into()),
            "GET" if asks("lifecycle") => lifecycle.clone(),
            "GET" if asks("list-type") => mock::page(&[object.clone().unwrap().0], ""),
            "GET" => (200, object.clone().unwrap().1),
            _ => {
                let key = object.clone().unwrap().0;
                (200, format!("<DeleteResult><Deleted><Key>{key}</Key></Deleted></DeleteResult>"))
            }
        }
    });
    let s3 = s3.await;
    Store::open(s3_config(&s3.url, "fleet")).unwrap().probe().await.unwrap()
}

#[tokio::test]
async fn a_store_that_ignores_or_lacks_conditional_writes_is_found_out() {
    for status in [200, 501] {
        let probe = probe(status, mock::error(404, "NoSuchLifecycleConfiguration")).await;
        assert!(!probe.conditional_writes);
        assert_eq!(probe.retention, Retention::Forever);
    }
}

#[tokio::test]
async fn lifecycle_rules_that_cannot_be_read_are_reported() {
    let retention = probe(412, mock::error(403, "AccessDenied")).await.retention;
    assert_eq!(retention, Retention::Unknown("403 Forbidden".into()));
}

#[tokio::test]
async fn only_a_rule_that_expires_every_deleted_chunk_counts() {
    let rule = |status: &str, filter: &str, kept: &str| {
        format!(
            "<Rule><ID>a</ID>{filter}<Status>{status}</Status><NoncurrentVersionExpiration>\
             <NoncurrentDays>7</NoncurrentDays>{kept}</NoncurrentVersionExpiration></Rule>"
        )
    };
    let filtered = |filter: &str| rule("Enabled", &format!("<Filter>{filter}</Filter>"), "");
    let tag = "<Tag><Key>a</Key><Value>b</Value></Tag>";
    let partial = [
        rule("Disabled", "", ""),
        rule("Enabled", "<Prefix>other/</Prefix>", ""),
        rule("Enabled", "", "<NewerNoncurrentVersions>1</NewerNoncurrentVersions>"),
        filtered("<Prefix>fleet/chunks/a</Prefix>"),
        filtered("<ObjectSizeGreaterThan>9</ObjectSizeGreaterThan>"),
        filtered(tag),
        filtered(&format!("<And><Prefix>fleet</Prefix>{tag}</And>")),
        "<Rule><Status>Enabled</Status><Expiration><Days>1</Days></Expiration></Rule>".into(),
    ]
    .concat();
    for (last_rule, expected) in [
        (String::new(), Retention::Forever),
        (filtered(""), Retention::Days(7)),
        (filtered("<Prefix>fleet/</Prefix>"), Retention::Days(7)),
    ] {
        let rules =
            format!("<LifecycleConfiguration>{partial}{last_rule}</LifecycleConfiguration>");
        assert_eq!(probe(412, (200, rules)).await.retention, expected, "{last_rule}");
    }
}
