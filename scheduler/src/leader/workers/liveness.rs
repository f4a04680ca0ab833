//! What is done about workers that have fallen silent.

use std::{sync::Arc, time::Duration};

use coppice_mesh::{Peer, Role};
use coppice_proto::{
    Call, Code, Result,
    cluster::{
        Revocation, SandboxReport, WorkerChange, WorkerRequest,
        sandbox_report::{Finished, News},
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
            presence::{Standing, unreachable},
        },
    },
    ledger::{Index, Ledger, Ticket},
    raft::now_ms,
    stored::{Command, Sandbox, revoked_access::Subject},
};

const ROLL_CALL: Duration = Duration::from_millis(250);
/// How long a delete or a suspend waits to hear that the worker has cleared the sandbox away.
const CLEARING: Duration = Duration::from_secs(5);

pub struct LivenessMonitor {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    sessions: Arc<WorkerSessions>,
}

impl LivenessMonitor {
    pub fn new(cx: &Arc<Context>, fleet: &Arc<Fleet>, sessions: &Arc<WorkerSessions>) -> Self {
        Self { cx: cx.clone(), fleet: fleet.clone(), sessions: sessions.clone() }
    }

    /// Sees to it that no call waits for ever on a worker that is gone.
    pub async fn call_the_roll(self: Arc<Self>) {
        loop {
            sleep(ROLL_CALL).await;
            self.cx.replica.feed.forget_vacated(CLEARING);
            let lapsed = self.cx.replica.peek(|ledger| {
                self.fleet.presence.expect(ledger.hosts.keys());
                self.fleet
                    .leases
                    .withhold_ended(|worker| ledger.sandboxes.any(Index::Leased(worker)))
            });
            join_all(lapsed.into_iter().map(|worker| self.fail_over(worker))).await;

            let silent = self.fleet.presence.silent();
            let busy: Vec<_> = self.cx.replica.peek(|ledger| {
                silent.iter().flat_map(|it| ledger.sandboxes.find(Index::Busy(it))).collect()
            });
            join_all(busy.iter().map(|sandbox| self.give_up(sandbox))).await;
        }
    }

    async fn fail_over(&self, worker: String) {
        tracing::warn!(worker, "its lease has run out; failing its sandboxes over");
        match self.cx.replica.commit(Command::FailOver(worker.clone())).await {
            Ok(()) => self.fleet.leases.release(&worker),
            Err(error) => tracing::warn!(worker, %error, "cannot fail over"),
        }
    }

    /// A new sandbox is deleted, so it can have no second VM. Any other operation may have been
    /// done, and after a start that means a VM which only the worker knows of. So it stays on record.
    async fn give_up(&self, sandbox: &Sandbox) {
        let Some((operation, worker)) = sandbox.operation().zip(sandbox.worker()) else { return };
        let (id, error) = (sandbox.id(), unreachable(worker));
        if !operation.is_create() {
            return self.cx.replica.feed.give_up(id, Ticket(operation.caller.ticket), error);
        }
        let finished =
            Finished { operation: operation.id, error: Some(error.into()), ..Finished::default() };
        let news = Some(News::Finished(finished));
        let report = SandboxReport { sandbox: id.into(), epoch: sandbox.epoch, news };
        if let Err(error) = self.sessions.report(&Peer::Local, report).await {
            tracing::warn!(sandbox = sandbox.id, %error, "cannot give up a start");
        }
    }

    pub async fn declare_lost(&self, request: &WorkerRequest) -> Result<WorkerChange> {
        let worker = request.worker.as_str();
        let foresee = |ledger: &Ledger| {
            let fate = |it: Sandbox| it.fate(it.fate_if_lost(), None);
            ledger
                .host(worker)
                .map(|_| ledger.sandboxes.find(Index::Worker(worker)).map(fate).collect())
        };
        let fates = self.cx.replica.read(foresee).await??;
        if request.dry_run {
            return self.fleet.change_to(worker, fates);
        }
        loop {
            // One that is only away may be restarting, or looking for a new leader.
            let standing = self.fleet.presence.standing(worker);
            if standing == Standing::Attending {
                return Err(Code::Conflict.because(format!(
                    "worker {worker} is in touch with the scheduler; drain it, or stop it first"
                )));
            }
            // The roll call takes these away once the lease has ended.
            let leased = self.cx.replica.peek(|ledger| ledger.sandboxes.any(Index::Leased(worker)));
            if standing == Standing::Silent && !leased {
                let command = Command::DeclareLost(worker.to_owned());
                if self.cx.replica.propose(&Call::default(), command).await?.is_some() {
                    let (role, name) = (Role::Worker.name().into(), worker.to_owned());
                    let revocation = Revocation { role, name, until_unix_ms: now_ms() };
                    self.cx.log_revocation(Subject::Node(revocation)).await;
                    return self.fleet.change_to(worker, fates);
                }
            }
            sleep(ROLL_CALL).await;
        }
    }
}
