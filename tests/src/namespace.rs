//! Network namespaces, for threads to work in.

use std::{fs::File, os::fd::AsRawFd, panic, thread};

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns, unshare};

use crate::host::Process;

pub struct Namespace(File);

impl Namespace {
    /// One with no link but loopback, which is down.
    pub fn new() -> Result<Self> {
        on_own_thread(|| {
            unshare(CloneFlags::CLONE_NEWNET).context("making a network namespace")?;
            Ok(Self(File::open("/proc/thread-self/ns/net")?))
        })
    }

    pub fn of(process: Process) -> Result<Self> {
        Ok(Self(File::open(process.path("ns/net")).context("opening a VMM's namespace")?))
    }

    /// A path by which another process can name it.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// The sockets and processes that `work` makes stay inside. Tasks that it spawns run outside.
    pub fn enter<T: Send>(&self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        on_own_thread(|| {
            setns(&self.0, CloneFlags::CLONE_NEWNET).context("entering a network namespace")?;
            work()
        })
    }
}

fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| scope.spawn(work).join()).unwrap_or_else(|it| panic::resume_unwind(it))
}
