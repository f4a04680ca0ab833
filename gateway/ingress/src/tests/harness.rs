//! The test harness: an ingress between a mock scheduler and a mock worker, with one running
//! sandbox.

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use axum::{Router, routing::get};
use coppice_client::Client;
use coppice_mesh::{Dialer, Schedulers};
use coppice_proto::{
    ApiKey,
    agent::{self, Event, RunRequest, event::Kind},
    api::ErrorBody,
    cluster::{self, Empty, Route, RouteUpdate, Sandbox, SandboxRequest, State},
    disks::{OpenRequest, Opened},
};
use http::Method;
use parking_lot::Mutex;
use reqwest::RequestBuilder;
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    task::JoinHandle,
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::mock_server::{MockServer, ReplyStream, TEST_TIMEOUT};
use crate::{Config, Tls, limits::Limits};

pub const KEY: &str = "cop_user";
pub const ADMIN_KEY: &str = "cop_admin";
pub const OTHER_TENANT_KEY: &str = "cop_stranger";
/// The sandbox, whose name is `web`.
pub const ID: &str = "sb1";
pub const PORT_KEY: &[u8] = b"signs port tokens";
pub const ALLOWED_ORIGIN: &str = "https://app.test";
pub const TICKET: &str = "ticket";
pub const EPOCH: u64 = 7;
/// For a time limit that a test means to reach.
pub const SHORT: Duration = Duration::from_millis(100);

pub struct Harness {
    pub client: Client,
    pub admin: Client,
    pub scheduler: MockServer,
    pub worker: MockServer,
    pub watch: ReplyStream<RouteUpdate>,
    pub shutdown: CancellationToken,
    pub served: JoinHandle<coppice_proto::Result<()>>,
    pub address: SocketAddr,
    /// The callee of each link that the ingress made.
    pub dialled: Arc<Mutex<Vec<String>>>,
    pub dir: TempDir,
    http: reqwest::Client,
}

impl Harness {
    pub async fn new() -> Self {
        Self::with_limits(Limits::DEFAULT).await
    }

    pub async fn with_limits(limits: Limits) -> Self {
        let harness = Self::not_ready(limits).await;
        harness.watch.send(full_state(vec![harness.route(State::Running, 1)])).await;
        eventually(async || harness.client.ready().await.is_ok()).await;
        harness
    }

    /// The watch is open, but has sent nothing.
    pub async fn not_ready(limits: Limits) -> Self {
        Self::start_with(limits, None).await
    }

    pub async fn start_with(limits: Limits, tls: Option<Tls>) -> Self {
        let dir = TempDir::new().unwrap();
        let scheduler = MockServer::listen(dir.path().join("scheduler"));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let shutdown = CancellationToken::new();
        let dialled = Arc::<Mutex<Vec<_>>>::default();
        let noted = Arc::clone(&dialled);
        let dialer = Dialer::new(move |endpoint, callee| {
            noted.lock().push(format!("{callee:?}"));
            Dialer::default().link(endpoint, callee)
        });
        let schedulers = Schedulers::new(&dialer, &[&scheduler.endpoint]).unwrap();
        let audit_log = Some(dir.path().join("audit"));
        let config = Config {
            schedulers,
            dialer,
            tls,
            port_domain: None,
            allowed_origins: vec![ALLOWED_ORIGIN.parse().unwrap()],
            extra_routes: Box::new(|_, domain| {
                let page = ([("content-security-policy", domain.origins())], "a page");
                Router::new().route("/extra", get(|| async { page }))
            }),
            audit_log,
            probes: Default::default(),
        };
        let served =
            tokio::spawn(crate::serve_with_limits(limits, config, listener, shutdown.clone()));
        Self {
            // First, as it installs the TLS provider that the plain client needs too.
            client: client_without_retries(address, KEY),
            admin: client_without_retries(address, ADMIN_KEY),
            http: reqwest::Client::builder().no_proxy().tls_certs_only([]).build().unwrap(),
            watch: scheduler.expect::<Empty>("WatchRoutes").await.accept().0,
            worker: MockServer::listen(dir.path().join("worker")),
            scheduler,
            shutdown,
            served,
            address,
            dialled,
            dir,
        }
    }

    /// The sandbox in this state. Its epoch rises with its version.
    pub fn route(&self, state: State, version: u64) -> Route {
        let sandbox = Sandbox {
            id: ID.into(),
            tenant: "acme".into(),
            name: Some("web".into()),
            state: state.into(),
            generation: 1,
            worker: Some("w1".into()),
            env: map([("A", "sandbox"), ("B", "sandbox")]),
            ..Sandbox::default()
        };
        let placed = !matches!(state, State::Suspended | State::Deleted);
        let endpoint = if placed { self.worker.endpoint.clone() } else { String::new() };
        Route { sandbox: Some(sandbox), version, epoch: EPOCH + version - 1, endpoint }
    }

    pub fn client_with(&self, key: &str) -> Client {
        client_without_retries(self.address, key)
    }

    pub fn audit_log(&self) -> PathBuf {
        self.dir.path().join("audit")
    }

    /// Sends a message on the watch, and waits until the ingress has applied it.
    pub async fn apply_update(&self, update: RouteUpdate) {
        let sentinel = format!("cop_{}", rand::random::<u64>());
        self.watch.send(update).await;
        let keys = vec![key(&sentinel, "witness")];
        self.watch.send(RouteUpdate { keys, ..RouteUpdate::default() }).await;
        let ask = || self.anonymous("GET /v1/sandboxes?limit=0").bearer_auth(&sentinel).send();
        eventually(async || ask().await.unwrap().status() == 400).await;
    }

    /// Adds a key of the sandbox's tenant.
    pub async fn add_key(&self, secret: &str, grant: cluster::Grant) {
        let keys = vec![cluster::ApiKey { grant: Some(grant), ..key(secret, "acme") }];
        self.apply_update(RouteUpdate { keys, ..RouteUpdate::default() }).await;
    }

    /// A request such as `GET /healthz`, with no key.
    pub fn anonymous(&self, line: &str) -> RequestBuilder {
        let (method, path) = line.split_once(' ').unwrap();
        let method: Method = method.parse().unwrap();
        self.http.request(method, format!("http://{}{path}", self.address)).timeout(TEST_TIMEOUT)
    }

    pub fn request(&self, line: &str) -> RequestBuilder {
        self.anonymous(line).bearer_auth(KEY)
    }

    /// A connection on which these bytes have been sent.
    pub async fn raw(&self, bytes: &str) -> TcpStream {
        let mut socket = TcpStream::connect(self.address).await.unwrap();
        socket.write_all(bytes.as_bytes()).await.unwrap();
        socket
    }

    /// Answers the scheduler's next call, which must be a `Wake`.
    pub async fn expect_wake(&self, route: Route) {
        self.scheduler.expect::<SandboxRequest>("Wake").await.reply(route);
    }

    /// A synced disk that is open on the worker.
    pub fn opened(&self) -> Opened {
        Opened {
            worker: "w1".into(),
            endpoint: self.worker.endpoint.clone(),
            ticket: TICKET.into(),
            version: vec![7; 16].into(),
            disk_synced: true,
        }
    }

    /// Answers the scheduler's next call, which must be an `Open`, and returns what was asked.
    pub async fn expect_open(&self) -> OpenRequest {
        self.scheduler.expect("Open").await.reply(self.opened()).1
    }

    /// Accepts the worker's next call, which must be a `Run`, and starts the command.
    pub async fn expect_run(&self) -> ReplyStream<Event> {
        let run = self.worker.expect::<RunRequest>("Run").await;
        let start = started(&run.request.id);
        let (events, _) = run.accept();
        events.send(start).await;
        events
    }
}

fn client_without_retries(address: SocketAddr, key: &str) -> Client {
    Client::new(format!("http://{address}"), key).unwrap().patience(Duration::ZERO)
}

pub fn key(secret: &str, tenant: &str) -> cluster::ApiKey {
    cluster::ApiKey {
        digest: ApiKey::new(secret).digest().to_vec().into(),
        id: secret.replace("cop_", "id-of-"),
        tenant: tenant.into(),
        admin: secret == ADMIN_KEY,
        ..Default::default()
    }
}

pub fn route_update(route: Route) -> RouteUpdate {
    RouteUpdate { routes: vec![route], ..RouteUpdate::default() }
}

pub fn full_state(routes: Vec<Route>) -> RouteUpdate {
    let keys = vec![key(KEY, "acme"), key(ADMIN_KEY, "acme"), key(OTHER_TENANT_KEY, "x")];
    RouteUpdate {
        reset: true,
        caught_up: true,
        routes,
        keys,
        port_key: PORT_KEY.into(),
        ..Default::default()
    }
}

pub fn map<const N: usize>(entries: [(&str, &str); N]) -> coppice_proto::api::Map {
    entries.into_iter().map(|(name, value)| (name.into(), value.into())).collect()
}

pub fn command(id: &str) -> agent::Command {
    agent::Command { id: id.into(), pid: 42, ..agent::Command::default() }
}

pub fn started(id: &str) -> Event {
    event(0, Kind::Started(command(id)))
}

pub fn stdout(position: u64, bytes: impl Into<bytes::Bytes>) -> Event {
    event(position, Kind::Stdout(bytes.into()))
}

pub fn exited(position: u64, code: i32) -> Event {
    event(position, Kind::Ended(agent::Exit { code: Some(code), ..agent::Exit::default() }))
}

pub fn event(position: u64, kind: Kind) -> Event {
    Event { position, kind: Some(kind) }
}

/// Checks that the answer is an error of the usual form, and returns `STATUS code: message`.
pub async fn error_of(request: RequestBuilder) -> String {
    let response = request.send().await.unwrap();
    let (status, headers) = (response.status().as_u16(), response.headers().clone());
    let body: ErrorBody = response.json().await.unwrap();
    assert_eq!(headers["content-type"], "application/json");
    assert_eq!(headers["x-request-id"], body.request_id);
    assert_eq!(headers.contains_key("retry-after"), matches!(status, 429 | 503));
    format!("{status} {}: {}", body.code, body.message)
}

#[track_caller]
pub fn assert_contains(text: &str, start: &str, part: &str) {
    assert!(text.starts_with(start) && text.contains(part), "wanted {start}…{part}, got {text}");
}

/// All that comes until the ingress closes the connection.
pub async fn until_closed(mut socket: TcpStream) -> String {
    let mut text = String::new();
    timeout(TEST_TIMEOUT, socket.read_to_string(&mut text)).await.unwrap().unwrap();
    text
}

pub async fn eventually(condition: impl AsyncFn() -> bool) {
    let met = async {
        while !condition().await {
            tokio::task::yield_now().await;
        }
    };
    timeout(TEST_TIMEOUT, met).await.expect("the condition never held");
}
