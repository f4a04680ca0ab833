//! The pager's lifecycle: lock the socket, mount, serve until no longer needed, and clean up.

use std::{
    fs::{self, File, Permissions, TryLockError},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use coppice_storage::{Store, StoreConfig};
use futures::future::BoxFuture;
use hyper::server::conn::http2;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::graceful::GracefulShutdown,
    service::TowerToHyperService,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::{
    net::{UnixListener, UnixStream},
    task::JoinSet,
    time::{Instant, sleep, timeout},
};

use crate::{
    Error, Result,
    attachments::Attachments,
    blocking,
    mount::Mount,
    service::Service,
    wire::{MAX_REQUEST, control_server::ControlServer},
};

/// How long a pager with no attachment and no client waits for a worker to come back.
const IDLE_EXIT_AFTER: Duration = Duration::from_secs(60);
/// How long an exiting pager may take to answer its last calls and release the socket.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(20);

pub struct Config {
    pub socket: PathBuf,
    pub mount: PathBuf,
    pub store: StoreConfig,
}

/// Runs a pager, first clearing away what a dead one left.
///
/// It returns, unmounted and with its socket removed, when nothing is attached and it has either
/// been retired or had no client for a minute.
pub fn serve(config: Config) -> BoxFuture<'static, Result<()>> {
    // Boxed, the future is compiled here and not in the crate that awaits it.
    Box::pin(run(config))
}

async fn run(config: Config) -> Result<()> {
    let socket = Socket::claim(&config.socket).await.map_err(Error::at("take", &config.socket))?;
    raise_open_file_limit();
    let store = Store::open(config.store).map_err(|error| Error::Failed(error.to_string()))?;
    let dir = config.mount.clone();
    let mount =
        blocking(move || Mount::new(&dir)).await.map_err(Error::at("mount", &config.mount))?;
    let listener = socket.listen().map_err(Error::at("listen on", &config.socket))?;
    tracing::info!(mount = %config.mount.display(), "the pager is serving");

    serve_clients(listener, Arc::new(Attachments::new(store, mount.files()))).await;
    blocking(move || mount.unmount()).await.map_err(Error::at("unmount", &config.mount))
}

async fn serve_clients(listener: UnixListener, attachments: Arc<Attachments>) {
    let service =
        ControlServer::new(Service(attachments.clone())).max_decoding_message_size(MAX_REQUEST);
    let (mut clients, graceful) = (JoinSet::new(), GracefulShutdown::new());
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => {
                    let service = TowerToHyperService::new(service.clone());
                    let http = http2::Builder::new(TokioExecutor::new());
                    clients.spawn(graceful.watch(http.serve_connection(TokioIo::new(stream), service)));
                }
                // Guests depend on this process, so it must survive running out of descriptors.
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a worker's connection");
                    sleep(EXIT_TIMEOUT).await;
                }
            },
            Some(_) = clients.join_next() => {}
            () = attachments.close_after(IDLE_EXIT_AFTER), if clients.is_empty() => break,
            () = attachments.close_once_retired() => break,
        }
    }
    drop(listener);
    // A client that does not hang up by then is cut off.
    let _ = timeout(EXIT_TIMEOUT, graceful.shutdown()).await;
}

/// Each layer holds two files open.
fn raise_open_file_limit() {
    let raised = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard_limit)| setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit));
    if let Err(error) = raised {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}

/// An exclusive lock on a socket's path, so that a live pager's socket is never mistaken for a
/// stale one.
struct Socket {
    path: PathBuf,
    _lock: File,
}

impl Socket {
    async fn claim(path: &Path) -> io::Result<Self> {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let (lock_path, deadline) =
            (path.with_added_extension("lock"), Instant::now() + EXIT_TIMEOUT * 3);
        loop {
            let lock = File::create(&lock_path)?;
            match lock.try_lock() {
                // The last holder deletes the file, and a lock on a deleted file keeps nobody out.
                Ok(()) if lock.metadata()?.nlink() == 0 => {}
                Ok(()) => return Ok(Self { path: path.to_owned(), _lock: lock }),
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) => {
                    if Instant::now() > deadline || UnixStream::connect(path).await.is_ok() {
                        return Err(io::Error::other("another pager has it; connect to that one"));
                    }
                    sleep(LOCK_POLL_INTERVAL).await;
                }
            }
        }
    }

    fn listen(&self) -> io::Result<UnixListener> {
        // If this fails for any reason but absence, so does binding.
        let _ = fs::remove_file(&self.path);
        let listener = UnixListener::bind(&self.path)?;
        fs::set_permissions(&self.path, Permissions::from_mode(0o600))?;
        Ok(listener)
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // What cannot be removed now, the next pager takes over.
        let _ = fs::remove_file(&self.path);
        let _ = fs::remove_file(self.path.with_added_extension("lock"));
    }
}
