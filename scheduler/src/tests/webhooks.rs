//! Webhooks, whose receivers listen on loopback ports of their own.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use axum::{Router, routing::post};
use coppice_egress::{HttpClient, OutboundConfig};
use coppice_proto::{
    api,
    cluster::{delivery::Outcome, webhooks_client::WebhooksClient},
};
use http::StatusCode;
use parking_lot::Mutex;
use tokio::net::TcpListener;

use super::*;
use crate::{backup, ledger::Ledger};

macro_rules! webhooks {
    ($cluster:expr, $($call:tt)*) => { send!(WebhooksClient::new($cluster.channel()), $($call)*) };
}

/// It answers 500 to the events of a sandbox named `refused`, until it is repaired.
#[derive(Default)]
struct Receiver {
    is_repaired: AtomicBool,
    /// Each accepted event, as its sandbox's name and its type.
    accepted: Mutex<Vec<String>>,
}

impl Receiver {
    async fn start() -> (Arc<Self>, String) {
        let (receiver, (listener, url)) = (Arc::<Self>::default(), listen_on_loopback().await);
        let serving = receiver.clone();
        let routes = Router::new().route("/", post(async move |body: String| serving.take(&body)));
        tokio::spawn(axum::serve(listener, routes).into_future());
        (receiver, url)
    }

    fn take(&self, body: &str) -> StatusCode {
        let event: api::LifecycleEvent = serde_json::from_str(body).unwrap();
        let name = event.sandbox.unwrap().name.unwrap_or_default();
        if name == "refused" && !self.is_repaired.load(SeqCst) {
            return StatusCode::INTERNAL_SERVER_ERROR;
        }
        self.accepted.lock().push(format!("{name} {}", event.kind));
        StatusCode::OK
    }

    /// Waits until it has accepted this event, and takes all that it has accepted.
    async fn take_through(&self, last: &str) -> Vec<String> {
        until(last, async || self.accepted.lock().iter().any(|it| it == last).then_some(())).await;
        std::mem::take(&mut self.accepted.lock())
    }
}

async fn listen_on_loopback() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    (listener, url)
}

fn to(url: &str) -> Webhook {
    Webhook { url: url.into(), enabled: true, ..Webhook::default() }
}

fn new(webhook: Webhook) -> CreateWebhookRequest {
    CreateWebhookRequest { webhook: Some(webhook), secret: None }
}

impl TestCluster {
    async fn with_loopback_open() -> Self {
        let open_ranges = vec!["127.0.0.1/32".parse().unwrap()];
        let client = HttpClient::new(&OutboundConfig { open_ranges, ..Default::default() });
        Self::with(|config| config.http_client = client.unwrap()).await
    }

    async fn add_webhook(&self, webhook: Webhook) -> String {
        webhooks!(self, create_webhook, new(webhook)).await.unwrap().webhook.unwrap().id
    }

    async fn deliveries(&self, webhook: &str, outcome: Outcome) -> Vec<Delivery> {
        let (webhook, outcome) = (webhook.into(), Some(outcome.into()));
        let request = ListDeliveriesRequest { webhook, outcome, sandbox: None };
        webhooks!(self, list_deliveries, request).await.unwrap().items
    }
}

#[tokio::test]
async fn a_silent_receiver_delays_no_other_and_each_gets_only_what_it_asked_for() {
    let cluster = TestCluster::with_loopback_open().await;
    cluster.create("earlier").await;
    let (_silent, silent_url) = listen_on_loopback().await;
    let ((all, all_url), (some, some_url)) = (Receiver::start().await, Receiver::start().await);
    let labels = BTreeMap::from([("team".to_owned(), "a".to_owned())]);
    let events = vec!["sandbox.deleted".into()];
    let silent = cluster.add_webhook(to(&silent_url)).await;
    cluster.add_webhook(to(&all_url)).await;
    cluster.add_webhook(Webhook { events, labels: labels.clone(), ..to(&some_url) }).await;

    call!(cluster, delete_sandbox, of("earlier")).await.unwrap();
    assert_eq!(all.take_through("earlier sandbox.deleted").await.len(), 1);
    call!(cluster, create_sandbox, CreateRequest { labels, ..named("a") }).await.unwrap();
    call!(cluster, delete_sandbox, of("a")).await.unwrap();
    let expected = ["a sandbox.starting", "a sandbox.running", "a sandbox.deleted"];
    assert_eq!(all.take_through(expected[2]).await, expected);
    assert_eq!(some.take_through(expected[2]).await, expected[2..]);
    let silent = webhooks!(cluster, get_webhook, WebhookRequest { id: silent }).await.unwrap();
    assert!(silent.pending_since_unix_ms.is_some());
}

#[tokio::test]
async fn a_new_leader_has_the_log_and_sends_only_what_is_unfinished() {
    let mut cluster = TestCluster::with_loopback_open().await;
    let (receiver, url) = Receiver::start().await;
    let id = cluster.add_webhook(to(&url)).await;
    let refused = cluster.create("refused").await.id;
    cluster.create("a").await;
    assert_eq!(receiver.take_through("a sandbox.running").await.len(), 2);
    let is_saved =
        |it: &Ledger| it.webhooks.get(&id).unwrap().progress.pending.keys().eq([&refused]);
    let replica = cluster.scheduler.leader_now().replica.clone();
    until("saved progress", async || replica.read_local(is_saved).then_some(())).await;
    drop(replica);

    cluster.restart().await;
    assert_eq!(cluster.deliveries(&id, Outcome::Delivered).await.len(), 2);
    let first = cluster.deliveries(&id, Outcome::Failed).await.pop().unwrap();
    assert_eq!((first.sandbox, first.attempt, first.status), (refused, 1, Some(500)));
    receiver.is_repaired.store(true, SeqCst);
    let expected = ["refused sandbox.starting", "refused sandbox.running"];
    assert_eq!(receiver.take_through(expected[1]).await, expected);

    let logs = async || cluster.config.store.object_dir("webhooks").names().await.unwrap();
    assert_eq!(logs().await, [&*id]);
    webhooks!(cluster, delete_webhook, WebhookRequest { id }).await.unwrap();
    until("deletion of the log", async || logs().await.is_empty().then_some(())).await;
}

#[tokio::test]
async fn a_webhook_that_is_enabled_again_starts_from_then() {
    let cluster = TestCluster::with_loopback_open().await;
    let (receiver, url) = Receiver::start().await;
    let id = cluster.add_webhook(to(&url)).await;
    for (enabled, name) in [(false, "missed"), (true, "a")] {
        let (id, enabled) = (id.clone(), Some(enabled));
        let change = UpdateWebhookRequest { id, enabled, ..Default::default() };
        webhooks!(cluster, update_webhook, change).await.unwrap();
        cluster.create(name).await;
    }
    let expected = ["a sandbox.starting", "a sandbox.running"];
    assert_eq!(receiver.take_through(expected[1]).await, expected);
}

#[tokio::test]
async fn an_address_is_checked_when_a_webhook_is_made_and_at_each_delivery() {
    let mut cluster = TestCluster::with_loopback_open().await;
    let (receiver, url) = Receiver::start().await;
    let id = cluster.add_webhook(to(&url)).await;
    cluster.config.http_client = HttpClient::default();
    cluster.restart().await;

    let refusal = webhooks!(cluster, create_webhook, new(to(&url))).await.unwrap_err();
    assert!(refusal.code == Code::InvalidRequest && refusal.message.contains("loopback"));
    cluster.create("a").await;
    let failed = until("a failure", async || cluster.deliveries(&id, Outcome::Failed).await.pop());
    assert!(failed.await.error().contains("loopback"));
    assert!(receiver.accepted.lock().is_empty());
}

#[tokio::test]
async fn bad_settings_and_one_webhook_too_many_are_refused_by_name() {
    let cluster = TestCluster::with_loopback_open().await;
    let (_listener, url) = listen_on_loopback().await;
    let with_event = |name: &str| Webhook { events: vec![name.into()], ..to(&url) };
    for (webhook, named) in [
        (to(""), "`url`"),
        (to(&url.replace("http", "ftp")), "https://"),
        (to(&url.replace("//", "//me:pa55word@")), "password"),
        (to(&format!("{url}{}", "a".repeat(2048))), "2048 bytes"),
        (with_event("sandbox.died"), "sandbox.failed"),
        (with_event("worker.lost"), "no tenant"),
        (Webhook { description: "a".repeat(257), ..to(&url) }, "description"),
    ] {
        let Error { code, message } =
            webhooks!(cluster, create_webhook, new(webhook)).await.unwrap_err();
        assert!(code == Code::InvalidRequest && message.contains(named), "{message}");
        assert!(!message.contains("pa55word"));
    }

    let first = webhooks!(cluster, create_webhook, new(to(&url)), "key").await.unwrap();
    for _ in 1..16 {
        cluster.add_webhook(to(&url)).await;
    }
    let refusal = webhooks!(cluster, create_webhook, new(to(&url))).await.unwrap_err();
    assert_eq!(refusal.code, Code::LimitExceeded);
    assert_eq!(webhooks!(cluster, create_webhook, new(to(&url)), "key").await.unwrap(), first);

    let (id, stranger) =
        (first.webhook.unwrap().id, Call { tenant: "b".into(), ..Call::default() });
    let mut client = WebhooksClient::new(cluster.channel());
    let list = client.list_webhooks(stranger.request(Empty {})).await.unwrap();
    assert!(list.into_inner().items.is_empty());
    let deleted = client.delete_webhook(stranger.request(WebhookRequest { id })).await;
    assert_eq!(Error::from(deleted.unwrap_err()).code, Code::NotFound);
}

#[tokio::test]
async fn a_restore_under_a_new_key_keeps_secrets_sealed_and_revives_no_deleted_webhook() {
    let mut cluster = TestCluster::with_loopback_open().await;
    let (_listener, url) = listen_on_loopback().await;
    let kept = webhooks!(cluster, create_webhook, new(to(&url)), "key").await.unwrap();
    let deleted = cluster.add_webhook(to(&url)).await;
    let stored = cluster.scheduler.leader_now().replica.read_local(|it| it.webhooks.iter_frozen());
    assert!(stored.into_iter().all(|it| !it.secret.windows(6).any(|part| part == b"whsec_")));
    cluster.back_up().await;
    webhooks!(cluster, delete_webhook, WebhookRequest { id: deleted }).await.unwrap();
    let logged =
        async || cluster.config.store.object_dir("revocations").names().await.unwrap().pop();
    until("a logged revocation", logged).await;
    cluster.stop().await;

    let former = std::mem::replace(&mut cluster.config.cluster_key, ClusterKey::generate());
    cluster.config.data_dir = cluster.dir.path().join("new");
    backup::restore(&cluster.config, None, Some(&former)).await.unwrap();
    (cluster.scheduler, cluster.server) =
        TestCluster::serve(&cluster.config, cluster.dir.path()).await;
    assert_eq!(webhooks!(cluster, create_webhook, new(to(&url)), "key").await.unwrap(), kept);
    let all = webhooks!(cluster, list_webhooks, Empty {}).await.unwrap().items;
    assert_eq!(all, [kept.webhook.unwrap()]);
}
