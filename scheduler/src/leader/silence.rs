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
use futures::{StreamExt, future::join_all, stream};
use tokio::time::sleep;

use super::{
    Leader,
    calls::Plan,
    presence::{Standing, unreachable},
    sandboxes::Demand,
};
use crate::{
    ledger::{Index, Ledger, Ticket},
    raft::now_ms,
    stored::{Command, Sandbox, revoked_access::Subject},
};

const ROLL_CALL: Duration = Duration::from_millis(250);
/// How long a delete or a suspend waits to hear that the worker has cleared the sandbox away.
const CLEARING: Duration = Duration::from_secs(5);
const RESTORES_AT_ONCE: usize = 64;
/// Each sandbox that fits nowhere has cost a look at every worker, so many are tried less often.
const REST_FOR_EACH: Duration = Duration::from_millis(1);

impl Leader {
    /// Sees to it that no call waits for ever on a worker that is gone.
    pub(super) async fn call_the_roll(self: Arc<Self>) {
        loop {
            sleep(ROLL_CALL).await;
            self.replica.feed.forget_vacated(CLEARING);
            let lapsed = self.replica.peek(|ledger| {
                self.presence.expect(ledger.hosts.keys());
                self.leases.withhold_ended(|worker| ledger.sandboxes.any(Index::Leased(worker)))
            });
            join_all(lapsed.into_iter().map(|worker| self.fail_over(worker))).await;

            let silent = self.presence.silent();
            let busy: Vec<_> = self.replica.peek(|ledger| {
                silent.iter().flat_map(|it| ledger.sandboxes.find(Index::Busy(it))).collect()
            });
            join_all(busy.iter().map(|sandbox| self.give_up(sandbox))).await;
        }
    }

    async fn fail_over(&self, worker: String) {
        tracing::warn!(worker, "its lease has run out; failing its sandboxes over");
        match self.replica.commit(Command::FailOver(worker.clone())).await {
            Ok(()) => self.leases.release(&worker),
            Err(error) => tracing::warn!(worker, %error, "cannot fail over"),
        }
    }

    /// A new sandbox is deleted, so it can have no second VM. Any other operation may have been
    /// done, and after a start that means a VM which only the worker knows of. So it stays on record.
    async fn give_up(&self, sandbox: &Sandbox) {
        let Some((operation, worker)) = sandbox.operation().zip(sandbox.worker()) else { return };
        let (id, error) = (sandbox.id.clone(), unreachable(worker));
        if !operation.is_create() {
            return self.replica.feed.give_up(id, Ticket(operation.caller.ticket), error);
        }
        let finished =
            Finished { operation: operation.id, error: Some(error.into()), ..Finished::default() };
        let news = Some(News::Finished(finished));
        let report = SandboxReport { sandbox: id, epoch: sandbox.epoch, news };
        if let Err(error) = self.report(&Peer::Local, report).await {
            tracing::warn!(sandbox = sandbox.id, %error, "cannot give up a start");
        }
    }

    /// Finds workers for the sandboxes that are owed one.
    pub(super) async fn rehouse_regularly(self: Arc<Self>) {
        loop {
            let now_ms = now_ms();
            let due: Vec<_> = self.replica.peek(|ledger| {
                let owed = ledger.sandboxes.keys_from(Index::Owed, 0);
                owed.take_while(|(at, _)| *at <= now_ms).map(|(_, id)| id.to_owned()).collect()
            });
            let tries =
                stream::iter(due).map(|id| self.rehouse(id)).buffer_unordered(RESTORES_AT_ONCE);
            let rest = tries.fold(ROLL_CALL, async |rest, tried| match tried {
                Ok(()) => rest,
                Err(_) => rest + REST_FOR_EACH,
            });
            sleep(rest.await).await;
        }
    }

    pub(crate) async fn rehouse(&self, id: String) -> Result<()> {
        let owed = |ledger: &Ledger| ledger.sandboxes.get(&id).filter(|it| it.owed.is_some());
        let Some(Sandbox { tenant, .. }) = self.replica.peek(owed) else { return Ok(()) };
        let plan = |ledger: &Ledger| match owed(ledger) {
            Some(sandbox) => self.plan_restore(ledger, sandbox, Demand::Nobody).map(Plan::from),
            None => Ok(Plan::Needs(())),
        };
        self.attempt(&Call { tenant, ..Call::default() }, plan).await.map(drop)
    }

    pub async fn declare_lost(&self, request: &WorkerRequest) -> Result<WorkerChange> {
        let worker = request.worker.as_str();
        let foresee = |ledger: &Ledger| {
            let fate = |it: Sandbox| it.fate(it.fate_if_lost(), None);
            ledger
                .host(worker)
                .map(|_| ledger.sandboxes.find(Index::Worker(worker)).map(fate).collect())
        };
        let fates = self.replica.read(foresee).await??;
        if request.dry_run {
            return self.change_to(worker, fates);
        }
        loop {
            // One that is only away may be restarting, or looking for a new leader.
            let standing = self.presence.standing(worker);
            if standing == Standing::Attending {
                return Err(Code::Conflict.because(format!(
                    "worker {worker} is in touch with the scheduler; drain it, or stop it first"
                )));
            }
            // The roll call takes these away once the lease has ended.
            let leased = self.replica.peek(|ledger| ledger.sandboxes.any(Index::Leased(worker)));
            if standing == Standing::Silent && !leased {
                let command = Command::DeclareLost(worker.to_owned());
                if self.replica.propose(&Call::default(), command).await?.is_some() {
                    let (role, name) = (Role::Worker.name().into(), worker.to_owned());
                    let revocation = Revocation { role, name, until_unix_ms: now_ms() };
                    self.log_revocation(Subject::Node(revocation)).await;
                    return self.change_to(worker, fates);
                }
            }
            sleep(ROLL_CALL).await;
        }
    }
}
