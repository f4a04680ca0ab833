//! The worker's side of its conversation with the schedulers: assignments in, reports and
//! heartbeats out. It decides everything and touches nothing, since all that it does goes through a
//! [`HostBackend`] and a [`Fence`]. That is what lets the simulation run it as it is.

mod backend;
mod backoff;
mod context;
mod eviction;
#[cfg(test)]
mod fakes;
mod lease;
mod metrics;
mod pressure;
mod reclaim;
mod record;
mod reporter;
mod sandbox;
mod shutdown;
mod standby;
mod table;
#[cfg(test)]
mod tests;
mod timeline;
mod usage;

use std::{convert::Infallible, sync::Arc, time::Duration};

use anyhow::{Result, bail};
use coppice_mesh::{Link, Schedulers};
use coppice_proto::{
    Call, Code, Error,
    cluster::{AssignmentUpdate, WorkerInfo, fleet_client::FleetClient},
};
use futures::{Stream, TryStreamExt};
use tonic::Status;

#[cfg(test)]
pub(crate) use self::sandbox::RequestGate;
pub use self::{
    backend::{
        Activity, CaptureKind, Fence, GuestHealth, HostBackend, LocalCapture, PendingCapture,
        RunningVm, Shortage, StandbyVm, Upload, UploadRequest, VmSlot, VmUsage,
    },
    lease::Revoked,
    metrics::init_metrics,
    sandbox::RequestGuard,
    shutdown::ShutdownLimits,
    standby::StandbyUsage,
    table::SandboxCounts,
    timeline::{ChangeGuard, RunningStep, Timeline},
};
use self::{context::Context, pressure::MemoryEvictor, shutdown::Shutdown, table::SandboxTable};
pub use crate::{error::ExitCause, placement::PlacementId};

/// This is far more than one page of an update needs.
const MAX_UPDATE_BYTES: usize = 64 << 20;
/// How long a worker that stops waits for a leader to take its last measurements.
const LAST_USAGE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct ReconcilerConfig {
    pub schedulers: Schedulers,
    pub info: WorkerInfo,
    pub backend: Arc<dyn HostBackend>,
    pub fence: Arc<dyn Fence>,
    /// Seeds the jitter that spreads this worker's retries apart from the others'.
    pub seed: u64,
    /// How long the VM of a suspended sandbox is kept on standby. Zero turns standby off.
    pub standby_for: Duration,
}

pub struct Reconciler {
    info: WorkerInfo,
    context: Arc<Context>,
    table: SandboxTable,
}

impl Reconciler {
    pub fn new(
        ReconcilerConfig { schedulers, info, backend, fence, seed, standby_for }: ReconcilerConfig,
    ) -> Self {
        let cpus = info.largest.unwrap_or_default().vcpus;
        let context = Arc::new(Context::new(schedulers, backend, fence, cpus, seed, standby_for));
        Self { info, table: SandboxTable::new(context.clone()), context }
    }

    /// Follows assignments, and retries through any outage. Returns only on a fatal error, such as
    /// a revocation.
    pub async fn run(&self) -> anyhow::Error {
        let Self { info, context, table } = self;
        let evictor = MemoryEvictor::new(context);
        let Context { lease, schedulers, backend, standbys, jitter, .. } = &**context;
        let renew = lease.renew(schedulers, info, &**backend, standbys, jitter);
        let error = tokio::select! {
            biased;
            Err(error) = self.follow_assignments() => error,
            revoked = renew => revoked.into(),
            never = standby::trim(&**backend, table, standby::limit(info)) => match never {},
            never = evictor.run(table) => match never {},
            never = context.usage.run(&info.name, jitter) => match never {},
        };
        if error.is::<Revoked>() {
            self.table.stop_all_vms().await;
        }
        error
    }

    /// Admits a request to the placement that it is addressed to, and returns a link to its agent.
    pub fn enter(&self, call: &Call) -> coppice_proto::Result<(RequestGuard, Link)> {
        self.table.gate(call)?.enter()
    }

    /// As [`Self::enter`], for a call that must not keep the sandbox awake.
    pub fn enter_passive(&self, call: &Call) -> coppice_proto::Result<(RequestGuard, Link)> {
        self.table.gate(call)?.enter_passive()
    }

    /// The timeline of the placement that `call` is meant for, if it has one.
    pub fn timeline(&self, call: &Call) -> coppice_proto::Result<Option<Arc<Timeline>>> {
        self.table.timeline(call)
    }

    /// The placement that `call` is meant for.
    pub fn placement(&self, call: &Call) -> coppice_proto::Result<PlacementId> {
        self.table.placement(call)
    }

    /// Returns `None` before a leader's first complete update, and after [`Self::stop`].
    pub fn counts(&self) -> Option<SandboxCounts> {
        self.table.counts()
    }

    pub fn standby_usage(&self) -> StandbyUsage {
        self.context.standbys.usage()
    }

    /// Has every sandbox moved or suspended, and fails if any is left. [`Self::run`] must be
    /// running meanwhile. Drop this to give up early. Either way, call [`Self::stop`] next.
    pub async fn shut_down(&self, limits: ShutdownLimits) -> Result<()> {
        Shutdown { context: &self.context, table: &self.table }.run(limits).await
    }

    /// Stops the sandboxes' tasks. Their VMs run on, for the next worker to adopt, and standby VMs
    /// are ended. After [`Self::shut_down`] has begun, it also flushes the disks, once no call can
    /// reach them.
    pub async fn stop(&self) {
        self.table.stop().await;
        if self.context.lease.is_shutting_down() {
            shutdown::flush_disks(&*self.context.backend).await;
        }
        let last_usage = self.context.usage.flush(&self.info.name, &self.context.jitter);
        _ = tokio::time::timeout(LAST_USAGE_TIMEOUT, last_usage).await;
    }

    async fn follow_assignments(&self) -> Result<Infallible> {
        let mut fleet = FleetClient::new(self.context.schedulers.clone())
            .max_decoding_message_size(MAX_UPDATE_BYTES);
        let mut backoff = self.context.jitter.backoff();
        'subscribe: loop {
            let error = match fleet.attend(self.info.clone()).await {
                Ok(mut stream) => loop {
                    match next_update(stream.get_mut()).await {
                        Ok(Some(update)) => {
                            if update.complete {
                                self.context.backend.bind_to_cluster(&update.cluster_id)?;
                                backoff.reset();
                            }
                            if let Some(revocations) = &update.revocations {
                                self.context.schedulers.revoke(revocations);
                            }
                            let (context, table) = (&self.context, &self.table);
                            if reclaim::offer_placements(context, table, update.incarnation).await?
                            {
                                continue 'subscribe;
                            }
                            self.context.schedulers.learn(&update.schedulers);
                            self.context.backend.apply_update(&update);
                            self.table.apply(update)?;
                        }
                        Ok(None) => {
                            break Code::NoLeader.because("the stream of assignments ended");
                        }
                        Err(status) => break status.into(),
                    }
                },
                Err(status) => Error::from(status),
            };
            match error.code {
                Code::Unauthorized => bail!(Revoked(error)),
                Code::Forbidden | Code::InvalidRequest => {
                    bail!("the scheduler does not take this worker: {error}")
                }
                _ if backoff.should_log() => tracing::warn!("following the scheduler: {error}"),
                _ => {}
            }
            backoff.wait().await;
        }
    }
}

/// Joins the pages of the next update. A partial list would be taken for the whole, and the
/// sandboxes missing from it would be released.
async fn next_update(
    pages: &mut (impl Stream<Item = Result<AssignmentUpdate, Status>> + Unpin),
) -> Result<Option<AssignmentUpdate>, Status> {
    let mut assignments = Vec::new();
    while let Some(mut page) = pages.try_next().await? {
        assignments.append(&mut page.assignments);
        if !page.more {
            return Ok(Some(AssignmentUpdate { assignments, ..page }));
        }
    }
    Ok(None)
}
