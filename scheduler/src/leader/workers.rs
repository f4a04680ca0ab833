//! Orders to workers, and their reports and heartbeats. A worker acts only as itself, and hears
//! only of what it hosts.

use std::{mem, sync::Arc, time::Duration};

use async_stream::try_stream;
use coppice_mesh::{Peer, Role};
use coppice_proto::{
    Code, Epoch, Result,
    cluster::{
        Endpoints, Heartbeat, Hello, Lease, Orders, SandboxReport,
        sandbox_report::{Finished, News},
    },
};
use futures::Stream;
use prost::Message;

use super::{Leader, authority::sleep_until, presence::Standing, reads::MESSAGE_BYTES, validate};
use crate::{
    Config,
    feed::Topic,
    ledger::{Index, Ledger},
    stored::{Command, Sandbox, worker::Duty},
};

const FASTEST_PACE: Duration = Duration::from_millis(50);

/// The time between heartbeats. Two can go astray before a lease ends or a worker seems silent.
pub fn pace(config: &Config) -> Duration {
    (config.lease.min(config.unreachable_after) / 3).max(FASTEST_PACE)
}

impl Leader {
    pub async fn register(&self, peer: &Peer, hello: &Hello) -> Result<()> {
        peer.must_be(Role::Worker, &hello.name)?;
        validate::hello(hello)?;
        let on_record = |ledger: &Ledger| {
            let known = ledger.hosts.get(&hello.name).map(|host| &host.worker);
            check_unrevoked(ledger, peer)
                .map(|()| known.is_some_and(|it| it.hello == *hello && it.duty() != Duty::Lost))
        };
        if !self.replica.peek(on_record)? {
            let command = match peer {
                // On one machine, a new folder means that the old one is gone.
                Peer::Local => Command::Register(hello.clone()),
                _ => {
                    self.replica
                        .read(|it| it.check_folder(&hello.name, &hello.folder_id))
                        .await??;
                    Command::Admit(hello.clone())
                }
            };
            self.replica.commit(command).await?;
        }
        // It has yet to ask for a lease, and what is placed on it meanwhile must not fail over.
        _ = self.leases.extend(&hello.name);
        Ok(())
    }

    /// All that a worker should hold, and then each change. It attends while this is read.
    pub fn orders(
        self: Arc<Self>,
        peer: Peer,
        Hello { name: worker, folder_id, .. }: Hello,
    ) -> impl Stream<Item = Result<Orders>> {
        try_stream! {
            let attendance = self.presence.attend(&worker);
            let changes = self.replica.feed.subscribe(Topic::Worker(worker.clone()));
            let (mut members, mut shares) = (self.replica.endpoints(), None);
            let mut orders_for = |ledger: &Ledger, sandboxes: Vec<String>| {
                check_incumbent(ledger, &peer, &worker, &folder_id)?;
                let stocks = self.fresh_stocks(ledger, &worker, &mut shares)?;
                self.orders_for(ledger, &worker, sandboxes).map(|it| Orders { stocks, ..it })
            };
            let all = |ledger: &Ledger| orders_for(ledger, ledger.sandboxes.ids(Index::Worker(&worker)));
            let first = self.replica.read(all).await??;
            let (trust, mut renewal) = self.lend_trust()?;
            let mut revoked = self.replica.feed.revocations();
            let first = Orders {
                complete: true,
                incarnation: self.replica.peek(Ledger::incarnation),
                trust: Some(trust),
                schedulers: members.borrow_and_update().clone(),
                revocations: Some(revoked.borrow_and_update().clone()),
                ..first
            };
            for page in pages(first) {
                yield page;
            }

            let nothing = Orders { cluster_id: self.cluster_id.clone(), ..Orders::default() };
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
                        let still_welcome = self.replica.peek(|ledger| check_unrevoked(ledger, &peer));
                        still_welcome.map(|()| Orders { revocations, ..nothing.clone() })
                    }
                    changed = changes.next() => {
                        self.replica.peek(|ledger| orders_for(ledger, Vec::from_iter(changed)))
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

    fn orders_for(&self, ledger: &Ledger, worker: &str, sandboxes: Vec<String>) -> Result<Orders> {
        let mut orders = Orders { cluster_id: self.cluster_id.clone(), ..Orders::default() };
        for id in sandboxes {
            let here = ledger.sandboxes.get(&id).filter(|it| it.worker() == Some(worker));
            match here.as_ref().and_then(|sandbox| Some((sandbox, sandbox.assignment()?))) {
                Some((sandbox, mut assignment)) => {
                    assignment.access.get_or_insert_default().secrets = self.secrets_to_send(
                        ledger,
                        &sandbox.tenant,
                        sandbox.settings.outbound.as_ref(),
                    )?;
                    assignment.keys = self.keys_to_send(ledger, Some(&assignment.tenant))?;
                    assignment.record = self.sign_record(ledger, sandbox);
                    assignment.incarnation = ledger.incarnation();
                    self.replica.feed.origins.stamp(sandbox, &mut assignment);
                    orders.assignments.push(assignment);
                }
                None => orders.released.push(id),
            }
        }
        Ok(orders)
    }

    pub fn worker_endpoints(&self) -> Endpoints {
        let all = |ledger: &Ledger| {
            ledger.hosts.values().map(|it| it.worker.hello.endpoint.clone()).collect()
        };
        Endpoints { items: self.replica.peek(all) }
    }

    pub async fn renew(&self, peer: &Peer, heartbeat: Heartbeat) -> Result<Lease> {
        let worker = heartbeat.name.clone();
        peer.must_be(Role::Worker, &worker)?;
        validate::heartbeat(&heartbeat)?;
        let folder_id = heartbeat.folder_id.clone();
        let check = |ledger: &Ledger| check_incumbent(ledger, peer, &worker, &folder_id);
        if self.replica.peek(check).is_err() {
            self.replica.read(check).await??;
        }
        self.presence.note_heartbeat(&worker);
        self.rooms.lock().change(&worker, |room| room.heartbeat = Some(heartbeat));
        self.leases.extend(&worker)?;

        let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u32::MAX);
        let duration_ms = millis(self.config.lease);
        // This also comes after any failover that an earlier leader left in the log.
        let note = || self.replica.commit(Command::NoteLease(duration_ms.into()));
        self.lease_noted.get_or_try_init(note).await?;
        self.replica.read(check).await??;
        Ok(Lease { duration_ms, renew_after_ms: millis(pace(&self.config)) })
    }

    pub async fn report(&self, peer: &Peer, mut report: SandboxReport) -> Result<()> {
        let feed = &self.replica.feed;
        if let Some(News::Cleared(_)) = report.news {
            let speaks_for = |worker: &str| peer.must_be(Role::Worker, worker).is_ok();
            feed.note_cleared(&report.sandbox, Epoch(report.epoch), speaks_for);
            return Ok(());
        }
        if let Some(News::Enforced(revision)) = report.news {
            return self.replica.peek(|ledger| {
                if placement_of(ledger, peer, &report.sandbox, report.epoch)?.is_some() {
                    feed.note_enforced(&report.sandbox, revision);
                }
                Ok(())
            });
        }
        // A malformed report still ends its operation, as a failure, or the sandbox would be stuck.
        let soundness = validate::report(&mut report);
        let is_news = |ledger: &Ledger| match ledger.affected_by(&report)? {
            Some(sandbox) => check_host(ledger, peer, &sandbox).map(|()| true),
            // A worker asks in this way whether it may start a `failover` VM.
            None => {
                match (placement_of(ledger, peer, &report.sandbox, report.epoch)?, &report.news) {
                    (None, Some(News::Health(_))) => Err(Code::StaleEpoch
                        .because(format!("sandbox {} has left this worker", report.sandbox))),
                    _ => Ok(false),
                }
            }
        };
        // News is judged again as it is applied, so only the lack of it needs a quorum's word.
        if self.replica.peek(is_news) == Ok(true) || self.replica.read(is_news).await?? {
            if let Some(News::Finished(Finished { error: Some(error), .. })) = &report.news {
                let (sandbox, code) = (&report.sandbox, &error.code);
                tracing::info!(sandbox, code, "an operation failed: {}", error.message);
            }
            if self.reassign_refused(&report).await {
                return soundness;
            }
            let deserted = self.replica.peek(|ledger| self.is_deserted_move(ledger, &report));
            let command = if deserted { Command::ReportAndStay } else { Command::Report };
            self.replica.commit(command(report)).await?;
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
        target.is_some_and(|target| self.presence.standing(target) != Standing::Attending)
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

/// The sandbox that a worker speaks of, if that placement stands. It must be the worker's own.
pub(super) fn placement_of(
    ledger: &Ledger,
    peer: &Peer,
    id: &str,
    epoch: u64,
) -> Result<Option<Sandbox>> {
    let sandbox =
        ledger.sandboxes.get(id).filter(|it| it.epoch == epoch && it.placement().is_some());
    sandbox.map(|sandbox| check_host(ledger, peer, &sandbox).map(|()| sandbox)).transpose()
}

pub(super) fn check_host(ledger: &Ledger, peer: &Peer, sandbox: &Sandbox) -> Result<()> {
    check_unrevoked(ledger, peer)?;
    peer.must_be(Role::Worker, sandbox.worker().unwrap_or_default())
}

/// Checks that this is the folder on record for the worker, if any is.
fn check_incumbent(ledger: &Ledger, peer: &Peer, worker: &str, folder_id: &str) -> Result<()> {
    check_unrevoked(ledger, peer)?;
    if ledger.hosts.get(worker).is_none_or(|host| host.worker.hello.folder_id == folder_id) {
        return Ok(());
    }
    if *peer != Peer::Local {
        ledger.check_folder(worker, folder_id)?;
    }
    Err(Code::Unavailable.because(format!("worker {worker} has yet to join from this folder")))
}

fn check_unrevoked(ledger: &Ledger, peer: &Peer) -> Result<()> {
    let Peer::Node(node) = peer else { return Ok(()) };
    node.check_unrevoked(&ledger.header.revocations)?;
    let lost_ms = ledger.hosts.get(&node.name).and_then(|host| host.worker.lost_ms);
    if lost_ms.is_some_and(|lost_ms| node.admitted_unix_ms <= lost_ms) {
        return Err(Code::Unauthorized.because(format!(
            "{node} was declared lost, which revoked its certificate; join it with a new token"
        )));
    }
    Ok(())
}
