//! A volume as one mount sees it: a commit, under the rows that the mount has changed since.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use coppice_proto::volumes::ROOT_INODE;
use coppice_storage::{Link, Tables};

use super::error::Result;
use super::inode::{Entry, Inode, decode};
use crate::{Errno, Root};

#[derive(Clone)]
pub(super) struct View {
    tables: Tables,
    /// The commit's table.
    pub table: Option<Link>,
    pub rows: ChangedRows,
    pub aliases: Arc<Aliases>,
}

/// Rows that replace those of a table, where `None` removes one, and the volume's totals with them.
#[derive(Clone, Default)]
pub(super) struct ChangedRows {
    pub inodes: BTreeMap<u64, Option<Inode>>,
    /// By [`Entry::key`].
    pub entries: BTreeMap<Bytes, Option<Entry>>,
    pub total_bytes: u64,
    pub total_entries: u64,
}

impl ChangedRows {
    /// No rows, and these totals.
    pub fn none(total_bytes: u64, total_entries: u64) -> Self {
        Self { total_bytes, total_entries, ..Self::default() }
    }

    /// The root of `table`, once that has these rows.
    pub fn root(&self, table: Option<&Link>) -> Root {
        Root { tree: Link::to_image(table), bytes: self.total_bytes, entries: self.total_entries }
    }
}

impl View {
    pub fn new(
        tables: Tables,
        root: &Root,
        aliases: Arc<Aliases>,
    ) -> coppice_storage::Result<Self> {
        let (table, rows) =
            (Link::from_image(&root.tree)?, ChangedRows::none(root.bytes, root.entries));
        Ok(Self { tables, table, rows, aliases })
    }

    pub fn charged_bytes(&self) -> u64 {
        self.rows.root(None).charged_bytes()
    }

    pub async fn find(&self, number: u64) -> Result<Option<Inode>> {
        if let Some(changed) = self.rows.inodes.get(&number) {
            return Ok(changed.clone());
        }
        let value = self.tables.get(self.table.as_ref(), &Inode::key(number)).await?;
        let inode = value.map(Inode::decode).transpose()?;
        Ok(inode.or_else(|| (number == ROOT_INODE).then(Inode::empty_root)))
    }

    /// The inode that the guest knows by `number`.
    pub async fn inode(&self, number: u64) -> Result<Inode> {
        Ok(self.find(self.aliases.resolve(number)).await?.ok_or(Errno::ESTALE)?)
    }

    /// Like [`Self::inode`], for one that the last change has written. It does not wait.
    pub fn changed_inode(&self, number: u64) -> &Inode {
        self.rows.inodes[&self.aliases.resolve(number)].as_ref().expect("the change kept it")
    }

    /// The directory that the guest knows by `number`, and its number in the volume.
    pub async fn directory(&self, number: u64) -> Result<(u64, Inode)> {
        let inode = Some(self.inode(number).await?).filter(Inode::is_directory);
        Ok((self.aliases.resolve(number), inode.ok_or(Errno::ENOTDIR)?))
    }

    pub async fn entry(&self, directory: u64, name: &[u8]) -> Result<Option<Entry>> {
        let key = Entry::key(directory, name);
        if let Some(changed) = self.rows.entries.get(&key) {
            return Ok(*changed);
        }
        let value = self.tables.get(self.table.as_ref(), &key).await?;
        value.map(|value| decode(value.bytes)).transpose()
    }

    /// The first `limit` names in a directory that sort after `after`.
    pub async fn list(
        &self,
        directory: u64,
        after: &[u8],
        limit: usize,
    ) -> Result<Vec<(Bytes, Entry)>> {
        let next_key = |key: &[u8]| Bytes::from([key, &[0]].concat());
        let (mut start, end) =
            (next_key(&Entry::key(directory, after)), Entry::key(directory + 1, b""));
        let mut listed = Vec::new();
        // A page of the table can fall short, since this mount may have removed its names.
        while listed.len() < limit && start < end {
            let stored = self.tables.scan(self.table.as_ref(), &start[..]..&end[..], limit).await?;
            let page_end = stored.get(limit - 1).map_or(end.clone(), |(key, _)| next_key(key));
            let mut page = BTreeMap::new();
            for (key, value) in
                stored.into_iter().filter(|(key, _)| !self.rows.entries.contains_key(key))
            {
                page.insert(key, decode(value.bytes)?);
            }
            let changed = self.rows.entries.range(start..page_end.clone());
            page.extend(
                changed.filter_map(|(key, entry)| Some((key.clone(), (*entry)?))).take(limit),
            );
            listed.extend(
                page.into_iter().map(|(key, entry)| (key.slice(Entry::PREFIX_LEN..), entry)),
            );
            start = page_end;
        }
        listed.truncate(limit);
        Ok(listed)
    }
}

/// The directories that this mount made at the same time as another writer did. The volume keeps
/// the other's number. The guest goes on seeing its own, since a program may be working there.
#[derive(Clone, Default)]
pub(super) struct Aliases {
    by_alias: BTreeMap<u64, u64>,
    by_number: HashMap<u64, u64>,
}

impl Aliases {
    /// The volume's number for the guest's.
    pub fn resolve(&self, number: u64) -> u64 {
        self.by_alias.get(&number).copied().unwrap_or(number)
    }

    /// The guest's number for the volume's.
    pub fn shown(&self, number: u64) -> u64 {
        self.by_number.get(&number).copied().unwrap_or(number)
    }

    /// Makes `alias` stand for `number`, or for itself again if the two are equal.
    pub fn set(&mut self, alias: u64, number: u64) {
        if let Some(earlier) = self.by_alias.remove(&alias) {
            self.by_number.remove(&earlier);
        }
        if alias != number {
            self.by_alias.insert(alias, number);
            self.by_number.insert(number, alias);
        }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (u64, u64)> {
        self.by_alias.iter().map(|(&alias, &number)| (alias, number))
    }
}
