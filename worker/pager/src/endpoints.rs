//! The files by which other processes find a pager. They are named after its control socket.

use std::{
    fs::{self, File, Permissions, TryLockError},
    io,
    os::unix::{
        fs::{MetadataExt, PermissionsExt},
        net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use nix::{sys::stat::Mode, unistd::mkfifo};

/// How long a new pager waits for an exiting one to release the lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(6);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Debug)]
pub struct Endpoints {
    /// The socket on which the server takes calls.
    pub control: PathBuf,
    /// The control socket's name until the first server is ready.
    unready: PathBuf,
    /// The socket on which the holder takes upgrades.
    pub upgrades: PathBuf,
    /// A FIFO that the pager's processes hold open and never write. Its readers see the end of
    /// the file once all of them have exited.
    pub alive: PathBuf,
    /// The pager locks this, so that its other files are never mistaken for stale ones.
    lock: PathBuf,
}

impl Endpoints {
    pub fn of(socket: &Path) -> Self {
        let [unready, upgrades, alive, lock] =
            ["new", "up", "alive", "lock"].map(|name| socket.with_added_extension(name));
        Self { control: socket.to_owned(), unready, upgrades, alive, lock }
    }

    /// Takes the lock, and removes the files of a dead pager.
    pub fn lock(&self) -> io::Result<File> {
        self.lock.parent().map_or(Ok(()), fs::create_dir_all)?;
        let deadline = Instant::now() + LOCK_TIMEOUT;
        loop {
            let lock = File::create(&self.lock)?;
            match lock.try_lock() {
                // The last owner deletes the file, and a lock on a deleted file keeps nobody out.
                Ok(()) if lock.metadata()?.nlink() == 0 => {}
                Ok(()) => {
                    self.remove_all_but_lock();
                    return Ok(lock);
                }
                Err(TryLockError::Error(error)) => return Err(error),
                Err(TryLockError::WouldBlock) => {
                    if Instant::now() > deadline || UnixStream::connect(&self.control).is_ok() {
                        return Err(io::Error::other("another pager has it; connect to that one"));
                    }
                    sleep(LOCK_POLL_INTERVAL);
                }
            }
        }
    }

    pub fn listen_for_calls(&self) -> io::Result<UnixListener> {
        listen(&self.unready)
    }

    pub fn listen_for_upgrades(&self) -> io::Result<UnixListener> {
        listen(&self.upgrades)
    }

    pub fn hold_alive(&self) -> io::Result<File> {
        mkfifo(&self.alive, Mode::S_IRUSR | Mode::S_IWUSR)?;
        File::options().read(true).write(true).open(&self.alive)
    }

    /// Gives the control socket its name, unless it has it already. A worker therefore never
    /// connects to a pager that then fails to start.
    pub fn publish(&self) -> io::Result<()> {
        match fs::rename(&self.unready, &self.control) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            renamed => renamed,
        }
    }

    /// What cannot be removed now, the next pager takes over.
    pub fn remove(&self) {
        self.remove_all_but_lock();
        _ = fs::remove_file(&self.lock);
    }

    fn remove_all_but_lock(&self) {
        for path in [&self.control, &self.unready, &self.upgrades, &self.alive] {
            _ = fs::remove_file(path);
        }
    }
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}
