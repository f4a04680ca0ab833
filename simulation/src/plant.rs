//! Bugs that can be planted to show that the checks catch them. They live in the simulated machines
//! and network, so the `coppice` binary has none.

use std::sync::OnceLock;

use clap::ValueEnum;

static PLANTED: OnceLock<PlantedBug> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum PlantedBug {
    /// Workers let a call in whatever its epoch
    SkippedEpochCheck,
    /// The fence kills nothing when its lease ends
    HarmlessFence,
    /// The schedulers' disks acknowledge a write before it is synced
    EarlyAcknowledgement,
    /// Schedulers never see idempotency keys
    IgnoredKey,
    /// A worker keeps the directory of a VM that had died
    KeptFolder,
    /// A worker starts a sandbox from its last standby VM, whatever has happened since
    StaleStandby,
    /// Workers do not tell the collector of their mounts' open files and uploads
    UnpinnedFiles,
}

impl PlantedBug {
    pub fn enable(self) {
        PLANTED.get_or_init(|| self);
    }

    pub fn is_planted(self) -> bool {
        PLANTED.get() == Some(&self)
    }
}
