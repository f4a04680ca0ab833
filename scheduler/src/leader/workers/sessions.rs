//! The leader's side of a worker's session: registration, the assignment stream, heartbeats and
//! reports. A worker may act only as itself, and is sent only the sandboxes that it hosts.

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
        AssignmentUpdate, EgressTrust, Endpoints, Heartbeat, Lease, Measurements, SandboxReport,
        Standby, WorkerInfo,
        sandbox_report::{Finished, Payload},
    },
    limits::MEASUREMENTS_PER_REPORT,
};
use futures::Stream;
use prost::Message;
use tokio::sync::OnceCell;

use super::{
    authorize::{check_host, check_registered_dir, check_unrevoked, placement_of},
    pools::PoolManager,
    reclaim::Reclaimer,
    rescheduler::Rescheduler,
};
use crate::{
    feed::Topic,
    leader::{
        context::Context,
        fleet::{Fleet, heartbeat_interval, presence::Liveness},
        queries::MESSAGE_BYTES,
        validate,
        volumes::mounts,
    },
    ledger::{Index, Ledger},
    stored::{Command, worker::AdminState},
};

/// Certificates follow the wall clock, which can jump while a sleep does not.
const MAX_SLEEP: Duration = Duration::from_secs(10);

pub struct WorkerSessions {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    pools: Arc<PoolManager>,
    reclaimer: Arc<Reclaimer>,
    rescheduler: Arc<Rescheduler>,
    /// Set once the log records this leader's lease length.
    lease_recorded: OnceCell<()>,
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
            lease_recorded: OnceCell::new(),
        }
    }

    pub async fn register(&self, peer: &Peer, info: &WorkerInfo) -> Result<()> {
        peer.must_be(Role::Worker, &info.name)?;
        validate::worker_info(info)?;
        let is_registered = |ledger: &Ledger| {
            let known = ledger.hosts.get(&info.name).map(|host| &host.worker);
            check_unrevoked(ledger, peer).map(|()| {
                known.is_some_and(|it| it.info == *info && it.admin_state() != AdminState::Lost)
            })
        };
        if !self.cx.replica.read_local(is_registered)? {
            let command = match peer {
                // In `coppice dev` there is one machine, so a new directory means that the old one
                // is gone.
                Peer::Local => Command::Register(info.clone()),
                _ => {
                    self.cx
                        .replica
                        .read(|it| it.check_data_dir(&info.name, &info.folder_id))
                        .await??;
                    Command::Admit(info.clone())
                }
            };
            self.cx.replica.commit(command).await?;
        }
        // The worker has not asked for a lease yet, and sandboxes placed on it meanwhile must not
        // fail over.
        _ = self.fleet.leases.extend(&info.name);
        Ok(())
    }

    /// Streams all of a worker's assignments, and then each change. The worker counts as connected
    /// while the stream is open.
    pub fn stream_assignments(
        self: Arc<Self>,
        peer: Peer,
        WorkerInfo { name: worker, folder_id, .. }: WorkerInfo,
    ) -> impl Stream<Item = Result<AssignmentUpdate>> {
        try_stream! {
            let connection = self.fleet.presence.connect(&worker);
            let changes = self.cx.replica.feed.subscribe(Topic::Worker(worker.clone()));
            let (mut members, mut shares) = (self.cx.replica.endpoints(), None);
            let mut update_for = |ledger: &Ledger, sandboxes: Vec<SandboxId>| {
                check_registered_dir(ledger, &peer, &worker, &folder_id)?;
                let pool_specs = self.pools.changed_specs(ledger, &worker, &mut shares)?;
                self.update_for(ledger, &worker, sandboxes).map(|it| AssignmentUpdate { pool_specs, ..it })
            };
            let all = |ledger: &Ledger| {
                let standbys = ledger.sandboxes.keys_from(Index::Standby(&worker), 0);
                let mut sandboxes = ledger.placed_on(&worker);
                sandboxes.extend(standbys.map(|(_, id)| SandboxId::from_stored(id)));
                update_for(ledger, sandboxes)
            };
            let first = self.cx.replica.read(all).await??;
            let (trust, mut renewal) = self.issue_trust()?;
            let mut revoked = self.cx.replica.feed.revocations();
            let first = AssignmentUpdate {
                complete: true,
                incarnation: self.cx.replica.read_local(Ledger::incarnation),
                trust: Some(trust),
                schedulers: members.borrow_and_update().clone(),
                revocations: Some(revoked.borrow_and_update().clone()),
                ..first
            };
            for page in split_update(first) {
                yield page;
            }

            let empty = AssignmentUpdate { cluster_id: self.cx.cluster_id.to_string(), ..AssignmentUpdate::default() };
            loop {
                let update = tokio::select! {
                    biased;
                    () = connection.superseded() => {
                        Err(Code::Conflict.because(format!("another worker has joined as {worker}")))
                    }
                    () = sleep_until(renewal) => self.issue_trust().map(|(trust, next)| {
                        renewal = next;
                        AssignmentUpdate { trust: Some(trust), ..empty.clone() }
                    }),
                    Ok(()) = members.changed() => {
                        Ok(AssignmentUpdate { schedulers: members.borrow_and_update().clone(), ..empty.clone() })
                    }
                    Ok(()) = revoked.changed() => {
                        let revocations = Some(revoked.borrow_and_update().clone());
                        let unrevoked = self.cx.replica.read_local(|ledger| check_unrevoked(ledger, &peer));
                        unrevoked.map(|()| AssignmentUpdate { revocations, ..empty.clone() })
                    }
                    changed = changes.next() => {
                        self.cx.replica.read_local(|ledger| update_for(ledger, Vec::from_iter(changed)))
                    }
                }?;
                if update != empty {
                    for page in split_update(update) {
                        yield page;
                    }
                }
            }
        }
    }

    fn update_for(
        &self,
        ledger: &Ledger,
        worker: &str,
        sandboxes: Vec<SandboxId>,
    ) -> Result<AssignmentUpdate> {
        let mut update = AssignmentUpdate {
            cluster_id: self.cx.cluster_id.to_string(),
            ..AssignmentUpdate::default()
        };
        for id in sandboxes {
            let sandbox = ledger.sandboxes.get(id.as_str());
            if let Some(it) = sandbox.as_ref().filter(|it| it.standby_worker() == Some(worker)) {
                let (sandbox, head) = (it.id.clone(), Some(it.head.clone()));
                update.standbys.push(Standby { sandbox, epoch: it.epoch, head });
            }
            let here = sandbox.filter(|it| it.worker() == Some(worker));
            match here.as_ref().and_then(|sandbox| Some((sandbox, sandbox.assignment()?))) {
                Some((sandbox, mut assignment)) => {
                    assignment.access.get_or_insert_default().secrets = self
                        .cx
                        .keys
                        .secrets_to_send(ledger, &sandbox.tenant, sandbox.enforced_policy())?;
                    assignment.keys =
                        self.cx.keys.keys_to_send(ledger, Some(&assignment.tenant))?;
                    assignment.record = self.reclaimer.sign_record(ledger, sandbox);
                    assignment.mounts = mounts::assign(ledger, &self.cx.keys, sandbox)?;
                    assignment.incarnation = ledger.incarnation();
                    assignment.claimed_standby = sandbox.claimed_standby();
                    assignment.awaits_rebase = ledger.awaits_rebase(sandbox);
                    assignment.timeline = ledger.timeline_state(sandbox);
                    self.cx.replica.feed.traces.stamp(sandbox, &mut assignment);
                    update.assignments.push(assignment);
                }
                None => update.released.push(id.into()),
            }
        }
        Ok(update)
    }

    pub fn worker_endpoints(&self) -> Endpoints {
        let all = |ledger: &Ledger| {
            ledger.hosts.values().map(|it| it.worker.info.endpoint.clone()).collect()
        };
        Endpoints { items: self.cx.replica.read_local(all) }
    }

    pub async fn renew(&self, peer: &Peer, heartbeat: Heartbeat) -> Result<Lease> {
        let worker = heartbeat.name.clone();
        peer.must_be(Role::Worker, &worker)?;
        validate::heartbeat(&heartbeat)?;
        let folder_id = heartbeat.folder_id.clone();
        let check = |ledger: &Ledger| check_registered_dir(ledger, peer, &worker, &folder_id);
        if self.cx.replica.read_local(check).is_err() {
            self.cx.replica.read(check).await??;
        }
        self.fleet.presence.note_heartbeat(&worker);
        self.fleet.capacity.lock().change(&worker, |usage| usage.heartbeat = Some(heartbeat));
        self.fleet.leases.extend(&worker)?;

        let millis = |time: Duration| time.as_millis().try_into().unwrap_or(u32::MAX);
        let duration_ms = millis(self.cx.config.lease);
        // This commit also orders the grant after any failover that an earlier leader left in the
        // log.
        let note = || self.cx.replica.commit(Command::RecordLeaseLength(duration_ms.into()));
        self.lease_recorded.get_or_try_init(note).await?;
        self.cx.replica.read(check).await??;
        Ok(Lease { duration_ms, renew_after_ms: millis(heartbeat_interval(&self.cx.config)) })
    }

    pub async fn report(&self, peer: &Peer, mut report: SandboxReport) -> Result<()> {
        let (feed, epoch) = (&self.cx.replica.feed, Epoch(report.epoch));
        if let Some(Payload::Cleared(_) | Payload::StandbyEnded(_)) = report.payload {
            self.end_standby(peer, &report).await?;
            let speaks_for = |worker: &str| peer.must_be(Role::Worker, worker).is_ok();
            if let Ok(sandbox) = report.sandbox.parse() {
                feed.note_cleared(&sandbox, epoch, speaks_for);
            }
            return Ok(());
        }
        if let Some(Payload::Enforced(revision)) = report.payload {
            return self.cx.replica.read_local(|ledger| {
                if let Some(sandbox) = placement_of(ledger, peer, &report.sandbox, epoch)? {
                    feed.note_enforced(&sandbox.id(), revision);
                }
                Ok(())
            });
        }
        if let Some(Payload::IdleTime(time)) = report.payload {
            return self.cx.replica.read_local(|ledger| {
                if let Some(sandbox) = placement_of(ledger, peer, &report.sandbox, epoch)? {
                    self.fleet.idle_times.note(ledger, &sandbox, time.idle_ms);
                }
                Ok(())
            });
        }
        // A malformed report still ends its operation, as a failure, or the sandbox would be stuck.
        let validity = validate::report(&mut report);
        let changes_ledger = |ledger: &Ledger| match ledger.affected_by(&report)? {
            Some(sandbox) => check_host(ledger, peer, &sandbox).map(|()| true),
            // A worker sends a health report to ask whether it may start a `failover` VM.
            None => match (placement_of(ledger, peer, &report.sandbox, epoch)?, &report.payload) {
                (None, Some(Payload::Health(_))) => Err(Code::StaleEpoch
                    .because(format!("sandbox {} has left this worker", report.sandbox))),
                _ => Ok(false),
            },
        };
        // The ledger checks a report again as it applies it, so only ignoring one needs a
        // linearizable read.
        if self.cx.replica.read_local(changes_ledger) == Ok(true)
            || self.cx.replica.read(changes_ledger).await??
        {
            if let Some(Payload::Finished(Finished { error: Some(error), .. })) = &report.payload {
                let (sandbox, code) = (&report.sandbox, &error.code);
                tracing::info!(sandbox, code, "an operation failed: {}", error.message);
            }
            if self.rescheduler.reassign_refused(&report).await {
                return validity;
            }
            let target_is_gone = self
                .cx
                .replica
                .read_local(|ledger| self.is_move_to_disconnected_worker(ledger, &report));
            let command =
                if target_is_gone { Command::ReportAndCancelMove } else { Command::Report };
            self.cx.replica.commit(command(report)).await?;
        }
        validity
    }

    /// The ledger ignores a measurement of a placement that is not this worker's.
    pub async fn report_usage(&self, peer: &Peer, mut report: Measurements) -> Result<()> {
        peer.must_be(Role::Worker, &report.worker)?;
        self.cx.replica.read_local(|ledger| check_unrevoked(ledger, peer))?;
        if report.items.len() > MEASUREMENTS_PER_REPORT {
            let why = format!("a report may have at most {MEASUREMENTS_PER_REPORT} measurements");
            return Err(Code::InvalidRequest.because(why));
        }
        report.items.retain(|it| it.sandbox.parse::<SandboxId>().is_ok());
        self.cx.replica.commit(Command::CountMeasurements(report)).await
    }

    /// Records that a standby VM is gone, if the report says so and the ledger still has it.
    async fn end_standby(&self, peer: &Peer, report: &SandboxReport) -> Result<()> {
        if !matches!(report.payload, Some(Payload::StandbyEnded(_))) {
            return Ok(());
        }
        let is_on_record = |ledger: &Ledger| {
            let sandbox = ledger.affected_by(report).ok().flatten().unwrap_or_default();
            let Some(worker) = sandbox.standby_worker() else { return Ok(false) };
            check_unrevoked(ledger, peer)?;
            peer.must_be(Role::Worker, worker).map(|()| true)
        };
        if self.cx.replica.read(is_on_record).await?? {
            match self.cx.replica.commit(Command::Report(report.clone())).await {
                // A start has come first.
                Err(error) if error.code == Code::StaleEpoch => {}
                committed => committed?,
            }
        }
        Ok(())
    }

    /// Whether this report ends the upload of a move whose target is no longer connected.
    fn is_move_to_disconnected_worker(&self, ledger: &Ledger, report: &SandboxReport) -> bool {
        if !matches!(report.payload, Some(Payload::Finished(Finished { captured: Some(_), .. }))) {
            return false;
        }
        let sandbox = ledger.sandboxes.get(&report.sandbox).unwrap_or_default();
        let target = sandbox.operation().and_then(|it| it.capture()?.move_target());
        target.is_some_and(|target| self.fleet.presence.liveness(target) != Liveness::Connected)
    }

    /// The egress root's certificate with a new intermediate, and the time to renew that.
    fn issue_trust(&self) -> Result<(EgressTrust, SystemTime)> {
        let root = self.cx.replica.read_local(|ledger| ledger.header.egress_root.clone());
        self.cx.keys.issue_intermediate(root.unwrap_or_default(), self.cx.config.intermediate_life)
    }
}

/// Splits an update that would not fit in one message. An assignment may hold a megabyte of
/// secrets.
fn split_update(mut update: AssignmentUpdate) -> Vec<AssignmentUpdate> {
    let (mut pages, mut bytes) = (Vec::new(), 0);
    for assignment in mem::take(&mut update.assignments) {
        if bytes > MESSAGE_BYTES {
            let assignments = mem::take(&mut update.assignments);
            pages.push(AssignmentUpdate { assignments, more: true, ..AssignmentUpdate::default() });
            bytes = 0;
        }
        bytes += assignment.encoded_len();
        update.assignments.push(assignment);
    }
    pages.push(update);
    pages
}

async fn sleep_until(time: SystemTime) {
    while let Ok(left) = time.duration_since(SystemTime::now()) {
        tokio::time::sleep(left.min(MAX_SLEEP)).await;
    }
}
