//! Many simulated workers in one process.

use std::{net::IpAddr, sync::Arc};

use anyhow::{Context, Result};
use coppice_mesh::{Authority, Dialer, Listener, Role, Schedulers};
use coppice_proto::{
    cluster::{Class, Hello, Size, builder_server::BuilderServer},
    limits,
};
use coppice_storage::Store;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{net::TcpListener, sync::watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tonic::service::Routes;

use crate::{Builds, Shelf, worker::Worker};

pub struct CrewConfig {
    /// Issues each worker a certificate of its own.
    pub authority: Authority,
    pub schedulers: Vec<String>,
    /// The cluster's own.
    pub store: Store,
    /// An address of this machine that the schedulers can reach.
    pub address: IpAddr,
    pub workers: usize,
    /// How many sandboxes of the default size each has room for.
    pub room: u64,
}

/// Dropping it ends its workers.
pub struct Crew {
    size: usize,
    attending: watch::Receiver<usize>,
    _stop: DropGuard,
}

impl Crew {
    /// Starts workers named `simulated-0` and up. Each takes several descriptors, so this raises
    /// the process's limit on them as far as it may.
    pub async fn start(config: CrewConfig) -> Result<Self> {
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

        let (stop, (count, attending)) = (CancellationToken::new(), watch::channel(0));
        let crew = Self { size: config.workers, attending, _stop: stop.clone().drop_guard() };
        for name in (0..config.workers).map(|number| format!("simulated-{number}")) {
            let worker = enlist(&config, &name, stop.child_token()).await;
            let worker = worker.with_context(|| format!("starting worker {name}"))?;
            worker.spawn(worker.clone().attend(count.clone()));
            worker.spawn(worker.clone().renew());
        }
        Ok(crew)
    }

    /// Waits until each has had its first orders.
    pub async fn attending(&mut self) -> Result<()> {
        self.attending.wait_for(|count| *count == self.size).await?;
        Ok(())
    }
}

async fn enlist(config: &CrewConfig, name: &str, stop: CancellationToken) -> Result<Arc<Worker>> {
    let identity = config.authority.identity(Role::Worker, name)?;
    let socket = TcpListener::bind((config.address, 0)).await?;
    // No real worker has this class, so none is asked to restore what these save.
    let class = Class { arch: "none".into(), vmm: "simulated".into(), ..Class::default() };
    let hello = Hello {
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
        ..Hello::default()
    };
    let shelf = Shelf { store: config.store.clone(), class };
    let routes = Routes::new(BuilderServer::new(Builds(shelf.clone())));
    tokio::spawn(Listener::secure(socket, &identity).serve(routes, stop.clone()));
    let schedulers = Schedulers::new(&Dialer::secure(&identity), &config.schedulers)?;
    Ok(Arc::new(Worker { hello, schedulers, shelf, stop, stocked: Default::default() }))
}
