//! Network slots that are made ahead of need, which keeps that work off the path of a create.

use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::sleep};

use super::NetworkSlot;

/// While most spares are left, a refill waits this long, so that it does not compete with the start
/// that took one.
const REFILL_DELAY: Duration = Duration::from_millis(100);
const RETRY_DELAY: Duration = Duration::from_secs(5);

pub struct SlotPool(Mutex<mpsc::Receiver<NetworkSlot>>);

impl SlotPool {
    pub fn start(cpus: usize, memory_mib: u64) -> Self {
        let (spares, receiver) = mpsc::channel(spare_slots(cpus, memory_mib));
        for _ in 0..concurrent_refills(cpus) {
            tokio::spawn(refill(spares.clone()));
        }
        Self(Mutex::new(receiver))
    }

    pub async fn take(&self) -> Result<NetworkSlot> {
        let spare = self.0.lock().try_recv();
        match spare {
            Ok(slot) => Ok(slot),
            Err(_) => NetworkSlot::make().await,
        }
    }
}

/// Returns once the pool has been dropped.
async fn refill(spares: mpsc::Sender<NetworkSlot>) {
    while let Ok(place) = spares.reserve().await {
        if spares.capacity() < spares.max_capacity() / 2 {
            sleep(REFILL_DELAY).await;
        }
        match NetworkSlot::make().await {
            Ok(slot) => place.send(slot),
            Err(error) => {
                tracing::warn!("making a spare network slot: {error:#}");
                sleep(RETRY_DELAY).await;
            }
        }
    }
}

/// Enough for a burst of four starts on each CPU, if the host has memory for that many small VMs.
fn spare_slots(cpus: usize, memory_mib: u64) -> usize {
    let fit = usize::try_from(memory_mib / 128).unwrap_or(usize::MAX);
    (cpus * 4).min(fit).max(8)
}

/// The kernel changes links under one lock for the whole host, so a few refills are enough.
fn concurrent_refills(cpus: usize) -> usize {
    cpus.div_ceil(4).min(16)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spares_follow_the_cpus_and_the_memory() {
        assert_eq!((spare_slots(2, 4096), concurrent_refills(2)), (8, 1));
        assert_eq!((spare_slots(64, 256 << 10), concurrent_refills(64)), (256, 16));
        assert_eq!(spare_slots(64, 4096), 32);
    }
}
