//! How much of its CPU, memory and disk the guest uses. Nothing is sampled unless someone asks, as
//! that would dirty an idle guest's pages.

use std::{fs, io, time::Duration};

use coppice_proto::{Code, Result, agent::Usage};
use nix::sys::statvfs::statvfs;

use crate::commands::number_in;

const SAMPLE_TIME: Duration = Duration::from_millis(200);
/// `/proc/stat` counts in these on x86-64, whatever the kernel's own tick is.
const TICK_MS: u64 = 10;

pub async fn measure() -> Result<Usage> {
    let measured = async {
        let before = Cpu::now()?;
        tokio::time::sleep(SAMPLE_TIME).await;
        let cpu = Cpu::now()?;
        let memory = |label| number_in("/proc/meminfo", label).map(|kib| (kib as u64) << 10);
        let (memory_bytes, disk) = (memory("MemTotal:")?, statvfs("/")?);
        io::Result::Ok(Usage {
            vcpus: cpu.count,
            cpu_percent: cpu.percent_since(&before),
            cpu_ms: cpu.busy * TICK_MS,
            memory_bytes,
            memory_used_bytes: memory_bytes.saturating_sub(memory("MemAvailable:")?),
            memory_cache_bytes: memory("Cached:")?,
            disk_bytes: disk.blocks() * disk.fragment_size(),
            disk_used_bytes: (disk.blocks() - disk.blocks_free()) * disk.fragment_size(),
        })
    };
    let failed = |error| Code::Conflict.because(format!("cannot read the guest's /proc: {error}"));
    measured.await.map_err(failed)
}

/// Ticks since the boot, over all vCPUs.
struct Cpu {
    count: u32,
    busy: u64,
    all: u64,
}

impl Cpu {
    fn now() -> io::Result<Self> {
        let cpu = Self::parse(&fs::read_to_string("/proc/stat")?);
        cpu.ok_or_else(|| io::Error::other("/proc/stat has no CPU times"))
    }

    fn parse(stat: &str) -> Option<Self> {
        let mut lines = stat.lines().filter(|line| line.starts_with("cpu"));
        let times = lines.next()?.split_whitespace().skip(1).map(|ticks| ticks.parse().ok());
        let [user, nice, system, idle, waiting, irq, soft_irq, stolen, ..] =
            times.collect::<Option<Vec<u64>>>()?[..]
        else {
            return None;
        };
        let busy = user + nice + system + irq + soft_irq;
        Some(Self {
            count: lines.count().try_into().ok()?,
            busy,
            all: busy + idle + waiting + stolen,
        })
    }

    fn percent_since(&self, before: &Self) -> f64 {
        let busy = self.busy.saturating_sub(before.busy);
        // The count of ticks spent waiting can go down.
        let all = self.all.saturating_sub(before.all).max(busy).max(1);
        (1000 * busy / all) as f64 / 10.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiting_and_stolen_time_is_not_use() {
        let cpu =
            |times| Cpu::parse(&format!("cpu  {times} 0 0\ncpu0 1\ncpu1 1\nintr 5\n")).unwrap();
        let (before, after) = (cpu("10 0 10 100 0 0 0 0"), cpu("15 0 15 110 10 0 0 10"));
        assert_eq!((after.count, after.percent_since(&before)), (2, 25.0));
        assert_eq!(after.percent_since(&after), 0.0);
    }
}
