//! Hands what timers and failovers did to the gateways, which keep the audit log.
//!
//! One batch is out at a time. It stays in the ledger until its gateway says that it is written, and
//! goes to another gateway if that takes too long.

use std::{sync::Arc, time::Duration};

use coppice_proto::{
    Result,
    cluster::{EventPage, TakeAuditEventsRequest},
};
use coppice_telemetry::Scrape;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::context::Context;
use crate::{
    feed::Topic,
    ledger::Outbox,
    stored::{Command, JournalRecord, Position},
};

const BATCH_EVENTS: usize = 256;
/// How long a gateway waits for a batch before it asks again, and how long it has to write one.
const TIMEOUT: Duration = Duration::from_secs(10);

pub struct AuditQueue {
    cx: Arc<Context>,
    /// The end of the last batch that was handed out, and when that was.
    handed_out: Mutex<Option<(Position, Instant)>>,
}

impl AuditQueue {
    pub fn new(cx: &Arc<Context>) -> Self {
        Self { cx: cx.clone(), handed_out: Mutex::default() }
    }

    pub async fn take(&self, request: TakeAuditEventsRequest) -> Result<EventPage> {
        let replica = &self.cx.replica;
        if let Some(written) = request.written.as_deref().map(str::parse).transpose()?
            && replica.read_local(|ledger| has_any_through(&ledger.audit_outbox, written))
        {
            replica.commit(Command::MarkAudited(written)).await?;
        }
        let (changes, deadline) = (replica.feed.subscribe(Topic::Audit), Instant::now() + TIMEOUT);
        loop {
            let batch = replica.read_local(|ledger| self.hand_out(&ledger.audit_outbox));
            if !batch.is_empty() || timeout_at(deadline, changes.next()).await.is_err() {
                let next_cursor = batch.last().map(|last| last.position.to_string());
                let items = batch.iter().map(JournalRecord::event).collect::<Result<_>>()?;
                return Ok(EventPage { items, next_cursor });
            }
        }
    }

    pub fn measure(&self, scrape: &mut Scrape) {
        scrape.gauge(
            "coppice_audit_backlog_events",
            "Actions of timers and failovers that are not yet in a gateway's audit log",
            self.cx.replica.read_local(|ledger| ledger.audit_outbox.len() as u64),
        );
    }

    fn hand_out(&self, queue: &Outbox) -> Vec<JournalRecord> {
        let mut handed_out = self.handed_out.lock();
        if handed_out.is_some_and(|(end, at)| has_any_through(queue, end) && at.elapsed() < TIMEOUT)
        {
            return Vec::new();
        }
        let batch = Vec::from_iter(queue.iter().take(BATCH_EVENTS).cloned());
        *handed_out = batch.last().map(|last| (last.position, Instant::now()));
        batch
    }
}

fn has_any_through(queue: &Outbox, position: Position) -> bool {
    queue.iter().next().is_some_and(|oldest| oldest.position <= position)
}
