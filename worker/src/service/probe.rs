//! A worker's readiness and gauges, and those of its pager, which has no port of its own.

use std::sync::Arc;

use async_trait::async_trait;
use coppice_telemetry::{Probe, Scrape};

use crate::{
    disks::ReaderPool,
    host::{
        Host,
        memory::{self, Pressure},
    },
    pool::Pool,
    reconciler::{self, Reconciler},
};

pub struct WorkerProbe {
    host: Arc<Host>,
    pool: Arc<Pool>,
    readers: Arc<ReaderPool>,
    reconciler: Arc<Reconciler>,
}

impl WorkerProbe {
    pub fn new(
        host: Arc<Host>,
        pool: Arc<Pool>,
        readers: Arc<ReaderPool>,
        reconciler: Arc<Reconciler>,
    ) -> Self {
        reconciler::init_metrics();
        memory::init_metrics();
        Self { host, pool, readers, reconciler }
    }
}

#[async_trait]
impl Probe for WorkerProbe {
    async fn readiness(&self) -> Result<(), String> {
        match self.reconciler.counts() {
            None => Err("this worker has had no assignments from a leader".into()),
            Some(counts) if counts.adopting > 0 => {
                Err(format!("this worker has yet to adopt {} of its VMs", counts.adopting))
            }
            Some(_) => Ok(()),
        }
    }

    async fn measure(&self, scrape: &mut Scrape) {
        let held = self.reconciler.counts().map_or(0, |counts| counts.held);
        scrape.gauge("coppice_worker_sandboxes", "Sandboxes that the worker holds", held);
        let pooled: u32 = self.pool.ready_counts().into_values().sum();
        scrape.gauge(
            "coppice_worker_pooled_vms",
            "Pooled VMs that are ready on the worker",
            pooled,
        );
        let standby = self.reconciler.standby_usage();
        let help = "Paused VMs of suspended sandboxes that the worker keeps";
        scrape.gauge("coppice_worker_standby_vms", help, standby.vms);
        let help = "The memory that ending the worker's standby VMs would free";
        scrape.gauge("coppice_worker_standby_memory_bytes", help, standby.memory_bytes);
        self.readers.measure(scrape);

        let memory = self.host.memory.measure();
        let help = "The memory that the worker's VMs can use, within cgroup limits";
        let amounts = [
            ("total", memory.total_mib),
            ("available", memory.free_mib),
            ("reserve", memory.reserve_mib()),
        ];
        let amounts = amounts.map(|(kind, mib)| (kind, mib << 20));
        scrape.gauges("coppice_worker_memory_bytes", help, "kind", amounts);
        let level: u8 = match self.host.memory.pressure() {
            Pressure::None => 0,
            Pressure::Easing | Pressure::High => 1,
            Pressure::Critical => 2,
        };
        let help =
            "1 while the worker evicts idle sandboxes for memory, 2 while busy sandboxes go too";
        scrape.gauge("coppice_worker_memory_pressure", help, level);

        if let Some(flows) = self.host.gateway.count_flows().await {
            let help = "The connections and UDP flows that sandboxes have open to servers";
            let flows = [("tcp", flows.tcp), ("udp", flows.udp)];
            scrape.gauges("coppice_worker_egress_flows", help, "protocol", flows);
        }

        if let Some(volumes) = self.host.volumes.measure().await {
            let help = "Mounts of volumes that the worker serves";
            scrape.gauge("coppice_worker_volume_mounts", help, volumes.mounts);
            let help = "Mounts that are waiting for the object store or the schedulers";
            scrape.gauge("coppice_worker_stalled_volume_mounts", help, volumes.stalled_mounts);
            let help = "The memory that holds changes to volumes until they are stored";
            scrape.gauge("coppice_worker_volume_buffered_bytes", help, volumes.buffered_bytes);
            scrape.relay("volumes", &volumes.open_metrics);
        }

        let Some(pager) = self.host.pager.current().await else { return };
        if let Ok(measures) = pager.client.measure().await {
            let help = "VMs that are waiting for the object store";
            scrape.gauge("coppice_worker_stalled_sandboxes", help, measures.stalled);
            scrape.relay("pager", &measures.open_metrics);
        }
    }
}
