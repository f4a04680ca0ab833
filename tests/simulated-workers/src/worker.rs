//! One simulated worker, which talks to the schedulers as a real one does.

use std::{collections::HashMap, sync::Arc, time::Duration};

use coppice_mesh::Schedulers;
use coppice_proto::{
    Code, Error,
    cluster::{
        Assignment, AssignmentUpdate, Empty, Heartbeat, SandboxReport, WorkerInfo,
        fleet_client::FleetClient,
        operation::Kind,
        sandbox_report::{Finished, Payload},
    },
};
use parking_lot::Mutex;
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;

use crate::SnapshotStore;

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

pub struct Worker {
    pub info: WorkerInfo,
    pub schedulers: Schedulers,
    pub snapshots: SnapshotStore,
    pub stop: CancellationToken,
    /// The pooled VMs to report. Every pool counts as full as soon as it is assigned.
    pub pooled: Mutex<Vec<(String, u32)>>,
}

/// What has been reported to the scheduler about one placement.
#[derive(Clone, Copy, Default)]
struct PlacementState {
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
            match self.fleet().attend(self.info.clone()).await {
                Ok(mut stream) => {
                    let mut pages = Vec::new();
                    while let Ok(Some(mut update)) = stream.get_mut().message().await {
                        pages.append(&mut update.assignments);
                        if update.more {
                            continue;
                        }
                        update.assignments = std::mem::take(&mut pages);
                        self.apply(&mut reported, update);
                        if let Some(connected) = connected.take() {
                            connected.send_modify(|count| *count += 1);
                        }
                    }
                }
                Err(status) => tracing::debug!(self.info.name, "connecting: {}", status.message()),
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    pub async fn renew(self: Arc<Self>) {
        loop {
            let heartbeat = Heartbeat {
                name: self.info.name.clone(),
                folder_id: self.info.folder_id.clone(),
                free_memory_mib: self.info.memory_mib,
                free_disk_mib: self.info.disk_mib,
                pooled: self.pooled.lock().iter().cloned().collect(),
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

    fn apply(
        self: &Arc<Self>,
        reported: &mut HashMap<String, PlacementState>,
        update: AssignmentUpdate,
    ) {
        self.schedulers.learn(&update.schedulers);
        if let Some(pool_specs) = update.pool_specs {
            *self.pooled.lock() =
                pool_specs.items.into_iter().map(|it| (it.id, it.count)).collect();
        }
        let mut earlier = if update.complete { std::mem::take(reported) } else { HashMap::new() };
        for assignment in update.assignments {
            let before =
                earlier.remove(&assignment.sandbox).or(reported.get(&assignment.sandbox).copied());
            let before = before.filter(|it| it.epoch == assignment.epoch).unwrap_or_default();
            let now = PlacementState {
                epoch: assignment.epoch,
                operation: assignment.operation.as_ref().map(|it| it.id),
                access: assignment.access.as_ref().map_or(0, |it| it.revision),
            };
            reported.insert(assignment.sandbox.clone(), now);
            if now.access != before.access {
                let enforced = Payload::Enforced(now.access);
                self.spawn(self.clone().report(assignment.sandbox.clone(), now.epoch, enforced));
            }
            if now.operation.is_some() && now.operation != before.operation {
                self.spawn(self.clone().perform(assignment));
            }
        }
        let released = update.released.iter().filter_map(|id| reported.remove_entry(id));
        for (sandbox, PlacementState { epoch, .. }) in released.chain(earlier) {
            self.spawn(self.clone().report(sandbox, epoch, Payload::Cleared(Empty {})));
        }
    }

    async fn perform(self: Arc<Self>, assignment: Assignment) {
        let Some(operation) = assignment.operation else { return };
        let mut finished = Finished { operation: operation.id, ..Finished::default() };
        if let Some(Kind::Capture(capture)) = operation.kind {
            let content = assignment.sandbox.as_bytes();
            match self
                .snapshots
                .save(&capture.upload, &assignment.keys, content, Some(content))
                .await
            {
                Ok(captured) => finished.captured = Some(captured),
                Err(why) => {
                    finished.error = Some(Code::SnapshotFailed.because(format!("{why:#}")).into());
                }
            }
        }
        self.report(assignment.sandbox, assignment.epoch, Payload::Finished(finished)).await;
    }

    async fn report(self: Arc<Self>, sandbox: String, epoch: u64, payload: Payload) {
        let report = SandboxReport { sandbox, epoch, payload: Some(payload) };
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
