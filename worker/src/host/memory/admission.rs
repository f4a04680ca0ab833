//! Admits VM starts only while memory allows. A start takes its memory gradually, so those in
//! flight are counted by an estimate. Otherwise a whole burst would see the same free memory.

use std::time::Duration;

use coppice_proto::{Code, Result};
use coppice_telemetry::Counter;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Memory;

/// How long a start waits for the starts ahead of it, or for the pool to be given up.
const WAIT_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

static REFUSED: Counter<0> =
    Counter::new("coppice_worker_refused_starts", "Sandbox starts refused for lack of memory", []);

pub fn init_metrics() {
    REFUSED.add([""; 0], 0);
}

#[derive(Default)]
pub struct Admission {
    starting_mib: Mutex<u64>,
}

/// Reserves a start's estimated memory until it is dropped. By then the VM's real use can be
/// measured.
pub struct Reservation<'a> {
    admission: &'a Admission,
    mib: u64,
}

impl Admission {
    pub async fn admit(
        &self,
        guest_mib: u32,
        measure: impl Fn() -> Memory,
        can_be_freed: impl Fn() -> bool,
    ) -> Result<Reservation<'_>> {
        // A guest's pages arrive as it touches them, so a start takes far less than its size.
        let mib = 64 + u64::from(guest_mib) / 16;
        let deadline = Instant::now() + WAIT_TIMEOUT;
        loop {
            let (free_mib, reserve_mib) = {
                // Measuring under the lock keeps a start that ends meanwhile from being missed.
                let mut starting_mib = self.starting_mib.lock();
                let memory = measure();
                if memory.free_mib >= memory.reserve_mib() + *starting_mib {
                    *starting_mib += mib;
                    return Ok(Reservation { admission: self, mib });
                }
                (memory.free_mib, memory.reserve_mib())
            };
            if Instant::now() >= deadline || (free_mib < reserve_mib && !can_be_freed()) {
                REFUSED.add([""; 0], 1);
                return Err(Code::NoCapacity.because(format!(
                    "its worker is short of memory: {free_mib} MiB is free, and it keeps \
                     {reserve_mib} MiB in reserve besides what other starts need"
                )));
            }
            sleep(RETRY_INTERVAL).await;
        }
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        *self.admission.starting_mib.lock() -= self.mib;
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::future::join_all;

    use super::*;

    /// Starts 30 VMs at once on a host whose reserve is 256 MiB. Each takes `vm_mib` as its start
    /// ends. Returns how many were admitted, and what is then free.
    async fn burst(free_mib: u64, vm_mib: u64) -> (usize, u64) {
        let (admission, free) = (Admission::default(), Cell::new(free_mib));
        let measure = || Memory { total_mib: 2048, free_mib: free.get() };
        let start = |_| async {
            let _reservation = admission.admit(512, measure, || false).await?;
            sleep(Duration::from_millis(300)).await;
            free.set(free.get() - vm_mib);
            Result::Ok(())
        };
        let outcomes: Vec<Result<()>> = join_all((0..30).map(start)).await;
        let refusals = outcomes.iter().filter_map(|it| it.as_ref().err());
        assert!(refusals.clone().all(|error| error.code == Code::NoCapacity));
        (30 - refusals.count(), free.get())
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_takes_at_most_one_start_from_the_reserve() {
        assert_eq!(burst(1000, 90).await, (9, 190));
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_that_fits_is_not_refused_for_its_estimates() {
        assert_eq!(burst(1000, 20).await, (30, 400));
    }

    #[tokio::test(start_paused = true)]
    async fn a_start_waits_for_the_pool_to_be_given_up() {
        let (admission, began) = (Admission::default(), Instant::now());
        let pooled = || began.elapsed() < Duration::from_secs(1);
        let measure = || Memory { total_mib: 2048, free_mib: if pooled() { 200 } else { 300 } };
        assert!(admission.admit(512, measure, || false).await.is_err());
        assert!(admission.admit(512, measure, pooled).await.is_ok());
    }
}
