//! Rows by key, with the indexes that keep lists, names and timers from scanning.

use std::{collections::BTreeSet, marker::PhantomData};

use bytes::Bytes;
use coppice_proto::cluster::State;
use prost::{DecodeError, Message};

use super::{cow_map::CowMap, key::Key};

/// A set of rows that can be walked in order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Index<'a> {
    Tenant(&'a str),
    State {
        tenant: &'a str,
        state: State,
    },
    Label {
        tenant: &'a str,
        key: &'a str,
        value: &'a str,
    },
    Name {
        tenant: &'a str,
        name: &'a str,
    },
    /// The sandboxes placed on a worker.
    Worker(&'a str),
    /// A worker's sandboxes that have an operation under way.
    Busy(&'a str),
    /// A worker's sandboxes that it kills when its lease expires.
    Leased(&'a str),
    /// The suspended sandboxes of which a worker keeps a standby VM.
    Standby(&'a str),
    /// The sandboxes that are waiting to be rescheduled, by the time of the next attempt.
    PendingReschedule,
    /// The sandboxes whose checkpoints keep failing.
    CheckpointsFailing,
    /// The builds under way.
    Building,
    /// What descends directly from a snapshot, or the machines of a template.
    Children(&'a str),
    /// The snapshots taken of a sandbox.
    TakenOf {
        tenant: &'a str,
        sandbox: &'a str,
    },
    /// The placed sandboxes whose policies use a secret.
    Secret {
        tenant: &'a str,
        name: &'a str,
    },
    /// The rows that a timer will act on, by time.
    Due,
}

/// Identifies an index in each of its entries. Tenants choose the text that is hashed, so the
/// digest is long enough that none can find a collision with another's.
type Digest = [u8; 16];

impl Index<'_> {
    fn digest(self) -> Digest {
        let name = match self {
            Self::Tenant(tenant) => format!("t{tenant}"),
            Self::State { tenant, state } => format!("s{tenant}\0{}", state.name()),
            Self::Label { tenant, key, value } => format!("l{tenant}\0{key}\0{value}"),
            Self::Name { tenant, name } => format!("n{tenant}\0{name}"),
            Self::Worker(worker) => format!("w{worker}"),
            Self::Busy(worker) => format!("b{worker}"),
            Self::Leased(worker) => format!("f{worker}"),
            Self::Standby(worker) => format!("y{worker}"),
            Self::PendingReschedule => "r".into(),
            Self::CheckpointsFailing => "k".into(),
            Self::Building => "u".into(),
            Self::Children(snapshot) => format!("c{snapshot}"),
            Self::TakenOf { tenant, sandbox } => format!("o{tenant}\0{sandbox}"),
            Self::Secret { tenant, name } => format!("x{tenant}\0{name}"),
            Self::Due => String::new(),
        };
        let hash = blake3::hash(name.as_bytes());
        std::array::from_fn(|at| hash.as_bytes()[at])
    }
}

pub trait Row: Message + Default {
    fn key(&self) -> String;

    /// The indexes that hold this row, and its rank in each.
    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        Vec::new()
    }
}

/// Rows are kept encoded. That takes a fraction of the memory of their structs, and lets a dump
/// share them instead of copying them.
#[derive(Debug, Default, PartialEq)]
pub struct Table<R> {
    rows: CowMap,
    index: BTreeSet<(Digest, u64, Key)>,
    row: PhantomData<R>,
}

impl<R: Row> Table<R> {
    pub fn get(&self, key: &str) -> Option<R> {
        self.rows.get(key.as_bytes()).map(decode)
    }

    pub fn first_with_prefix(&self, prefix: &str) -> Option<R> {
        let (key, row) = self.rows.first_from(&Key::from(prefix))?;
        key.as_str().starts_with(prefix).then(|| decode(row))
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn contains(&self, key: &str) -> bool {
        self.rows.get(key.as_bytes()).is_some()
    }

    pub fn all(&self) -> impl Iterator<Item = R> {
        self.rows.values().map(decode)
    }

    /// Iterates over a frozen copy of the rows, so that they can be decoded after the ledger's lock
    /// is released.
    pub fn iter_frozen(&self) -> impl Iterator<Item = R> + use<R> {
        self.freeze().into_values().map(|row| decode(&row))
    }

    /// The ranks and keys in an index, from a rank on.
    pub fn keys_from(
        &self,
        index: Index,
        rank: u64,
    ) -> impl Iterator<Item = (u64, &str)> + use<'_, R> {
        let index = index.digest();
        self.index
            .range((index, rank, Key::from(""))..)
            .take_while(move |(found, ..)| *found == index)
            .map(|(_, rank, key)| (*rank, key.as_str()))
    }

    pub fn find_from(&self, index: Index, rank: u64) -> impl Iterator<Item = R> {
        self.keys_from(index, rank).filter_map(|(_, key)| self.get(key))
    }

    /// Iterates over an index in descending order, starting at `rank`.
    pub fn find_down_from(&self, index: Index, rank: u64) -> impl Iterator<Item = R> {
        let bound = |rank| (index.digest(), rank, Key::from(""));
        let entries = self.index.range(bound(0)..bound(rank.saturating_add(1)));
        entries.rev().filter_map(|(.., key)| self.get(key.as_str()))
    }

    pub fn find(&self, index: Index) -> impl Iterator<Item = R> {
        self.find_from(index, 0)
    }

    pub fn any(&self, index: Index) -> bool {
        self.keys_from(index, 0).next().is_some()
    }

    pub fn ids(&self, index: Index) -> Vec<String> {
        self.keys_from(index, 0).map(|(_, key)| key.to_owned()).collect()
    }

    pub fn next_due(&self) -> Option<u64> {
        self.keys_from(Index::Due, 0).next().map(|(due_ms, _)| due_ms)
    }

    pub fn due(&self, now_ms: u64, limit: usize) -> Vec<String> {
        let due = self.keys_from(Index::Due, 0).take_while(|(due_ms, _)| *due_ms <= now_ms);
        due.take(limit).map(|(_, key)| key.to_owned()).collect()
    }

    /// Returns the row that was replaced.
    pub(super) fn put(&mut self, row: &R) -> Option<R> {
        let key = Key::from(&*row.key());
        let old =
            self.rows.insert(key.clone(), row.encode_to_vec().into()).as_ref().map(decode::<R>);
        let (before, after) = (old.as_ref().map(R::indexes).unwrap_or_default(), row.indexes());
        for (index, rank) in before.iter().filter(|entry| !after.contains(entry)) {
            self.index.remove(&(index.digest(), *rank, key.clone()));
        }
        for (index, rank) in after.iter().filter(|entry| !before.contains(entry)) {
            self.index.insert((index.digest(), *rank, key.clone()));
        }
        old
    }

    pub(super) fn remove(&mut self, key: &str) -> Option<R> {
        let (key, row) = self.rows.remove_entry(key.as_bytes())?;
        let row: R = decode(&row);
        for (index, rank) in row.indexes() {
            self.index.remove(&(index.digest(), rank, key.clone()));
        }
        Some(row)
    }

    /// Returns the encoded row, without copying it.
    pub(super) fn encoded(&self, key: &str) -> Option<Bytes> {
        self.rows.get(key.as_bytes()).cloned()
    }

    pub(super) fn freeze(&self) -> CowMap {
        self.rows.clone()
    }

    pub(super) fn load(rows: Vec<Bytes>) -> Result<Self, DecodeError> {
        let mut table = Self::default();
        for row in rows {
            table.put(&R::decode(row)?);
        }
        Ok(table)
    }
}

fn decode<R: Row>(row: &Bytes) -> R {
    R::decode(row.clone()).expect("a table holds only rows that it encoded")
}
