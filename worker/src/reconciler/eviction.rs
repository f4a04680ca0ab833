//! Asks the scheduler to take a sandbox off this worker. The scheduler suspends it through the
//! usual assignments, and restores it wherever there is room.

use std::time::Duration;

use coppice_mesh::Schedulers;
use coppice_proto::{
    Call, Code, Result,
    cluster::{Assignment, EvictRequest, State, evict_request::Cause, fleet_client::FleetClient},
};
use futures::FutureExt;
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;

use super::metrics;
use crate::placement::PlacementId;

/// How long the update that releases an evicted sandbox may take to arrive and be applied.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(30);

/// A sandbox on this worker, as it was when the sandbox table was read.
#[derive(Clone)]
pub struct Candidate {
    pub placement: PlacementId,
    pub state: State,
    /// The time since its last request ended. It is zero while a request or operation is under way.
    pub unused_for: Duration,
    pub assignments: watch::Receiver<Assignment>,
    /// This is cancelled once the placement has been removed from the machine.
    pub cleared: CancellationToken,
}

/// Makes one attempt. It succeeds once the sandbox is saved and its VM's memory is free.
pub async fn evict(schedulers: &Schedulers, candidate: &Candidate, cause: Cause) -> Result<()> {
    let Assignment { sandbox, tenant, epoch, .. } = candidate.assignments.borrow().clone();
    let request = EvictRequest { sandbox: sandbox.clone(), epoch, cause: cause.into() };
    let request = Call { tenant, ..Call::default() }.request(request);
    let failure = async {
        FleetClient::new(schedulers.clone()).evict(request).await?;
        sleep(RELEASE_TIMEOUT).await;
        Err(Code::Conflict.because("no update came to release it"))
    };
    let mut assignments = candidate.assignments.clone();
    let died = assignments
        .wait_for(|assignment| assignment.settled() == State::Failed)
        .map(|it| it.is_ok());
    let outcome = tokio::select! {
        biased;
        () = candidate.cleared.cancelled() => Ok(()),
        true = died => Err(Code::SandboxFailed.because("its VM ended")),
        failure = failure => failure,
    };
    metrics::record_eviction(cause, outcome.is_ok());
    let cause = metrics::cause_name(cause);
    match &outcome {
        Ok(()) => tracing::info!(sandbox, cause, "evicted a sandbox"),
        Err(error) => tracing::warn!(sandbox, cause, "evicting a sandbox: {error}"),
    }
    outcome
}
