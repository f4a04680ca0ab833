//! Reaches a VM through its folder alone. That works while the task that owns the VM is stuck in
//! an operation, and before a leader's orders have let the worker adopt it.

use std::time::Duration;

use anyhow::{Result, ensure};
use procfs::{FromRead, process::Status};
use tokio::time::{sleep, timeout};

use super::{Agent, Folder};
use crate::sys::{network::Slot, process::Process};

const FLUSH_LIMIT: Duration = Duration::from_secs(20);
const STATUS_LIMIT: Duration = Duration::from_secs(1);
/// A guest is busy if its VMM uses more than a fifth of a CPU over this time.
const CPU_SAMPLE: Duration = Duration::from_millis(200);

/// Has a running guest write out its caches, which the pager syncs to the host's disk.
pub async fn flush_guest(folder: &Folder) -> Result<()> {
    let Some(vmm) = running_vmm(folder) else { return Ok(()) };
    let agent = Agent::new(Slot::of_process(vmm.pid())?);
    let synced = tokio::select! {
        synced = timeout(FLUSH_LIMIT, agent.sync(FLUSH_LIMIT)) => synced.unwrap_or(Ok(false))?,
        () = vmm.exited() => return Ok(()),
    };
    ensure!(synced || folder.is_paused(), "it did not finish in {} s", FLUSH_LIMIT.as_secs());
    Ok(())
}

/// Whether the guest is paused, or uses little CPU and has had no command keep it awake for
/// `limit`. A guest that does not answer may be swamped, and so counts as busy.
pub async fn guest_is_idle(folder: &Folder, limit: Duration) -> bool {
    let Some(vmm) = running_vmm(folder) else { return true };
    let before = vmm.cpu_time();
    sleep(CPU_SAMPLE).await;
    if vmm.cpu_time().saturating_sub(before) > CPU_SAMPLE / 5 {
        return false;
    }
    let Ok(slot) = Slot::of_process(vmm.pid()) else { return false };
    timeout(STATUS_LIMIT, Agent::new(slot).has_rested(limit)).await.unwrap_or(false)
}

/// The memory that ending the VM would free. Pages of its snapshot are shared, and left out.
pub fn private_memory_bytes(folder: &Folder) -> u64 {
    let of = |vmm: &Process| Status::from_file(vmm.proc("status")).ok()?.rssanon;
    folder.cgroup().processes().iter().filter_map(of).sum::<u64>() << 10
}

/// A paused guest cannot answer, and was asked to flush as it was paused.
fn running_vmm(folder: &Folder) -> Option<Process> {
    folder.cgroup().processes().pop().filter(|_| !folder.is_paused())
}
