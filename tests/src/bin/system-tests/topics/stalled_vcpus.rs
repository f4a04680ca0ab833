//! A vCPU can wait for a page for longer than Firecracker waits for the vCPU.

use std::{fs, ptr};

use anyhow::{Context, Result};
use coppice_tests::host::{self, Process};
use nix::{
    errno::Errno,
    libc::{self, c_uint, c_void, pid_t},
    sys::wait::{WaitPidFlag, waitpid},
    unistd::Pid,
};

use super::snapshots::check_three_moments;
use crate::{fixtures::Adder, test_env::TestEnv};

cases! {
    snapshots_are_whole_after_a_pause_that_firecracker_gave_up_on.firecracker_only().full(),
}

async fn snapshots_are_whole_after_a_pause_that_firecracker_gave_up_on(t: &TestEnv) -> Result<()> {
    let guest = t.create(&t.small().vcpus(2)).await?;
    let adder = Adder::start(&guest, 0).await?;
    let held = StoppedThread::thread(guest.vm()?.vmm()?, "fc_vcpu 0")?;
    // The worker's timeout ends at about the same time, so either may be first.
    _ = t.api().pause(&guest).await;
    drop(held);
    guest.resume().await?;
    check_three_moments(t, &guest, &adder).await
}

/// One stopped thread. An outage stalls a vCPU only if KVM cannot put the fault off, which is
/// nothing that a test can arrange.
struct StoppedThread(pid_t);

impl StoppedThread {
    fn thread(process: Process, name: &str) -> Result<Self> {
        let mut tasks = host::entries(&process.path("task")).into_iter();
        let task = tasks
            .find(|task| fs::read_to_string(task.join("comm")).is_ok_and(|it| it.trim() == name))
            .with_context(|| format!("the VMM has no thread {name:?}"))?;
        let held = Self(task.file_name().unwrap_or_default().to_string_lossy().parse()?);
        held.trace(libc::PTRACE_SEIZE)?;
        held.trace(libc::PTRACE_INTERRUPT)?;
        waitpid(Pid::from_raw(held.0), Some(WaitPidFlag::__WALL))?;
        Ok(held)
    }

    fn trace(&self, request: c_uint) -> nix::Result<()> {
        let none = ptr::null_mut::<c_void>();
        // SAFETY: none of the requests made here reads or writes memory.
        Errno::result(unsafe { libc::ptrace(request, self.0, none, none) }).map(drop)
    }
}

impl Drop for StoppedThread {
    fn drop(&mut self) {
        _ = self.trace(libc::PTRACE_DETACH);
    }
}
