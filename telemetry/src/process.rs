//! The metrics of the process itself, under the names that Prometheus's own clients use.

use std::time::SystemTime;

use nix::sys::{
    resource::{Resource, UsageWho, getrlimit, getrusage},
    time::TimeValLike,
};
use procfs::process::Process;

use crate::Scrape;

pub fn measure(scrape: &mut Scrape, started: SystemTime) {
    let release = [(env!("CARGO_PKG_VERSION"), 1)];
    scrape.gauges("coppice_build_info", "The running Coppice release", "release", release);
    scrape.time("process_start_time_seconds", "When the process started", started);
    if let Ok(process) = Process::myself() {
        if let Some(kib) = process.status().ok().and_then(|status| status.vmrss) {
            scrape.gauge("process_resident_memory_bytes", "Resident memory", kib << 10);
        }
        if let Ok(open) = process.fd_count() {
            scrape.gauge("process_open_fds", "Open file descriptors", open as u64);
        }
    }
    if let Ok((limit, _)) = getrlimit(Resource::RLIMIT_NOFILE) {
        scrape.gauge("process_max_fds", "The limit on open file descriptors", limit);
    }
    if let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) {
        let micros = (usage.user_time() + usage.system_time()).num_microseconds();
        scrape.total("process_cpu_seconds", "User and system CPU time", micros as f64 / 1e6);
    }
}
