//! Faults to plant, which show that the checks can fail. Each lives in the simulated machines or
//! network, so the `coppice` binary holds none.

use std::sync::OnceLock;

use clap::ValueEnum;

static PLANTED: OnceLock<Plant> = OnceLock::new();

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Plant {
    /// Workers let a call in whatever its epoch
    SkippedEpochCheck,
    /// The fence kills nothing when its lease ends
    HarmlessFence,
    /// The schedulers' disks acknowledge a write before it is synced
    EarlyAcknowledgement,
    /// Schedulers never see idempotency keys
    IgnoredKey,
    /// A worker keeps the folder of a VM that had died
    KeptFolder,
}

impl Plant {
    pub fn sow(self) {
        PLANTED.get_or_init(|| self);
    }

    pub fn is_planted(self) -> bool {
        PLANTED.get() == Some(&self)
    }
}
