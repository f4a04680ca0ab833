//! `coppice dev`: a scheduler, a worker and an ingress in one process. They talk as they would
//! across a fleet, over sockets that only root can reach.

use std::{
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use coppice_client::Client;
use coppice_scheduler::Scheduler;
use coppice_storage::{Store, StoreConfig};
use coppice_worker::{Vmm, Worker, preflight};
use tokio::{
    net::{TcpListener, UnixListener},
    signal::unix::{Signal, SignalKind, signal},
    task::JoinSet,
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{EMULATION_NOTICE, HostArgs, data_dir::DataDir, egress, pager};

/// The guest's init, which `build.rs` builds.
const AGENT: &[u8] = include_bytes!(env!("COPPICE_AGENT"));
const TENANT: &str = "default";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    host: HostArgs,
    /// A loopback address for the API; port 0 takes any that is free
    #[arg(long, value_name = "ADDR", env = "COPPICE_LISTEN", default_value = "127.0.0.1:7878")]
    listen: SocketAddr,
    /// file:///FOLDER, or s3://BUCKET/PREFIX with the AWS_* variables
    /// [default: the one last given, else `store` in the data folder]
    #[arg(long, value_name = "URL", env = "COPPICE_STORE")]
    store: Option<String>,
    /// Where the guest kernel and the `base` disk are kept once they are built
    #[arg(long, value_name = "DIR", env = "COPPICE_CACHE_DIR")]
    #[arg(default_value = "/var/cache/coppice")]
    cache_dir: PathBuf,
    /// The most disk that chunks fetched from the store may take
    #[arg(long, value_name = "MIB", env = "COPPICE_CHUNK_CACHE_MIB", default_value_t = 10_240)]
    chunk_cache_mib: u32,
    /// How long an object that nothing needs stays in the store
    #[arg(long, value_name = "SECONDS", env = "COPPICE_COLLECT_GRACE_S", default_value_t = 600)]
    collect_grace_s: u32,
    #[command(flatten)]
    egress: egress::Settings,
}

pub async fn run(args: Args) -> Result<()> {
    let Args { host, listen, cache_dir, chunk_cache_mib, .. } = args;
    ensure!(listen.ip().is_loopback(), "`coppice dev` has no TLS, so it listens on loopback only");
    let vmm = host.vmm();
    preflight::ensure_ready(vmm, &host.data_dir.join("worker"))?;
    let dir = DataDir::open(&host.data_dir)?;
    let listener = TcpListener::bind(listen).await;
    let listener = listener.with_context(|| format!("listening on {listen}; try --listen"))?;
    let url = format!("http://{}", listener.local_addr()?);

    let store_url = args.store.clone().map_or_else(|| dir.store_url(), Ok)?;
    let store = Store::open(StoreConfig::from_env(&store_url)?)?;
    let mut config =
        coppice_scheduler::Config::new(dir.scheduler(), store.clone(), dir.cluster_key()?);
    config.collect_grace = Duration::from_secs(args.collect_grace_s.into());
    let scheduler = Scheduler::start(config).await?;
    args.store.map(|url| dir.remember_store(&url)).transpose()?;
    let key = dir.api_key()?;
    scheduler.add_api_key(TENANT, &key, true).await?;

    let runtime_dir = dir.runtime(&key)?;
    let (scheduler_socket, scheduler_listener) = Socket::bind(&runtime_dir, "scheduler")?;
    let (worker_socket, worker_listener) = Socket::bind(&runtime_dir, "worker")?;
    let egress = args.egress.command(&runtime_dir)?;
    let chunk_cache = dir.worker().join("chunks");
    let pager = pager::Args { runtime_dir, store: store_url, chunk_cache, chunk_cache_mib };
    let worker = Worker::start(coppice_worker::Config {
        name: "dev".into(),
        endpoint: worker_socket.endpoint(),
        scheduler: scheduler_socket.endpoint(),
        data_dir: dir.worker(),
        cache_dir: std::path::absolute(cache_dir)?,
        vmm,
        store,
        pager: pager.command()?,
        egress,
        agent: AGENT,
    })
    .await?;

    // The way in closes first, and the rest serve on while the sandboxes are suspended.
    let stop = CancellationToken::new();
    let close = stop.child_token();
    let mut roles = JoinSet::<Result<()>>::new();
    let (serving, stopping) = (scheduler.clone(), stop.clone());
    roles.spawn(async move { Ok(serving.serve(scheduler_listener, stopping).await?) });
    roles.spawn(worker.serve(worker_listener, stop.clone()));
    let config = coppice_ingress::Config { scheduler: scheduler_socket.endpoint() };
    let ingress = coppice_ingress::serve(config, listener, close.clone());
    roles.spawn(async move { Ok(ingress.await?) });

    let mut signals = Signals::catch()?;
    let serve = async {
        scheduler.worker_ready().await;
        let client = Client::new(&url, key.expose())?;
        while client.ready().await.is_err() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        if vmm == Vmm::Qemu {
            warn!("{EMULATION_NOTICE}");
        }
        let env = dir.announce(&url, &key)?;
        info!("ready at {url}; the API key is in {}", env.display());
        std::future::pending().await
    };
    let mut outcome = tokio::select! {
        failed = serve => failed,
        Some(ended) = roles.join_next() => ended?,
        () = signals.next() => {
            close.cancel();
            suspend_all(&scheduler, signals).await
        }
    };

    stop.cancel();
    while let Some(ended) = roles.join_next().await {
        outcome = outcome.and(ended?);
    }
    scheduler.shutdown().await;
    outcome
}

async fn suspend_all(scheduler: &Scheduler, mut signals: Signals) -> Result<()> {
    info!("suspending all sandboxes; interrupt again to leave them running");
    let failures = tokio::select! {
        failures = scheduler.suspend_all() => failures,
        () = signals.next() => bail!("interrupted; the next start adopts the VMs that are left"),
    };
    for (sandbox, error) in &failures {
        warn!("sandbox {sandbox} was not suspended: {error}");
    }
    ensure!(failures.is_empty(), "some VMs are left running, and the next start adopts them");
    Ok(())
}

struct Signals([Signal; 3]);

impl Signals {
    fn catch() -> Result<Self> {
        let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()];
        let [interrupt, terminate, hangup] = kinds.map(signal);
        Ok(Self([interrupt?, terminate?, hangup?]))
    }

    async fn next(&mut self) {
        futures::future::select_all(self.0.iter_mut().map(|it| Box::pin(it.recv()))).await;
    }
}

/// A role's socket. The last one to go takes the folder with it, unless a daemon is still there.
struct Socket(PathBuf);

impl Socket {
    fn bind(dir: &Path, role: &str) -> Result<(Self, UnixListener)> {
        let path = dir.join(format!("{role}.sock"));
        _ = fs::remove_file(&path);
        let listener = UnixListener::bind(&path);
        Ok((Self(path), listener.with_context(|| format!("listening as the {role}"))?))
    }

    fn endpoint(&self) -> String {
        format!("unix://{}", self.0.display())
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
        _ = self.0.parent().map(fs::remove_dir);
    }
}
