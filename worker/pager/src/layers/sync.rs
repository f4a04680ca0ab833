//! Remembers that a layer's sync has failed, also across the death of the process.
//!
//! The kernel drops what it could not write, and reports that only once. A second sync would
//! succeed, and its record would claim pages that are gone. So a marker file exists while a sync
//! runs, and is renamed if the sync fails.
//!
//! A marker that was never renamed or removed means that the report may have gone to a process
//! that was being killed. The kernel keeps a second report for the whole filesystem, which only
//! `syncfs` collects, so the next sync asks for that one.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use crate::peer::may_linger;

/// The extensions of the marker.
pub const UNFINISHED: &str = "syncing";
pub const FAILED: &str = "lost";

pub struct SyncStatus {
    marker: PathBuf,
    /// Whether an earlier process began a sync whose outcome is unknown.
    in_doubt: AtomicBool,
    /// Why a sync failed.
    failure: OnceLock<String>,
}

impl SyncStatus {
    pub fn open(marker: PathBuf) -> io::Result<Self> {
        let (in_doubt, failure) = (marker.try_exists()?.into(), OnceLock::new());
        if marker.with_extension(FAILED).try_exists()? {
            failure.get_or_init(|| "a sync failed before the pager was restarted".into());
        }
        Ok(Self { marker, in_doubt, failure })
    }

    pub fn check(&self) -> io::Result<()> {
        let Some(cause) = self.failure.get() else { return Ok(()) };
        Err(io::Error::other(format!("unflushed writes were lost, so check the device: {cause}")))
    }

    /// Runs `work`, which may call [`Self::sync`] on files that are on the filesystem of `data`.
    pub fn track(&self, data: &File, work: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        File::create(&self.marker)?;
        let settled = match self.in_doubt.swap(false, Ordering::Relaxed) {
            true => self.record(may_linger(|| nix::unistd::syncfs(data)).map_err(Into::into)),
            false => Ok(()),
        };
        let result = settled.and_then(|()| work());
        // A marker that stays only leaves a successor in doubt.
        _ = match self.failure.get() {
            Some(_) => fs::rename(&self.marker, self.marker.with_extension(FAILED)),
            None => fs::remove_file(&self.marker),
        };
        result
    }

    pub fn sync(&self, file: &File) -> io::Result<()> {
        self.record(may_linger(|| file.sync_data()))
    }

    fn record(&self, outcome: io::Result<()>) -> io::Result<()> {
        if let Err(error) = outcome {
            self.failure.get_or_init(|| error.to_string());
        }
        self.check()
    }
}
