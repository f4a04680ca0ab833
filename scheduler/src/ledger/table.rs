//! Rows by key, with the indexes that keep lists, names and timers from scanning.

use std::{
    collections::{BTreeMap, BTreeSet},
    marker::PhantomData,
    sync::Arc,
};

use bytes::Bytes;
use coppice_proto::cluster::State;
use prost::{DecodeError, Message};

/// A set of rows that can be walked in order.
#[derive(Clone, Copy, Debug)]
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
    /// Those of them with an operation under way.
    Busy(&'a str),
    /// What descends directly from a snapshot.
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

impl Index<'_> {
    fn key(self) -> Box<str> {
        match self {
            Self::Tenant(tenant) => format!("t{tenant}"),
            Self::State { tenant, state } => format!("s{tenant}\0{}", state.name()),
            Self::Label { tenant, key, value } => format!("l{tenant}\0{key}\0{value}"),
            Self::Name { tenant, name } => format!("n{tenant}\0{name}"),
            Self::Worker(worker) => format!("w{worker}"),
            Self::Busy(worker) => format!("b{worker}"),
            Self::Children(snapshot) => format!("c{snapshot}"),
            Self::TakenOf { tenant, sandbox } => format!("o{tenant}\0{sandbox}"),
            Self::Secret { tenant, name } => format!("x{tenant}\0{name}"),
            Self::Due => String::new(),
        }
        .into()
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
    rows: BTreeMap<Arc<str>, Bytes>,
    index: BTreeSet<(Box<str>, u64, Arc<str>)>,
    row: PhantomData<R>,
}

impl<R: Row> Table<R> {
    pub fn get(&self, key: &str) -> Option<R> {
        self.rows.get(key).map(decode)
    }

    pub fn contains(&self, key: &str) -> bool {
        self.rows.contains_key(key)
    }

    pub fn all(&self) -> impl Iterator<Item = R> {
        self.rows.values().map(decode)
    }

    /// The rows as they are now, to be decoded once the ledger's lock is released.
    pub fn detach(&self) -> impl Iterator<Item = R> + use<R> {
        self.dump().into_iter().map(|row| decode(&row))
    }

    /// The ranks and keys in an index, from a rank on.
    pub fn keys_from(
        &self,
        index: Index,
        rank: u64,
    ) -> impl Iterator<Item = (u64, &str)> + use<'_, R> {
        let index = index.key();
        self.index
            .range((index.clone(), rank, Arc::from(""))..)
            .take_while(move |(found, ..)| *found == index)
            .map(|(_, rank, key)| (*rank, &**key))
    }

    pub fn find_from(&self, index: Index, rank: u64) -> impl Iterator<Item = R> {
        self.keys_from(index, rank).filter_map(|(_, key)| self.get(key))
    }

    pub fn find(&self, index: Index) -> impl Iterator<Item = R> {
        self.find_from(index, 0)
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
        let key: Arc<str> = row.key().into();
        let old = self.remove(&key);
        let entries = row.indexes().into_iter();
        self.index.extend(entries.map(|(index, rank)| (index.key(), rank, key.clone())));
        self.rows.insert(key, row.encode_to_vec().into());
        old
    }

    pub(super) fn remove(&mut self, key: &str) -> Option<R> {
        let (key, row) = self.rows.remove_entry(key)?;
        let row: R = decode(&row);
        for (index, rank) in row.indexes() {
            self.index.remove(&(index.key(), rank, key.clone()));
        }
        Some(row)
    }

    pub(super) fn dump(&self) -> Vec<Bytes> {
        self.rows.values().cloned().collect()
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
