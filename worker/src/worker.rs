//! Assembles a worker from its parts, and runs their loops.

use std::{
    collections::BTreeMap, fs::DirBuilder, os::unix::fs::DirBuilderExt, path::PathBuf, sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use coppice_mesh::{Listener, Schedulers};
use coppice_proto::{
    cluster::{
        WorkerInfo, assembly_server::AssemblyServer, builder_server::BuilderServer,
        timeline_server::TimelineServer, traffic_server::TrafficServer,
    },
    disks::grants_server::GrantsServer,
    history::history_server::HistoryServer,
    network::UpstreamProxy,
};
use coppice_storage::Store;
use coppice_telemetry::Probe;
use futures::future::BoxFuture;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::service::Routes;

use crate::{
    backend::LinuxBackend,
    daemon::{
        egress::{FleetAddresses, Gateway},
        fence::FenceSupervisor,
        pager::PagerSupervisor,
        supervisor::DaemonCommand,
        volumes::{self, VolumeServer, VolumeServerConfig},
    },
    disks::{DiskReaderService, ReaderCommand, ReaderPool, Tickets},
    history::Histories,
    host::{
        Host,
        cache::Cache,
        capacity::Overcommit,
        data_dir,
        memory::{MemoryMonitor, Meter, Pressure},
    },
    pool::Pool,
    reconciler::{Reconciler, ReconcilerConfig, ShutdownLimits},
    service::{
        history::HistoryService, network_log::NetworkLogs, probe::WorkerProbe, proxy::Proxy,
        timeline::TimelineService,
    },
    sys::{cgroup::Hierarchy, info, network::SlotPool, oom},
    template::{self, Builds, registries::RegistrySettings},
    vm::VmDir,
    vmm::{DiskLimits, Releases, Vmm},
};

pub struct Config {
    pub name: String,
    /// The address at which others reach the listener given to [`Worker::serve`].
    pub endpoint: String,
    pub schedulers: Schedulers,
    /// What a sandbox's `worker_labels` can ask for.
    pub labels: BTreeMap<String, String>,
    pub overcommit: Overcommit,
    pub disk_limits: DiskLimits,
    /// How long it may spend moving and suspending sandboxes when its host shuts down.
    pub shutdown_timeout: Duration,
    /// How long the VM of a suspended sandbox is kept on standby. Zero turns standby off.
    pub standby_for: Duration,
    pub data_dir: PathBuf,
    /// Keeps the guest kernel and the `base` disk once they are made.
    pub cache_dir: PathBuf,
    pub vmm: Vmm,
    /// Directories that each hold one release of the VMM, the current one first. If there are none,
    /// the `PATH` is searched.
    pub vmm_dirs: Vec<PathBuf>,
    pub store: Store,
    pub registries: RegistrySettings,
    pub pager: DaemonCommand,
    pub egress: DaemonCommand,
    /// A PEM file of CAs to trust for registries, besides the host's.
    pub upstream_ca: Option<PathBuf>,
    /// The proxy through which sandboxes, pulls and downloads reach other hosts.
    pub upstream_proxy: Option<UpstreamProxy>,
    pub fence: DaemonCommand,
    pub disk_reader: ReaderCommand,
    pub volume_server: DaemonCommand,
    /// The working directory that the volume server's command names.
    pub volume_dir: PathBuf,
    /// The static binary that is init in every guest.
    pub agent: &'static [u8],
}

pub struct Worker {
    host: Arc<Host>,
    pool: Arc<Pool>,
    reconciler: Arc<Reconciler>,
    builds: Builds,
    histories: Arc<Histories>,
    readers: Arc<ReaderPool>,
    shutdown_timeout: Duration,
}

/// The two ways to end [`Worker::serve`].
#[derive(Clone, Debug, Default)]
pub struct Stop {
    /// The host is going down. The worker flushes its guests' disks, and has its sandboxes moved or
    /// suspended before it returns.
    pub shutdown: CancellationToken,
    /// The worker returns and leaves its VMs running. In a shutdown, it still flushes their disks.
    pub now: CancellationToken,
}

impl Worker {
    /// Starts the pager and the egress gateway, or finds those that are running. The host must
    /// have passed [`ensure_ready`](crate::preflight::ensure_ready).
    ///
    /// This future and that of [`Self::serve`] are boxed so that they are compiled here, and not
    /// in the crate that awaits them.
    pub fn start(config: Config) -> BoxFuture<'static, Result<Self>> {
        Box::pin(Self::assemble(config))
    }

    async fn assemble(config: Config) -> Result<Self> {
        let Config { name, endpoint, schedulers, data_dir, .. } = config;
        // Every VM takes several descriptors.
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
        // The allocator turns huge pages off for a process, and VMMs would inherit that.
        nix::sys::prctl::set_thp_disable(false)?;
        oom::protect_self();

        let vms = data_dir.join("vms");
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&vms);
        made.with_context(|| format!("making {}", vms.display()))?;
        let cgroups = Hierarchy::find()?;
        let memory = MemoryMonitor::new(Meter::new(&cgroups)?);
        let fleet = FleetAddresses::new(endpoint.clone(), schedulers.clone());
        let volumes = VolumeServerConfig {
            command: config.volume_server,
            dir: config.volume_dir,
            worker: name.clone(),
            schedulers: schedulers.clone(),
            store: config.store.clone(),
            fleet: fleet.ranges.subscribe(),
            proxy_login: config.upstream_proxy.as_ref().and_then(|proxy| proxy.url.login.clone()),
        };
        let host = Arc::new(Host {
            vmm: Releases::find(config.vmm, &config.vmm_dirs)?,
            slots: SlotPool::start(info::cpus(), memory.measure().total_mib),
            memory,
            cgroups,
            disk_limits: config.disk_limits,
            pager: PagerSupervisor::new(config.pager, &data_dir),
            gateway: Gateway::new(
                config.egress,
                &data_dir,
                fleet,
                config.upstream_proxy.as_ref().map(|proxy| proxy.url.clone()),
            ),
            fence: Arc::new(FenceSupervisor::find(config.fence, &data_dir, &vms).await?),
            volumes: VolumeServer::find(volumes, &data_dir).await?,
            store: config.store,
            cache: Cache::new(
                config.cache_dir,
                data_dir.clone(),
                config.agent,
                config.upstream_proxy.clone(),
            ),
            data_dir,
            vms,
        });
        // Start the gateway first, since it is the daemon that a bad setting can keep from
        // starting.
        host.gateway.get().await?;
        if let Err(error) = host.pager.get().await?.client.share_credentials(&host.store).await {
            tracing::warn!("the pager keeps the bucket credentials that it started with: {error}");
        }
        // Neither a build nor a pooled VM outlives the process that began it.
        for dir in VmDir::all(&host.vms)?.iter().filter(|it| template::is_builder(it)) {
            dir.discard(&host).await;
        }
        let pool = Arc::new(Pool::new(host.clone()));
        pool.empty().await?;

        let memory_mib = host.memory.measure().total_mib;
        let watched = host.clone();
        let is_short_of_memory = move || watched.memory.pressure() != Pressure::None;
        let (command, cpus) = (config.disk_reader, info::cpus());
        let readers =
            ReaderPool::new(command, &host.data_dir, cpus, memory_mib, is_short_of_memory);
        let readers = Arc::new(readers?);

        let info = WorkerInfo {
            name,
            endpoint,
            class: Some(host.vmm.current.class()),
            older_classes: host.vmm.older_classes(),
            confirms_placements: true,
            builds_from_steps: true,
            records_steps: true,
            measures_usage: true,
            reads_disks: true,
            mounts_volumes: true,
            guest_version: host.cache.guest_version(),
            labels: config.labels.into_iter().collect(),
            folder_id: data_dir::id(&host.data_dir)?,
            release: env!("CARGO_PKG_VERSION").to_owned(),
            ..config.overcommit.offer(host.memory.measure(), &host.data_dir, &*host.vmm.current)?
        };
        let histories = Histories::new(&host)?;
        let backend = Arc::new(LinuxBackend::new(host.clone(), pool.clone(), histories.clone()));
        let fence = host.fence.clone();
        let (seed, standby_for) = (rand::random(), config.standby_for);
        let setup = ReconcilerConfig { schedulers, info, backend, fence, seed, standby_for };
        let builds =
            Builds::new(host.clone(), config.upstream_ca, config.upstream_proxy, config.registries);
        let reconciler = Arc::new(Reconciler::new(setup));
        Ok(Self {
            host,
            pool,
            builds,
            histories,
            readers,
            reconciler,
            shutdown_timeout: config.shutdown_timeout,
        })
    }

    pub fn probe(&self) -> impl Probe + use<> {
        WorkerProbe::new(
            self.host.clone(),
            self.pool.clone(),
            self.readers.clone(),
            self.reconciler.clone(),
        )
    }

    /// Serves until `stop`. VMs that are left run on, with their daemons, for the next worker.
    pub fn serve(self, listener: Listener, stop: Stop) -> BoxFuture<'static, Result<()>> {
        Box::pin(self.run_loops(listener, stop))
    }

    async fn run_loops(self, listener: Listener, stop: Stop) -> Result<()> {
        let Self { host, pool, reconciler, builds, histories, readers, shutdown_timeout } = self;
        let closing = CancellationToken::new();
        let tickets = Arc::new(Tickets::new(host.store.clone()));
        let logs = NetworkLogs { host: host.clone(), reconciler: reconciler.clone() };
        let disks = DiskReaderService { tickets: tickets.clone(), pool: readers.clone() };
        let history = HistoryService {
            histories: histories.clone(),
            reconciler: reconciler.clone(),
            tickets: tickets.clone(),
        };
        let routes = Routes::new(Proxy::new(reconciler.clone(), histories.clone()))
            .add_service(HistoryServer::new(history))
            .add_service(TimelineServer::new(TimelineService { reconciler: reconciler.clone() }))
            .add_service(TrafficServer::new(logs))
            .add_service(GrantsServer::from_arc(tickets))
            .add_service(disks)
            .add_service(AssemblyServer::new(builds.clone()))
            .add_service(BuilderServer::new(builds.clone()));
        let routes = volumes::routes(routes, &host.volumes);
        let server = tokio::spawn(listener.serve(routes, closing.clone()));
        let server = AbortOnDropHandle::new(server);

        let shut_down = async {
            stop.shutdown.cancelled().await;
            let concurrency = host.memory.measure().concurrent_snapshots(info::cpus());
            let limits = ShutdownLimits { timeout: shutdown_timeout, concurrency };
            let outcome = tokio::select! {
                biased;
                outcome = reconciler.shut_down(limits) => outcome,
                () = stop.now.cancelled() => Err(anyhow!("the shutdown was cut short")),
            };
            outcome.context("some VMs are left running, and the next start adopts those that last")
        };
        let outcome = tokio::select! {
            biased;
            outcome = shut_down => outcome,
            () = stop.now.cancelled() => Ok(()),
            never = host.memory.poll() => match never {},
            error = reconciler.run() => Err(error),
            never = host.fence.supervise() => match never {},
            never = host.gateway.supervise() => match never {},
            never = host.gateway.fleet.refresh_loop() => match never {},
            never = host.volumes.supervise() => match never {},
            never = pool.maintain() => match never {},
            never = readers.expire_loop() => match never {},
        };

        // Callers are told why before their connections close.
        reconciler.stop().await;
        tokio::join!(builds.stop(), histories.flush(), async { closing.cancel() });
        outcome
            .and(server.await.context("serving calls"))
            .and(pool.empty().await)
            .and(host.fence.release().await)
            .and(host.gateway.supervisor.release().await)
            .and(host.volumes.release().await)
            .and(host.pager.release().await)
    }
}
