//! Many simulated workers in one process.

use std::{net::IpAddr, sync::Arc};

use anyhow::{Context, Result};
use coppice_mesh::{Authority, Dialer, Listener, Role, Schedulers};
use coppice_proto::{
    cluster::{Class, Size, WorkerInfo, builder_server::BuilderServer},
    limits,
};
use coppice_storage::Store;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{net::TcpListener, sync::watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::service::Routes;

use crate::{InstantBuilder, SnapshotStore, commands::InstantCommands, worker::Worker};

pub struct SimulatedWorkersConfig {
    /// The CA that issues each worker its own certificate.
    pub authority: Authority,
    pub schedulers: Vec<String>,
    /// The cluster's store.
    pub store: Store,
    /// An address of this machine that the schedulers can reach.
    pub address: IpAddr,
    pub workers: usize,
    /// How many sandboxes of the default size each has room for.
    pub room: u64,
}

/// A set of simulated workers. Dropping it stops them.
pub struct SimulatedWorkers {
    size: usize,
    connected: watch::Receiver<usize>,
    _stop: DropGuard,
}

impl SimulatedWorkers {
    /// Starts workers named `simulated-0` and up. Each takes several descriptors, so this raises
    /// the process's limit on them as far as it may.
    pub async fn start(config: SimulatedWorkersConfig) -> Result<Self> {
        let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;

        let (stop, (count, connected)) = (CancellationToken::new(), watch::channel(0));
        let simulated = Self { size: config.workers, connected, _stop: stop.clone().drop_guard() };
        let commands = InstantCommands::default();
        for name in (0..config.workers).map(|number| format!("simulated-{number}")) {
            let worker = start_worker(&config, &name, commands.clone(), stop.child_token()).await;
            let worker = worker.with_context(|| format!("starting worker {name}"))?;
            worker.spawn(worker.clone().watch_assignments(count.clone()));
            worker.spawn(worker.clone().renew());
        }
        Ok(simulated)
    }

    /// Waits until every worker has received its first assignments.
    pub async fn connected(&mut self) -> Result<()> {
        self.connected.wait_for(|count| *count == self.size).await?;
        Ok(())
    }
}

async fn start_worker(
    config: &SimulatedWorkersConfig,
    name: &str,
    commands: InstantCommands,
    stop: CancellationToken,
) -> Result<Arc<Worker>> {
    let identity = config.authority.identity(Role::Worker, name)?;
    let socket = TcpListener::bind((config.address, 0)).await?;
    // No real worker has this class, so none is asked to restore what these save.
    let class = Class { arch: "none".into(), vmm: "simulated".into(), ..Class::default() };
    let info = WorkerInfo {
        name: name.into(),
        folder_id: name.into(),
        endpoint: socket.local_addr()?.to_string(),
        class: Some(class.clone()),
        guest_version: "simulated".into(),
        largest: Some(Size {
            vcpus: *limits::VCPUS.end(),
            memory_mib: *limits::MEMORY_MIB.end(),
            disk_mib: *limits::DISK_MIB.end(),
        }),
        memory_mib: config.room * u64::from(Size::DEFAULT.memory_mib),
        disk_mib: config.room * u64::from(Size::DEFAULT.disk_mib),
        release: env!("CARGO_PKG_VERSION").into(),
        ..WorkerInfo::default()
    };
    let snapshots = SnapshotStore { store: config.store.clone(), class };
    let routes = Routes::new(BuilderServer::new(InstantBuilder(snapshots.clone())));
    let routes = routes.add_service(commands);
    tokio::spawn(Listener::secure(socket, &identity).serve(routes, stop.clone()));
    let schedulers = Schedulers::new(&Dialer::secure(&identity), &config.schedulers)?;
    Ok(Arc::new(Worker { info, schedulers, snapshots, stop, pooled: Default::default() }))
}
