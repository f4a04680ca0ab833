//! The volume server: the process that serves guests' mounts and the API's calls on volumes' files.
//! [`crate::daemon::volumes`] is the worker's side of it.
//!
//! ```text
//! guests' connections ─► mounts ─┐                  ┌─ heads ──┐
//!                                ├─► coppice-volume ┼─ chunks ─┴─► the worker's relay
//!     the worker ─► files ───────┘                  └─► customers' buckets
//! ```
//!
//! It parses what guests and users send, so it runs with no privilege. It holds the keys of the
//! tenants whose volumes it serves at the moment, and neither the bucket's credentials nor the
//! node's certificate. All its mounts share one cache, so what one has read is free for the next.

mod chunks;
mod control;
mod files;
mod heads;
mod mounts;
mod sessions;

use std::{
    fs::{self, File},
    io,
    os::unix::{fs::lchown, net},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use coppice_egress::{HttpClient, OutboundConfig, daemon};
use coppice_mesh::{Callee, Dialer, Listener, Schedulers};
use coppice_proto::cluster::{
    volume_files_server::VolumeFilesServer, volume_pins_server::VolumePinsServer,
    volume_server_server::VolumeServerServer, volume_tickets_server::VolumeTicketsServer,
};
use coppice_storage::{Store, StoreConfig};
use coppice_volume::MemoryPool;
use futures::future::BoxFuture;
use tokio::{
    net::{UnixListener, UnixStream},
    time::sleep,
};
use tonic::service::Routes;

pub use self::heads::HeadCache;
use self::{chunks::RelayedChunks, control::Control, files::FileService, sessions::Sessions};
use crate::{
    daemon::volumes::{RELAY_SOCKET, UID, connection_socket},
    host::store::size_store,
    sys::seccomp,
};

/// The only directory that the server can write.
const CACHE_DIR: &str = "cache";
/// A server with no mount exits once it has found no worker twice, this far apart.
const IDLE_INTERVAL: Duration = Duration::from_secs(30);

/// The server never starts a program, looks into a process or listens anew. The rest are the parts
/// of the kernel through which an unprivileged process most often gains root.
const DENIED_CALLS: &[libc::c_long] = &[
    libc::SYS_execve,
    libc::SYS_execveat,
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_listen,
    libc::SYS_unshare,
    libc::SYS_setns,
    libc::SYS_mount,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_userfaultfd,
    libc::SYS_io_uring_setup,
    libc::SYS_keyctl,
    libc::SYS_add_key,
    libc::SYS_request_key,
];

pub struct VolumeServerOptions {
    /// Where the worker finds the server.
    pub socket: PathBuf,
    /// Holds the worker's socket and the cache of chunks.
    pub dir: PathBuf,
    pub cache_bytes: u64,
    /// The rules for reaching customers' buckets.
    pub outbound: OutboundConfig,
}

/// A server that has taken its sockets and given up root.
pub struct ConfinedVolumeServer {
    calls: net::UnixListener,
    connections: net::UnixListener,
    store: StoreConfig,
    http: HttpClient,
    _lock: File,
}

impl ConfinedVolumeServer {
    /// Call it before any other thread starts, since some of what it gives up belongs to a thread.
    pub fn new(options: &VolumeServerOptions) -> Result<Self> {
        let VolumeServerOptions { socket, dir, cache_bytes, outbound } = options;
        let http = HttpClient::new(outbound)?;
        let _lock = daemon::lock_socket(socket).context("taking the socket")?;
        // The worker takes the server for ready once the second of these listens.
        let connections = daemon::listen(&connection_socket(socket))?;
        let calls = daemon::listen(socket)?;
        // The server cannot pass through the directories above this one, so its paths are relative.
        std::env::set_current_dir(dir).with_context(|| format!("entering {}", dir.display()))?;
        if let Err(error) = make_cache_dir() {
            tracing::warn!(%error, "volumes have no cache on disk");
        }
        let store = size_store(StoreConfig::new("the worker's store"));
        let mut store = store.with_disk_caches(Path::new(CACHE_DIR), *cache_bytes);
        // A request for a volume's data is up to four times as long as one for an image's.
        store.prefetch_requests /= 4;
        daemon::raise_file_limit();
        daemon::drop_privileges(Some(UID)).context("giving up its privileges")?;
        seccomp::deny(DENIED_CALLS).context("filtering its system calls")?;
        Ok(Self { calls, connections, store, http, _lock })
    }

    /// Returns once the server has no mount, and the worker has retired it or is gone.
    pub fn serve(self) -> BoxFuture<'static, Result<()>> {
        Box::pin(self.run_loops())
    }

    async fn run_loops(self) -> Result<()> {
        let Self { calls, connections, store, http, _lock } = self;
        // The worker relays its metrics, and may be given a port after this has started.
        coppice_telemetry::start_metering();
        let (dialer, relay) = (Dialer::default(), format!("unix:{RELAY_SOCKET}"));
        // The relay fills in the worker's name.
        let heads = HeadCache::new(Schedulers::new(&dialer, &[&relay])?, String::new());
        let link = dialer.link(&relay, Callee::Worker("relay"))?;
        // Snapshots keep the other half of the worker's uploads.
        let chunks = RelayedChunks::new(link, store.upload_requests / 2);
        // That is 1/32 of the host's memory, and at least 128 MiB.
        let memory = MemoryPool::new(store.memory_cache_bytes * 4);
        let store = Store::relayed(Arc::new(chunks), store);
        let sessions = Arc::new(Sessions::new(store, memory, heads.clone(), http));

        let control = Arc::new(Control::new(sessions.clone()));
        let files = Arc::new(FileService::new(sessions.clone()));
        let routes = Routes::new(VolumeServerServer::from_arc(control.clone()))
            .add_service(VolumePinsServer::from_arc(control.clone()))
            .add_service(VolumeTicketsServer::from_arc(files.clone()))
            .add_service(VolumeFilesServer::from_arc(files));
        let calls = Listener::from(UnixListener::from_std(calls)?);
        tracing::info!("the volume server is serving");
        tokio::select! {
            () = calls.serve(routes, control.retired.clone()) => {}
            () = until_abandoned(&control) => {}
            never = control.take_connections(UnixListener::from_std(connections)?) => match never {},
            never = heads.poll_loop() => match never {},
        }
        Ok(())
    }
}

fn make_cache_dir() -> io::Result<()> {
    fs::create_dir_all(CACHE_DIR)?;
    lchown(CACHE_DIR, Some(UID), Some(UID))
}

async fn until_abandoned(control: &Control) {
    let mut misses = 0;
    while misses < 2 {
        sleep(IDLE_INTERVAL).await;
        let is_needed = control.has_mounts() || UnixStream::connect(RELAY_SOCKET).await.is_ok();
        misses = if is_needed { 0 } else { misses + 1 };
    }
}
