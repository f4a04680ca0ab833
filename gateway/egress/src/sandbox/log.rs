//! What a sandbox reached and was refused.

use std::{sync::Arc, time::SystemTime};

use coppice_proto::network::{Host, NetworkOutcome, NetworkRecord};
use lru::LruCache;
use parking_lot::Mutex;

use crate::refusal::Refusal;

/// Of each kind. They are kept apart so that a flood of one kind cannot push out another.
const KEPT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Dns,
    Tcp,
    /// Not terminated.
    Tls,
    Http,
    Https,
}

#[derive(Default)]
pub struct Log {
    lookups: Page,
    reached: Page,
    not_reached: Page,
}

struct Page(Mutex<LruCache<Event, Tally>>);

#[derive(PartialEq, Eq, Hash)]
struct Event {
    protocol: Protocol,
    host: Host,
    port: u16,
    outcome: NetworkOutcome,
    detail: Arc<str>,
}

struct Tally {
    first: SystemTime,
    last: SystemTime,
    count: u64,
}

impl Log {
    pub fn allowed(&self, protocol: Protocol, host: &Host, port: u16, rule: Arc<str>) {
        let outcome = NetworkOutcome::Allowed;
        self.add(Event { protocol, host: host.clone(), port, outcome, detail: rule });
    }

    pub fn refused(&self, protocol: Protocol, host: &Host, port: u16, why: &Refusal) {
        let (outcome, detail) = (why.outcome(), why.to_string().into());
        self.add(Event { protocol, host: host.clone(), port, outcome, detail });
    }

    fn add(&self, event: Event) {
        let page = match event {
            Event { protocol: Protocol::Dns, .. } => &self.lookups,
            Event { outcome: NetworkOutcome::Allowed, .. } => &self.reached,
            _ => &self.not_reached,
        };
        let now = SystemTime::now();
        let mut events = page.0.lock();
        let tally = events.get_or_insert_mut(event, || Tally { first: now, last: now, count: 0 });
        tally.last = now;
        tally.count += 1;
        if events.len() > KEPT {
            events.pop_lru();
        }
    }

    /// The latest last.
    pub fn records(&self) -> Vec<NetworkRecord> {
        let mut records = Vec::new();
        for page in [&self.lookups, &self.reached, &self.not_reached] {
            records.extend(
                page.0.lock().iter().map(|(event, tally)| (tally.last, record(event, tally))),
            );
        }
        records.sort_by_key(|(last, _)| *last);
        records.into_iter().map(|(_, record)| record).collect()
    }
}

impl Default for Page {
    fn default() -> Self {
        Self(Mutex::new(LruCache::unbounded()))
    }
}

fn record(event: &Event, tally: &Tally) -> NetworkRecord {
    let milliseconds = |time: SystemTime| {
        let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        since.as_millis().try_into().unwrap_or(u64::MAX)
    };
    let protocol = match event.protocol {
        Protocol::Dns => "dns",
        Protocol::Tcp => "tcp",
        Protocol::Tls => "tls",
        Protocol::Http => "http",
        Protocol::Https => "https",
    };
    NetworkRecord {
        first_at_ms: milliseconds(tally.first),
        last_at_ms: milliseconds(tally.last),
        count: tally.count,
        protocol: protocol.into(),
        host: event.host.to_string(),
        port: event.port.into(),
        outcome: event.outcome.into(),
        detail: event.detail.to_string(),
    }
}
