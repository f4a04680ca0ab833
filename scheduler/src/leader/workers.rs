//! Orders to workers, and their reports.

use std::{sync::Arc, time::Duration};

use async_stream::try_stream;
use coppice_proto::{
    Code, Epoch, Result,
    cluster::{
        Hello, Orders, SandboxReport,
        sandbox_report::{Finished, News},
    },
};
use futures::Stream;

use super::{Leader, authority::sleep_until, presence::unreachable, validate};
use crate::{
    feed::Topic,
    ledger::{Index, Ledger, Ticket},
    stored::{Command, Sandbox},
};

const ROLL_CALL: Duration = Duration::from_millis(500);
/// How long a delete or a suspend waits to hear that the worker has cleared the sandbox away.
const CLEARING: Duration = Duration::from_secs(5);

impl Leader {
    pub async fn register(&self, hello: &Hello) -> Result<()> {
        validate::hello(hello)?;
        let known = self.replica.read(|ledger| ledger.workers.get(&hello.name)).await?;
        if known.is_none_or(|known| known.hello != *hello) {
            self.replica.commit(Command::Register(hello.clone())).await?;
        }
        Ok(())
    }

    /// All that a worker should hold, and then each change. It attends while this is read.
    pub fn orders(self: Arc<Self>, worker: String) -> impl Stream<Item = Result<Orders>> {
        try_stream! {
            let attendance = self.presence.attend(&worker);
            let changes = self.replica.feed.subscribe(Topic::Worker(worker.clone()));
            let all = |ledger: &Ledger| {
                let held = ledger.sandboxes.keys_from(Index::Worker(&worker), 0);
                self.orders_for(ledger, &worker, held.map(|(_, id)| id.to_owned()))
            };
            let (trust, mut renewal) = self.lend_trust()?;
            yield Orders { complete: true, trust: Some(trust), ..self.replica.read(all).await?? };
            loop {
                let changed = tokio::select! {
                    changed = changes.next() => Some(changed),
                    () = sleep_until(renewal) => None,
                    () = attendance.superseded() => break,
                };
                let Some(changed) = changed else {
                    let (trust, next) = self.lend_trust()?;
                    renewal = next;
                    let cluster_id = self.cluster_id.clone();
                    yield Orders { cluster_id, trust: Some(trust), ..Orders::default() };
                    continue;
                };
                if !changed.is_empty() {
                    yield self.replica.peek(|ledger| self.orders_for(ledger, &worker, changed))?;
                }
            }
            Err(Code::Conflict.because(format!("another worker has joined as {worker}")))?;
        }
    }

    fn orders_for(
        &self,
        ledger: &Ledger,
        worker: &str,
        sandboxes: impl IntoIterator<Item = String>,
    ) -> Result<Orders> {
        let mut orders = Orders { cluster_id: self.cluster_id.clone(), ..Orders::default() };
        for id in sandboxes {
            let here = ledger.sandboxes.get(&id).filter(|it| it.worker() == Some(worker));
            match here.as_ref().and_then(|sandbox| Some((sandbox, sandbox.assignment()?))) {
                Some((sandbox, mut assignment)) => {
                    assignment.access.get_or_insert_default().secrets =
                        self.secrets_to_send(ledger, sandbox)?;
                    assignment.keys = self.keys_to_send(ledger, Some(&assignment.tenant))?;
                    orders.assignments.push(assignment);
                }
                None => orders.released.push(id),
            }
        }
        Ok(orders)
    }

    pub async fn report(&self, mut report: SandboxReport) -> Result<()> {
        if let Some(News::Cleared(_)) = report.news {
            self.replica.feed.note_cleared(&report.sandbox, Epoch(report.epoch));
            return Ok(());
        }
        if let Some(News::Enforced(revision)) = report.news {
            self.replica.peek(|ledger| {
                let sandbox = ledger.sandboxes.get(&report.sandbox);
                if sandbox.is_some_and(|it| it.epoch == report.epoch && it.placement().is_some()) {
                    self.replica.feed.note_enforced(&report.sandbox, revision);
                }
            });
            return Ok(());
        }
        // A malformed report still ends its operation, as a failure, or the sandbox would be stuck.
        let soundness = validate::report(&mut report);
        if self.replica.read(|ledger| ledger.affected_by(&report)).await??.is_some() {
            if let Some(News::Finished(Finished { error: Some(error), .. })) = &report.news {
                let (sandbox, code) = (&report.sandbox, &error.code);
                tracing::info!(sandbox, code, "an operation failed: {}", error.message);
            }
            self.replica.commit(Command::Report(report)).await?;
        }
        soundness
    }

    /// Sees to it that no call waits for ever on a worker that is gone.
    pub(super) async fn watch_workers(self: Arc<Self>) {
        loop {
            tokio::time::sleep(ROLL_CALL).await;
            self.replica.feed.forget_vacated(CLEARING);
            if self.replica.catch_up().await.is_err() {
                self.replica.feed.hang_up();
                continue;
            }
            for worker in self.presence.lost() {
                let busy: Vec<_> = self
                    .replica
                    .peek(|ledger| ledger.sandboxes.find(Index::Busy(&worker)).collect());
                for sandbox in busy {
                    self.give_up(&worker, &sandbox).await;
                }
            }
        }
    }

    /// A start is failed outright, as nobody has used that VM. Any other operation may have been
    /// done, which only the worker knows, so it stays on record for the worker's return.
    async fn give_up(&self, worker: &str, sandbox: &Sandbox) {
        let Some(operation) = sandbox.operation() else { return };
        let (id, error) = (sandbox.id.clone(), unreachable(worker));
        if !operation.is_start() {
            return self.replica.feed.give_up(id, Ticket(operation.caller.ticket), error);
        }
        let finished =
            Finished { operation: operation.id, error: Some(error.into()), captured: None };
        let news = Some(News::Finished(finished));
        if let Err(error) =
            self.report(SandboxReport { sandbox: id, epoch: sandbox.epoch, news }).await
        {
            tracing::warn!(sandbox = sandbox.id, %error, "cannot give up a start");
        }
    }
}
