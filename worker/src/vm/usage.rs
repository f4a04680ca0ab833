//! Measures what a placement's VM uses, from the kernel's counters for its VMM and its network
//! interface. The guest is not asked, and cannot lower them.
//!
//! A pooled or standby VM's counters do not begin at zero. So their values at the placement's start
//! are kept in the VM's directory, where the worker's next process finds them.

use std::{fs, path::Path};

use coppice_proto::agent::USER_LINK;

use crate::{reconciler::VmUsage, sys::process::Process};

#[derive(Default)]
pub struct UsageMeter {
    /// The VMM, and its counters at the placement's start.
    vm: Option<(Process, VmUsage)>,
    /// The last reading, which stands once the VMM has exited.
    used: VmUsage,
}

impl UsageMeter {
    /// Counts from now, and notes that in the file `baseline`.
    pub fn start(vmm: Process, baseline: &Path) -> Self {
        let Some(counters) = read_counters(&vmm) else { return Self::default() };
        // The file needs no sync, since a host crash ends the VM too.
        let text = format!("{} {}\n", counters.cpu_us, counters.egress_bytes);
        if let Err(error) = fs::write(baseline, text) {
            tracing::warn!("a restart of the worker will lose some of the VM's usage: {error}");
        }
        Self { vm: Some((vmm, counters)), used: VmUsage::default() }
    }

    /// Goes on from where an earlier process started, or starts now if that left no note.
    pub fn resume(vmm: Process, baseline: &Path) -> Self {
        let read = || {
            let text = fs::read_to_string(baseline).ok()?;
            let (cpu_us, egress_bytes) = text.strip_suffix('\n')?.split_once(' ')?;
            Some(VmUsage { cpu_us: cpu_us.parse().ok()?, egress_bytes: egress_bytes.parse().ok()? })
        };
        match read() {
            Some(counters) => Self { vm: Some((vmm, counters)), used: VmUsage::default() },
            None => Self::start(vmm, baseline),
        }
    }

    pub fn read(&mut self) -> VmUsage {
        if let Some((vmm, baseline)) = &self.vm
            && let Some(now) = read_counters(vmm)
        {
            self.used = VmUsage {
                cpu_us: now.cpu_us.saturating_sub(baseline.cpu_us),
                egress_bytes: now.egress_bytes.saturating_sub(baseline.egress_bytes),
            };
        }
        self.used
    }

    /// Takes a last reading. The VM may go on to serve another placement.
    pub fn stop(&mut self) {
        self.read();
        self.vm = None;
    }
}

fn read_counters(vmm: &Process) -> Option<VmUsage> {
    let (egress_bytes, _) = guest_traffic(vmm)?;
    let cpu_us = vmm.cpu_time().as_micros().try_into().ok()?;
    // Otherwise the pid may have named another process.
    (!vmm.has_exited()).then_some(VmUsage { cpu_us, egress_bytes })
}

/// The bytes that a VMM's guest has sent and received on `eth0`.
pub fn guest_traffic(vmm: &Process) -> Option<(u64, u64)> {
    let links = fs::read_to_string(vmm.proc("net/dev")).ok()?;
    Some(parse_traffic(&links).unwrap_or_default())
}

/// Reads a namespace's `/proc/net/dev`. What the guest's tap receives is what the guest sent.
fn parse_traffic(links: &str) -> Option<(u64, u64)> {
    let mut lines = links.lines().filter_map(|line| line.trim_start().split_once(':'));
    let (_, counters) = lines.find(|(name, _)| *name == USER_LINK.tap)?;
    let mut counters = counters.split_whitespace();
    Some((counters.next()?.parse().ok()?, counters.nth(7)?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn only_the_users_link_counts_as_traffic() {
        let links = "Inter-| Receive | Transmit\n face |bytes packets|bytes packets\n  \
            tap1: 9 1 0 0 0 0 0 0 9 1 0 0 0 0 0 0\n  \
            tap0:123456789 7 0 0 0 0 0 0 4096 3 0 0 0 0 0 0\n";
        assert_eq!(parse_traffic(links), Some((123_456_789, 4096)));
    }

    #[tokio::test]
    async fn a_later_process_counts_from_the_same_start_and_a_stopped_meter_stands_still() {
        let this = Process::open(std::process::id().cast_signed()).unwrap();
        let work = || {
            let began = this.cpu_time();
            while this.cpu_time() < began + Duration::from_millis(10) {}
        };
        let dir = tempfile::tempdir().unwrap();
        let baseline = dir.path().join("baseline");
        work();
        let began = this.cpu_time();
        drop(UsageMeter::start(this.clone(), &baseline));
        work();

        let mut meter = UsageMeter::resume(this.clone(), &baseline);
        meter.stop();
        let (used, most) = (meter.read(), this.cpu_time() - began);
        assert!((9999..=most.as_micros() + 1).contains(&used.cpu_us.into()), "{used:?}");
        work();
        assert_eq!(meter.read(), used);
    }
}
