//! `coppice dev`: a scheduler, a worker and an ingress in one process. They talk as they would
//! across a fleet, over sockets that only root can reach.

use std::{
    fs, io,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use coppice_client::Client;
use coppice_ingress::{Origin, PortDomain};
use coppice_mesh::{Dialer, Schedulers};
use coppice_scheduler::Scheduler;
use coppice_worker::Stop;
use futures::{FutureExt, future::FusedFuture};
use tokio::{net::UnixListener, signal::unix::SignalKind, task::JoinSet};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    HostArgs, apps,
    data_dir::DataDir,
    mcp::McpOptions,
    monitoring::{Monitoring, Node, TelemetryConfig},
    signals::Signals,
    values,
    worker::{ClusterContext, WorkerOptions},
};

const TENANT: &str = "default";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    host: HostArgs,
    /// The loopback address to serve the API on; port 0 picks a free port
    #[arg(long, value_name = "ADDR", env = "COPPICE_LISTEN", default_value = "127.0.0.1:7878")]
    listen: SocketAddr,
    /// The object store: file:///DIR, or s3://BUCKET/PREFIX with the AWS_* environment variables
    /// [default: the one last given, else `store` in the data directory]
    #[arg(long, value_name = "URL", env = "COPPICE_STORE")]
    store: Option<String>,
    /// How long an unreferenced object stays in the store before garbage collection deletes it
    #[arg(long, value_name = "SECONDS", env = "COPPICE_COLLECT_GRACE_S", default_value_t = 600)]
    collect_grace_s: u32,
    /// Serve sandboxes' ports at <port>-<id> subdomains of this URL's host
    /// [default: localhost, at the API's port]
    #[arg(long, value_name = "URL", env = "COPPICE_PORT_DOMAIN")]
    port_domain: Option<PortDomain>,
    /// Let this origin's pages call the API from a browser; may be repeated
    #[arg(long, value_name = "URL", env = "COPPICE_ALLOWED_ORIGIN", value_delimiter = ',')]
    allowed_origin: Vec<Origin>,
    #[command(flatten)]
    mcp: McpOptions,
    #[command(flatten)]
    options: WorkerOptions,
    #[command(flatten)]
    monitoring: Monitoring,
}

impl Args {
    pub fn telemetry(&self) -> TelemetryConfig {
        self.monitoring.telemetry("dev", "dev")
    }
}

pub async fn run(args: Args) -> Result<()> {
    let Args { host, listen, port_domain, allowed_origin, mcp, options, monitoring, .. } = args;
    ensure!(listen.ip().is_loopback(), "`coppice dev` has no TLS, so it listens on loopback only");
    let vmm = host.vmm();
    options.ensure_ready(vmm, &host.data_dir)?;
    let dir = DataDir::open(&host.data_dir)?;
    let listener = values::listen(listen);
    let listener = listener.with_context(|| format!("listening on {listen}; try --listen"))?;
    let url = format!("http://{}", listener.local_addr()?);
    let probes =
        monitoring.listen(&["scheduler", "worker", "gateway"], "--metrics-listen".into()).await?;
    probes.add("node", Node { data_dir: host.data_dir.clone(), identity: None });

    let store_url = args.store.clone().map_or_else(|| dir.store_url(), Ok)?;
    let store = options.open_store(&store_url, &host.data_dir)?;
    let mut config =
        coppice_scheduler::Config::new(dir.scheduler(), store.clone(), dir.cluster_key()?);
    config.collect_grace = Duration::from_secs(args.collect_grace_s.into());
    config.http_client = options.egress.outbound.http_client()?;
    let scheduler = Scheduler::start(config).await?;
    probes.add("scheduler", scheduler.clone());
    args.store.map(|url| dir.remember_store(&url)).transpose()?;
    let key = dir.api_key()?;
    scheduler.add_api_key(TENANT, &key, true).await?;

    let runtime_dir = dir.runtime(&key.digest())?;
    let (scheduler_socket, scheduler_listener) = Socket::bind(&runtime_dir, "scheduler")?;
    let (worker_socket, worker_listener) = Socket::bind(&runtime_dir, "worker")?;
    let dialer = Dialer::default();
    let schedulers = || Schedulers::new(&dialer, &[scheduler_socket.endpoint()]);
    let cluster = ClusterContext {
        name: "dev".into(),
        endpoint: worker_socket.endpoint(),
        schedulers: schedulers()?,
        store,
        store_url,
        runtime_dir: &runtime_dir,
    };
    let worker = options.start(vmm, &dir, cluster).await?;
    probes.add("worker", worker.probe());

    // The ingress stops first. The other roles keep serving while the sandboxes are suspended.
    let stop = CancellationToken::new();
    let close = stop.child_token();
    let mut roles = JoinSet::<Result<()>>::new();
    let (serving, stopping) = (scheduler.clone(), stop.clone());
    roles.spawn(async move { Ok(serving.serve(scheduler_listener, stopping).await?) });
    let stop_worker = Stop::default();
    let mut worker = tokio::spawn(worker.serve(worker_listener.into(), stop_worker.clone())).fuse();
    let config = coppice_ingress::Config {
        schedulers: schedulers()?,
        dialer,
        tls: None,
        port_domain,
        extra_routes: apps::routes(mcp, allowed_origin.clone()),
        allowed_origins: allowed_origin,
        audit_log: Some(dir.audit_log()),
        probes,
    };
    let ingress = coppice_ingress::serve(config, listener, close.clone());
    roles.spawn(async move { Ok(ingress.await?) });

    let mut signals = Signals::catch()?;
    let serve = async {
        scheduler.worker_ready().await;
        let client = Client::new(&url, key.expose())?;
        while client.ready().await.is_err() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        match dir.write_env_file(&url, &key) {
            Ok(env) => info!("ready at {url}; the API key is in {}", env.display()),
            // Only a delete can make room, so the API must stay up.
            Err(error) if is_disk_full(&error) => {
                warn!(
                    "ready at {url}, with the API key in the data directory's api.key; {error:#}"
                );
            }
            Err(error) => return Err(error),
        }
        std::future::pending().await
    };
    let mut outcome = tokio::select! {
        failed = serve => failed,
        Some(ended) = roles.join_next() => ended?,
        failure = scheduler.failed() => Err(failure.into()),
        ended = &mut worker => ended?,
        () = signals.next() => Ok(()),
    };

    close.cancel();
    if !worker.is_terminated() {
        stop_worker.shutdown.cancel();
        if outcome.is_ok() {
            info!("suspending all sandboxes; interrupt again to leave them running");
            tokio::spawn(async move {
                // At a reboot, a login session gets `SIGTERM` and `SIGHUP`, and sudo repeats them.
                while signals.next_kind().await != SignalKind::interrupt() {}
                stop_worker.now.cancel();
            });
        } else {
            // Another role has failed, so the worker can only flush its guests' disks.
            stop_worker.now.cancel();
        }
        outcome = outcome.and(worker.await?);
    }
    stop.cancel();
    while let Some(ended) = roles.join_next().await {
        outcome = outcome.and(ended?);
    }
    scheduler.shutdown().await;
    outcome
}

fn is_disk_full(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|it| it.kind() == io::ErrorKind::StorageFull)
}

/// A role's socket. Dropping the last one removes the directory, unless a daemon still uses it.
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
