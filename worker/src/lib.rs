//! The sandboxes of one host.
//!
//! ```text
//! scheduler ── orders ─► roster ─► sandbox ─► vm ─► vmm ─► jail, in a network slot
//!                          │          │        └──► pager ─► store
//!                          │          ├─► uplink ─► egress gateway
//! ingress ── calls ─► proxy ──────► door ─► the guest's agent
//! ```

mod error;
mod gateway;
mod host;
mod jail;
mod keeper;
mod pager;
pub mod preflight;
mod proxy;
mod roster;
mod sandbox;
mod scheduler;
mod slot;
mod snapshot;
mod template;
mod traffic;
mod vm;
mod vmm;

use std::{fs::DirBuilder, os::unix::fs::DirBuilderExt, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use coppice_proto::{
    cluster::{Hello, Size, builder_server::BuilderServer, traffic_server::TrafficServer},
    limits,
};
use coppice_storage::Store;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::transport::{Endpoint, Server};

use self::{
    gateway::Gateway,
    host::Host,
    jail::Hierarchy,
    pager::PagerKeeper,
    proxy::Proxy,
    roster::Roster,
    scheduler::Reporter,
    slot::Slots,
    template::{Builds, Cache},
    traffic::Logs,
    vm::Folder,
};
pub use self::{keeper::DaemonCommand, vmm::Vmm};

/// Guests seldom use all their memory, and share much of what they do.
const MEMORY_OVERCOMMIT: u64 = 2;
/// A disk takes room only for what was written since its last snapshot.
const DISK_OVERCOMMIT: u64 = 8;
/// The largest window that HTTP/2 allows. Each stream's own window is what bounds memory.
const CONNECTION_WINDOW: u32 = u32::MAX >> 1;

pub struct Config {
    pub name: String,
    /// The address at which others reach the listener given to [`Worker::serve`].
    pub endpoint: String,
    pub scheduler: String,
    pub data_dir: PathBuf,
    /// Keeps the guest kernel and the `base` disk once they are made.
    pub cache_dir: PathBuf,
    pub vmm: Vmm,
    pub store: Store,
    pub pager: DaemonCommand,
    pub egress: DaemonCommand,
    /// The static binary that is init in every guest.
    pub agent: &'static [u8],
}

pub struct Worker {
    host: Arc<Host>,
    hello: Hello,
    scheduler: Endpoint,
    data_dir: PathBuf,
}

impl Worker {
    /// Starts the pager and the egress gateway, or finds those that are running. The host must
    /// have passed [`preflight::ensure_ready`].
    pub async fn start(config: Config) -> Result<Self> {
        let Config {
            name,
            endpoint,
            scheduler,
            data_dir,
            cache_dir,
            vmm,
            store,
            pager,
            egress,
            agent,
        } = config;
        // Every VM takes several descriptors.
        let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

        let vms = data_dir.join("vms");
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&vms);
        made.with_context(|| format!("making {}", vms.display()))?;
        let host = Arc::new(Host {
            vms,
            driver: vmm.driver()?,
            cgroups: Hierarchy::find()?,
            slots: Slots::start(),
            pager: PagerKeeper::new(pager, &data_dir),
            gateway: Gateway::new(egress, &data_dir),
            store,
            cache: Cache::new(cache_dir, data_dir.clone(), agent),
        });
        // The gateway first: it is the one that an operator's settings can keep from starting.
        host.gateway.get().await?;
        host.pager.get().await?;
        // A build cannot outlive the process that was asked for it.
        for folder in Folder::all(&host.vms)?.iter().filter(|it| template::is_builder(it)) {
            folder.discard(&host).await;
        }

        let (memory_mib, disk_mib) = (preflight::memory_mib()?, preflight::disk_mib(&data_dir)?);
        let fit = |mib: u64| u32::try_from(mib).unwrap_or(u32::MAX);
        let hello = Hello {
            name,
            endpoint,
            class: Some(host.driver.class()),
            guest_version: host.cache.guest_version(),
            largest: Some(Size {
                vcpus: std::thread::available_parallelism()?.get().max(2).try_into()?,
                memory_mib: fit(memory_mib).min(*limits::MEMORY_MIB.end()),
                disk_mib: fit(disk_mib * DISK_OVERCOMMIT).min(*limits::DISK_MIB.end()),
            }),
            memory_mib: memory_mib * MEMORY_OVERCOMMIT,
            disk_mib: disk_mib * DISK_OVERCOMMIT,
            ..Default::default()
        };
        Ok(Self { host, hello, scheduler: Endpoint::from_shared(scheduler)?, data_dir })
    }

    /// Serves until `stop`. VMs that are left run on, with their daemons, for the next worker.
    pub async fn serve(self, listener: UnixListener, stop: CancellationToken) -> Result<()> {
        let Self { host, hello, scheduler, data_dir } = self;
        let scheduler = scheduler.connect_lazy();
        let roster = Arc::new(Roster::new(host.clone(), Reporter(scheduler.clone())));
        let builds =
            Builds { host: host.clone(), tasks: TaskTracker::new(), stopping: stop.child_token() };

        let server = Server::builder()
            .initial_stream_window_size(vm::STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_concurrent_streams(None)
            .add_service(Proxy(roster.clone()))
            .add_service(TrafficServer::new(Logs { host: host.clone(), roster: roster.clone() }))
            .add_service(BuilderServer::new(builds.clone()))
            .serve_with_incoming(UnixListenerStream::new(listener));
        let outcome = tokio::select! {
            () = stop.cancelled() => Ok(()),
            result = server => result.context("serving calls"),
            Err(error) = scheduler::attend(scheduler, hello, &data_dir, &roster) => Err(error),
            never = host.gateway.tend() => match never {},
        };

        builds.stopping.cancel();
        builds.tasks.close();
        builds.tasks.wait().await;
        roster.leave().await;
        outcome.and(host.gateway.keeper.release().await).and(host.pager.release().await)
    }
}
