//! Stops another process's main thread just after an `mmap`, by tracing its system calls.
//!
//! The process runs on only if it is released. If the tracer is dropped the process is killed, and
//! if the worker dies the kernel kills it.

use std::{ffi::c_uint, os::fd::AsFd, sync::mpsc, thread};

use anyhow::{Context, Result, bail, ensure};
use nix::{
    errno::Errno,
    sys::wait::{Id, WaitPidFlag, WaitStatus, waitid},
};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::process::Process;

pub struct Tracer {
    /// Absent once the process is released.
    process: Option<Process>,
    /// The outcome of each of the tracer's steps: attaching, stopping and releasing.
    steps: UnboundedReceiver<Result<()>>,
    release: mpsc::Sender<()>,
}

impl Tracer {
    /// Starts tracing. The thread will stop at the first `mmap` after which `should_stop` is true.
    pub async fn stop_after_mmap(
        process: &Process,
        should_stop: impl Fn() -> Result<bool> + Send + 'static,
    ) -> Result<Self> {
        let ((done, steps), (release, released)) = (unbounded_channel(), mpsc::channel());
        let mut tracer = Self { process: Some(process.clone()), steps, release };
        let process = process.clone();
        // Only the thread that attached may make requests, and its exit ends the tracing.
        thread::Builder::new().name("tracer".into()).spawn(move || {
            _ = done.send(trace(&process, should_stop, &done, &released));
        })?;
        tracer.next_step().await.map(|()| tracer)
    }

    /// Returns once the thread has stopped there. Call it once.
    pub async fn stopped(&mut self) -> Result<()> {
        self.next_step().await
    }

    pub async fn release(mut self) -> Result<()> {
        _ = self.release.send(());
        self.next_step().await?;
        self.process = None;
        Ok(())
    }

    async fn next_step(&mut self) -> Result<()> {
        self.steps.recv().await.context("the tracer ended")?.context("tracing the VMM")
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.process.iter().for_each(Process::kill);
    }
}

fn trace(
    process: &Process,
    should_stop: impl Fn() -> Result<bool>,
    done: &UnboundedSender<Result<()>>,
    released: &mpsc::Receiver<()>,
) -> Result<()> {
    let request = |request: c_uint, address: i32, data: i32| {
        let (address, data) = (i64::from(address), i64::from(data));
        // SAFETY: None of this function's requests takes a pointer.
        Errno::result(unsafe { libc::ptrace(request, process.pid(), address, data) })
    };
    // A bare attachment has no effect, in case the pid has passed to another process.
    request(libc::PTRACE_SEIZE, 0, 0)?;
    ensure!(!process.has_exited(), "it exited");
    request(libc::PTRACE_INTERRUPT, 0, 0)?;
    let mut stop = next_stop(process)?;
    request(libc::PTRACE_SETOPTIONS, 0, libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_EXITKILL)?;
    _ = done.send(Ok(()));

    let is_mmap = || request(libc::PTRACE_PEEKUSER, libc::ORIG_RAX * 8, 0) == Ok(libc::SYS_mmap);
    loop {
        let signal = match stop {
            StopReason::SystemCall if is_mmap() && should_stop()? => break,
            StopReason::SystemCall | StopReason::Other => 0,
            StopReason::Signal(signal) => signal,
        };
        request(libc::PTRACE_SYSCALL, 0, signal)?;
        stop = next_stop(process)?;
    }
    _ = done.send(Ok(()));

    released.recv()?;
    request(libc::PTRACE_DETACH, 0, 0)?;
    Ok(())
}

enum StopReason {
    /// On entering one, or on leaving it.
    SystemCall,
    /// The thread gets this signal only if the tracer passes it on.
    Signal(i32),
    Other,
}

fn next_stop(process: &Process) -> Result<StopReason> {
    // An exit status is left for whoever started the process.
    let flags = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
    loop {
        return Ok(match waitid(Id::PIDFd(process.as_fd()), flags) {
            Err(Errno::EINTR) => continue,
            Ok(WaitStatus::PtraceSyscall(_)) => StopReason::SystemCall,
            Ok(WaitStatus::PtraceEvent(_, signal, 0)) => StopReason::Signal(signal as i32),
            Ok(WaitStatus::PtraceEvent(..)) => StopReason::Other,
            Ok(_) | Err(Errno::ECHILD) => bail!("it exited"),
            Err(errno) => return Err(errno.into()),
        });
    }
}
