//! Reaches a VM through its directory alone. That works while the task that owns the VM is stuck in
//! an operation, and before a leader's assignment has let the worker adopt it.

use std::time::Duration;

use anyhow::{Result, ensure};
use procfs::{FromRead, process::Status};
use tokio::time::{sleep, timeout};

use super::{Agent, VmDir};
use crate::sys::{network::NetworkSlot, process::Process};

const FLUSH_TIMEOUT: Duration = Duration::from_secs(20);
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);
/// A guest is busy if its VMM uses more than a fifth of a CPU over this time.
const CPU_SAMPLE: Duration = Duration::from_millis(200);

/// Makes a running guest flush its caches, which the pager then syncs to the host's disk.
pub async fn flush_guest(dir: &VmDir) -> Result<()> {
    let Some(vmm) = running_vmm(dir) else { return Ok(()) };
    let agent = Agent::new(NetworkSlot::of_process(vmm.pid())?);
    let reply = tokio::select! {
        reply = timeout(FLUSH_TIMEOUT, agent.sync(FLUSH_TIMEOUT, true)) => reply.ok().transpose()?,
        () = vmm.exited() => return Ok(()),
    };
    let synced = reply.is_some_and(|reply| reply.synced);
    ensure!(synced || dir.is_paused(), "it did not finish in {} s", FLUSH_TIMEOUT.as_secs());
    Ok(())
}

/// Whether the guest is paused, or uses little CPU and has had no command keep it awake for
/// `limit`. A guest that does not answer may be swamped, and so counts as busy.
pub async fn guest_is_idle(dir: &VmDir, limit: Duration) -> bool {
    let Some(vmm) = running_vmm(dir) else { return true };
    let before = vmm.cpu_time();
    sleep(CPU_SAMPLE).await;
    if vmm.cpu_time().saturating_sub(before) > CPU_SAMPLE / 5 {
        return false;
    }
    let Ok(slot) = NetworkSlot::of_process(vmm.pid()) else { return false };
    timeout(STATUS_TIMEOUT, Agent::new(slot).is_idle_for(limit)).await.unwrap_or(false)
}

/// The memory that ending the VM would free. Pages of its snapshot are shared, and left out.
pub fn private_memory_bytes(dir: &VmDir) -> u64 {
    let of = |vmm: &Process| Status::from_file(vmm.proc("status")).ok()?.rssanon;
    dir.cgroup().processes().iter().filter_map(of).sum::<u64>() << 10
}

/// Returns `None` for a paused guest, which cannot answer, and which flushed before it was paused.
fn running_vmm(dir: &VmDir) -> Option<Process> {
    dir.cgroup().processes().pop().filter(|_| !dir.is_paused())
}
