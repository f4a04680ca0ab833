//! The events that an entry causes.
//!
//! An event is a by-product of a write, so none is missed or invented, and no command can fail
//! because of one. They are collected while the entry runs. At its end they go to the [`Outbox`] of
//! the event log, and those that no client asked for also go to the queue of the audit log.
//!
//! Both queues are bounded, so that an outage cannot exhaust the schedulers' memory. A full one
//! drops its oldest events, and says how many in an `events.dropped` event once it drains again. The
//! event log drops only from the tenants that fill it.
//!
//! [`Outbox`]: super::Outbox

use std::mem;

use coppice_proto::{
    Code, Result,
    api::EventType,
    cluster::{self, EventRecord, Reason, ReasonCode, State},
};
use prost::Message;

use super::{Ledger, Transaction, Transition};
use crate::stored::{JournalRecord, Position, Sandbox, SetSilent, Settings, worker::AdminState};

const MAX_EVENT_OUTBOX_BYTES: usize = 64 << 20;
/// Shedding reads the whole outbox, so it makes room for many entries at once.
const SHED_TO_BYTES: usize = 60 << 20;
const MAX_AUDIT_OUTBOX_BYTES: usize = 16 << 20;

/// The reasons for which the platform suspends or deletes a sandbox by itself.
const AUDITED_REASONS: [ReasonCode; 8] = [
    ReasonCode::Ttl,
    ReasonCode::Idle,
    ReasonCode::Retention,
    ReasonCode::Shutdown,
    ReasonCode::MemoryPressure,
    ReasonCode::Failover,
    ReasonCode::WorkerLost,
    ReasonCode::Restored,
];

/// The events of the entry that is being applied.
#[derive(Debug, Default)]
pub(super) struct PendingEvents {
    /// The changes that the stream of `GET /events` also carries. They are logged first, so that
    /// they have the same ids in both.
    transitions: Vec<EventRecord>,
    others: Vec<EventRecord>,
}

impl JournalRecord {
    pub fn event(&self) -> Result<EventRecord> {
        let event = EventRecord::decode(self.body.clone()).map_err(|error| {
            Code::Internal.because(format!("event {} is malformed: {error}", self.position))
        })?;
        let tenant = String::from_utf8_lossy(&self.tenant).into_owned();
        Ok(EventRecord { id: self.position.to_string(), at_unix_ms: self.at_ms, tenant, ..event })
    }
}

impl Ledger {
    /// Whether the log says that a worker is silent, or `None` if it no longer follows the worker.
    pub fn is_logged_silent(&self, worker: &str) -> Option<bool> {
        let worker = &self.hosts.get(worker)?.worker;
        (worker.admin_state() != AdminState::Lost).then(|| worker.silent())
    }

    fn sandbox_event(&self, kind: EventType, sandbox: &Sandbox) -> EventRecord {
        EventRecord {
            tenant: sandbox.tenant.clone(),
            sandbox: Some(self.summary(sandbox)),
            worker: sandbox.worker().map(Into::into),
            placed_since_unix_ms: sandbox.placed_since_ms(),
            ..EventRecord::new(kind)
        }
    }

    fn limit_event_outbox(&mut self) {
        if self.event_outbox.bytes() <= MAX_EVENT_OUTBOX_BYTES {
            return;
        }
        for dropped in self.event_outbox.shed(SHED_TO_BYTES) {
            let tenant = String::from_utf8_lossy(&dropped.tenant).into_owned();
            *self.header.dropped_events.entry(tenant).or_default() += 1;
        }
    }

    /// Of a sandbox, the audit log needs only the id.
    fn queue_for_audit(
        &mut self,
        position: Position,
        at_ms: u64,
        tenant: &str,
        event: EventRecord,
    ) {
        let sandbox = event.sandbox.map(|it| cluster::Sandbox { id: it.id, ..Default::default() });
        let body = EventRecord { sandbox, ..event }.encode_to_vec().into();
        let outbox = &mut self.audit_outbox;
        outbox.insert(JournalRecord { position, at_ms, tenant: tenant.to_owned().into(), body });
        while outbox.bytes() > MAX_AUDIT_OUTBOX_BYTES && outbox.pop_oldest().is_some() {
            *self.header.dropped_audit_events.get_or_insert(0) += 1;
        }
    }
}

impl Sandbox {
    fn placed_since_ms(&self) -> Option<u64> {
        self.placement()?.since_ms
    }
}

impl Transaction<'_> {
    /// Emits the event, if there is one, for a write of a sandbox's row.
    pub(super) fn emit_change(&mut self, old: &Sandbox, new: &Sandbox) {
        let (before, state) = (old.state(), new.state());
        if before == State::Deleted && state == State::Deleted {
            let has_expired = old.history_until_ms().is_some_and(|until| until <= self.now_ms);
            if has_expired && !new.keeps_history() {
                let reason = Some(ReasonCode::Retention.because("its history_s ran out"));
                let event = self.ledger.sandbox_event(EventType::HistoryExpired, new);
                self.emit(EventRecord { reason, ..event });
            }
        } else if before != state
            || old.generation != new.generation
            || old.worker() != new.worker()
        {
            let event = self.ledger.sandbox_event(EventType::entering(state), new);
            self.emit_transition(EventRecord {
                reason: new.reason.clone(),
                previous_state: (before != State::Deleted).then(|| before.into()),
                worker: new.worker().or(old.worker()).map(Into::into),
                placed_since_unix_ms: new.placed_since_ms().or(old.placed_since_ms()),
                ..event
            });
        } else if old.checkpoint_error().is_some() != new.checkpoint_error().is_some() {
            let reason = new.checkpoint_error().cloned();
            let kind = match reason {
                Some(_) => EventType::CheckpointsFailing,
                None => EventType::CheckpointsRecovered,
            };
            self.emit_transition(EventRecord { reason, ..self.ledger.sandbox_event(kind, new) });
        } else if old.expires_ms != new.expires_ms
            || is_visible_change(&old.settings, &new.settings)
        {
            self.emit(self.ledger.sandbox_event(EventType::Updated, new));
        }
    }

    pub(super) fn emit_snapshotted(&mut self, sandbox: &Sandbox, snapshot: &str) {
        let event = self.ledger.sandbox_event(EventType::Snapshotted, sandbox);
        self.emit(EventRecord { snapshot: Some(snapshot.into()), ..event });
    }

    pub(super) fn emit_worker_event(&mut self, kind: EventType, worker: &str, why: Option<Reason>) {
        self.emit(EventRecord {
            worker: Some(worker.into()),
            reason: why,
            ..EventRecord::new(kind)
        });
    }

    pub(super) fn expire_snapshot(&mut self, id: &str) {
        let Some(snapshot) = self.ledger.snapshots.get(id) else { return };
        self.emit(EventRecord {
            tenant: snapshot.info.tenant,
            snapshot: Some(snapshot.info.id),
            reason: Some(ReasonCode::Ttl.because("its ttl_s ran out")),
            ..EventRecord::new(EventType::SnapshotExpired)
        });
        self.remove_snapshot(id);
    }

    /// Logs that a worker went silent or came back. It decides nothing, and changes no sandbox.
    pub(super) fn set_silent(&mut self, SetSilent { worker: name, silent }: SetSilent) {
        if self.ledger.is_logged_silent(&name) != Some(!silent) {
            return;
        }
        let mut worker = self.ledger.hosts[&name].worker.clone();
        worker.silent = silent.then_some(true);
        self.ledger.put_worker(worker);

        let message = format!("worker {name} has lost touch with the scheduler");
        let reason = silent.then(|| Reason::from(Code::WorkerUnreachable.because(message)));
        let (of_worker, of_sandbox) = if silent {
            (EventType::WorkerUnreachable, EventType::Unreachable)
        } else {
            (EventType::WorkerReachable, EventType::Reachable)
        };
        self.emit_worker_event(of_worker, &name, reason.clone());
        let events = self.ledger.live_on(&name).map(|sandbox| {
            let mut event = self.ledger.sandbox_event(of_sandbox, &sandbox);
            let previous = if silent { sandbox.state() } else { State::Unreachable };
            if let Some(view) = event.sandbox.as_mut().filter(|_| silent) {
                (view.state, view.reason) = (State::Unreachable.into(), reason.clone());
            }
            EventRecord { reason: reason.clone(), previous_state: Some(previous.into()), ..event }
        });
        self.effects.events.others.extend(events);
    }

    /// The events up to this position are in the bucket.
    pub(super) fn trim_events(&mut self, through: Position) {
        self.ledger.event_outbox.trim(through);
        for (tenant, count) in mem::take(&mut self.ledger.header.dropped_events) {
            let why = format!(
                "{count} events were dropped, as they came faster than the bucket took them"
            );
            let reason = Some(Code::StoreUnavailable.because(why).into());
            self.emit(EventRecord { tenant, reason, ..EventRecord::new(EventType::Dropped) });
        }
    }

    /// The queued events up to this position are in a gateway's audit log.
    pub(super) fn mark_audited(&mut self, through: Position) {
        self.ledger.audit_outbox.trim(through);
        if let Some(count) = self.ledger.header.dropped_audit_events.take() {
            let why = format!("{count} events missed the audit log while no gateway took them");
            let reason = Some(Code::Unavailable.because(why).into());
            self.emit(EventRecord { reason, ..EventRecord::new(EventType::Dropped) });
        }
    }

    /// Ends the entry by logging its events. Before format 4 they are only streamed, since members
    /// of the older release have no outbox.
    pub(super) fn commit_events(&mut self) {
        let PendingEvents { transitions, others } = mem::take(&mut self.effects.events);
        let views = transitions.iter().filter_map(|event| event.sandbox.as_ref());
        self.effects.transitions.extend(views.map(|view| Transition {
            tenant: view.tenant.clone(),
            view: view.encode_to_vec().into(),
        }));
        if !self.ledger.has_format_4() {
            return;
        }
        for mut event in transitions.into_iter().chain(others) {
            let tenant = mem::take(&mut event.tenant);
            let (revision, body) = (self.ledger.header.revision, event.encode_to_vec().into());
            let position = self.ledger.event_outbox.append(revision, self.now_ms, &tenant, body);
            if is_audited(&event) {
                self.ledger.queue_for_audit(position, self.now_ms, &tenant, event);
                self.effects.has_audit_events = true;
            }
            self.effects.event_tenants.push(tenant);
        }
        self.effects.event_tenants.dedup();
        self.ledger.limit_event_outbox();
    }

    fn emit(&mut self, event: EventRecord) {
        self.effects.events.others.push(event);
    }

    /// Reports only the last of consecutive states within an entry, since nobody could observe the
    /// others.
    fn emit_transition(&mut self, mut event: EventRecord) {
        let transitions = &mut self.effects.events.transitions;
        if let Some(earlier) = transitions.pop_if(|last| last.sandbox_id() == event.sandbox_id()) {
            event.previous_state = earlier.previous_state.or(event.previous_state);
        }
        transitions.push(event);
    }
}

/// Gateways write `token_keys` as a side effect of handing out a token.
fn is_visible_change(old: &Settings, new: &Settings) -> bool {
    old != new && *old != Settings { token_keys: old.token_keys.clone(), ..new.clone() }
}

/// Whether the event is something that the platform did with no call behind it.
fn is_audited(event: &EventRecord) -> bool {
    match event.kind() {
        EventType::Suspended | EventType::Deleted => event.reason.as_ref().is_some_and(|reason| {
            AUDITED_REASONS.iter().any(|code| reason.is(*code))
                || reason.is_error(Code::WorkerUnreachable)
        }),
        EventType::HistoryExpired
        | EventType::SnapshotExpired
        | EventType::WorkerFailedOver
        | EventType::Dropped => true,
        _ => false,
    }
}
