//! Pauses, resumes and saves a QEMU guest.

use std::{ops::Range, time::Duration};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use coppice_telemetry::Phase;
use serde_json::json;

use super::{DEVICES_URI, api::execute};
use crate::{
    sys::process::Process,
    vmm::{Files, Launch, MemoryMap, Monitor, Pages, name, page_diff::PageDiff},
};

const SOCKET_POLL_INTERVAL: Duration = Duration::from_micros(500);

pub struct QemuMonitor {
    process: Process,
    files: Files,
    diff: PageDiff,
}

impl QemuMonitor {
    pub fn new(process: Process, files: Files) -> Self {
        Self { process, files, diff: PageDiff::default() }
    }
}

#[async_trait]
impl Monitor for QemuMonitor {
    async fn start(&mut self, launch: &Launch) -> Result<()> {
        if let Some(overlay) = &launch.overlay {
            let started = Phase::Start.of(execute(&self.process, "query-status", json!({})));
            let write = async {
                // Reading QEMU's maps takes a lock that its loader needs for each library. It makes
                // its socket after those are loaded, and before it maps the guest's memory.
                let socket = self.process.proc("root").join(name::SOCKET);
                while socket.symlink_metadata().is_err() {
                    tokio::time::sleep(SOCKET_POLL_INTERVAL).await;
                }
                overlay.write_once_mapped(&self.process).await
            };
            (self.diff, ()) = tokio::try_join!(write, started)?;
            execute(&self.process, "migrate-incoming", json!({"uri": DEVICES_URI})).await?;
        }
        // The command line has configured everything. If the state is still loading, QEMU resumes
        // afterwards.
        self.resume().await
    }

    async fn pause(&mut self) -> Result<()> {
        execute(&self.process, "stop", json!({})).await
    }

    async fn resume(&mut self) -> Result<()> {
        execute(&self.process, "cont", json!({})).await
    }

    async fn save(&mut self, pages: Pages) -> Result<Vec<Range<u64>>> {
        // In spite of its name, this is how to get the device state without the memory.
        let target = json!({"filename": name::DEVICES, "live": false});
        execute(&self.process, "xen-save-devices-state", target).await?;

        // QEMU keeps no log of writes.
        let (map, changes) = (MemoryMap::of(&self.process)?, &self.files.changes);
        let is_whole = map.mapped_bytes() == changes.metadata()?.len();
        ensure!(is_whole, "QEMU has not mapped all its memory");
        self.diff.save(&self.process, map, changes, pages).await
    }
}
