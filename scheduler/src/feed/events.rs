//! The latest changes to sandboxes, for the stream of `GET /events`. They come from applying the
//! log, so every member has the same ones.

use std::collections::VecDeque;

use coppice_proto::{Code, Result};

use crate::{ledger::Transition, stored::Position};

const MAX_EVENTS: usize = 32_768;
/// This is reached first only if sandboxes have large labels.
const MAX_BYTES: usize = 32 << 20;
/// The most events scanned at a time, because the scan holds the ledger's lock.
const MAX_SCANNED: usize = 256;

#[derive(Clone)]
pub struct Event {
    pub cursor: Position,
    pub at_ms: u64,
    pub transition: Transition,
}

#[derive(Default)]
pub struct EventBuffer {
    events: VecDeque<Event>,
    bytes: usize,
    /// Every event after this cursor is still in the buffer.
    floor: Position,
    /// The last revision that was recorded.
    revision: u64,
}

impl EventBuffer {
    pub fn record(&mut self, revision: u64, at_ms: u64, transitions: Vec<Transition>) {
        self.skip_to(revision - 1);
        self.revision = revision;
        for (nth, transition) in (1..).zip(transitions) {
            let event = Event { cursor: Position { revision, nth }, at_ms, transition };
            self.bytes += event.bytes();
            while (self.events.len() == MAX_EVENTS || self.bytes > MAX_BYTES)
                && let Some(oldest) = self.events.pop_front()
            {
                (self.bytes, self.floor) = (self.bytes - oldest.bytes(), oldest.cursor);
            }
            self.events.push_back(event);
        }
    }

    /// Returns a batch of a tenant's events after `cursor`, and the last position scanned, if any.
    pub fn after(
        &mut self,
        cursor: Position,
        revision: u64,
        tenant: &str,
    ) -> Result<(Vec<Event>, Option<Position>)> {
        self.skip_to(revision);
        if cursor < self.floor || cursor.revision > revision {
            return Err(Code::HistoryChanged.because(format!(
                "the events after {cursor} are not all kept; list the sandboxes, and watch from now"
            )));
        }
        let next = self.events.partition_point(|event| event.cursor <= cursor);
        let examined = self.events.range(next..).take(MAX_SCANNED);
        let own = examined.clone().filter(|event| event.transition.tenant == tenant);
        Ok((own.cloned().collect(), examined.last().map(|event| event.cursor)))
    }

    /// Empties the buffer if the ledger has skipped revisions, as it does when it loads a dump.
    fn skip_to(&mut self, revision: u64) {
        if self.revision != revision {
            *self = Self { floor: Position::after(revision), revision, ..Self::default() };
        }
    }
}

impl Event {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.transition.view.len()
    }
}
