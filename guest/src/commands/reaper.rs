//! The one caller of `waitpid`. PID 1 inherits every orphan, so it must wait for any child, and a
//! second caller would lose its children to the first.

use std::{collections::BTreeMap, io, os::unix::process::ExitStatusExt, process::ExitStatus};

use nix::unistd::Pid;
use parking_lot::Mutex;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::oneshot,
};

pub type Exited = oneshot::Receiver<ExitStatus>;

/// This is static, as children belong to the whole process.
static WATCHED: Mutex<BTreeMap<Pid, oneshot::Sender<ExitStatus>>> = Mutex::new(BTreeMap::new());

pub fn start() -> io::Result<()> {
    let mut child_ended = signal(SignalKind::child())?;
    tokio::spawn(async move {
        while child_ended.recv().await.is_some() {
            while reap_one() {
                tokio::task::consume_budget().await;
            }
        }
    });
    Ok(())
}

/// Makes a child with `spawn`, and watches it from before it can be reaped.
pub fn watch<E>(spawn: impl FnOnce() -> Result<Pid, E>) -> Result<(Pid, Exited), E> {
    let mut watched = WATCHED.lock();
    let pid = spawn()?;
    let (sender, exited) = oneshot::channel();
    watched.insert(pid, sender);
    Ok((pid, exited))
}

/// Signals the process group of a child. Returns false once it is reaped and its id is free.
pub fn signal_group(leader: Pid, signal: i32) -> bool {
    let watched = WATCHED.lock();
    // SAFETY: the call takes no pointers. nix's wrapper knows no real-time signals.
    watched.contains_key(&leader) && unsafe { libc::killpg(leader.as_raw(), signal) } == 0
}

fn reap_one() -> bool {
    let mut watched = WATCHED.lock();
    let mut status = 0;
    // SAFETY: `status` is valid for the write.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) };
    if let Some(sender) = watched.remove(&Pid::from_raw(pid)) {
        let _ = sender.send(ExitStatus::from_raw(status));
    }
    pid > 0
}
