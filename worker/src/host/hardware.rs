//! Measures the host's hardware and load, for capacity planning.

use std::path::Path;

use coppice_proto::cluster::Hardware;
use procfs::{CurrentSI, KernelStats, sys::kernel::random::boot_id};

use super::memory::Memory;
use crate::sys::info;

/// A figure that cannot be read is left zero or empty.
pub fn measure(data_dir: &Path, memory: Memory) -> Hardware {
    Hardware {
        boot_id: boot_id().unwrap_or_default().trim().into(),
        cpu_model: info::cpu_field("model name"),
        memory_mib: memory.total_mib,
        free_memory_mib: memory.free_mib,
        disk_mib: info::disk_mib(data_dir).unwrap_or_default(),
        free_disk_mib: info::free_disk_mib(data_dir).unwrap_or_default(),
        ..KernelStats::current().map(cpu_times).unwrap_or_default()
    }
}

/// Time that a hypervisor stole is neither busy nor idle. Guest time is already counted in user
/// time.
fn cpu_times(KernelStats { total, cpu_time, .. }: KernelStats) -> Hardware {
    let interrupts_ms = total.irq_ms().unwrap_or(0) + total.softirq_ms().unwrap_or(0);
    Hardware {
        cpus: cpu_time.len().try_into().unwrap_or(u32::MAX),
        cpu_busy_ms: total.user_ms() + total.nice_ms() + total.system_ms() + interrupts_ms,
        cpu_idle_ms: total.idle_ms() + total.iowait_ms().unwrap_or(0),
        ..Hardware::default()
    }
}

#[cfg(test)]
mod tests {
    use procfs::FromReadSI;

    use super::*;

    #[test]
    fn stolen_time_and_guests_time_are_not_added() {
        let stat = "cpu  1 2 3 40 50 6 7 800 900 0\ncpu0 1 0 0 0\ncpu1 1 0 0 0\n\
                    intr 5\nctxt 1\nbtime 1\nprocesses 1\n";
        let stats = KernelStats::from_read(stat.as_bytes(), procfs::current_system_info());
        let read = cpu_times(stats.unwrap());
        assert_eq!((read.cpus, read.cpu_busy_ms, read.cpu_idle_ms), (2, 190, 900));
    }
}
