//! A sandbox's network log: what it reached, and what it was refused.

use std::{sync::Arc, time::SystemTime};

use coppice_proto::network::{Host, NetworkOutcome, NetworkRecord};
use lru::LruCache;
use parking_lot::Mutex;

use crate::refusal::Refusal;

/// The limit for each section. Sections are separate, so that a flood of one kind of record cannot
/// push out another.
const MAX_RECORDS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Dns,
    Udp,
    Tcp,
    /// TLS that the gateway passed through.
    Tls,
    Http,
    Https,
}

#[derive(Default)]
pub struct Log {
    lookups: Section,
    reached: Section,
    not_reached: Section,
}

struct Section(Mutex<LruCache<Event, Counts>>);

#[derive(PartialEq, Eq, Hash)]
struct Event {
    protocol: Protocol,
    host: Host,
    port: u16,
    outcome: NetworkOutcome,
    detail: Arc<str>,
}

struct Counts {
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
        let section = match event {
            Event { protocol: Protocol::Dns, .. } => &self.lookups,
            Event { outcome: NetworkOutcome::Allowed, .. } => &self.reached,
            _ => &self.not_reached,
        };
        let now = SystemTime::now();
        let mut events = section.0.lock();
        let counts = events.get_or_insert_mut(event, || Counts { first: now, last: now, count: 0 });
        counts.last = now;
        counts.count += 1;
        if events.len() > MAX_RECORDS {
            events.pop_lru();
        }
    }

    /// Returns the records, oldest first.
    pub fn records(&self) -> Vec<NetworkRecord> {
        let mut records = Vec::new();
        for section in [&self.lookups, &self.reached, &self.not_reached] {
            records.extend(
                section.0.lock().iter().map(|(event, counts)| (counts.last, record(event, counts))),
            );
        }
        records.sort_by_key(|(last, _)| *last);
        records.into_iter().map(|(_, record)| record).collect()
    }
}

impl Default for Section {
    fn default() -> Self {
        Self(Mutex::new(LruCache::unbounded()))
    }
}

fn record(event: &Event, counts: &Counts) -> NetworkRecord {
    let milliseconds = |time: SystemTime| {
        let since = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        since.as_millis().try_into().unwrap_or(u64::MAX)
    };
    let protocol = match event.protocol {
        Protocol::Dns => "dns",
        Protocol::Udp => "udp",
        Protocol::Tcp => "tcp",
        Protocol::Tls => "tls",
        Protocol::Http => "http",
        Protocol::Https => "https",
    };
    NetworkRecord {
        first_at_ms: milliseconds(counts.first),
        last_at_ms: milliseconds(counts.last),
        count: counts.count,
        protocol: protocol.into(),
        host: event.host.to_string(),
        port: event.port.into(),
        outcome: event.outcome.into(),
        detail: event.detail.to_string(),
    }
}
