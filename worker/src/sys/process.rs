//! A handle on a process that need not be our child, and that outlives the handle.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    ptr,
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::wait::{Id, WaitPidFlag, waitid},
    time::ClockId,
    unistd::Pid,
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::UnixStream,
};

/// The process is held by a pidfd, so that a signal can never reach a later owner of the pid.
#[derive(Clone, Debug)]
pub struct Process {
    pid: i32,
    fd: Arc<AsyncFd<OwnedFd>>,
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Process {
    pub fn open(pid: i32) -> io::Result<Self> {
        // SAFETY: The call takes two integers.
        let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
        let fd = RawFd::try_from(fd).ok().filter(|fd| *fd >= 0);
        let fd = fd.ok_or_else(io::Error::last_os_error)?;
        // SAFETY: The descriptor is new, so nothing else owns it, and it stays open until the
        // `AsyncFd` is dropped.
        let fd = unsafe {
            AsyncFd::register_with_interest(OwnedFd::from_raw_fd(fd), Interest::READABLE)?
        };
        Ok(Self { pid, fd: Arc::new(fd) })
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// A file in the process's directory under `/proc`.
    pub fn proc(&self, file: &str) -> PathBuf {
        format!("/proc/{}/{file}", self.pid).into()
    }

    /// The CPU time that all its threads have used, or zero once it has been reaped.
    pub fn cpu_time(&self) -> Duration {
        let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(self.pid));
        clock.and_then(ClockId::now).map(Duration::from).unwrap_or_default()
    }

    /// Opens the process's mount namespace, unless it is also ours. systemd can give a service a
    /// new one at each start.
    pub fn other_mounts(&self) -> Result<Option<File>> {
        let (theirs, ours) = (File::open(self.proc("ns/mnt"))?, fs::metadata("/proc/self/ns/mnt")?);
        Ok((theirs.metadata()?.ino() != ours.ino()).then_some(theirs))
    }

    /// The path by which this process reaches what the other one sees at `path`.
    pub fn path_from_host(&self, path: &Path) -> PathBuf {
        self.proc("root").join(path.strip_prefix("/").unwrap_or(path))
    }

    pub fn kill(&self) {
        let (fd, no_info) = (self.fd.as_raw_fd(), ptr::null::<libc::siginfo_t>());
        // SAFETY: `fd` is an open pidfd, and the signal's details may be null.
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, fd, libc::SIGKILL, no_info, 0) };
    }

    pub async fn exited(&self) {
        // Readiness is never cleared, so this returns at once ever after.
        _ = self.fd.readable().await;
    }

    pub fn has_exited(&self) -> bool {
        poll(&mut [PollFd::new(self.fd.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    /// Collects the exit status of a child of ours, whenever it ends.
    pub fn reap_later(&self) {
        let process = self.clone();
        tokio::spawn(async move {
            process.exited().await;
            _ = waitid(Id::PIDFd(process.fd.as_fd()), WaitPidFlag::WEXITED);
        });
    }

    /// Connects to a socket in the root of the process's jail, as soon as it listens there.
    pub async fn connect(&self, socket: &str) -> Result<UnixStream> {
        let path = self.proc("root").join(socket);
        loop {
            if let Ok(stream) = UnixStream::connect(&path).await {
                // A compromised VMM could put a link to another socket there.
                let peer = stream.peer_cred()?.pid();
                ensure!(peer == Some(self.pid), "the VMM's socket belongs to another process");
                return Ok(stream);
            }
            tokio::select! {
                () = self.exited() => bail!("the VMM exited"),
                () = tokio::time::sleep(Duration::from_micros(500)) => {}
            }
        }
    }
}
