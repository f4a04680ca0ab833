//! What the host has and uses, for those who plan a fleet's size.

use std::{fs, path::Path, sync::LazyLock};

use coppice_proto::cluster::Hardware;

use super::memory::Memory;
use crate::sys::info;

/// `/proc/stat` counts in hundredths of a second, whatever the kernel's own tick.
const TICK_MS: u64 = 10;

/// What cannot be read is zero or empty.
pub fn measure(data_dir: &Path, memory: Memory) -> Hardware {
    // Reading `/proc/cpuinfo` disturbs every processor.
    static CPU_MODEL: LazyLock<String> = LazyLock::new(|| info::cpu_field("model name"));
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    Hardware {
        boot_id: read("/proc/sys/kernel/random/boot_id").trim().into(),
        cpu_model: CPU_MODEL.clone(),
        memory_mib: memory.total_mib,
        free_memory_mib: memory.free_mib,
        disk_mib: info::disk_mib(data_dir).unwrap_or_default(),
        free_disk_mib: info::free_disk_mib(data_dir).unwrap_or_default(),
        ..processors(&read("/proc/stat"))
    }
}

/// Time that a hypervisor stole is neither busy nor idle. Guests' time is part of the user's.
fn processors(stat: &str) -> Hardware {
    let mut lines = stat.lines().filter(|line| line.starts_with("cpu"));
    let all = lines.next().unwrap_or_default().split_whitespace().skip(1);
    let mut ticks = all.map(|word| word.parse::<u64>().unwrap_or_default() * TICK_MS);
    let [user, nice, system, idle, iowait, irq, softirq] =
        std::array::from_fn(|_| ticks.next().unwrap_or_default());
    Hardware {
        cpus: lines.count().try_into().unwrap_or(u32::MAX),
        cpu_busy_ms: user + nice + system + irq + softirq,
        cpu_idle_ms: idle + iowait,
        ..Hardware::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stolen_time_and_guests_time_are_not_added() {
        let read = processors("cpu  1 2 3 40 50 6 7 800 900 0\ncpu0 1\ncpu1 1\nintr 5\n");
        assert_eq!((read.cpus, read.cpu_busy_ms, read.cpu_idle_ms), (2, 190, 900));
    }
}
