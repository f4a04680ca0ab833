//! Rows by key, with the indexes that keep lists, names and timers from scanning.

use std::marker::PhantomData;

use coppice_proto::cluster::State;
use prost::{DecodeError, Message};

use super::{EncodedRow, cow_map::CowMap, key::Key};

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
    /// A tenant's sandboxes that reserve their size, by when their open span of usage began.
    Reserving(&'a str),
    /// The builds under way.
    Building,
    /// A tenant's deleted sandboxes whose history is kept.
    HistoryKept(&'a str),
    /// A sandbox's steps, by number.
    Timeline(&'a str),
    /// Those of them that have not ended and are not undone.
    RunningSteps(&'a str),
    /// A tenant's snapshots of steps, which are not in [`Self::Tenant`].
    StepSnapshots(&'a str),
    /// What descends directly from a snapshot or names it, the machines of a template, or the
    /// versions of a volume.
    Children(&'a str),
    /// The snapshots taken of a sandbox.
    TakenOf {
        tenant: &'a str,
        sandbox: &'a str,
    },
    /// The placed sandboxes whose policies or buckets use a secret.
    Secret {
        tenant: &'a str,
        name: &'a str,
    },
    /// All of a tenant's API keys. [`Self::Tenant`] lacks the short-lived ones.
    AllKeys(&'a str),
    /// The API keys that descend from a key, and that key too if it is itself a child.
    KeyFamily(&'a str),
    /// The API keys of a sandbox's share links.
    Shares(&'a str),
    /// The sandboxes that mount a volume, in any state but deleted.
    Mounts(&'a str),
    /// Those of them that pin this version.
    Pins {
        volume: &'a str,
        version: &'a str,
    },
    /// A worker's sandboxes that mount any volume.
    MountsOn(&'a str),
    /// The rows that a timer will act on, by time.
    Due,
}

/// Identifies an index in each of its entries. Tenants choose the text that is hashed, so the
/// digest is long enough that none can find a collision with another's.
type Digest = u128;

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
            Self::Reserving(tenant) => format!("v{tenant}"),
            Self::Building => "u".into(),
            Self::HistoryKept(tenant) => format!("h{tenant}"),
            Self::Timeline(sandbox) => format!("i{sandbox}"),
            Self::RunningSteps(sandbox) => format!("g{sandbox}"),
            Self::StepSnapshots(tenant) => format!("p{tenant}"),
            Self::Children(snapshot) => format!("c{snapshot}"),
            Self::TakenOf { tenant, sandbox } => format!("o{tenant}\0{sandbox}"),
            Self::Secret { tenant, name } => format!("x{tenant}\0{name}"),
            Self::AllKeys(tenant) => format!("K{tenant}"),
            Self::KeyFamily(key) => format!("F{key}"),
            Self::Shares(sandbox) => format!("S{sandbox}"),
            Self::Mounts(volume) => format!("M{volume}"),
            Self::Pins { volume, version } => format!("P{volume}\0{version}"),
            Self::MountsOn(worker) => format!("O{worker}"),
            Self::Due => String::new(),
        };
        let hash = blake3::hash(name.as_bytes());
        Digest::from_le_bytes(std::array::from_fn(|at| hash.as_bytes()[at]))
    }
}

pub trait Row: Message + Default {
    /// The number of the field that holds its images, if another row may have the same.
    const IMAGES_FIELD: Option<u32> = None;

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
    rows: CowMap<Key, EncodedRow>,
    index: CowMap<(Digest, u64, Key), ()>,
    row: PhantomData<R>,
}

impl<R: Row> Table<R> {
    pub fn get(&self, key: &str) -> Option<R> {
        self.encoded(key).map(decode)
    }

    pub fn first_with_prefix(&self, prefix: &str) -> Option<R> {
        let (key, row) = self.rows.iter_from(Key::from(prefix)).next()?;
        key.as_str().starts_with(prefix).then(|| decode(row))
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn contains(&self, key: &str) -> bool {
        self.encoded(key).is_some()
    }

    pub fn all(&self) -> impl Iterator<Item = R> {
        self.rows.iter().map(|(_, row)| decode(row))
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
            .iter_from((index, rank, Key::default()))
            .take_while(move |((found, ..), ())| *found == index)
            .map(|((_, rank, key), ())| (*rank, key.as_str()))
    }

    pub fn find_from(&self, index: Index, rank: u64) -> impl Iterator<Item = R> {
        self.keys_from(index, rank).filter_map(|(_, key)| self.get(key))
    }

    /// Iterates over an index in descending order, starting at `rank`.
    pub fn find_down_from(&self, index: Index, rank: u64) -> impl Iterator<Item = R> {
        let index = index.digest();
        self.index
            .iter_before((index, rank.saturating_add(1), Key::default()))
            .take_while(move |((found, ..), ())| *found == index)
            .filter_map(|((.., key), ())| self.get(key.as_str()))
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
        self.put_sharing(row, None)
    }

    /// Like [`Self::put`], and shares the row's images with `other` if they are the same.
    pub(super) fn put_sharing(&mut self, row: &R, other: Option<&EncodedRow>) -> Option<R> {
        let key = Key::from(&*row.key());
        let replaced = R::IMAGES_FIELD.and_then(|_| self.rows.get(&key));
        let encoded = EncodedRow::new(row, R::IMAGES_FIELD, [other, replaced]);
        let old = self.rows.insert(key.clone(), encoded).as_ref().map(decode::<R>);
        let (before, after) = (old.as_ref().map(R::indexes).unwrap_or_default(), row.indexes());
        for (index, rank) in before.iter().filter(|entry| !after.contains(entry)) {
            self.index.remove(&(index.digest(), *rank, key.clone()));
        }
        for (index, rank) in after.iter().filter(|entry| !before.contains(entry)) {
            self.index.insert((index.digest(), *rank, key.clone()), ());
        }
        old
    }

    pub(super) fn remove(&mut self, key: &str) -> Option<R> {
        let (key, row) = self.rows.remove(&key.into())?;
        let row: R = decode(&row);
        for (index, rank) in row.indexes() {
            self.index.remove(&(index.digest(), rank, key.clone()));
        }
        Some(row)
    }

    pub(super) fn encoded(&self, key: &str) -> Option<&EncodedRow> {
        self.rows.get(&key.into())
    }

    pub(super) fn freeze(&self) -> CowMap<Key, EncodedRow> {
        self.rows.clone()
    }

    pub(super) fn load(rows: Vec<EncodedRow>) -> Result<Self, DecodeError> {
        let mut table = Self::default();
        for row in rows {
            table.put(&row.decode()?);
        }
        Ok(table)
    }
}

fn decode<R: Row>(row: &EncodedRow) -> R {
    row.decode().expect("a table holds only rows that it encoded")
}
