//! Detects that a VM has ended, and tells a hung guest from one that waits for the store.

use std::time::Duration;

use anyhow::{Result, bail};
use coppice_proto::{Code, cluster::Reason};
use futures::FutureExt;
use tokio::time::{Instant, sleep};

use super::console::Console;
use crate::{
    daemon::pager::RunningPager,
    error::{ExitCause, OutOfMemory},
    sys::{cgroup::Cgroup, process::Process},
};

const TICK: Duration = Duration::from_millis(500);
/// How long an operation waits for a guest that a failing store has stalled.
const STORE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct Liveness {
    /// The name by which the pager knows the VM.
    pub(super) name: String,
    pub(super) vmm: Process,
    pub(super) cgroup: Cgroup,
    pub(super) console: Console,
    pub(super) pager: RunningPager,
}

/// Why the guest is waiting for the pager.
pub enum Stall {
    Slow,
    Failing(String),
}

impl Liveness {
    pub fn vmm(&self) -> &Process {
        &self.vmm
    }

    /// Returns when the VMM or the whole pager has exited, or the guest has halted.
    pub async fn ended(&self) {
        tokio::select! {
            () = self.vmm.exited() => {}
            () = self.console.halted() => {}
            () = self.pager.ended() => {}
        }
    }

    pub fn has_ended(&self) -> bool {
        self.ended().now_or_never().is_some()
    }

    /// Why it [ended](Self::ended).
    pub async fn exit_reason(&self) -> Reason {
        // Kill the VMM before waiting for the console, so that a guest without a pager writes
        // nothing more.
        self.vmm.kill();
        let console = self.console.tail().await;
        let (cause, message) = if self.cgroup.was_oom_killed() {
            (ExitCause::OutOfMemory, OutOfMemory.to_string())
        } else if self.pager.has_ended() {
            (ExitCause::PagerDied, "the pager that served its memory and disk ended".to_owned())
        } else if is_not_attached(&self.pager.client.stall(&self.name).await) {
            (
                ExitCause::PagerDied,
                "the pager could not recover its disk after a restart".to_owned(),
            )
        } else if let Some(panic) = console.panic() {
            (ExitCause::GuestPanicked, format!("the guest's kernel stopped with \"{panic}\""))
        } else if console.shut_down() {
            (ExitCause::GuestShutDown, "the guest shut down or restarted".to_owned())
        } else {
            (ExitCause::VmmDied, "its VMM ended".to_owned())
        };
        cause.because(console.after(&message))
    }

    pub async fn stall(&self) -> Option<Stall> {
        let stall = self.pager.client.stall(&self.name).await;
        if is_not_attached(&stall) {
            // A new server has given this VM up, so its guest would only run on with a dead disk.
            self.vmm.kill();
        }
        let cause = stall.ok()??;
        Some(if cause == "slow" { Stall::Slow } else { Stall::Failing(cause) })
    }

    /// Runs `work` with no time limit, but fails if the VM ends.
    pub async fn while_alive<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.with_timeout(Duration::MAX, work).await
    }

    /// Waits for something that depends on the guest or its VMM. Time that they spend waiting for
    /// the store does not count against `limit`.
    pub async fn with_timeout<T>(
        &self,
        limit: Duration,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let overdue = async {
            let (mut waited, mut store_was_healthy) = (Duration::ZERO, Instant::now());
            while waited < limit {
                sleep(TICK).await;
                match self.stall().await {
                    Some(Stall::Failing(cause)) if store_was_healthy.elapsed() > STORE_TIMEOUT => {
                        return Code::StoreUnavailable.because(cause);
                    }
                    Some(Stall::Failing(_)) => continue,
                    Some(Stall::Slow) => {}
                    None => waited += TICK,
                }
                store_was_healthy = Instant::now();
            }
            let silent = format!("the guest did not answer for {} s", limit.as_secs());
            Code::AgentUnresponsive.because(self.console.tail().await.after(&silent))
        };
        tokio::select! {
            // Check for the VM's end first. It also fails the work, but with a less useful error.
            biased;
            () = self.ended() => bail!("{}", self.exit_reason().await.message),
            result = work => result,
            error = overdue => Err(error.into()),
        }
    }
}

fn is_not_attached<T>(reply: &coppice_pager::Result<T>) -> bool {
    matches!(reply, Err(coppice_pager::Error::NotAttached(_)))
}
