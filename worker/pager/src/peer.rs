//! The pager's other process: starting it, ending it, and telling that it can do no more.
//!
//! A successor must not start while its predecessor could still write a layer or a reply. But it
//! cannot wait for the predecessor to exit either. A killed thread stays in the kernel while its
//! notification waits for a request that only the successor will answer. So a thread takes a
//! special name during such a call, and a dead process counts as stopped once every thread that is
//! left has that name.

use std::{
    ffi::CStr,
    fs,
    io::{self, Read},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
    process::Command,
    thread,
    time::Duration,
};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        prctl,
        signal::{Signal, kill},
    },
    unistd::Pid,
};

/// Holders of other releases look for this name, so it must never change.
const LINGERING: &CStr = c"may-linger";
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Makes a system call that may block for long after a kill, and that does no harm if it ends
/// while a successor runs.
pub fn may_linger<T>(call: impl FnOnce() -> T) -> T {
    // Neither call can fail, given a valid name.
    let name = prctl::get_name().unwrap_or_default();
    _ = prctl::set_name(LINGERING);
    let result = call();
    _ = prctl::set_name(&name);
    result
}

pub struct Peer {
    pid: u32,
    /// Only the peer holds the other end, so this hangs up when the peer exits.
    channel: UnixStream,
}

impl Peer {
    pub fn new(pid: u32, channel: UnixStream) -> Self {
        Self { pid, channel }
    }

    /// Starts a child whose stdin is its end of the channel.
    pub fn spawn(name: &'static str, mut command: Command) -> io::Result<Self> {
        let (channel, theirs) = UnixStream::pair()?;
        let mut child = command.stdin(OwnedFd::from(theirs)).spawn()?;
        let pid = child.id();
        // Without this thread the child only stays a zombie.
        _ = thread::Builder::new().name("reaper".into()).spawn(move || match child.wait() {
            Ok(status) if !status.success() => tracing::warn!(pid, "{name} ended with {status}"),
            _ => {}
        });
        Ok(Self { pid, channel })
    }

    pub fn into_channel(self) -> UnixStream {
        self.channel
    }

    /// Waits for the byte that a server sends once it serves.
    pub fn wait_until_ready(&self, timeout: Duration) -> io::Result<()> {
        self.channel.set_read_timeout(Some(timeout))?;
        (&self.channel).read_exact(&mut [0]).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => {
                io::Error::other(format!("it was not ready after {} s", timeout.as_secs()))
            }
            _ => io::Error::other("it exited; the pager's log says why"),
        })
    }

    /// Waits at most `timeout` for it to exit, and returns whether it has.
    pub fn exits_within(&self, timeout: Duration) -> bool {
        let timeout = PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX);
        poll(&mut [PollFd::new(self.as_fd(), PollFlags::empty())], timeout) == Ok(1)
    }

    pub fn has_stopped(&self) -> bool {
        self.exits_within(Duration::ZERO) || self.only_lingers() == Some(true)
    }

    /// Kills it, and waits until it has stopped.
    pub fn stop(self) {
        if !self.has_stopped() {
            _ = kill(Pid::from_raw(self.pid.cast_signed()), Signal::SIGKILL);
        }
        while !self.has_stopped() {
            self.exits_within(STOP_POLL_INTERVAL);
        }
    }

    fn only_lingers(&self) -> Option<bool> {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.pid)).ok()?;
        // The state and the number of threads are the third and the twentieth field.
        let mut fields = stat.rsplit_once(") ")?.1.split(' ');
        let (state, threads) = (fields.next()?, fields.nth(16)?.parse::<usize>().ok()?);
        // The main thread ends only with the whole process.
        if state != "Z" {
            return Some(false);
        }
        // A listing can miss threads while others exit, so they are counted against the total.
        let tasks = fs::read_dir(format!("/proc/{}/task", self.pid)).ok()?;
        let names = tasks.flatten().filter_map(|task| fs::read(task.path().join("comm")).ok());
        let lingering = names.filter(|name| name.trim_ascii_end() == LINGERING.to_bytes()).count();
        Some(lingering + 1 == threads)
    }
}

impl AsFd for Peer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}
