//! Runs a [`Leader`] whenever this member leads.
//!
//! ```text
//! not leading ──elected──► starting ──ready──► leading ──deposed, cut off or stopping──► not leading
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

pub struct Leadership {
    pub member: Arc<Member>,
    /// Cancelled once the member has stopped.
    pub closed: CancellationToken,
    config: Arc<Config>,
    state: watch::Receiver<LeaderState>,
    failure: Mutex<mpsc::Receiver<StartError>>,
    stop: DropGuard,
}

enum LeaderState {
    NotLeading,
    Starting,
    Leading { leader: Arc<Leader>, calls: TaskTracker },
}

impl Leadership {
    pub async fn open(config: Config) -> Result<Self, StartError> {
        config.check().map_err(StartError::Config)?;
        let config = Arc::new(config);
        let member =
            Member::open(config.clone()).await.map_err(|cause| config.data_error(cause))?;
        let (alone, stop, closed) =
            (member.is_alone(), CancellationToken::new(), CancellationToken::new());
        let ((state, receiver), (fail, failure)) =
            (watch::channel(LeaderState::NotLeading), mpsc::channel(1));
        let task = LeadershipTask {
            member: member.clone(),
            config: config.clone(),
            state,
            stop: stop.clone(),
        };
        let close = closed.clone().drop_guard();
        let mut revocations = member.feed().revocations();
        config.dialer.revoked().replace(&revocations.borrow_and_update());
        tokio::spawn(
            closed.clone().run_until_cancelled_owned(sync_revocations(revocations, config.clone())),
        );
        tokio::spawn(async move {
            let _close = close;
            let outcome = task.run(!alone).await;
            task.member.shutdown().await;
            if let Err(error) = outcome {
                _ = fail.try_send(error);
            }
        });
        let (failure, stop) = (failure.into(), stop.drop_guard());
        let leadership = Self { member, closed, config, state: receiver, failure, stop };
        if alone && leadership.next_leader().await.is_err() {
            return Err(leadership
                .failure
                .into_inner()
                .recv()
                .await
                .unwrap_or(not_leading().into()));
        }
        Ok(leadership)
    }

    /// Returns the leader, waiting briefly if it is starting. A handover waits briefly for the
    /// returned token to be dropped.
    pub async fn leader(&self) -> Result<(Arc<Leader>, TaskTrackerToken)> {
        if let Some(leading) = self.state.borrow().acquire() {
            return Ok(leading);
        }
        let mut state = self.state.clone();
        let settled = state.wait_for(|state| !matches!(state, LeaderState::Starting));
        let settled = timeout(self.config.heartbeat, settled).await.map_err(|_| not_leading())?;
        settled.ok().and_then(|state| state.acquire()).ok_or_else(not_leading)
    }

    /// Waits until this member leads. Fails if it stops first.
    pub async fn next_leader(&self) -> Result<Arc<Leader>> {
        let mut state = self.state.clone();
        let leading = state.wait_for(|state| matches!(state, LeaderState::Leading { .. })).await;
        leading
            .ok()
            .and_then(|state| state.acquire())
            .map(|(leader, _)| leader)
            .ok_or_else(not_leading)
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

impl LeaderState {
    fn acquire(&self) -> Option<(Arc<Leader>, TaskTrackerToken)> {
        match self {
            Self::Leading { leader, calls } => Some((leader.clone(), calls.token())),
            Self::NotLeading | Self::Starting => None,
        }
    }
}

/// Every member refuses revoked nodes, leader or not, since any can renew a certificate.
async fn sync_revocations(mut revocations: watch::Receiver<Revocations>, config: Arc<Config>) {
    while revocations.changed().await.is_ok() {
        config.dialer.revoked().replace(&revocations.borrow_and_update());
    }
}

fn not_leading() -> Error {
    Code::NoLeader.because("this scheduler does not lead")
}

/// The task that starts and stops a leader as elections are won and lost.
struct LeadershipTask {
    member: Arc<Member>,
    config: Arc<Config>,
    state: watch::Sender<LeaderState>,
    stop: CancellationToken,
}

impl LeadershipTask {
    /// Runs until a stop, or an error that a retry would not fix. A group of one starts with
    /// `retry` off, so that an error in its first term reaches the caller of `start`.
    async fn run(&self, mut retry: bool) -> Result<(), StartError> {
        while let Some(replica) = self.stop.run_until_cancelled(self.member.lead()).await {
            let replica = replica.map_err(|cause| self.config.data_error(cause))?;
            let outcome = self.run_term(&replica).await;
            self.state.send_replace(LeaderState::NotLeading);
            replica.end().await;
            match outcome {
                Err(error) if retry && error.is_transient() => {
                    tracing::warn!("cannot start leading yet: {error}");
                    self.stop.run_until_cancelled(sleep(self.config.election_timeout)).await;
                }
                outcome => outcome?,
            }
            retry = true;
        }
        Ok(())
    }

    async fn run_term(&self, replica: &Arc<Replica>) -> Result<(), StartError> {
        self.state.send_replace(LeaderState::Starting);
        let leader = tokio::select! {
            biased;
            () = self.stop.cancelled() => return Ok(()),
            () = replica.deposed() => return Ok(()),
            leader = Leader::start(replica.clone(), self.config.clone()) => leader?,
        };
        let calls = TaskTracker::new();
        self.state
            .send_replace(LeaderState::Leading { leader: leader.clone(), calls: calls.clone() });
        tracing::info!(term = replica.term(), "this scheduler leads");

        let stopping = self.stop.run_until_cancelled(replica.deposed()).await.is_none();
        self.state.send_replace(LeaderState::NotLeading);
        if stopping {
            // Most calls need only one commit, so a short wait gives them a definite answer.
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
