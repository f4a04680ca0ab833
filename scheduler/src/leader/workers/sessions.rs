//! Orders to workers, and their reports and heartbeats. A worker acts only as itself, and hears
//! only of what it hosts.

use std::{
    mem,
    sync::Arc,
    time::{Duration, SystemTime},
};

use async_stream::try_stream;
use coppice_mesh::{Peer, Role};
use coppice_proto::{
    Code, Epoch, Result, SandboxId,
    cluster::{
        EgressTrust, Endpoints, Heartbeat, Hello, Lease, Orders, SandboxReport,
        sandbox_report::{Finished, News},
    },
};
use futures::Stream;
use prost::Message;
use tokio::sync::OnceCell;

use super::{
    authorize::{check_host, check_incumbent, check_unrevoked, placement_of},
    pools::PoolManager,
    reclaim::Reclaimer,
    rescheduler::Rescheduler,
};
use crate::{
    feed::Topic,
    leader::{
        context::Context,
        fleet::{Fleet, pace, presence::Standing},
        queries::MESSAGE_BYTES,
        validate,
    },
    ledger::Ledger,
    stored::{Command, worker::Duty},
};

/// Certificates follow the wall clock, which can jump while a sleep does not.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);

pub struct WorkerSessions {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    pools: Arc<PoolManager>,
    reclaimer: Arc<Reclaimer>,
    rescheduler: Arc<Rescheduler>,
    /// Set once the log has this leader's length of lease.
    lease_noted: OnceCell<()>,
}

impl WorkerSessions {
    pub fn new(
        cx: &Arc<Context>,
        fleet: &Arc<Fleet>,
        pools: &Arc<PoolManager>,
        reclaimer: &Arc<Reclaimer>,
        rescheduler: &Arc<Rescheduler>,
    ) -> Self {
        Self {
            cx: cx.clone(),
            fleet: fleet.clone(),
            pools: pools.clone(),
            reclaimer: reclaimer.clone(),
            rescheduler: rescheduler.clone(),
            lease_noted: OnceCell::new(),
        }
    }

    pub async fn register(&self, peer: &Peer, hello: &Hello) -> Result<()> {
        peer.must_be(Role::Worker, &hello.name)?;
        validate::hello(hello)?;
        let on_record = |ledger: &Ledger| {
            let known = ledger.hosts.get(&hello.name).map(|host| &host.worker);
            check_unrevoked(ledger, peer)
                .map(|()| known.is_some_and(|it| it.hello == *hello && it.duty() != Duty::Lost))
        };
        if !self.cx.replica.peek(on_record)? {
            let command = match peer {
                // On one machine, a new folder means that the old one is gone.
                Peer::Local => Command::Register(hello.clone()),
                _ => {
                    self.cx
                        .replica
                        .read(|it| it.check_folder(&hello.name, &hello.folder_id))
                        .await??;
                    Command::Admit(hello.clone())
                }
            };
            self.cx.replica.commit(command).await?;
        }
        // It has yet to ask for a lease, and what is placed on it meanwhile must not fail over.
        _ = self.fleet.leases.extend(&hello.name);
        Ok(())
    }

    /// All that a worker should hold, and then each change. It attends while this is read.
    pub fn orders(
        self: Arc<Self>,
        peer: Peer,
        Hello { name: worker, folder_id, .. }: Hello,
    ) -> impl Stream<Item = Result<Orders>> {
        try_stream! {
            let attendance = self.fleet.presence.attend(&worker);
            let changes = self.cx.replica.feed.subscribe(Topic::Worker(worker.clone()));
            let (mut members, mut shares) = (self.cx.replica.endpoints(), None);
            let mut orders_for = |ledger: &Ledger, sandboxes: Vec<SandboxId>| {
                check_incumbent(ledger, &peer, &worker, &folder_id)?;
                let stocks = self.pools.fresh_stocks(ledger, &worker, &mut shares)?;
                self.orders_for(ledger, &worker, sandboxes).map(|it| Orders { stocks, ..it })
            };
            let all = |ledger: &Ledger| orders_for(ledger, ledger.placed_on(&worker));
            let first = self.cx.replica.read(all).await??;
            let (trust, mut renewal) = self.lend_trust()?;
            let mut revoked = self.cx.replica.feed.revocations();
            let first = Orders {
                complete: true,
                incarnation: self.cx.replica.peek(Ledger::incarnation),
                trust: Some(trust),
                schedulers: members.borrow_and_update().clone(),
                revocations: Some(revoked.borrow_and_update().clone()),
                ..first
            };
            for page in pages(first) {
                yield page;
            }

            let nothing = Orders { cluster_id: self.cx.cluster_id.to_string(), ..Orders::default() };
            loop {
                let orders = tokio::select! {
                    biased;
                    () = attendance.superseded() => {
                        Err(Code::Conflict.because(format!("another worker has joined as {worker}")))
                    }
                    () = sleep_until(renewal) => self.lend_trust().map(|(trust, next)| {
                        renewal = next;
                        Orders { trust: Some(trust), ..nothing.clone() }
                    }),
                    Ok(()) = members.changed() => {
                        Ok(Orders { schedulers: members.borrow_and_update().clone(), ..nothing.clone() })
                    }
                    Ok(()) = revoked.changed() => {
                        let revocations = Some(revoked.borrow_and_update().clone());
                        let still_welcome = self.cx.replica.peek(|ledger| check_unrevoked(ledger, &peer));
                        still_welcome.map(|()| Orders { revocations, ..nothing.clone() })
                    }
                    changed = changes.next() => {
                        self.cx.replica.peek(|ledger| orders_for(ledger, Vec::from_iter(changed)))
                    }
                }?;
                if orders != nothing {
                    for page in pages(orders) {
                        yield page;
                    }
                }
            }
        }
    }

    fn orders_for(
        &self,
        ledger: &Ledger,
        worker: &str,
        sandboxes: Vec<SandboxId>,
    ) -> Result<Orders> {
        let mut orders = Orders { cluster_id: self.cx.cluster_id.to_string(), ..Orders::default() };
        for id in sandboxes {
            let here = ledger.sandboxes.get(id.as_str()).filter(|it| it.worker() == Some(worker));
            match here.as_ref().and_then(|sandbox| Some((sandbox, sandbox.assignment()?))) {
                Some((sandbox, mut assignment)) => {
                    assignment.access.get_or_insert_default().secrets =
                        self.cx.keys.secrets_to_send(
                            ledger,
                            &sandbox.tenant,
                            sandbox.settings.outbound.as_ref(),
                        )?;
                    assignment.keys =
                        self.cx.keys.keys_to_send(ledger, Some(&assignment.tenant))?;
                    assignment.record = self.reclaimer.sign_record(ledger, sandbox);
                    assignment.incarnation = ledger.incarnation();
                    self.cx.replica.feed.origins.stamp(sandbox, &mut assignment);
                    orders.assignments.push(assignment);
                }
                None => orders.released.push(id.into()),
            }
        }
        Ok(orders)
    }

    pub fn worker_endpoints(&self) -> Endpoints {
        let all = |ledger: &Ledger| {
            ledger.hosts.values().map(|it| it.worker.hello.endpoint.clone()).collect()
        };
        Endpoints { items: self.cx.replica.peek(all) }
    }

    pub async fn renew(&self, peer: &Peer, heartbeat: Heartbeat) -> Result<Lease> {
        let worker = heartbeat.name.clone();
        peer.must_be(Role::Worker, &worker)?;
        validate::heartbeat(&heartbeat)?;
        let folder_id = heartbeat.folder_id.clone();
        let check = |ledger: &Ledger| check_incumbent(ledger, peer, &worker, &folder_id);
        if self.cx.replica.peek(check).is_err() {
            self.cx.replica.read(check).await??;
        }
        self.fleet.presence.note_heartbeat(&worker);
        self.fleet.rooms.lock().change(&worker, |room| room.heartbeat = Some(heartbeat));
        self.fleet.leases.extend(&worker)?;

        let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u32::MAX);
        let duration_ms = millis(self.cx.config.lease);
        // This also comes after any failover that an earlier leader left in the log.
        let note = || self.cx.replica.commit(Command::NoteLease(duration_ms.into()));
        self.lease_noted.get_or_try_init(note).await?;
        self.cx.replica.read(check).await??;
        Ok(Lease { duration_ms, renew_after_ms: millis(pace(&self.cx.config)) })
    }

    pub async fn report(&self, peer: &Peer, mut report: SandboxReport) -> Result<()> {
        let (feed, epoch) = (&self.cx.replica.feed, Epoch(report.epoch));
        if let Some(News::Cleared(_)) = report.news {
            let speaks_for = |worker: &str| peer.must_be(Role::Worker, worker).is_ok();
            if let Ok(sandbox) = report.sandbox.parse() {
                feed.note_cleared(&sandbox, epoch, speaks_for);
            }
            return Ok(());
        }
        if let Some(News::Enforced(revision)) = report.news {
            return self.cx.replica.peek(|ledger| {
                if let Some(sandbox) = placement_of(ledger, peer, &report.sandbox, epoch)? {
                    feed.note_enforced(&sandbox.id(), revision);
                }
                Ok(())
            });
        }
        // A malformed report still ends its operation, as a failure, or the sandbox would be stuck.
        let soundness = validate::report(&mut report);
        let is_news = |ledger: &Ledger| match ledger.affected_by(&report)? {
            Some(sandbox) => check_host(ledger, peer, &sandbox).map(|()| true),
            // A worker asks in this way whether it may start a `failover` VM.
            None => match (placement_of(ledger, peer, &report.sandbox, epoch)?, &report.news) {
                (None, Some(News::Health(_))) => Err(Code::StaleEpoch
                    .because(format!("sandbox {} has left this worker", report.sandbox))),
                _ => Ok(false),
            },
        };
        // News is judged again as it is applied, so only the lack of it needs a quorum's word.
        if self.cx.replica.peek(is_news) == Ok(true) || self.cx.replica.read(is_news).await?? {
            if let Some(News::Finished(Finished { error: Some(error), .. })) = &report.news {
                let (sandbox, code) = (&report.sandbox, &error.code);
                tracing::info!(sandbox, code, "an operation failed: {}", error.message);
            }
            if self.rescheduler.reassign_refused(&report).await {
                return soundness;
            }
            let deserted = self.cx.replica.peek(|ledger| self.is_deserted_move(ledger, &report));
            let command = if deserted { Command::ReportAndStay } else { Command::Report };
            self.cx.replica.commit(command(report)).await?;
        }
        soundness
    }

    /// Whether this ends the upload of a move whose target is no longer in touch.
    fn is_deserted_move(&self, ledger: &Ledger, report: &SandboxReport) -> bool {
        if !matches!(report.news, Some(News::Finished(Finished { captured: Some(_), .. }))) {
            return false;
        }
        let sandbox = ledger.sandboxes.get(&report.sandbox).unwrap_or_default();
        let target = sandbox.operation().and_then(|it| it.capture()?.move_target());
        target.is_some_and(|target| self.fleet.presence.standing(target) != Standing::Attending)
    }

    /// The egress root's certificate with a new intermediate, and the time to renew that.
    fn lend_trust(&self) -> Result<(EgressTrust, SystemTime)> {
        let root = self.cx.replica.peek(|ledger| ledger.header.egress_root.clone());
        self.cx.keys.issue_intermediate(root.unwrap_or_default(), self.cx.config.intermediate_life)
    }
}

/// Splits orders that would not fit in a message. An assignment may hold a megabyte of secrets.
fn pages(mut orders: Orders) -> Vec<Orders> {
    let (mut pages, mut bytes) = (Vec::new(), 0);
    for assignment in mem::take(&mut orders.assignments) {
        if bytes > MESSAGE_BYTES {
            let assignments = mem::take(&mut orders.assignments);
            pages.push(Orders { assignments, more: true, ..Orders::default() });
            bytes = 0;
        }
        bytes += assignment.encoded_len();
        orders.assignments.push(assignment);
    }
    pages.push(orders);
    pages
}

async fn sleep_until(time: SystemTime) {
    while let Ok(left) = time.duration_since(SystemTime::now()) {
        tokio::time::sleep(left.min(LONGEST_SLEEP)).await;
    }
}
