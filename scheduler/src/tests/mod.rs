//! The whole scheduler through its gRPC services, on a real log and store, with a fake worker.

mod access;
mod assembler;
mod backups;
mod bucket;
mod child_keys;
mod classes;
mod disks;
mod drain;
mod events;
mod eviction;
mod fake_worker;
mod lifecycle;
mod lineage;
mod liveness;
mod placement;
mod reach;
mod reclaim;
mod replication;
mod restart;
mod template_memory;
mod templates;
mod tenant_settings;
mod tenants;
mod timeline;
mod usage;
mod volume_storage;
mod volumes;
mod webhooks;

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use coppice_proto::{
    ApiKey, Call, Code, Error, Idempotency,
    cluster::{
        admin_client::AdminClient, lifetime_change::Seconds, scheduler_client::SchedulerClient, *,
    },
};
use coppice_storage::{ClusterKey, Store, StoreConfig};
use tempfile::TempDir;
use tokio::{net::UnixListener, task::JoinHandle};
use tokio_util::sync::CancellationToken;
use tonic::{
    Request, Streaming,
    transport::{Channel, Endpoint},
};

use self::fake_worker::FakeWorker;
use crate::{Config, Scheduler};

const TENANT: &str = "acme";

/// Calls the scheduler as [`TENANT`], perhaps with an idempotency key.
macro_rules! call {
    ($cluster:expr, $($call:tt)*) => { send!($cluster.client(), $($call)*) };
}
macro_rules! admin {
    ($cluster:expr, $($call:tt)*) => { send!(AdminClient::new($cluster.channel()), $($call)*) };
}
macro_rules! send {
    ($client:expr, $method:ident, $message:expr $(, $key:expr)?) => {{
        let (mut client, request) = ($client, request($message, None$(.or(Some($key)))?));
        async move { client.$method(request).await.map(|it| it.into_inner()).map_err(Error::from) }
    }};
}
use {admin, call, send};

fn request<T>(message: T, key: Option<&str>) -> Request<T> {
    let idempotency = key.map(|key| Idempotency { key: key.into(), digest: "digest".into() });
    Call { tenant: TENANT.into(), idempotency, ..Call::default() }.request(message)
}

fn of(sandbox: &str) -> SandboxRequest {
    SandboxRequest { sandbox: sandbox.into() }
}

fn worker(name: &str) -> WorkerRequest {
    WorkerRequest { worker: name.into(), dry_run: false }
}

fn named(name: &str) -> CreateRequest {
    CreateRequest { name: Some(name.into()), ..CreateRequest::default() }
}

fn seconds(value: u32) -> Option<Seconds> {
    Some(Seconds { value: Some(value) })
}

fn view(route: Result<Route, Error>) -> Sandbox {
    route.unwrap().sandbox.unwrap()
}

/// The next event that is no bookmark, and its id.
async fn next_change(events: &mut Streaming<LifecycleEvent>) -> (String, Sandbox) {
    loop {
        let LifecycleEvent { id, sandbox, .. } = events.message().await.unwrap().unwrap();
        if let Some(sandbox) = sandbox {
            return (id, sandbox);
        }
    }
}

fn connect(socket: &Path) -> Channel {
    Endpoint::from_shared(format!("unix://{}", socket.display())).unwrap().connect_lazy()
}

fn listen(socket: &Path) -> UnixListener {
    _ = std::fs::remove_file(socket);
    UnixListener::bind(socket).unwrap()
}

fn config(dir: &Path) -> Config {
    let store = Store::open(StoreConfig::new(format!("file://{}/store", dir.display()))).unwrap();
    let config = Config::new(dir.join("scheduler"), store, ClusterKey::from_bytes([7; 32]));
    Config { collect_grace: Duration::ZERO, ..config }
}

/// Polls until the probe returns a value.
async fn until<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let mut pace = tokio::time::interval(Duration::from_millis(10));
    let ask = async {
        loop {
            pace.tick().await;
            if let Some(found) = probe().await {
                break found;
            }
        }
    };
    tokio::time::timeout(Duration::from_secs(60), ask).await.unwrap_or_else(|_| panic!("no {what}"))
}

struct TestCluster {
    config: Config,
    scheduler: Scheduler,
    server: JoinHandle<()>,
    worker: Arc<FakeWorker>,
    dir: TempDir,
}

impl TestCluster {
    async fn new() -> Self {
        Self::with(|_| {}).await
    }

    async fn with(tune: impl FnOnce(&mut Config)) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let mut config = config(dir.path());
        tune(&mut config);
        let (scheduler, server) = Self::serve(&config, dir.path()).await;
        let worker = FakeWorker::start(dir.path(), config.store.clone(), "stand-in", |_| {});
        scheduler.worker_ready().await;
        Self { config, scheduler, server, worker, dir }
    }

    async fn serve(config: &Config, dir: &Path) -> (Scheduler, JoinHandle<()>) {
        let scheduler = Scheduler::start(config.clone()).await.unwrap();
        scheduler.add_api_key(TENANT, &ApiKey::new("secret"), true).await.unwrap();
        let (serving, listener) = (scheduler.clone(), listen(&dir.join("scheduler.sock")));
        let serve = async move { serving.serve(listener, CancellationToken::new()).await.unwrap() };
        (scheduler, tokio::spawn(serve))
    }

    /// Restarts the scheduler. The worker forgets what it was doing, and reconnects.
    async fn restart(&mut self) {
        self.worker.disconnect();
        self.scheduler.shutdown().await;
        (&mut self.server).await.unwrap();
        (self.scheduler, self.server) = Self::serve(&self.config, self.dir.path()).await;
        self.worker.connect();
        self.scheduler.worker_ready().await;
    }

    fn client(&self) -> SchedulerClient<Channel> {
        SchedulerClient::new(self.channel())
    }

    fn channel(&self) -> Channel {
        connect(&self.dir.path().join("scheduler.sock"))
    }

    async fn add_worker(&self, name: &str, tune: impl FnOnce(&mut WorkerInfo)) -> Arc<FakeWorker> {
        let worker = FakeWorker::start(self.dir.path(), self.config.store.clone(), name, tune);
        until("first assignments", async || (!worker.trust.lock().is_empty()).then_some(())).await;
        worker
    }

    async fn fleet(&self) -> FleetStatus {
        admin!(self, get_fleet, Empty {}).await.unwrap()
    }

    async fn watch(&self, after: Option<&str>) -> Result<Streaming<LifecycleEvent>, Error> {
        let after = after.map(Into::into);
        call!(self, watch_events, WatchEventsRequest { after, labels: BTreeMap::new() }).await
    }

    async fn create(&self, name: &str) -> Sandbox {
        view(call!(self, create_sandbox, named(name)).await)
    }

    async fn create_with(&self, name: &str, lifetime: LifetimeChange) -> Sandbox {
        let request = CreateRequest { lifetime: Some(lifetime), ..named(name) };
        view(call!(self, create_sandbox, request).await)
    }

    async fn get(&self, sandbox: &str) -> Sandbox {
        view(call!(self, get_sandbox, of(sandbox)).await)
    }

    async fn list(&self) -> Vec<Sandbox> {
        call!(self, list_sandboxes, ListSandboxesRequest::default()).await.unwrap().items
    }

    async fn reaches(&self, sandbox: &str, state: State) -> Sandbox {
        until(state.name(), async || Some(self.get(sandbox).await).filter(|it| it.state() == state))
            .await
    }

    fn suspend(&self, sandbox: &str) -> impl Future<Output = Result<Route, Error>> + use<> {
        call!(self, suspend, SuspendRequest { sandbox: sandbox.into(), ..Default::default() })
    }

    fn resume(&self, sandbox: &str) -> impl Future<Output = Result<Route, Error>> + use<> {
        call!(self, resume, ResumeRequest { sandbox: sandbox.into(), ..ResumeRequest::default() })
    }

    fn snapshot(&self, sandbox: &str) -> impl Future<Output = Result<Snapshot, Error>> + use<> {
        let request = CreateSnapshotRequest { sandbox: sandbox.into(), ..Default::default() };
        call!(self, create_snapshot, request)
    }

    fn entries(&self) -> u64 {
        self.scheduler.leader_now().replica.read_local(|ledger| ledger.header.revision)
    }
}
