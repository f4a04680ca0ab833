//! The baseline: a VMM and an agent with no Coppice around them. It shares no code with the worker.

mod agent;
mod namespace;
mod vmm;

use std::{
    fs::{self, File},
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use coppice_tests::{Dev, Guest, host, within};
use tempfile::TempDir;
use tokio::process::Command;

use self::vmm::Vmm;
pub use self::{agent::Agent, namespace::Namespace};

const PRISTINE_DISK: &str = "pristine-disk";
const TRIES: usize = 5;

/// A snapshot as plain files, and the VMM that restores it.
pub struct PlainSnapshot {
    dir: TempDir,
    vmm: Vmm,
    /// When the disk that the VMM gets was last made again.
    disk_copied: Option<SystemTime>,
}

impl PlainSnapshot {
    /// Copies what `guest` was restored from, and deletes it. It must have only just started, or
    /// its disk will have moved on.
    pub async fn take_from(dev: &Dev, guest: Guest) -> Result<Self> {
        dev.api().pause(&guest).await?;
        let vm = guest.vm()?;
        let layers = host::files_under(&vm.dir.join("layers"));
        let mut written = layers.iter().filter(|it| it.extension().is_some_and(|it| it == "data"));
        ensure!(
            written.all(|file| host::bytes_under(file) == 0),
            "the guest wrote to its disk before it could be paused; run this again"
        );
        let (process, dir) = (vm.vmm()?, TempDir::with_prefix("coppice-bare-")?);
        for (from, to) in [("memory", "memory"), ("devices", "devices"), ("disk", PRISTINE_DISK)] {
            copy_sparsely(&process.path("root").join(from), &dir.path().join(to)).await?;
        }
        let vmm = Vmm::like(process, dir.path())?;
        dev.api().delete_sandbox(&guest).await?;
        guest.wait_released().await?;
        Ok(Self { dir, vmm, disk_copied: None })
    }

    /// The time from spawning the VMM to the first output of `argv`.
    pub async fn first_output(&mut self, argv: &[&str]) -> Result<Duration> {
        for _ in 0..TRIES {
            self.refresh_disk().await?;
            let restore = within(180, "the bare VMM", self.restore(argv)).await.flatten();
            if let Some(time) = restore.with_context(|| vmm::log_tail(self.dir.path()))? {
                return Ok(time);
            }
        }
        bail!("the bare VMM lost its first packet {TRIES} times in a row")
    }

    /// `None` if the first packet was lost, since waiting for another would flatter Coppice.
    async fn restore(&self, argv: &[&str]) -> Result<Option<Duration>> {
        let namespace = namespace::with_taps()?;
        let start = Instant::now();
        let _running = namespace.enter(|| self.vmm.restore(self.dir.path()))?;
        let Some(mut agent) = Agent::connect(&namespace).await? else { return Ok(None) };
        agent.first_output(argv).await?;
        Ok(Some(start.elapsed()))
    }

    /// A copy that no run has written to is as good as a new one, and makes no noise.
    async fn refresh_disk(&mut self) -> Result<()> {
        let disk = self.dir.path().join("disk");
        let modified = || fs::metadata(&disk)?.modified();
        if self.disk_copied.is_none() || self.disk_copied != modified().ok() {
            copy_sparsely(&self.dir.path().join(PRISTINE_DISK), &disk).await?;
            self.disk_copied = Some(modified()?);
        }
        Ok(())
    }
}

/// Flushes the copy too, so that the kernel does not do so in the middle of a sample.
async fn copy_sparsely(from: &Path, to: &Path) -> Result<()> {
    let mut copy = Command::new("cp");
    let status = copy.arg("--sparse=always").args([from, to]).kill_on_drop(true).status().await?;
    ensure!(status.success(), "cannot copy {} to {}", from.display(), to.display());
    Ok(File::open(to)?.sync_all()?)
}
