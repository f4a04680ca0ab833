//! Receives one mount's requests from the kernel, and answers each in a task of its own.
//!
//! The runtime has one thread, which starts tasks in the order of their spawning, and the lock on
//! changes is fair. So a file that was closed is published before any change or sync that a program
//! asks for afterwards, although `close` does not wait for it.

use std::{collections::HashMap, fs, io, sync::Arc, time::Duration};

use bytes::Bytes;
use nix::errno::Errno;
use parking_lot::Mutex;
use tokio::{select, time::sleep};

use crate::{
    filesystem::Filesystem,
    kernel::{Operation, Request},
};

/// How often a waiting caller that has had a signal is checked for a fatal one.
const KILL_CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// More requests than the kernel will have queued. It ends a flush even if new ones keep coming.
const MAX_QUEUED: usize = 4096;

pub struct Session {
    filesystem: Arc<Filesystem>,
    /// The calling thread of each unanswered request.
    callers: Mutex<HashMap<u64, u32>>,
}

impl Session {
    pub fn new(filesystem: Filesystem) -> Arc<Self> {
        Arc::new(Self { filesystem: filesystem.into(), callers: Mutex::default() })
    }

    /// Returns once the filesystem is unmounted.
    pub async fn serve(self: Arc<Self>) {
        let receive = async {
            loop {
                match self.filesystem.device.receive().await {
                    Ok(message) => self.dispatch(message),
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(_) => return,
                }
            }
        };
        select! {
            () = receive => {}
            () = self.filesystem.link.confirm_changes() => {}
        }
    }

    /// Waits until the host has every write and closed file that the kernel has handed over so far.
    pub async fn flush(self: Arc<Self>) {
        let queued = (0..MAX_QUEUED).map_while(|_| self.filesystem.device.try_receive().ok());
        queued.for_each(|message| self.dispatch(message));
        // A new task takes its turn after those that were just spawned.
        _ = tokio::spawn(async move { drop(self.filesystem.link.lock_changes().await) }).await;
    }

    fn dispatch(self: &Arc<Self>, message: Bytes) {
        let Some(Request { id, node, thread, operation }) = Request::parse(message) else { return };
        match operation {
            Err(errno) => _ = self.filesystem.device.reply(id, &Err(errno)),
            Ok(Operation::Forget(lookups)) => self.filesystem.forget(&lookups),
            Ok(Operation::Interrupt { id }) => _ = tokio::spawn(self.clone().abort_if_killed(id)),
            Ok(operation) => {
                self.callers.lock().insert(id, thread);
                let session = self.clone();
                tokio::spawn(async move {
                    let Self { filesystem, callers } = &*session;
                    let reply = filesystem.answer(node, thread, operation).await;
                    callers.lock().remove(&id);
                    if let (false, Ok(reply)) = (filesystem.device.reply(id, &reply), reply) {
                        filesystem.take_back(node, reply).await;
                    }
                });
            }
        }
    }

    /// Lets a killed process exit although its request waits, as it does while the bucket is away.
    ///
    /// Other signals leave the request alone, since programs expect no EINTR from a file. The kernel
    /// reports only a request's first signal, so a fatal one has to be polled for. The request's
    /// task runs on, which keeps the host and the guest in step.
    async fn abort_if_killed(self: Arc<Self>, id: u64) {
        let caller = || self.callers.lock().get(&id).copied();
        while let Some(thread) = caller() {
            if is_being_killed(thread) {
                self.filesystem.device.reply(id, &Err(Errno::EINTR));
                return;
            }
            sleep(KILL_CHECK_INTERVAL).await;
        }
    }
}

/// The kernel turns every fatal signal into a pending `SIGKILL` for each thread.
fn is_being_killed(thread: u32) -> bool {
    let status = fs::read(format!("/proc/{thread}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let pending = status.lines().find_map(|line| line.strip_prefix("SigPnd:"));
    let pending = pending.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    pending.is_some_and(|mask| mask & (1 << (libc::SIGKILL - 1)) != 0)
}
