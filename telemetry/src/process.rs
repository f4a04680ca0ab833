//! The metrics of the process itself, under the names that Prometheus's own clients use.

use std::{fs, time::SystemTime};

use nix::sys::{
    resource::{Resource, UsageWho, getrlimit, getrusage},
    time::TimeValLike,
};

use crate::Scrape;

pub fn measure(scrape: &mut Scrape, started: SystemTime) {
    let release = [(env!("CARGO_PKG_VERSION"), 1)];
    scrape.gauges("coppice_build_info", "The release that runs", "release", release);
    scrape.time("process_start_time_seconds", "When the process began", started);
    if let Some(kib) = resident_kib() {
        scrape.gauge("process_resident_memory_bytes", "The memory that it holds", kib << 10);
    }
    if let Ok(open) = fs::read_dir("/proc/self/fd") {
        scrape.gauge("process_open_fds", "Its open descriptors", open.count() as u64);
    }
    if let Ok((limit, _)) = getrlimit(Resource::RLIMIT_NOFILE) {
        scrape.gauge("process_max_fds", "The most descriptors that it may have", limit);
    }
    if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
        let micros = (usage.user_time() + usage.system_time()).num_microseconds();
        scrape.total("process_cpu_seconds", "The processor time that it took", micros as f64 / 1e6);
    }
}

fn resident_kib() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    line.split_whitespace().next()?.parse().ok()
}
