//! Keeps the host from running out of memory. As available memory falls, the worker does this:
//!
//! ```text
//! under a quarter     gives up its standby VMs, or under 2 reserves if that is more
//! under 1¼ reserves   gives up its warm pool
//! under 1 reserve     refuses starts, and evicts idle sandboxes until 1¼ reserves are available
//! under ½ reserve     evicts the largest sandbox too, even if it is busy
//! none                the kernel kills one VM (see `sys::oom`)
//! ```

mod admission;
mod measure;

use std::{convert::Infallible, sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::sleep,
};

use self::admission::Admission;
pub use self::{admission::init_metrics, measure::Meter};
use crate::sys::info;

/// A guest can touch tens of MiB in this time, which is a small part of any reserve.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A snapshot holds about this much while it uploads: its chunks in flight and its dirty pages.
const SNAPSHOT_MIB: u64 = 64;
/// The memory that an eviction is expected to free. Idle sandboxes go first, and they have returned
/// most of theirs. A high guess would free memory too slowly, and a low one would evict too many.
const FREED_MIB: u64 = 64;

/// The memory that VMs can use, within the limits of the host and of their enclosing cgroups.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    pub total_mib: u64,
    /// Includes the caches that the kernel can reclaim.
    pub free_mib: u64,
}

impl Memory {
    /// The memory that is kept free, for running sandboxes to grow into and for their snapshots.
    pub fn reserve_mib(self) -> u64 {
        (self.total_mib / 16).max((self.total_mib / 4).min(256))
    }

    /// Evictions go on until this much is free. It is above the reserve, so that starts fit again.
    pub fn target_mib(self) -> u64 {
        self.reserve_mib() / 4 * 5
    }

    /// How many snapshots can be taken at once in half of the free memory.
    pub fn concurrent_snapshots(self, cpus: usize) -> usize {
        let fit = usize::try_from(self.free_mib / 2 / SNAPSHOT_MIB).unwrap_or(usize::MAX);
        // A snapshot spends about half of its time waiting for the bucket.
        fit.min(cpus * 2).max(1)
    }

    /// How many evictions should run at once to reach the target.
    pub fn concurrent_evictions(self) -> usize {
        let missing_mib = self.target_mib().saturating_sub(self.free_mib);
        let needed = usize::try_from(missing_mib.div_ceil(FREED_MIB)).unwrap_or(usize::MAX);
        needed.clamp(1, self.concurrent_snapshots(info::cpus()))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pressure {
    #[default]
    None,
    /// Starts fit again, but evictions go on until the target is reached.
    Easing,
    High,
    Critical,
}

impl Pressure {
    fn next(self, memory: Memory) -> Self {
        match memory.free_mib {
            free if free < memory.reserve_mib() / 2 => Self::Critical,
            free if free < memory.reserve_mib() => Self::High,
            free if free < memory.target_mib() && self != Self::None => Self::Easing,
            _ => Self::None,
        }
    }
}

/// Tracks the host's memory pressure, and decides which starts fit.
pub struct MemoryMonitor {
    meter: Meter,
    pressure: watch::Sender<Pressure>,
    changed: Notify,
    admission: Admission,
    /// Has one more owner for each [`Reclaimable`].
    reclaimable: Arc<()>,
    /// Has one more owner for each VM that is being removed.
    ending: Arc<()>,
}

/// Marks memory that can be freed without evicting a sandbox, such as a pooled VM's. While any
/// exists, starts wait instead of failing, and no sandbox is evicted.
pub struct Reclaimable {
    _counted: Arc<()>,
}

impl MemoryMonitor {
    pub fn new(meter: Meter) -> Self {
        let (pressure, changed, admission, reclaimable, ending) = Default::default();
        Self { meter, pressure, changed, admission, reclaimable, ending }
    }

    /// Takes a fresh measurement, and updates the pressure from it.
    pub fn measure(&self) -> Memory {
        let memory = self.meter.read();
        self.pressure.send_if_modified(|pressure| {
            let before = std::mem::replace(pressure, pressure.next(memory));
            let (free_mib, reserve_mib) = (memory.free_mib, memory.reserve_mib());
            match (before, *pressure) {
                (before, now) if before == now => return false,
                (Pressure::None, _) => tracing::warn!(free_mib, reserve_mib, "memory is short"),
                (_, Pressure::None) => tracing::info!(free_mib, "memory is no longer short"),
                _ => {}
            }
            self.changed.notify_one();
            true
        });
        memory
    }

    pub fn pressure(&self) -> Pressure {
        *self.pressure.borrow()
    }

    pub async fn poll(&self) -> Infallible {
        loop {
            self.measure();
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns when the pressure has changed since this last returned.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    pub fn mark_reclaimable(&self) -> Reclaimable {
        Reclaimable { _counted: self.reclaimable.clone() }
    }

    /// Marks a VM that is being removed. Starts wait for its memory. Evictions do not, or steady
    /// deletes would put them off for ever.
    pub fn mark_ending(&self) -> Arc<()> {
        self.ending.clone()
    }

    fn can_be_freed(&self) -> bool {
        Arc::strong_count(&self.reclaimable) > 1
    }

    /// Waits until memory is short and none is [`Reclaimable`]. Returns the latest measurement.
    pub async fn shortage(&self) -> Memory {
        loop {
            // The sender is in `self`.
            _ = self.pressure.subscribe().wait_for(|it| *it != Pressure::None).await;
            let memory = self.measure();
            if self.pressure() != Pressure::None && !self.can_be_freed() {
                return memory;
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Sets memory aside for the start of a VM, or fails with `no_capacity`.
    pub async fn admit(&self, guest_mib: u32) -> coppice_proto::Result<impl Drop> {
        let may_be_freed = || self.can_be_freed() || Arc::strong_count(&self.ending) > 1;
        self.admission.admit(guest_mib, || self.measure(), may_be_freed).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_is_in_proportion_to_the_host() {
        let reserve = |total_mib| Memory { total_mib, free_mib: 0 }.reserve_mib();
        assert_eq!([600, 1000, 2048, 16_384, 524_288].map(reserve), [150, 250, 256, 1024, 32_768]);
    }

    #[test]
    fn pressure_begins_under_the_reserve_and_ends_only_at_the_target() {
        let mut pressure = Pressure::None;
        for (free_mib, expected) in [
            (1024, Pressure::None),
            (1023, Pressure::High),
            (511, Pressure::Critical),
            (1279, Pressure::Easing),
            (1280, Pressure::None),
            (1279, Pressure::None),
        ] {
            pressure = pressure.next(Memory { total_mib: 16_384, free_mib });
            assert_eq!(pressure, expected, "with {free_mib} MiB free");
        }
    }

    #[test]
    fn snapshots_at_once_are_bounded_by_both_memory_and_cpus() {
        let at_once = |free_mib| Memory { total_mib: 16_384, free_mib }.concurrent_snapshots(8);
        assert_eq!([0, 512, 16_000].map(at_once), [1, 4, 16]);
    }
}
