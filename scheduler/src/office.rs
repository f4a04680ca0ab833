//! Runs a [`Leader`] whenever this member leads.
//!
//! ```text
//! vacant ──elected──► entering ──ready──► held ──deposed, cut off or stopping──► vacant
//! ```

use std::sync::Arc;

use coppice_proto::{Code, Error, Result, cluster::Revocations};
use tokio::{
    sync::{Mutex, mpsc, watch},
    time::{sleep, timeout},
};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use crate::{
    Config, StartError,
    leader::Leader,
    raft::{Member, Replica},
};

pub struct Office {
    pub member: Arc<Member>,
    /// Cancelled once the member has stopped.
    pub closed: CancellationToken,
    config: Arc<Config>,
    seat: watch::Receiver<Seat>,
    failure: Mutex<mpsc::Receiver<StartError>>,
    stop: DropGuard,
}

enum Seat {
    Vacant,
    Entering,
    Held { leader: Arc<Leader>, calls: TaskTracker },
}

impl Office {
    pub async fn open(config: Config) -> Result<Self, StartError> {
        config.check().map_err(StartError::Config)?;
        let config = Arc::new(config);
        let member = Member::open(config.clone()).await.map_err(|cause| config.blame(cause))?;
        let (alone, stop, closed) =
            (member.is_alone(), CancellationToken::new(), CancellationToken::new());
        let ((seat, seen), (fail, failure)) = (watch::channel(Seat::Vacant), mpsc::channel(1));
        let terms =
            Terms { member: member.clone(), config: config.clone(), seat, stop: stop.clone() };
        let close = closed.clone().drop_guard();
        let mut revocations = member.feed().revocations();
        config.dialer.revoked().replace(&revocations.borrow_and_update());
        tokio::spawn(
            closed.clone().run_until_cancelled_owned(enforce(revocations, config.clone())),
        );
        tokio::spawn(async move {
            let _close = close;
            let outcome = terms.serve(!alone).await;
            terms.member.shutdown().await;
            if let Err(error) = outcome {
                _ = fail.try_send(error);
            }
        });
        let (failure, stop) = (failure.into(), stop.drop_guard());
        let office = Self { member, closed, config, seat: seen, failure, stop };
        if alone && office.next_leader().await.is_err() {
            return Err(office.failure.into_inner().recv().await.unwrap_or(vacant().into()));
        }
        Ok(office)
    }

    /// The leader, if it is here or about to be. A handover waits a moment for the token.
    pub async fn leader(&self) -> Result<(Arc<Leader>, TaskTrackerToken)> {
        if let Some(held) = self.seat.borrow().take() {
            return Ok(held);
        }
        let mut seat = self.seat.clone();
        let settled = seat.wait_for(|seat| !matches!(seat, Seat::Entering));
        let settled = timeout(self.config.heartbeat, settled).await.map_err(|_| vacant())?;
        settled.ok().and_then(|seat| seat.take()).ok_or_else(vacant)
    }

    /// Waits until this member leads. Fails if it stops first.
    pub async fn next_leader(&self) -> Result<Arc<Leader>> {
        let mut seat = self.seat.clone();
        let held = seat.wait_for(|seat| matches!(seat, Seat::Held { .. })).await;
        held.ok().and_then(|seat| seat.take()).map(|(leader, _)| leader).ok_or_else(vacant)
    }

    pub async fn failed(&self) -> StartError {
        let failure = self.failure.lock().await.recv().await;
        match failure {
            Some(error) => error,
            None => std::future::pending().await,
        }
    }

    pub async fn shutdown(&self) {
        self.stop.token().cancel();
        self.closed.cancelled().await;
    }
}

impl Seat {
    fn take(&self) -> Option<(Arc<Leader>, TaskTrackerToken)> {
        match self {
            Self::Held { leader, calls } => Some((leader.clone(), calls.token())),
            Self::Vacant | Self::Entering => None,
        }
    }
}

/// Every member refuses revoked nodes, leader or not, since any can renew a certificate.
async fn enforce(mut revocations: watch::Receiver<Revocations>, config: Arc<Config>) {
    while revocations.changed().await.is_ok() {
        config.dialer.revoked().replace(&revocations.borrow_and_update());
    }
}

fn vacant() -> Error {
    Code::NoLeader.because("this scheduler does not lead")
}

/// The task that takes office and leaves it.
struct Terms {
    member: Arc<Member>,
    config: Arc<Config>,
    seat: watch::Sender<Seat>,
    stop: CancellationToken,
}

impl Terms {
    /// Ends at a stop, or at a fault that another try would not mend. Whoever starts a group of
    /// one waits for its first term, and so hears of any fault in that.
    async fn serve(&self, mut patient: bool) -> Result<(), StartError> {
        while let Some(replica) = self.stop.run_until_cancelled(self.member.lead()).await {
            let replica = replica.map_err(|cause| self.config.blame(cause))?;
            let outcome = self.hold(&replica).await;
            self.seat.send_replace(Seat::Vacant);
            replica.end().await;
            match outcome {
                Err(error) if patient && error.may_pass() => {
                    tracing::warn!("cannot take office yet: {error}");
                    self.stop.run_until_cancelled(sleep(self.config.election_timeout)).await;
                }
                outcome => outcome?,
            }
            patient = true;
        }
        Ok(())
    }

    async fn hold(&self, replica: &Arc<Replica>) -> Result<(), StartError> {
        self.seat.send_replace(Seat::Entering);
        let leader = tokio::select! {
            biased;
            () = self.stop.cancelled() => return Ok(()),
            () = replica.deposed() => return Ok(()),
            leader = Leader::start(replica.clone(), self.config.clone()) => leader?,
        };
        let calls = TaskTracker::new();
        self.seat.send_replace(Seat::Held { leader: leader.clone(), calls: calls.clone() });
        tracing::info!(term = replica.term(), "this scheduler leads");

        let stopping = self.stop.run_until_cancelled(replica.deposed()).await.is_none();
        self.seat.send_replace(Seat::Vacant);
        if stopping {
            // Most calls need only a commit, and can end with an answer rather than in doubt.
            calls.close();
            _ = timeout(self.config.heartbeat, calls.wait()).await;
        } else {
            tracing::warn!(term = replica.term(), "this scheduler has ceased to lead");
        }
        leader.stop.cancel();
        replica.end().await;
        leader.shutdown().await;
        Ok(())
    }
}
