//! Remembers which request began each operation, so that the worker's assignment can carry that
//! request's trace context.
//!
//! An operation knows only the ticket of the entry that began it, and its assignment may be sent
//! before the proposer learns that ticket. So a context is first keyed by its entry's bytes, and
//! re-keyed by ticket when the entry is applied.

use std::collections::BTreeMap;

use bytes::Bytes;
use coppice_proto::{Call, cluster::Assignment};
use parking_lot::Mutex;

use crate::stored::Sandbox;

/// A context is needed only until its assignment is sent, which is at most one upload later.
const MAX_CONTEXTS: usize = 8192;

#[derive(Default)]
pub struct TraceContexts {
    proposed: Mutex<BTreeMap<Bytes, TraceContext>>,
    applied: Mutex<BTreeMap<u64, TraceContext>>,
}

#[derive(Clone)]
struct TraceContext {
    traceparent: String,
    request_id: String,
}

/// On drop, removes the context of an entry that was never applied.
pub struct PendingTrace<'a>(&'a TraceContexts, Bytes);

impl TraceContexts {
    pub fn expect(&self, entry: &Bytes, call: &Call) -> Option<PendingTrace<'_>> {
        let Call { traceparent, request_id, .. } = call;
        (!traceparent.is_empty()).then(|| {
            let origin =
                TraceContext { traceparent: traceparent.clone(), request_id: request_id.clone() };
            self.proposed.lock().insert(entry.clone(), origin);
            PendingTrace(self, entry.clone())
        })
    }

    /// Call this before the entry's effects become visible.
    pub fn note_applied(&self, entry: &Bytes, ticket: u64) {
        let Some(origin) = self.proposed.lock().remove(entry) else { return };
        let mut applied = self.applied.lock();
        applied.insert(ticket, origin);
        if applied.len() > MAX_CONTEXTS {
            applied.pop_first();
        }
    }

    pub fn stamp(&self, sandbox: &Sandbox, assignment: &mut Assignment) {
        let find = |ticket| self.applied.lock().get(&ticket).cloned();
        let origin = sandbox.operation().and_then(|it| find(it.caller.ticket));
        if let Some((operation, origin)) = assignment.operation.as_mut().zip(origin) {
            (operation.traceparent, operation.request_id) = (origin.traceparent, origin.request_id);
        }
    }
}

impl Drop for PendingTrace<'_> {
    fn drop(&mut self) {
        self.0.proposed.lock().remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_kept_without_bound() {
        let traces = TraceContexts::default();
        let call = Call { traceparent: "00-01-02-01".into(), ..Call::default() };
        drop(traces.expect(&"never applied".into(), &call));
        for ticket in 0..MAX_CONTEXTS as u64 + 2 {
            let entry = Bytes::from(ticket.to_string());
            let _expected = traces.expect(&entry, &call);
            traces.note_applied(&entry, ticket);
        }
        assert!(traces.proposed.lock().is_empty());
        assert!(traces.applied.lock().keys().copied().eq(2..MAX_CONTEXTS as u64 + 2));
    }
}
