//! Which request began which operation, so that a worker's orders can name it.
//!
//! An operation knows only the ticket of the entry that began it, and its orders may leave before
//! the proposer hears that ticket. So an origin waits under its entry's bytes until it is applied.

use std::collections::BTreeMap;

use bytes::Bytes;
use coppice_proto::{Call, cluster::Assignment};
use parking_lot::Mutex;

use crate::stored::Sandbox;

/// Orders follow their entry within moments, or within an upload.
const REMEMBERED: usize = 8192;

#[derive(Default)]
pub struct Origins {
    proposed: Mutex<BTreeMap<Bytes, Origin>>,
    applied: Mutex<BTreeMap<u64, Origin>>,
}

#[derive(Clone)]
struct Origin {
    traceparent: String,
    request_id: String,
}

/// Forgets the origin of an entry that was never applied.
pub struct Expected<'a>(&'a Origins, Bytes);

impl Origins {
    pub fn expect(&self, entry: &Bytes, call: &Call) -> Option<Expected<'_>> {
        let Call { traceparent, request_id, .. } = call;
        (!traceparent.is_empty()).then(|| {
            let origin =
                Origin { traceparent: traceparent.clone(), request_id: request_id.clone() };
            self.proposed.lock().insert(entry.clone(), origin);
            Expected(self, entry.clone())
        })
    }

    /// Call it before the ledger shows the entry's effects to anyone.
    pub fn note_applied(&self, entry: &Bytes, ticket: u64) {
        let Some(origin) = self.proposed.lock().remove(entry) else { return };
        let mut applied = self.applied.lock();
        applied.insert(ticket, origin);
        if applied.len() > REMEMBERED {
            applied.pop_first();
        }
    }

    pub fn stamp(&self, sandbox: &Sandbox, order: &mut Assignment) {
        let find = |ticket| self.applied.lock().get(&ticket).cloned();
        let origin = sandbox.operation().and_then(|it| find(it.caller.ticket));
        if let Some((operation, origin)) = order.operation.as_mut().zip(origin) {
            (operation.traceparent, operation.request_id) = (origin.traceparent, origin.request_id);
        }
    }
}

impl Drop for Expected<'_> {
    fn drop(&mut self) {
        self.0.proposed.lock().remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_kept_without_bound() {
        let origins = Origins::default();
        let call = Call { traceparent: "00-01-02-01".into(), ..Call::default() };
        drop(origins.expect(&"never applied".into(), &call));
        for ticket in 0..REMEMBERED as u64 + 2 {
            let entry = Bytes::from(ticket.to_string());
            let _expected = origins.expect(&entry, &call);
            origins.note_applied(&entry, ticket);
        }
        assert!(origins.proposed.lock().is_empty());
        assert!(origins.applied.lock().keys().copied().eq(2..REMEMBERED as u64 + 2));
    }
}
