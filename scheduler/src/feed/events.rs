//! The latest lifecycle events. They come from applying the log, so every member has the same.

use std::{collections::VecDeque, fmt, str::FromStr};

use coppice_proto::{Code, Error, Result};

use crate::ledger::Transition;

/// Some 25,000 events, of sandboxes with little in their `env`.
const KEPT_BYTES: usize = 32 << 20;
/// In one look, which holds up the ledger.
const EXAMINED: usize = 256;

/// A place among the events: after the `nth` of the entry that made `revision`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    revision: u64,
    nth: u32,
}

#[derive(Clone)]
pub struct Event {
    pub mark: Mark,
    pub at_ms: u64,
    pub transition: Transition,
}

#[derive(Default)]
pub struct Ring {
    events: VecDeque<Event>,
    bytes: usize,
    /// All that came after this is kept.
    floor: Mark,
    /// The last that was recorded.
    revision: u64,
}

impl Ring {
    pub fn record(&mut self, revision: u64, at_ms: u64, transitions: Vec<Transition>) {
        self.skip_to(revision - 1);
        self.revision = revision;
        for (nth, transition) in (1..).zip(transitions) {
            let event = Event { mark: Mark { revision, nth }, at_ms, transition };
            self.bytes += event.bytes();
            self.events.push_back(event);
        }
        while self.bytes > KEPT_BYTES
            && let Some(oldest) = self.events.pop_front()
        {
            (self.bytes, self.floor) = (self.bytes - oldest.bytes(), oldest.mark);
        }
    }

    /// Some of a tenant's events after `mark`, and how far it looked, if there were any to look at.
    pub fn after(
        &mut self,
        mark: Mark,
        revision: u64,
        tenant: &str,
    ) -> Result<(Vec<Event>, Option<Mark>)> {
        self.skip_to(revision);
        if mark < self.floor || mark.revision > revision {
            return Err(Code::HistoryChanged.because(format!(
                "the events after {mark} are not all kept; list the sandboxes, and watch from now"
            )));
        }
        let next = self.events.partition_point(|event| event.mark <= mark);
        let examined = self.events.range(next..).take(EXAMINED);
        let own = examined.clone().filter(|event| event.transition.tenant == tenant);
        Ok((own.cloned().collect(), examined.last().map(|event| event.mark)))
    }

    /// A ledger that was loaded from a dump has passed entries that left no events here.
    fn skip_to(&mut self, revision: u64) {
        if self.revision != revision {
            *self = Self { floor: Mark::after(revision), revision, ..Self::default() };
        }
    }
}

impl Event {
    fn bytes(&self) -> usize {
        size_of::<Self>() + self.transition.row.len()
    }
}

impl Mark {
    /// After all the events of an entry.
    pub fn after(revision: u64) -> Self {
        Self { revision, nth: u32::MAX }
    }
}

impl fmt::Display for Mark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.nth {
            u32::MAX => write!(f, "{}", self.revision),
            nth => write!(f, "{}-{nth}", self.revision),
        }
    }
}

impl FromStr for Mark {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parsed = match text.split_once('-') {
            Some((revision, nth)) => {
                revision.parse().and_then(|revision| Ok(Self { revision, nth: nth.parse()? }))
            }
            None => text.parse().map(Self::after),
        };
        parsed.map_err(|_| Code::InvalidRequest.because(format!("{text:.80?} is no event's id")))
    }
}
