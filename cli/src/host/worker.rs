//! `coppice worker`: one of a fleet's hosts of sandboxes.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use coppice_mesh::{Listener, Role, Schedulers};
use coppice_storage::{Store, StoreConfig};
use coppice_worker::{Config, DiskLimits, Overcommit, Stop, Vmm, Worker, preflight};
use tokio::signal::unix::SignalKind;
use tracing::{info, warn};

use super::{
    CacheDir, EMULATION_NOTICE, VmmDirs,
    config_file::ConfigFile,
    data_dir::DataDir,
    disk_reader, egress, fence,
    membership::{Member, Membership},
    monitoring::{Monitoring, Node, TelemetryConfig},
    pager,
    registries::RegistryOptions,
    signals::Signals,
    values, volume_server,
};

/// The guest's init, which `build.rs` builds. As a `const`, it would be embedded once for each use.
static AGENT: &[u8] = include_bytes!(env!("COPPICE_AGENT"));

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: ConfigFile,
    #[command(flatten)]
    membership: Membership,
    /// The address to listen on for schedulers and gateways
    #[arg(long, value_name = "ADDR", env = "COPPICE_LISTEN", default_value = "0.0.0.0:7871")]
    listen: SocketAddr,
    /// The address that schedulers and gateways connect to [default: the listen address]
    #[arg(long, value_name = "HOST:PORT", env = "COPPICE_ADVERTISE")]
    #[arg(value_parser = values::address)]
    advertise: Option<String>,
    /// The data directory, which holds sandboxes' disks, the chunk cache and the node certificate
    #[arg(long, value_name = "DIR", env = "COPPICE_DATA_DIR")]
    #[arg(default_value = "/var/lib/coppice-worker")]
    data_dir: PathBuf,
    /// The same object store as the schedulers': s3://BUCKET/PREFIX, with the AWS_* environment
    /// variables
    #[arg(long, value_name = "URL", env = "COPPICE_STORE")]
    store: String,
    /// The VMM: `firecracker`, or `qemu` for emulation in trials and tests
    #[arg(long, env = "COPPICE_VMM", default_value = "firecracker")]
    vmm: Vmm,
    #[command(flatten)]
    options: WorkerOptions,
    #[command(flatten)]
    monitoring: Monitoring,
}

/// The settings that a worker has in a fleet and in `coppice dev` alike.
#[derive(clap::Args)]
pub struct WorkerOptions {
    #[command(flatten)]
    cache: CacheDir,
    #[command(flatten)]
    releases: VmmDirs,
    /// The maximum size of the disk cache of the store's chunks
    #[arg(long, value_name = "MIB", env = "COPPICE_CHUNK_CACHE_MIB", default_value_t = 10_240)]
    chunk_cache_mib: u32,
    /// The maximum size of the disk cache of volumes' data
    #[arg(long, value_name = "MIB", env = "COPPICE_VOLUME_CACHE_MIB", default_value_t = 10_240)]
    volume_cache_mib: u32,
    /// This worker's labels, which a sandbox's `worker_labels` can select
    #[arg(long, value_name = "NAME=VALUE", env = "COPPICE_LABELS")]
    #[arg(value_delimiter = ',', value_parser = values::pair)]
    labels: Vec<(String, String)>,
    /// The number of vCPUs to offer per host CPU
    #[arg(long, value_name = "FACTOR", env = "COPPICE_CPU_OVERCOMMIT")]
    #[arg(value_parser = values::factor, default_value_t = Overcommit::default().cpu)]
    cpu_overcommit: f64,
    /// The memory to offer, as a multiple of the host's
    /// [default: 4, or 2 with a Firecracker older than 1.14]
    #[arg(long, value_name = "FACTOR", env = "COPPICE_MEMORY_OVERCOMMIT")]
    #[arg(value_parser = values::factor)]
    memory_overcommit: Option<f64>,
    /// The disk space to offer, as a multiple of the size of the data directory's filesystem
    #[arg(long, value_name = "FACTOR", env = "COPPICE_DISK_OVERCOMMIT")]
    #[arg(value_parser = values::factor, default_value_t = Overcommit::default().disk)]
    disk_overcommit: f64,
    /// Each sandbox's disk bandwidth in MiB/s, reads and writes together; 0 is no limit
    #[arg(long, value_name = "MIB", env = "COPPICE_DISK_MIB_PER_S")]
    #[arg(default_value_t = DiskLimits::DEFAULT.mib_per_s)]
    disk_mib_per_s: u32,
    /// Each sandbox's disk operations a second; 0 is no limit. On Firecracker, one is often 4 KiB
    #[arg(long, value_name = "N", env = "COPPICE_DISK_IOPS")]
    #[arg(default_value_t = DiskLimits::DEFAULT.iops)]
    disk_iops: u32,
    /// How long the worker may spend moving and suspending sandboxes after SIGTERM
    #[arg(long, value_name = "SECONDS", env = "COPPICE_SHUTDOWN_TIMEOUT_S", default_value_t = 300)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=86_400))]
    shutdown_timeout_s: u32,
    /// How long to keep a suspended sandbox's paused VM for a quick resume, while there is memory
    /// to spare; 0 keeps none
    #[arg(long, value_name = "SECONDS", env = "COPPICE_STANDBY_S", default_value_t = 300)]
    #[arg(value_parser = clap::value_parser!(u32).range(0..=86_400))]
    standby_s: u32,
    #[command(flatten)]
    pub egress: egress::Settings,
    #[command(flatten)]
    registries: RegistryOptions,
}

/// A worker's name and address, and its connections to the rest of the cluster.
pub struct ClusterContext<'a> {
    pub name: String,
    pub endpoint: String,
    pub schedulers: Schedulers,
    pub store: Store,
    pub store_url: String,
    pub runtime_dir: &'a Path,
}

impl WorkerOptions {
    pub fn ensure_ready(&self, vmm: Vmm, data_dir: &Path) -> Result<()> {
        preflight::ensure_ready(vmm, &self.releases.vmm_dirs, &data_dir.join("worker"))
    }

    pub fn open_store(&self, url: &str, data_dir: &Path) -> coppice_storage::Result<Store> {
        let config = pager::store_config(url, chunk_cache(data_dir), self.chunk_cache_mib)?;
        // Only the pager fills the cache of fetched frames.
        let borrowed_cache = config.cache.as_ref().map(|cache| cache.dir.clone());
        Store::open(StoreConfig { cache: None, borrowed_cache, ..config })
    }

    pub async fn start(
        self,
        vmm: Vmm,
        dir: &DataDir,
        cluster: ClusterContext<'_>,
    ) -> Result<Worker> {
        let ClusterContext { name, endpoint, schedulers, store, store_url, runtime_dir } = cluster;
        if vmm == Vmm::Qemu {
            warn!("{EMULATION_NOTICE}");
        }
        let pager = pager::Args {
            runtime_dir: runtime_dir.into(),
            store: store_url,
            chunk_cache: chunk_cache(dir.path()),
            chunk_cache_mib: self.chunk_cache_mib,
        };
        let volume_dir = dir.worker().join("volumes");
        let outbound = &self.egress.outbound;
        let volume_server =
            volume_server::command(runtime_dir, &volume_dir, self.volume_cache_mib, outbound)?;
        Worker::start(Config {
            name,
            endpoint,
            schedulers,
            labels: self.labels.into_iter().collect(),
            overcommit: Overcommit {
                cpu: self.cpu_overcommit,
                memory: self.memory_overcommit,
                disk: self.disk_overcommit,
            },
            disk_limits: DiskLimits { mib_per_s: self.disk_mib_per_s, iops: self.disk_iops },
            shutdown_timeout: Duration::from_secs(self.shutdown_timeout_s.into()),
            standby_for: Duration::from_secs(self.standby_s.into()),
            data_dir: dir.worker(),
            cache_dir: self.cache.absolute()?,
            registries: self.registries.check()?,
            vmm,
            vmm_dirs: self.releases.vmm_dirs,
            store,
            pager: pager.command()?,
            upstream_ca: self.egress.outbound.upstream_ca.clone(),
            upstream_proxy: self.egress.outbound.proxy.parse()?,
            egress: self.egress.command(runtime_dir)?,
            fence: fence::Args { runtime_dir: runtime_dir.into() }.command()?,
            disk_reader: disk_reader::command(),
            volume_server,
            volume_dir,
            agent: AGENT,
        })
        .await
    }
}

fn chunk_cache(data_dir: &Path) -> PathBuf {
    data_dir.join("worker/chunks")
}

impl Args {
    pub fn telemetry(&self) -> TelemetryConfig {
        self.monitoring.telemetry("worker", &self.membership.name)
    }
}

pub async fn run(args: Args) -> Result<()> {
    let Args {
        file,
        membership,
        listen,
        advertise,
        data_dir,
        store: store_url,
        vmm,
        options,
        monitoring,
    } = args;
    ensure!(
        advertise.is_some() || !listen.ip().is_unspecified(),
        "{}: others cannot call {listen}; give the address by which they reach this host",
        file.setting("advertise")
    );
    let store = options.open_store(&store_url, &data_dir);
    let store = store.with_context(|| file.setting("store"))?;
    options.ensure_ready(vmm, &data_dir)?;
    let dir = DataDir::open(&data_dir).with_context(|| file.setting("data_dir"))?;
    let probes = monitoring.listen(&["worker"], file.setting("metrics_listen")).await?;
    let Member { identity, schedulers, .. } =
        membership.join_cluster(Role::Worker, &dir, &file).await?;
    probes.add("node", Node { data_dir, identity: Some(identity.clone()) });
    let listener = values::bind(listen, &file)?;
    let endpoint = advertise.unwrap_or(listener.local_addr()?.to_string());

    let stop = Stop::default();
    tokio::spawn(stop_on_signals(Signals::catch()?, stop.clone()));
    let runtime_dir = &dir.runtime(&dir.instance_id()?)?;
    info!("worker {} listens at {endpoint}", membership.name);
    let cluster = ClusterContext {
        name: membership.name,
        endpoint,
        schedulers,
        store,
        store_url,
        runtime_dir,
    };
    let worker = options.start(vmm, &dir, cluster).await?;
    probes.add("worker", worker.probe());
    let served = worker.serve(Listener::secure(listener, &identity), stop).await;
    // It stays while a daemon has a socket there.
    _ = std::fs::remove_dir(runtime_dir);
    served
}

/// A service manager sends SIGTERM when the host goes down, so a mere restart must send SIGHUP.
async fn stop_on_signals(mut signals: Signals, stop: Stop) {
    if signals.next_kind().await != SignalKind::hangup() {
        info!("moving or suspending all sandboxes; signal again to only flush their disks");
        stop.shutdown.cancel();
        signals.next().await;
    }
    stop.now.cancel();
}
