//! The records of a journal that are not yet in the bucket.
//!
//! An entry appends to an outbox as it is applied, so a record exists if and only if its change was
//! committed, and every member has it at the same position. The leader copies records to the bucket
//! and only then commits the entry that trims them. See `leader/journal.rs`.

use std::{collections::BTreeMap, fmt, ops::RangeInclusive, str::FromStr};

use bytes::Bytes;
use coppice_proto::{Code, Error, Result};
use prost::{DecodeError, Message};

use super::{EncodedRow, Ledger, Transaction, cow_map::CowMap, restored::INCARNATION_SHIFT};
use crate::stored::{JournalKind, JournalRecord, Position, TrimOutbox};

/// Clones are cheap, and share their records.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outbox {
    records: CowMap<Position, JournalRecord>,
    floor: Position,
    bytes: usize,
}

/// A journal as of one revision. Reading it gives exactly the records that had been appended by
/// then, wherever they are by the time that they are read.
#[derive(Clone)]
pub struct JournalSnapshot {
    pub outbox: Outbox,
    pub end: Position,
}

impl Outbox {
    pub fn len(&self) -> usize {
        self.records.len()
    }

    /// About how much memory its records take.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn range(
        &self,
        positions: RangeInclusive<Position>,
    ) -> impl Iterator<Item = &JournalRecord> {
        let (first, last) = positions.into_inner();
        let records = self.records.iter_from(first).map(|(_, record)| record);
        records.take_while(move |record| record.position <= last)
    }

    pub fn iter(&self) -> impl Iterator<Item = &JournalRecord> {
        self.records.iter().map(|(_, record)| record)
    }

    /// Every record of the journal after this position is here, unless it was shed.
    pub fn floor(&self) -> Position {
        self.floor
    }

    /// Whether it holds all of the journal's records after `position`.
    pub fn has_all_after(&self, position: Position) -> bool {
        position >= self.floor
    }

    /// Returns the record's position.
    pub(super) fn append(
        &mut self,
        revision: u64,
        at_ms: u64,
        tenant: &str,
        body: Bytes,
    ) -> Position {
        let last = self.records.iter_before(Position::after(revision)).next();
        let nth = last.filter(|(it, _)| it.revision == revision).map_or(0, |(it, _)| it.nth) + 1;
        let (position, tenant) = (Position { revision, nth }, tenant.to_owned().into());
        self.insert(JournalRecord { position, at_ms, tenant, body });
        position
    }

    pub(super) fn trim(&mut self, through: Position) {
        while self.iter().next().is_some_and(|oldest| oldest.position <= through) {
            self.pop_oldest();
        }
    }

    pub(super) fn pop_oldest(&mut self) -> Option<JournalRecord> {
        let position = self.iter().next()?.position;
        let (_, record) = self.records.remove(&position)?;
        self.floor = self.floor.max(position);
        self.bytes -= record.bytes();
        Some(record)
    }

    /// Shrinks to `limit` bytes by removing the oldest records of the tenants that have the most, and
    /// returns those records. A tenant with no more than an equal share loses none.
    pub(super) fn shed(&mut self, limit: usize) -> Vec<JournalRecord> {
        let mut held = BTreeMap::<Bytes, usize>::new();
        for record in self.iter() {
            *held.entry(record.tenant.clone()).or_default() += record.bytes();
        }
        let share = fair_share(held.values().copied().collect(), limit);
        let mut shed = Vec::new();
        for record in self.iter() {
            if let Some(bytes) = held.get_mut(&record.tenant).filter(|bytes| **bytes > share) {
                *bytes -= record.bytes();
                shed.push(record.clone());
            }
        }
        for record in &shed {
            self.records.remove(&record.position);
            self.bytes -= record.bytes();
        }
        shed
    }

    /// Notes a restore. The bucket may hold records that were appended after the backup.
    pub(super) fn start_incarnation(&mut self, revision: u64) {
        self.floor = Position { revision, nth: 0 };
    }

    /// Its section of a dump: the floor, and then the records.
    pub(super) fn into_rows(self) -> Vec<EncodedRow> {
        let records = self.iter().map(Message::encode_to_vec);
        [self.floor.encode_to_vec()].into_iter().chain(records).map(Into::into).collect()
    }

    pub(super) fn load(rows: Vec<EncodedRow>) -> Result<Self, DecodeError> {
        let mut rows = rows.into_iter();
        let floor = rows.next().map(|row| row.decode()).transpose()?.unwrap_or_default();
        let mut outbox = Self { floor, ..Self::default() };
        for row in rows {
            outbox.insert(row.decode()?);
        }
        Ok(outbox)
    }

    pub(super) fn insert(&mut self, record: JournalRecord) {
        self.bytes += record.bytes();
        self.records.insert(record.position, record);
    }
}

/// The highest cap on each of `sizes` under which their sum is at most `limit`.
fn fair_share(mut sizes: Vec<usize>, mut limit: usize) -> usize {
    sizes.sort_unstable();
    for (index, &size) in sizes.iter().enumerate() {
        let share = limit / (sizes.len() - index);
        if size > share {
            return share;
        }
        limit -= size;
    }
    usize::MAX
}

impl JournalRecord {
    /// Does not depend on the build, since the outboxes' limits are part of the state machine.
    pub fn bytes(&self) -> usize {
        const OVERHEAD: usize = 128;
        OVERHEAD + self.tenant.len() + self.body.len()
    }
}

impl Ledger {
    pub fn outbox(&self, journal: JournalKind) -> &Outbox {
        match journal {
            JournalKind::Events => &self.event_outbox,
            JournalKind::Usage => &self.usage_outbox,
        }
    }

    pub fn journal_snapshot(&self, journal: JournalKind) -> JournalSnapshot {
        JournalSnapshot { outbox: self.outbox(journal).clone(), end: self.journal_end() }
    }

    /// The position after every record so far, in any journal.
    pub fn journal_end(&self) -> Position {
        Position::after(self.header.revision)
    }
}

impl Transaction<'_> {
    /// Appends a record to the usage journal, whose outbox never drops one. Queries select the
    /// record by `at_ms`.
    pub(super) fn append_usage(&mut self, at_ms: u64, tenant: &str, record: &impl Message) {
        let (revision, body) = (self.ledger.header.revision, record.encode_to_vec().into());
        self.ledger.usage_outbox.append(revision, at_ms, tenant, body);
    }

    pub(super) fn trim_outbox(&mut self, trim: TrimOutbox) {
        match trim.journal() {
            JournalKind::Events => self.trim_events(trim.through),
            JournalKind::Usage => self.ledger.usage_outbox.trim(trim.through),
        }
    }
}

impl Position {
    pub const MAX: Self = Self::after(u64::MAX);

    /// The position after all the records of an entry.
    pub const fn after(revision: u64) -> Self {
        Self { revision, nth: u32::MAX }
    }

    /// The position just before this one.
    pub fn previous(self) -> Self {
        match (self.nth.checked_sub(1), self.revision.checked_sub(1)) {
            (Some(nth), _) => Self { nth, ..self },
            (None, revision) => revision.map_or(self, Self::after),
        }
    }

    /// The position just after this one.
    pub fn next(self) -> Self {
        match (self.nth.checked_add(1), self.revision.checked_add(1)) {
            (Some(nth), _) => Self { nth, ..self },
            (None, revision) => revision.map_or(self, |revision| Self { revision, nth: 0 }),
        }
    }

    pub fn incarnation(self) -> u64 {
        self.revision >> INCARNATION_SHIFT
    }
}

/// As text, a position is the id of the event that is there.
impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.nth {
            u32::MAX => write!(f, "{}", self.revision),
            nth => write!(f, "{}-{nth}", self.revision),
        }
    }
}

impl FromStr for Position {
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
