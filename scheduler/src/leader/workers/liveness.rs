//! The liveness monitor. It fails over the sandboxes of a worker whose lease has expired, fails the
//! calls that wait on an unreachable worker, logs when one goes silent or comes back, and lets an
//! operator declare one lost.

use std::{sync::Arc, time::Duration};

use coppice_mesh::Peer;
use coppice_proto::{
    Call, Code, Result,
    cluster::{
        SandboxReport, WorkerChange, WorkerRequest,
        sandbox_report::{Finished, Payload},
    },
};
use futures::future::join_all;
use tokio::time::sleep;

use super::sessions::WorkerSessions;
use crate::{
    leader::{
        context::Context,
        fleet::{
            Fleet,
            presence::{Liveness, unreachable},
        },
        revocations::RevocationLogger,
    },
    ledger::{Index, Ledger, Ticket},
    stored::{Command, Sandbox, SetSilent},
};

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How long a delete or a suspend waits for the worker to report its cleanup.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct LivenessMonitor {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    sessions: Arc<WorkerSessions>,
    revocations: Arc<RevocationLogger>,
}

impl LivenessMonitor {
    pub fn new(
        cx: &Arc<Context>,
        fleet: &Arc<Fleet>,
        sessions: &Arc<WorkerSessions>,
        revocations: &Arc<RevocationLogger>,
    ) -> Self {
        Self {
            cx: cx.clone(),
            fleet: fleet.clone(),
            sessions: sessions.clone(),
            revocations: revocations.clone(),
        }
    }

    /// Runs for the whole term, so that no call waits forever on a worker that is gone.
    pub async fn monitor_loop(self: Arc<Self>) {
        loop {
            sleep(CHECK_INTERVAL).await;
            self.cx.replica.feed.expire_pending_cleanups(CLEANUP_TIMEOUT);
            self.log_silences().await;
            let expired = self.cx.replica.read_local(|ledger| {
                self.fleet.presence.track(ledger.hosts.keys());
                self.fleet
                    .leases
                    .block_expired(|worker| ledger.sandboxes.any(Index::Leased(worker)))
            });
            join_all(expired.into_iter().map(|worker| self.fail_over(worker))).await;

            let workers = self.fleet.presence.unreachable_workers();
            let busy: Vec<_> = self.cx.replica.read_local(|ledger| {
                workers.iter().flat_map(|it| ledger.sandboxes.find(Index::Busy(it))).collect()
            });
            join_all(busy.iter().map(|sandbox| self.fail_operation(sandbox))).await;
        }
    }

    /// The ledger knows what was last logged, so a new leader neither repeats nor misses a change.
    async fn log_silences(&self) {
        let changes: Vec<_> = self.cx.replica.read_local(|ledger| {
            let change = |worker: &String| {
                let silent = match self.fleet.presence.liveness(worker) {
                    Liveness::Unreachable => true,
                    Liveness::Connected => false,
                    Liveness::Disconnected => return None,
                };
                let is_news = ledger.is_logged_silent(worker) == Some(!silent);
                is_news.then(|| Command::SetSilent(SetSilent { worker: worker.clone(), silent }))
            };
            ledger.hosts.keys().filter_map(change).collect()
        });
        // A commit fails only as the term ends.
        join_all(changes.into_iter().map(|change| self.cx.replica.commit(change))).await;
    }

    async fn fail_over(&self, worker: String) {
        tracing::warn!(worker, "its lease has run out; failing its sandboxes over");
        match self.cx.replica.commit(Command::FailOver(worker.clone())).await {
            Ok(()) => self.fleet.leases.release(&worker),
            Err(error) => tracing::warn!(worker, %error, "cannot fail over"),
        }
    }

    /// Fails the call that waits on an unreachable worker. A create is failed in the ledger, which
    /// deletes the sandbox, so it can never have a second VM. Any other operation stays in the
    /// ledger, because the worker may have completed it and may be running a VM.
    async fn fail_operation(&self, sandbox: &Sandbox) {
        let Some((operation, worker)) = sandbox.operation().zip(sandbox.worker()) else { return };
        let (id, error) = (sandbox.id(), unreachable(worker));
        if !operation.is_create() {
            return self.cx.replica.feed.fail_callers(id, Ticket(operation.caller.ticket), error);
        }
        let finished =
            Finished { operation: operation.id, error: Some(error.into()), ..Finished::default() };
        let payload = Some(Payload::Finished(finished));
        let report = SandboxReport { sandbox: id.into(), epoch: sandbox.epoch, payload };
        if let Err(error) = self.sessions.report(&Peer::Local, report).await {
            tracing::warn!(sandbox = sandbox.id, %error, "cannot give up a start");
        }
    }

    pub async fn declare_lost(&self, request: &WorkerRequest) -> Result<WorkerChange> {
        let worker = request.worker.as_str();
        let predict = |ledger: &Ledger| {
            let fate = |it: Sandbox| it.fate(it.outcome_if_lost(), None);
            ledger.host(worker).map(|_| ledger.live_on(worker).map(fate).collect())
        };
        let fates = self.cx.replica.read(predict).await??;
        if request.dry_run {
            return self.fleet.worker_change(worker, fates);
        }
        loop {
            // A worker that is only disconnected may be restarting, or looking for a new leader.
            let liveness = self.fleet.presence.liveness(worker);
            if liveness == Liveness::Connected {
                return Err(Code::Conflict.because(format!(
                    "worker {worker} is in touch with the scheduler; drain it, or stop it first"
                )));
            }
            // The monitor fails these over once the lease has expired.
            let leased =
                self.cx.replica.read_local(|ledger| ledger.sandboxes.any(Index::Leased(worker)));
            if liveness == Liveness::Unreachable && !leased {
                let command = Command::DeclareLost(worker.to_owned());
                if self.cx.replica.propose(&Call::default(), command).await?.is_some() {
                    self.revocations.flush().await;
                    return self.fleet.worker_change(worker, fates);
                }
            }
            sleep(CHECK_INTERVAL).await;
        }
    }
}
