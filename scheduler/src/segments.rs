//! The layout of a journal in the bucket.
//!
//! ```text
//! events/FIRST-LAST-EARLIEST-LATEST-TENANTS
//! usage/…
//! ```
//!
//! A segment holds every record from position `FIRST` to `LAST`, compressed and sealed. Records are
//! committed before they are written, so a name only ever has one content, and a repeated or late
//! write does no harm. Two leaders may cut the same records differently, so segments can overlap,
//! and readers skip the positions that they have seen. The rest of the name lets a reader skip a
//! segment without fetching it.

use std::{fmt, ops::Range};

use bytes::Bytes;
use coppice_proto::{Code, Result};
use coppice_storage::{ClusterKey, SealedDir, Store};
use prost::Message;

use crate::{
    storage::store_error,
    stored::{JournalKind, JournalRecord, Position},
};

/// The size at which a segment is cut, by [`JournalRecord::bytes`].
pub const SEGMENT_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Segment {
    pub first: Position,
    pub last: Position,
    pub earliest_ms: u64,
    pub latest_ms: u64,
    /// Has the [`tenant_bit`] of each of its records.
    tenants: u64,
}

impl Segment {
    /// Describes the records at the front of `records` that fit in one segment.
    ///
    /// A segment stays within one incarnation. Otherwise it would seem to cover the records that the
    /// earlier incarnation wrote after the backup that was restored.
    pub fn cut<'a>(mut records: impl Iterator<Item = &'a JournalRecord>) -> Option<Self> {
        let first = records.next()?;
        let (mut segment, mut bytes) = (Self::of(first), first.bytes());
        for record in records {
            bytes += record.bytes();
            if bytes > SEGMENT_BYTES || record.position.incarnation() != segment.first.incarnation()
            {
                break;
            }
            segment.add(record);
        }
        Some(segment)
    }

    pub fn may_hold(&self, tenant: Option<&str>, time_ms: &Range<u64>) -> bool {
        tenant.is_none_or(|tenant| self.tenants & tenant_bit(tenant.as_bytes()) != 0)
            && self.earliest_ms < time_ms.end
            && self.latest_ms >= time_ms.start
    }

    fn of(record: &JournalRecord) -> Self {
        let &JournalRecord { position, at_ms, .. } = record;
        let tenants = tenant_bit(&record.tenant);
        Self { first: position, last: position, earliest_ms: at_ms, latest_ms: at_ms, tenants }
    }

    fn add(&mut self, record: &JournalRecord) {
        self.last = record.position;
        self.earliest_ms = self.earliest_ms.min(record.at_ms);
        self.latest_ms = self.latest_ms.max(record.at_ms);
        self.tenants |= tenant_bit(&record.tenant);
    }

    /// Returns `None` for a name that is not a segment's.
    fn parse(name: &str) -> Option<Self> {
        let position = |text: &str| {
            let (revision, nth) = text.split_once('.')?;
            Some(Position { revision: revision.parse().ok()?, nth: nth.parse().ok()? })
        };
        let [first, last, earliest, latest, tenants] = Vec::from_iter(name.split('-'))[..] else {
            return None;
        };
        let segment = Self {
            first: position(first)?,
            last: position(last)?,
            earliest_ms: earliest.parse().ok()?,
            latest_ms: latest.parse().ok()?,
            tenants: u64::from_str_radix(tenants, 16).ok()?,
        };
        (segment.to_string() == name).then_some(segment)
    }
}

/// The segment's name in the bucket.
impl fmt::Display for Segment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, last, earliest_ms, latest_ms, tenants } = self;
        for Position { revision, nth } in [first, last] {
            write!(f, "{revision:020}.{nth}-")?;
        }
        write!(f, "{earliest_ms}-{latest_ms}-{tenants:016x}")
    }
}

/// One of 64 bits, chosen by a hash that is part of the stored format. It is cheap, since it runs
/// for each record.
fn tenant_bit(tenant: &[u8]) -> u64 {
    1 << tenant.iter().fold(0, |hash, byte| (hash * 31 + u32::from(*byte)) % 64)
}

impl JournalKind {
    /// Its directory in the bucket, and its label in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Events => "events",
            Self::Usage => "usage",
        }
    }
}

/// One journal's segments. It needs no leader.
#[derive(Clone)]
pub struct SegmentStore(SealedDir);

impl SegmentStore {
    /// `key` is the [`bucket_key`](crate::keys::Keys::bucket_key).
    pub fn new(store: &Store, key: &ClusterKey, journal: JournalKind) -> Self {
        Self(store.sealed_dir(journal.name(), key.clone()))
    }

    /// In the order of their first positions.
    pub async fn list(&self) -> Result<Vec<Segment>> {
        let names = self.0.names().await.map_err(store_error)?;
        let mut segments = Vec::from_iter(names.iter().filter_map(|name| Segment::parse(name)));
        segments.sort();
        Ok(segments)
    }

    /// Writes consecutive records of one incarnation as a segment.
    pub async fn write(&self, records: Vec<JournalRecord>) -> Result<Segment> {
        let empty = || Code::Internal.because("a segment needs a record");
        let mut segment = records.first().map(Segment::of).ok_or_else(empty)?;
        let mut content = Vec::with_capacity(records.iter().map(JournalRecord::bytes).sum());
        for record in records {
            segment.add(&record);
            record.encode_length_delimited(&mut content).expect("a vector grows as needed");
        }
        self.0.put(&segment.to_string(), content).await.map_err(store_error)?;
        Ok(segment)
    }

    /// Returns a segment's content for [`decode`], or `None` if the segment is gone.
    pub async fn fetch(&self, segment: &Segment) -> Result<Option<Bytes>> {
        self.0.get(&segment.to_string()).await.map_err(store_error)
    }

    pub async fn delete(&self, segment: &Segment) -> Result<()> {
        self.0.delete(&segment.to_string()).await.map_err(store_error)
    }
}

/// The records in a segment's content. They share its memory.
pub fn decode(mut content: Bytes) -> impl Iterator<Item = Result<JournalRecord>> {
    std::iter::from_fn(move || {
        (!content.is_empty()).then(|| {
            JournalRecord::decode_length_delimited(&mut content).map_err(|error| {
                content.clear();
                Code::Internal.because(format!("a journal's segment is malformed: {error}"))
            })
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(revision: u64, at_ms: u64, len: usize) -> JournalRecord {
        let (position, body) = (Position { revision, nth: 1 }, vec![0; len].into());
        JournalRecord { position, at_ms, tenant: "acme".into(), body }
    }

    #[test]
    fn a_name_never_changes_and_says_what_its_segment_may_hold() {
        let segment = Segment::cut([record(7, 50, 1), record(9, 40, 1)].iter()).unwrap();
        let name = "00000000000000000007.1-00000000000000000009.1-40-50-0400000000000000";
        assert_eq!((segment.to_string(), Segment::parse(name)), (name.into(), Some(segment)));
        assert_eq!(Segment::parse(&name[1..]), None);

        assert!(segment.may_hold(Some("acme"), &(50..51)) && segment.may_hold(None, &(0..41)));
        assert!(!segment.may_hold(None, &(51..99)) && !segment.may_hold(None, &(0..40)));
        assert!(!segment.may_hold(Some("other"), &(0..99)));
    }

    #[test]
    fn a_segment_ends_at_its_size_or_with_its_incarnation() {
        let last = |records: &[JournalRecord]| Segment::cut(records.iter()).unwrap().last.revision;
        assert_eq!(last(&[1, 2, 3].map(|revision| record(revision, 0, SEGMENT_BYTES / 3))), 2);
        assert_eq!(last(&[record(1, 0, 2 * SEGMENT_BYTES), record(2, 0, 1)]), 1);
        assert_eq!(last(&[1, 2, 1 << 48].map(|revision| record(revision, 0, 1))), 2);
    }
}
