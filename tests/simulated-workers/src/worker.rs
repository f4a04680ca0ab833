//! One simulated worker, which talks to the schedulers as a real one does.

use std::{collections::HashMap, sync::Arc, time::Duration};

use coppice_mesh::Schedulers;
use coppice_proto::{
    Code, Error,
    cluster::{
        Assignment, Empty, Heartbeat, Hello, Orders, SandboxReport,
        fleet_client::FleetClient,
        operation::Kind,
        sandbox_report::{Finished, News},
    },
};
use parking_lot::Mutex;
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;

use crate::SnapshotStore;

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

pub struct Worker {
    pub hello: Hello,
    pub schedulers: Schedulers,
    pub snapshots: SnapshotStore,
    pub stop: CancellationToken,
    /// The pooled VMs to report. Every pool counts as full as soon as it is assigned.
    pub stocked: Mutex<Vec<(String, u32)>>,
}

/// What has been reported to the scheduler about one placement.
#[derive(Clone, Copy, Default)]
struct Reported {
    epoch: u64,
    operation: Option<u64>,
    access: u64,
}

impl Worker {
    /// Follows the scheduler's assignments, reconnecting after any outage. It increments
    /// `connected` when the first arrive.
    pub async fn watch_assignments(self: Arc<Self>, connected: watch::Sender<usize>) {
        let (mut reported, mut connected) = (HashMap::new(), Some(connected));
        loop {
            match self.fleet().attend(self.hello.clone()).await {
                Ok(mut stream) => {
                    let mut pages = Vec::new();
                    while let Ok(Some(mut orders)) = stream.get_mut().message().await {
                        pages.append(&mut orders.assignments);
                        if orders.more {
                            continue;
                        }
                        orders.assignments = std::mem::take(&mut pages);
                        self.apply(&mut reported, orders);
                        if let Some(connected) = connected.take() {
                            connected.send_modify(|count| *count += 1);
                        }
                    }
                }
                Err(status) => tracing::debug!(self.hello.name, "attending: {}", status.message()),
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    pub async fn renew(self: Arc<Self>) {
        loop {
            let heartbeat = Heartbeat {
                name: self.hello.name.clone(),
                folder_id: self.hello.folder_id.clone(),
                free_memory_mib: self.hello.memory_mib,
                free_disk_mib: self.hello.disk_mib,
                stocked: self.stocked.lock().iter().cloned().collect(),
                ..Heartbeat::default()
            };
            sleep(match self.fleet().renew(heartbeat).await {
                Ok(lease) => Duration::from_millis(lease.get_ref().renew_after_ms.into()),
                Err(_) => RETRY_INTERVAL,
            })
            .await;
        }
    }

    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stop.clone().run_until_cancelled_owned(work));
    }

    fn apply(self: &Arc<Self>, reported: &mut HashMap<String, Reported>, orders: Orders) {
        self.schedulers.learn(&orders.schedulers);
        if let Some(stocks) = orders.stocks {
            *self.stocked.lock() = stocks.items.into_iter().map(|it| (it.id, it.count)).collect();
        }
        let mut earlier = if orders.complete { std::mem::take(reported) } else { HashMap::new() };
        for order in orders.assignments {
            let before = earlier.remove(&order.sandbox).or(reported.get(&order.sandbox).copied());
            let before = before.filter(|it| it.epoch == order.epoch).unwrap_or_default();
            let now = Reported {
                epoch: order.epoch,
                operation: order.operation.as_ref().map(|it| it.id),
                access: order.access.as_ref().map_or(0, |it| it.revision),
            };
            reported.insert(order.sandbox.clone(), now);
            if now.access != before.access {
                let enforced = News::Enforced(now.access);
                self.spawn(self.clone().report(order.sandbox.clone(), now.epoch, enforced));
            }
            if now.operation.is_some() && now.operation != before.operation {
                self.spawn(self.clone().perform(order));
            }
        }
        let released = orders.released.iter().filter_map(|id| reported.remove_entry(id));
        for (sandbox, Reported { epoch, .. }) in released.chain(earlier) {
            self.spawn(self.clone().report(sandbox, epoch, News::Cleared(Empty {})));
        }
    }

    async fn perform(self: Arc<Self>, order: Assignment) {
        let Some(operation) = order.operation else { return };
        let mut finished = Finished { operation: operation.id, ..Finished::default() };
        if let Some(Kind::Capture(capture)) = operation.kind {
            let content = order.sandbox.as_bytes();
            match self.snapshots.save(&capture.upload, &order.keys, content, Some(content)).await {
                Ok(captured) => finished.captured = Some(captured),
                Err(why) => {
                    finished.error = Some(Code::SnapshotFailed.because(format!("{why:#}")).into());
                }
            }
        }
        self.report(order.sandbox, order.epoch, News::Finished(finished)).await;
    }

    async fn report(self: Arc<Self>, sandbox: String, epoch: u64, news: News) {
        let report = SandboxReport { sandbox, epoch, news: Some(news) };
        while let Err(error) = self.fleet().report(report.clone()).await.map_err(Error::from) {
            if !matches!(error.code, Code::Unavailable | Code::NoLeader | Code::Internal) {
                return tracing::debug!(report.sandbox, "a report was refused: {error}");
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    fn fleet(&self) -> FleetClient<Schedulers> {
        FleetClient::new(self.schedulers.clone())
    }
}
