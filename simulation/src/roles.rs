//! What each kind of process runs: the real scheduler, the real reconciler, or the users.

use std::{
    num::NonZero,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use coppice_mesh::{Dialer, Link, Node, Role, Schedulers};
use coppice_proto::{
    Call, Code,
    agent::{Exit, exit},
    cluster::{
        Class, Size, WorkerInfo, builder_server::BuilderServer,
        volume_pins_server::VolumePinsServer,
    },
};
use coppice_scheduler::{Config, Scheduler};
use coppice_simulated_workers::{InstantBuilder, SnapshotStore};
use coppice_storage::{ClusterKey, Store, StoreConfig};
use coppice_worker::{
    HeadCache,
    reconciler::{Reconciler, ReconcilerConfig, Revoked, ShutdownLimits},
};
use http::{Request, Response};
use object_store::memory::InMemory;
use tokio_util::sync::CancellationToken;
use tonic::{Status, body::Body, service::Routes};
use tower::{ServiceExt, service_fn};

use crate::{
    disk::Disk,
    history::{CoveragePoint, Invariant, cover, note, require, violated},
    host::{CONTENTS, Hosts, LINE, SimulatedBackend},
    network::{Network, endpoint},
    plant::PlantedBug,
    random::{chance, weighted},
    system::FIRST_DATE,
    users::{self, Api},
    volumes::{self, Model, Mounts},
};

pub const FOUNDERS: [&str; 3] = ["s1", "s2", "s3"];

/// What the processes of a run have in common.
pub struct Environment {
    pub network: Arc<Network>,
    pub hosts: Arc<Hosts>,
    pub faults_ended: CancellationToken,
    /// A scheduler that is gone permanently, and the one that is to take its place.
    pub replacement: OnceLock<(String, String)>,
    /// The schedulers' wall clocks agree, and they cut open spans of usage every few seconds. No
    /// event shows a cut, so its effect can be predicted only if no later leader's clock is behind it.
    pub has_true_clocks: bool,
    /// Two more users share a volume.
    pub has_volume: bool,
    volume: Arc<Model>,
    bucket: Arc<InMemory>,
    cluster_key: ClusterKey,
    /// How many sandboxes a worker can hold.
    capacity: u64,
}

impl Environment {
    pub fn new() -> Self {
        Self {
            network: Arc::default(),
            hosts: Arc::default(),
            faults_ended: CancellationToken::new(),
            replacement: OnceLock::new(),
            has_true_clocks: chance(30),
            has_volume: chance(50),
            volume: Arc::default(),
            bucket: Arc::default(),
            cluster_key: ClusterKey::generate(),
            capacity: rand::random_range(5..=10),
        }
    }

    /// The store has no cache, so that reading a deleted object fails.
    pub fn store(&self) -> Store {
        let config = StoreConfig { memory_cache_bytes: 0, ..StoreConfig::new("memory:") };
        Store::with_object_store(self.bucket.clone(), config)
    }

    fn dialer(&self, role: Role, name: &str) -> Dialer {
        let admitted_unix_ms = FIRST_DATE.as_secs() * 1000 - 86_400_000;
        self.network.dialer(Node { role, name: name.into(), admitted_unix_ms })
    }
}

fn schedulers(dialer: &Dialer) -> Schedulers {
    Schedulers::new(dialer, &FOUNDERS.map(endpoint)).expect("a simulated link cannot be refused")
}

fn serving(routes: Routes) -> Link {
    Link::new(ServiceExt::<Request<Body>>::map_err(routes, |never| match never {}))
}

/// Every period is short, so that a run of a minute goes through each many times.
pub async fn scheduler(env: Arc<Environment>, name: String, disk: Disk, stop: CancellationToken) {
    let config = Config {
        name: name.clone(),
        founders: FOUNDERS.map(|name| (name.into(), endpoint(name))).into(),
        dialer: env.dialer(Role::Scheduler, &name),
        disk: Some(Arc::new(disk)),
        heartbeat: Duration::from_millis(250),
        election_timeout: Duration::from_millis(1250),
        lease: Duration::from_secs(4),
        unreachable_after: Duration::from_secs(3),
        checkpoint_s: NonZero::new(8),
        entries_between_dumps: 30,
        collect_every: Duration::from_secs(7),
        collect_grace: Duration::from_secs(2),
        journal_delay: Some(Duration::from_secs(3)),
        usage_cut_every: Duration::from_secs(if env.has_true_clocks { 4 } else { 86_400 }),
        ..Config::new(&name, env.store(), env.cluster_key.clone())
    };
    let scheduler = Scheduler::start(config).await;
    let scheduler = scheduler.unwrap_or_else(|error| violated(Invariant::Recovers, error));
    env.network.listen(&name, serving(scheduler.routes()));
    if let Some(error) = stop.run_until_cancelled(scheduler.failed()).await {
        violated(Invariant::Recovers, format!("{name} has failed: {error}"));
    }
    scheduler.shutdown().await;
}

static WORKER_STARTS: AtomicU32 = AtomicU32::new(0);

/// How many workers' processes have started so far.
pub fn worker_starts() -> u32 {
    WORKER_STARTS.load(Ordering::Relaxed)
}

pub async fn worker(env: Arc<Environment>, name: String, stop: CancellationToken) {
    WORKER_STARTS.fetch_add(1, Ordering::Relaxed);
    let class = Class { vmm: "simulated".into(), ..Class::default() };
    let Size { memory_mib, disk_mib, .. } = Size::DEFAULT;
    let info = WorkerInfo {
        name: name.clone(),
        folder_id: name.clone(),
        endpoint: endpoint(&name),
        class: Some(class.clone()),
        largest: Some(Size::DEFAULT),
        memory_mib: env.capacity * u64::from(memory_mib),
        disk_mib: 2 * env.capacity * u64::from(disk_mib),
        records_steps: true,
        measures_usage: true,
        mounts_volumes: true,
        ..WorkerInfo::default()
    };
    let snapshots = SnapshotStore { store: env.store(), class };
    let schedulers = schedulers(&env.dialer(Role::Worker, &name));
    let heads = HeadCache::new(schedulers.clone(), name.clone());
    let mounts = Arc::new(Mounts::new(env.volume.clone(), heads.clone(), snapshots.clone()));
    tokio::spawn(async move { heads.poll_loop().await });
    let services = Routes::new(BuilderServer::new(InstantBuilder(snapshots.clone())));
    let services = serving(services.add_service(VolumePinsServer::from_arc(mounts.clone())));
    let backend = Arc::new(SimulatedBackend::new(env.hosts.clone(), &name, snapshots, mounts));
    let reconciler = Arc::new(Reconciler::new(ReconcilerConfig {
        schedulers,
        info,
        backend: backend.clone(),
        fence: backend.clone(),
        seed: rand::random(),
        standby_for: Duration::from_secs(weighted(&[(1, 0), (2, 1), (4, 600)])),
    }));
    let front = (reconciler.clone(), backend, services);
    env.network.listen(&name, Link::new(service_fn(move |it| answer(front.clone(), it))));

    let shut_down = async {
        stop.cancelled().await;
        reconciler
            .shut_down(ShutdownLimits { timeout: Duration::from_secs(6), concurrency: 2 })
            .await
    };
    let error = tokio::select! {
        biased;
        error = reconciler.run() => error,
        outcome = shut_down => {
            note!("has shut down: {outcome:?}");
            if outcome.is_ok() {
                require!(!env.hosts.has_a_vm(&name), Durable, "{name} shut down with a VM unsaved");
                cover(CoveragePoint::HostShutDown);
            }
            return reconciler.stop().await;
        }
    };
    note!("stops: {error:#}");
    let is_due = error.is::<Revoked>() && env.hosts.abandoned().contains(&name);
    require!(is_due, Recovers, "{name} has stopped: {error:#}");
    cover(CoveragePoint::WorkerRevoked);
}

async fn answer(
    (reconciler, backend, services): (Arc<Reconciler>, Arc<SimulatedBackend>, Link),
    request: Request<Body>,
) -> Result<Response<Body>, Status> {
    let mut call = Call::from_headers(request.headers());
    if call.sandbox.is_empty() {
        return services.oneshot(request).await;
    }
    if PlantedBug::SkippedEpochCheck.is_planted() {
        call.epoch = backend.epoch_of(&call.sandbox).unwrap_or(call.epoch);
    }
    let (mut visit, guest) = reconciler.enter(&call)?;
    if let Some(operation) = request.headers().get(volumes::OPERATION).cloned() {
        let operation = operation.to_str().expect("an operation is plain text");
        let done = backend.mounts.perform(&reconciler.placement(&call)?, operation).await;
        done.map_err(|error| Code::Internal.because(format!("{error:#}")))?;
        return Ok(Response::new(Body::empty()));
    }
    let command = request.headers().get(users::STEP).and_then(|it| it.to_str().ok());
    let mut step = None;
    if let Some((command, timeline)) = command.zip(reconciler.timeline(&call)?) {
        // An agent runs a command only once for its id, so a repeated call is no step.
        let mut read = Request::new(Body::empty());
        read.headers_mut().clone_from(request.headers());
        read.headers_mut().remove(LINE);
        let contents = guest.clone().oneshot(read).await?.headers()[CONTENTS].clone();
        if !contents.as_bytes().split(|it| *it == b' ').any(|it| it == command.as_bytes()) {
            step = timeline.begin_step(&mut visit, command, command).await?;
        }
    }
    let answer = guest.oneshot(request).await;
    if let Some(step) = step {
        let reason = if answer.is_ok() { exit::Reason::Exited } else { exit::Reason::Lost };
        step.ended(Exit { reason: reason.into(), ..Exit::default() });
    }
    answer
}

pub async fn gateway(env: Arc<Environment>, name: String) {
    let dialer = env.dialer(Role::Gateway, &name);
    users::run(Api { schedulers: schedulers(&dialer), dialer, env }).await;
}
