//! What a sandbox uses of its CPU, memory, disk and network.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Timestamp;
use crate::{agent, cluster::Size, history::Sample};

/// A share of the CPU is taken over at least this long, where the series allows.
const CPU_WINDOW_MS: u64 = 500;

/// A running sandbox's are as the guest itself counts. Its root can falsify them, so they are no
/// basis for a bill. In any other state they are the last sample that the host took.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Metrics {
    pub vcpus: u32,
    /// Of all vCPUs together, over the last 200 ms: 0 to 100.
    pub cpu_percent: f64,
    /// Summed over the vCPUs, since the guest booted.
    pub cpu_ms: u64,
    /// The sandbox's size, less what its kernel keeps.
    pub memory_bytes: u64,
    /// What cannot be freed for a new program.
    pub memory_used_bytes: u64,
    pub memory_cache_bytes: u64,
    pub disk_bytes: u64,
    pub disk_used_bytes: u64,
    /// When the host took the sample. It is null if the guest gave these figures just now.
    pub sampled_at: Option<Timestamp>,
}

/// What the host measured of a sandbox at one moment. The guest cannot falsify it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct MetricSample {
    pub at: Timestamp,
    pub vcpus: u32,
    /// Of all vCPUs together, since the sample before: 0 to 100.
    pub cpu_percent: f64,
    /// Since the sandbox was made. It includes the time that the host spent on its devices.
    pub cpu_ms: u64,
    pub memory_bytes: u64,
    /// The host's memory that is this sandbox's alone, its guest's caches included.
    pub memory_used_bytes: u64,
    /// What it maps from its snapshot, and may share with other sandboxes.
    pub memory_shared_bytes: u64,
    pub disk_bytes: u64,
    /// The data in its last snapshot, plus what it has written since.
    pub disk_used_bytes: u64,
    /// Its outbound traffic since it was made, with packet headers. Requests to its API and ports
    /// do not count.
    pub sent_bytes: u64,
    pub received_bytes: u64,
}

impl MetricSample {
    /// Describes the samples of a sandbox that has this size.
    pub fn series(samples: &[Sample], size: Size) -> Vec<Self> {
        let (memory_bytes, disk_bytes) = (size.memory_bytes(), size.disk_bytes());
        // A new sandbox's first samples come before its disk has been measured.
        let first_disk_used = samples.iter().map(|it| it.disk_used_bytes).find(|&used| used > 0);
        let describe = |sample: &Sample| {
            let old_enough = samples
                .partition_point(|it| sample.unix_ms.saturating_sub(it.unix_ms) >= CPU_WINDOW_MS);
            let before = &samples[old_enough.saturating_sub(1)];
            let available_ms =
                sample.unix_ms.saturating_sub(before.unix_ms) * u64::from(size.vcpus);
            let permille = sample.cpu_us.saturating_sub(before.cpu_us) / available_ms.max(1);
            let disk_used =
                Some(sample.disk_used_bytes).filter(|&used| used > 0).or(first_disk_used);
            Self {
                at: Timestamp::from_unix_ms(sample.unix_ms),
                vcpus: size.vcpus,
                cpu_percent: permille.min(1000) as f64 / 10.0,
                cpu_ms: sample.cpu_us / 1000,
                memory_bytes,
                memory_used_bytes: sample.private_memory_bytes.min(memory_bytes),
                memory_shared_bytes: sample.shared_memory_bytes.min(memory_bytes),
                disk_bytes,
                disk_used_bytes: disk_used.unwrap_or(0).min(disk_bytes),
                sent_bytes: sample.sent_bytes,
                received_bytes: sample.received_bytes,
            }
        };
        samples.iter().map(describe).collect()
    }
}

impl From<agent::Usage> for Metrics {
    fn from(usage: agent::Usage) -> Self {
        Self {
            vcpus: usage.vcpus,
            cpu_percent: usage.cpu_percent,
            cpu_ms: usage.cpu_ms,
            memory_bytes: usage.memory_bytes,
            memory_used_bytes: usage.memory_used_bytes,
            memory_cache_bytes: usage.memory_cache_bytes,
            disk_bytes: usage.disk_bytes,
            disk_used_bytes: usage.disk_used_bytes,
            sampled_at: None,
        }
    }
}

impl From<MetricSample> for Metrics {
    fn from(sample: MetricSample) -> Self {
        Self {
            vcpus: sample.vcpus,
            cpu_percent: sample.cpu_percent,
            cpu_ms: sample.cpu_ms,
            memory_bytes: sample.memory_bytes,
            memory_used_bytes: sample.memory_used_bytes,
            memory_cache_bytes: sample.memory_shared_bytes,
            disk_bytes: sample.disk_bytes,
            disk_used_bytes: sample.disk_used_bytes,
            sampled_at: Some(sample.at),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_share_of_the_cpu_is_of_all_vcpus_since_an_earlier_sample() {
        let sample = |(unix_ms, cpu_ms, disk_used_bytes): (u64, u64, u64)| Sample {
            unix_ms,
            cpu_us: cpu_ms * 1000,
            disk_used_bytes,
            ..Sample::default()
        };
        let samples = [(0, 0, 0), (4000, 2000, 9), (4001, 2004, 9), (5001, 9000, 5)].map(sample);
        let size = Size { vcpus: 2, memory_mib: 128, disk_mib: 1024 };
        let series = MetricSample::series(&samples, size);
        let figures = series.iter().map(|it| (it.cpu_percent, it.disk_used_bytes));
        assert_eq!(Vec::from_iter(figures), [(0.0, 9), (25.0, 9), (25.0, 9), (100.0, 5)]);
    }
}
