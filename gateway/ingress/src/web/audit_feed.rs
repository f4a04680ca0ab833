//! Writes to the audit log what timers and failovers did, for which no gateway saw a call.
//!
//! The leader queues these events in the ledger and hands them to one gateway at a time. It drops
//! them only when that gateway's next request says that they are written. A crash in between
//! repeats a line, with the same `event`, and never loses one.

use std::{convert::Infallible, time::Duration};

use coppice_proto::{
    api::{EventType, Timestamp},
    cluster::{EventRecord, TakeAuditEventsRequest},
};
use serde::Serialize;
use tokio::time::sleep;

use super::AuditLog;
use crate::service::Services;

const RETRY_DELAY: Duration = Duration::from_secs(1);

/// A line of the audit log. The fields that a call's line also has mean the same here.
#[derive(Serialize)]
struct EventLine<'a> {
    time: Timestamp,
    event: &'a str,
    tenant: Option<&'a str>,
    /// Always null, since no key acted.
    key: (),
    action: &'a str,
    target: Option<&'a str>,
    reason: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    worker: Option<&'a str>,
    /// Only for `events.dropped`, whose message has the count.
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<&'a str>,
    outcome: &'static str,
}

impl<'a> From<&'a EventRecord> for EventLine<'a> {
    fn from(event: &'a EventRecord) -> Self {
        let (reason, worker) = (event.reason.as_ref(), event.worker.as_deref());
        Self {
            time: Timestamp::from_unix_ms(event.at_unix_ms),
            event: &event.id,
            tenant: Some(&*event.tenant).filter(|tenant| !tenant.is_empty()),
            key: (),
            action: &event.r#type,
            target: event.snapshot.as_deref().or(event.sandbox_id()).or(worker),
            reason: reason.map(|it| &*it.code),
            worker,
            message: reason.filter(|_| event.kind() == EventType::Dropped).map(|it| &*it.message),
            outcome: "ok",
        }
    }
}

pub async fn run(services: &Services, log: &AuditLog) -> Infallible {
    let mut request = TakeAuditEventsRequest::default();
    loop {
        match services.events.take_for_audit(request.clone()).await {
            Ok(page) => {
                page.items.iter().for_each(|event| log.write_line(&EventLine::from(event), None));
                request.written = page.next_cursor;
            }
            Err(error) => {
                tracing::debug!(%error, "cannot get the events for the audit log");
                sleep(RETRY_DELAY).await;
            }
        }
    }
}
