//! The gateway's process: takes the socket, drops root, and serves until it is not needed.

use std::{
    fs::{self, File, Permissions, TryLockError},
    io,
    os::unix::{fs::PermissionsExt, net},
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use nix::{
    sys::{
        prctl,
        resource::{Resource, getrlimit, setrlimit},
    },
    unistd::{Gid, Uid, setgroups, setresgid, setresuid},
};
use tokio::{
    net::UnixListener,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    config::Config,
    control::service::Service,
    error::{Error, Result},
    gateway::Gateway,
    heap,
};

/// How long a gateway with no attachment and no client waits for a worker to come back.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// How long an exiting gateway may take to make way for the next.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
const WANTED_FILES: u64 = 1 << 20;

/// Runs a gateway. It returns when nothing is attached and it has either been retired or had no
/// client for a minute.
///
/// It blocks, and makes a runtime of its own: call it from `main`, outside any runtime and before
/// other threads start, since some of the privileges that it gives up belong to a thread. The
/// program's allocator must be the [`CountingAllocator`](crate::CountingAllocator).
pub fn serve(config: Config) -> Result<()> {
    if !heap::is_counted() {
        let cause = io::Error::other("this program has another allocator");
        return Err(Error::during("measure its memory")(cause));
    }
    let gateway = Gateway::new(&config)?;
    let _lock = lock_socket(&config.socket).map_err(Error::at("take", &config.socket))?;
    let listener = listen(&config.socket).map_err(Error::at("listen on", &config.socket))?;
    raise_file_limit();
    drop_privileges(config.uid).map_err(Error::during("give up its privileges"))?;

    let runtime =
        tokio::runtime::Builder::new_multi_thread().thread_name("egress").enable_all().build();
    runtime.map_err(Error::during("start its threads"))?.block_on(async {
        let listener = UnixListener::from_std(listener).map_err(Error::during("listen"))?;
        tracing::info!(socket = %config.socket.display(), "the egress gateway is serving");
        answer(listener, Arc::new(Service::new(gateway))).await;
        Ok(())
    })
}

async fn answer(listener: UnixListener, service: Arc<Service>) {
    let mut clients = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => _ = clients.spawn(service.clone().answer(stream)),
                Err(error) => {
                    tracing::warn!("accepting a worker's call: {error}");
                    sleep(RETRY_INTERVAL).await;
                }
            },
            Some(_) = clients.join_next() => {}
            () = service.finished() => break,
            () = sleep(IDLE_TIMEOUT), if clients.is_empty() && service.is_empty() => break,
        }
    }
    drop(listener);
    // The call that ended it is still to be answered.
    _ = timeout(EXIT_TIMEOUT, clients.join_all()).await;
}

/// Whoever holds the lock owns the socket's path.
fn lock_socket(socket: &Path) -> io::Result<File> {
    let lock = File::create(socket.with_added_extension("lock"))?;
    let deadline = Instant::now() + EXIT_TIMEOUT;
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(lock),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                thread::sleep(RETRY_INTERVAL)
            }
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::other("another gateway has it"));
            }
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}

/// A gateway has dropped the privileges to remove its socket at exit, so the next one removes it.
fn listen(socket: &Path) -> io::Result<net::UnixListener> {
    match fs::remove_file(socket) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let listener = net::UnixListener::bind(socket)?;
    fs::set_permissions(socket, Permissions::from_mode(0o600))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Only root may raise the hard limit. Anyone else makes do with it.
fn raise_file_limit() {
    let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return };
    let allow = |files| setrlimit(Resource::RLIMIT_NOFILE, files, files);
    _ = allow(hard.max(WANTED_FILES)).or_else(|_| allow(hard));
}

fn drop_privileges(uid: Option<u32>) -> nix::Result<()> {
    prctl::set_no_new_privs()?;
    let Some(id) = uid else { return Ok(()) };
    if Uid::effective().is_root() {
        let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
        setgroups(&[])?;
        setresgid(gid, gid, gid)?;
        setresuid(uid, uid, uid)?;
    }
    // Its memory holds secrets, which must reach neither a core file nor a debugger.
    prctl::set_dumpable(false)
}
