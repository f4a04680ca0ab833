//! Temporary keys are fetched and renewed, and their issuer's failures are named.

use std::time::{Duration, SystemTime};
use std::{collections::HashMap, fs};

use coppice_storage::{Credentials, Error, Outage, Store};
use futures::future::try_join_all;

use crate::fixture::s3_config;
use crate::mock::{self, Mock};

const HOUR: Duration = Duration::from_secs(3600);
/// Keys that last this long are renewed within three seconds.
const BRIEF: Duration = Duration::from_secs(4);

fn expiry(life: Duration) -> String {
    humantime::format_rfc3339_seconds(SystemTime::now() + life).to_string()
}

fn container_keys(name: &str, life: Duration) -> (u16, String) {
    let keys = serde_json::json!({
        "AccessKeyId": name,
        "SecretAccessKey": "hush",
        "Token": format!("{name}-session"),
        "Expiration": expiry(life),
    });
    (200, keys.to_string())
}

fn sts_keys(name: &str, life: Duration) -> (u16, String) {
    let answer = format!(
        "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
         <AccessKeyId>{name}</AccessKeyId><SecretAccessKey>hush</SecretAccessKey>\
         <SessionToken>{name}-session</SessionToken><Expiration>{}</Expiration></Credentials>\
         </AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>",
        expiry(life)
    );
    (200, answer)
}

fn credentials(variables: &[(&str, &str)]) -> Credentials {
    let variables: HashMap<_, _> = variables.iter().copied().collect();
    Credentials::from_variables(&|name| variables.get(name).map(ToString::to_string)).unwrap()
}

fn from_agent(agent: &Mock) -> Credentials {
    credentials(&[("AWS_CONTAINER_CREDENTIALS_FULL_URI", &agent.url)])
}

/// A store whose bucket is empty, and shows which keys signed each request.
struct Observed {
    store: Store,
    s3: Mock,
}

impl Observed {
    async fn open(credentials: Credentials) -> Self {
        let s3 = Mock::start(|_| mock::page(&[], "")).await;
        let mut config = s3_config(&s3.url, "prefix");
        config.s3.credentials = Some(credentials);
        Self { store: Store::open(config).unwrap(), s3 }
    }

    /// Makes a request, and returns the id of the keys that signed it.
    async fn signer(&self) -> String {
        self.store.objects().await.unwrap();
        let headers = self.s3.requests().pop().unwrap().headers;
        let id = headers["authorization"].split(['=', '/']).nth(1).unwrap();
        assert_eq!(headers["x-amz-security-token"], format!("{id}-session"));
        id.to_owned()
    }

    /// The issuer names keys after the token in `file`, so this shows that it is read again.
    async fn assert_renewed_from(&self, file: &str) {
        fs::write(file, "first\n").unwrap();
        assert_eq!(self.signer().await, "first");
        fs::write(file, "second\n").unwrap();
        let renewed = async {
            while self.signer().await != "second" {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), renewed).await.unwrap();
    }
}

#[tokio::test]
async fn web_identity_keys_are_renewed_with_the_rotated_token() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let file = file.path().to_str().unwrap();
    let sts = Mock::start(|it| sts_keys(&mock::form(&it.body)["WebIdentityToken"], BRIEF)).await;
    let identity = credentials(&[
        ("AWS_WEB_IDENTITY_TOKEN_FILE", file),
        ("AWS_ROLE_ARN", "arn:aws:iam::1:role/coppice"),
        ("AWS_ENDPOINT_URL_STS", &sts.url),
        ("AWS_ALLOW_HTTP", "true"),
    ]);
    Observed::open(identity).await.assert_renewed_from(file).await;
    let request = sts.requests().remove(0);
    let form = mock::form(&request.body);
    assert_eq!((&*request.method, &*form["Action"]), ("POST", "AssumeRoleWithWebIdentity"));
    assert_eq!(form["RoleArn"], "arn:aws:iam::1:role/coppice");
}

#[tokio::test]
async fn container_keys_are_renewed_with_the_rotated_token() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let file = file.path().to_str().unwrap();
    let agent = Mock::start(|it| container_keys(&it.headers["authorization"], BRIEF)).await;
    let container = credentials(&[
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &agent.url),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN", "overridden"),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", file),
    ]);
    Observed::open(container).await.assert_renewed_from(file).await;
}

#[tokio::test]
async fn an_idle_store_renews_its_keys() {
    let (asked, mut requests) = tokio::sync::mpsc::unbounded_channel();
    let agent = Mock::start(move |_| {
        _ = asked.send(());
        container_keys("a", BRIEF)
    })
    .await;
    let observed = Observed::open(from_agent(&agent)).await;
    assert_eq!(observed.signer().await, "a");
    while requests.try_recv().is_ok() {}
    tokio::time::timeout(Duration::from_secs(60), requests.recv()).await.unwrap().unwrap();
}

#[tokio::test]
async fn requests_share_one_fetch_which_is_retried() {
    let mut answers = [mock::error(500, "Internal"), mock::error(400, "Throttling")].into_iter();
    let agent =
        Mock::start(move |_| answers.next().unwrap_or_else(|| container_keys("a", HOUR))).await;
    let observed = Observed::open(from_agent(&agent)).await;
    try_join_all((0..8).map(|_| observed.store.objects())).await.unwrap();
    observed.store.set_credentials(from_agent(&agent)).unwrap();
    assert_eq!(observed.signer().await, "a");
    assert_eq!(agent.requests().len(), 3);
}

#[tokio::test]
async fn an_open_store_changes_from_one_kind_of_credentials_to_another() {
    let keys = credentials(&[
        ("AWS_ACCESS_KEY_ID", "fixed"),
        ("AWS_SECRET_ACCESS_KEY", "hush"),
        ("AWS_SESSION_TOKEN", "fixed-session"),
    ]);
    let agent = Mock::start(|_| container_keys("issued", HOUR)).await;
    let observed = Observed::open(keys.clone()).await;
    for (credentials, signer) in [(from_agent(&agent), "issued"), (keys, "fixed")] {
        observed.store.set_credentials(credentials).unwrap();
        assert_eq!(observed.signer().await, signer);
    }
}

#[tokio::test]
async fn an_issuer_that_gives_no_keys_fails_the_request_at_once() {
    for (answer, cause) in [
        (mock::error(400, "InvalidIdentityToken"), "InvalidIdentityToken"),
        // This must not pass for a missing object or bucket.
        (mock::error(404, "NoSuchBucket"), "404 Not Found"),
        ((200, "{}".into()), "missing field `AccessKeyId`"),
        ((200, " ".repeat(100_000)), "longer than 64 KiB"),
        (container_keys("two\nlines", HOUR), "not allowed"),
    ] {
        let agent = Mock::start(move |_| answer.clone()).await;
        let observed = Observed::open(from_agent(&agent)).await;
        let error = observed.store.claim("oak").await.unwrap_err();
        assert!(matches!(error, Error::Store { outage: Outage::Denied, .. }), "{error}");
        let message = error.to_string();
        assert!(message.contains(cause) && message.contains(&agent.url), "{message}");
        assert_eq!((agent.requests().len(), observed.s3.requests().len()), (1, 0));
    }
}
