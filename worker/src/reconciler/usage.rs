//! Reports what VMs have used, for their tenants' bills.
//!
//! Each figure is a total since the placement began, so a report that is lost, repeated or late
//! does no harm. Nothing waits for a report. A VM is reported while it runs only once it has used
//! enough to matter, so an idle one adds little to the Raft log.

use std::{collections::BTreeMap, convert::Infallible, time::Duration};

use coppice_mesh::Schedulers;
use coppice_proto::{
    Error,
    cluster::{Assignment, Measurement, Measurements, fleet_client::FleetClient},
    limits::MEASUREMENTS_PER_REPORT,
};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};

use super::{
    backend::{VmSlot, VmUsage},
    backoff::Jitter,
    reporter::is_refusal,
};
use crate::placement::PlacementId;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(15);
/// A running VM is reported once either figure has grown by this much.
const LEAST_GROWTH: VmUsage = VmUsage { cpu_us: 1_000_000, egress_bytes: 64 << 10 };
/// How long a report waits for more measurements, since each is an entry in the Raft log.
const BATCH_DELAY: Duration = Duration::from_secs(1);

pub struct UsageReporter {
    fleet: FleetClient<Schedulers>,
    /// The latest measurements that no leader has taken yet.
    unreported: Mutex<BTreeMap<PlacementId, Measurement>>,
    queued: Notify,
}

impl UsageReporter {
    pub fn new(schedulers: Schedulers) -> Self {
        let (unreported, queued) = Default::default();
        Self { fleet: FleetClient::new(schedulers), unreported, queued }
    }

    /// Measures one placement for as long as it lasts.
    pub async fn follow(&self, of: &Assignment, slot: &dyn VmSlot) -> Infallible {
        let mut reported = VmUsage::default();
        loop {
            sleep(SAMPLE_INTERVAL).await;
            let used = slot.usage();
            if used.cpu_us >= reported.cpu_us + LEAST_GROWTH.cpu_us
                || used.egress_bytes >= reported.egress_bytes + LEAST_GROWTH.egress_bytes
            {
                self.queue(of, used, false);
                reported = used;
            }
        }
    }

    /// `last` says that the placement has ended.
    pub fn queue(&self, of: &Assignment, VmUsage { cpu_us, egress_bytes }: VmUsage, last: bool) {
        let (sandbox, epoch) = (of.sandbox.clone(), of.epoch);
        let measurement = Measurement { sandbox, epoch, cpu_us, egress_bytes, last };
        self.unreported.lock().insert(PlacementId::of(of), measurement);
        self.queued.notify_one();
    }

    pub async fn run(&self, worker: &str, jitter: &Jitter) -> Infallible {
        loop {
            self.queued.notified().await;
            sleep(BATCH_DELAY).await;
            self.flush(worker, jitter).await;
        }
    }

    /// Returns once every measurement has been taken or refused.
    pub async fn flush(&self, worker: &str, jitter: &Jitter) {
        let mut backoff = jitter.backoff();
        loop {
            let batch = self.next_batch();
            if batch.is_empty() {
                return;
            }
            let items = batch.iter().map(|(_, measurement)| measurement.clone()).collect();
            let report = Measurements { worker: worker.into(), items };
            // A leader of release 0043ee2 keeps no usage. Holding reports for the next would take
            // more memory with each placement that ends.
            if let Err(status) = self.fleet.clone().report_usage(report).await
                && status.code() != tonic::Code::Unimplemented
                && !is_refusal(Error::from(status).code)
            {
                backoff.wait().await;
                continue;
            }
            let mut unreported = self.unreported.lock();
            for (placement, sent) in &batch {
                if unreported.get(placement) == Some(sent) {
                    unreported.remove(placement);
                }
            }
            // What came meanwhile goes with the next batch.
            if batch.len() < MEASUREMENTS_PER_REPORT {
                return;
            }
        }
    }

    fn next_batch(&self) -> Vec<(PlacementId, Measurement)> {
        let unreported = self.unreported.lock();
        let first = unreported.iter().take(MEASUREMENTS_PER_REPORT);
        first.map(|(placement, measurement)| (placement.clone(), measurement.clone())).collect()
    }
}
