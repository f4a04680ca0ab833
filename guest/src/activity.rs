//! Measures the guest's activity since its last full sync. Every snapshot begins with such a sync.

use std::{
    fs,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

const CGROUPS: &str = "/sys/fs/cgroup";

/// Counts API calls that changed the guest. They may change only memory, and use no command's CPU
/// time.
static CHANGES: AtomicU64 = AtomicU64::new(0);
static CPU_US_AT_SYNC: AtomicU64 = AtomicU64::new(0);

pub fn note_change() {
    CHANGES.fetch_add(1, Relaxed);
}

pub fn reset() {
    CHANGES.store(0, Relaxed);
    CPU_US_AT_SYNC.store(cpu_us().unwrap_or(0), Relaxed);
}

/// Microseconds of CPU, plus one for each change. It is `None` if the cgroups cannot be read.
pub fn since_reset() -> Option<u64> {
    // The sum falls when a cgroup is removed.
    Some(cpu_us()?.abs_diff(CPU_US_AT_SYNC.load(Relaxed)) + CHANGES.load(Relaxed))
}

/// Leaves out the agent and the kernel's threads, which are in the root cgroup.
pub fn cpu_us() -> Option<u64> {
    let entries = fs::read_dir(CGROUPS).ok()?.flatten();
    let cgroups = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let usage = cgroups.filter_map(|cgroup| {
        let stat = fs::read_to_string(cgroup.path().join("cpu.stat")).ok()?;
        stat.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok())
    });
    usage.reduce(u64::saturating_add)
}
