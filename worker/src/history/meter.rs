//! Measures a VM from the host, through its VMM's process. The guest is neither asked nor woken.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf, time::Duration};

use coppice_proto::history::Sample;

use super::unix_ms;
use crate::{
    sys::{info::stat, process::Process},
    vm::usage::guest_traffic,
};

/// A sandbox in use is sampled at the first interval. It doubles up to the second while idle.
pub const INTERVAL: Duration = Duration::from_secs(5);
pub const IDLE_INTERVAL: Duration = Duration::from_secs(60);
/// A VM that has no traffic is idle if it uses under this percentage of one CPU.
const IDLE_CPU_PERCENT: u64 = 5;

pub struct Meter {
    vmm: Process,
    layers: PathBuf,
    /// The VM's own counters at the last sample. A pooled or standby VM's do not begin at zero.
    counters: Option<Sample>,
}

impl Meter {
    pub fn new(vmm: Process, layers: PathBuf) -> Self {
        Self { vmm, layers, counters: None }
    }

    /// Notes where the VM's counters stand, so that only their growth counts.
    pub fn start(&mut self) {
        self.counters = self.counters.or_else(|| self.read());
    }

    /// The sample that follows `last`, unless the VM has ended. `stored_bytes` is the data in the
    /// disk's image, if that is known.
    pub fn sample(&mut self, last: &Sample, stored_bytes: Option<u64>) -> Option<Sample> {
        let now = self.read()?;
        let before = self.counters.replace(now).unwrap_or(now);
        let total = |of: fn(&Sample) -> u64| of(last) + of(&now).saturating_sub(of(&before));
        let disk_used_bytes = stored_bytes.map(|stored| stored + self.written_bytes());
        Some(Sample {
            // Hosts' clocks differ, and a series must stay in order.
            unix_ms: now.unix_ms.max(last.unix_ms + 1),
            cpu_us: total(|it| it.cpu_us),
            sent_bytes: total(|it| it.sent_bytes),
            received_bytes: total(|it| it.received_bytes),
            disk_used_bytes: disk_used_bytes.unwrap_or(last.disk_used_bytes),
            ..now
        })
    }

    fn read(&self) -> Option<Sample> {
        let status = fs::read_to_string(self.vmm.proc("status")).ok()?;
        let (sent_bytes, received_bytes) = guest_traffic(&self.vmm)?;
        let sample = Sample {
            unix_ms: unix_ms(),
            cpu_us: self.vmm.cpu_time().as_micros().try_into().ok()?,
            sent_bytes,
            received_bytes,
            private_memory_bytes: stat(&status, "RssAnon:")? << 10,
            shared_memory_bytes: stat(&status, "RssFile:")? << 10,
            disk_used_bytes: 0,
        };
        // Otherwise the pid may have named another process.
        (!self.vmm.has_exited()).then_some(sample)
    }

    /// What the guest has written to its disk since its last snapshot.
    fn written_bytes(&self) -> u64 {
        let files = fs::read_dir(&self.layers).into_iter().flatten().flatten();
        files.flat_map(|file| file.metadata()).map(|file| file.blocks() * 512).sum()
    }
}

pub fn had_traffic(before: &Sample, after: &Sample) -> bool {
    (before.sent_bytes, before.received_bytes) != (after.sent_bytes, after.received_bytes)
}

pub fn was_idle(before: &Sample, after: &Sample) -> bool {
    let allowed_us = (after.unix_ms - before.unix_ms) * 1000 * IDLE_CPU_PERCENT / 100;
    !had_traffic(before, after) && after.cpu_us - before.cpu_us <= allowed_us
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn totals_go_on_from_an_earlier_vms() {
        let this = Process::open(std::process::id().cast_signed()).unwrap();
        let mut meter = Meter::new(this.clone(), PathBuf::new());
        let began = this.cpu_time();
        meter.start();
        let last = Sample { cpu_us: 1 << 40, disk_used_bytes: 7, ..Sample::default() };
        let next = meter.sample(&last, None).unwrap();
        let used = Duration::from_micros(next.cpu_us - last.cpu_us);
        assert!(used <= this.cpu_time() - began + Duration::from_micros(1));
        assert!(next.private_memory_bytes > 0);
        assert_eq!(next.disk_used_bytes, 7);
    }
}
