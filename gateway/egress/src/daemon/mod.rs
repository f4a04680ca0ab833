//! What the worker's unprivileged daemons have in common: taking a control socket, giving up root,
//! and the frames on that socket.

mod frame;

use std::{
    fs::{self, File, Permissions, TryLockError},
    io,
    os::unix::{fs::PermissionsExt, net},
    path::Path,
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

pub use self::frame::{receive, send};

/// How long an exiting daemon may take to make way for the next.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
pub(crate) const RETRY_INTERVAL: Duration = Duration::from_millis(20);
const WANTED_FILES: u64 = 1 << 20;

/// Whoever holds the lock owns the socket's path.
pub fn lock_socket(socket: &Path) -> io::Result<File> {
    let lock = File::create(socket.with_added_extension("lock"))?;
    let deadline = Instant::now() + EXIT_TIMEOUT;
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(lock),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                thread::sleep(RETRY_INTERVAL)
            }
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::other("another process has it"));
            }
            Err(TryLockError::Error(error)) => return Err(error),
        }
    }
}

/// A daemon has dropped the privileges to remove its socket at exit, so the next one removes it.
pub fn listen(socket: &Path) -> io::Result<net::UnixListener> {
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
pub fn raise_file_limit() {
    let Ok((_, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return };
    let allow = |files| setrlimit(Resource::RLIMIT_NOFILE, files, files);
    _ = allow(hard.max(WANTED_FILES)).or_else(|_| allow(hard));
}

/// Call it before other threads start. With no `uid`, the process keeps its user.
pub fn drop_privileges(uid: Option<u32>) -> nix::Result<()> {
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
