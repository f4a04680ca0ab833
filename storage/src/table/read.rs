//! Reading tables and blobs.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;

use super::{Link, Row, TableNode, Value};
use crate::chunk::FrameRef;
use crate::fetch::Reader;
use crate::{Damage, DataKey, Keyring, Result, Store};

/// The tables and blobs of a store, under one tenant's keys. Clones are cheap, and every read is
/// safe to cancel.
#[derive(Clone)]
pub struct Tables {
    pub(super) reader: Reader,
    pub(super) key: DataKey,
}

impl Store {
    /// Tables are written under `key`. `keyring` holds any other key that earlier ones need.
    pub fn tables(&self, key: DataKey, mut keyring: Keyring) -> Tables {
        keyring.insert(key.clone());
        Tables { reader: self.reader(keyring), key }
    }
}

impl Tables {
    pub async fn get(&self, table: Option<&Link>, key: &[u8]) -> Result<Option<Value>> {
        let Some(table) = table else { return Ok(None) };
        let mut node = self.node(table).await?;
        while node.level > 0 {
            node = self.child(&node, node.child_for(key)).await?;
        }
        let found = node.rows.binary_search_by(|(other, _)| other[..].cmp(key));
        Ok(found.ok().map(|row| node.rows[row].1.clone()))
    }

    /// The first `limit` rows whose keys lie in `keys`, in order.
    pub async fn scan(
        &self,
        table: Option<&Link>,
        keys: Range<&[u8]>,
        limit: usize,
    ) -> Result<Vec<Row>> {
        let Some(table) = table else { return Ok(Vec::new()) };
        let enter = |node: Arc<TableNode>| {
            let first = match node.level {
                0 => node.rows.partition_point(|(key, _)| **key < *keys.start),
                _ => node.child_for(keys.start),
            };
            (node, first)
        };
        // The nodes from the root down, each with its next row.
        let mut path = vec![enter(self.node(table).await?)];
        let mut rows = Vec::new();
        while rows.len() < limit
            && let Some((node, next)) = path.last_mut()
        {
            let index = std::mem::replace(next, *next + 1);
            match node.rows.get(index) {
                None => drop(path.pop()),
                Some((key, _)) if **key >= *keys.end => break,
                Some(row) if node.level == 0 => rows.push(row.clone()),
                Some(_) => {
                    let child = self.child(node, index).await?;
                    path.push(enter(child));
                }
            }
        }
        Ok(rows)
    }

    /// The bytes of each blob, in the order given.
    pub async fn blobs(&self, blobs: &[Link]) -> Result<Vec<Bytes>> {
        let fetched = self.reader.pages(frames_of(blobs)).await?;
        let bytes = |link: &Link| {
            let not_a_blob = || link.0.damaged(Damage::Malformed("a table is in a blob's place"));
            fetched.get(&link.0).cloned().ok_or_else(not_a_blob)
        };
        blobs.iter().map(bytes).collect()
    }

    /// Brings blobs into the cache, the first ones first, without holding up reads.
    pub async fn prefetch(&self, blobs: &[Link]) -> Result<()> {
        self.reader.prefetch(frames_of(blobs)).await
    }

    /// How many bytes of blobs the store keeps in memory, for all its readers together.
    pub fn cache_bytes(&self) -> u64 {
        self.reader.fetcher.data_cache_bytes()
    }

    /// Whether an earlier read or prefetch has left the blob in a cache.
    pub fn is_cached(&self, blob: &Link) -> bool {
        self.reader.is_cached(&blob.0)
    }

    pub(crate) async fn node(&self, link: &Link) -> Result<Arc<TableNode>> {
        if let Some(node) = self.reader.cached_table(&link.0) {
            return Ok(node);
        }
        // The box keeps this future small for the many calls that find their node in memory.
        let node = Box::pin(self.reader.tables(vec![link.0.clone()])).await?.into_values().next();
        node.ok_or_else(|| link.0.damaged(Damage::Malformed("a blob is in a table's place")))
    }

    pub(super) async fn child(&self, parent: &TableNode, row: usize) -> Result<Arc<TableNode>> {
        let link = parent.rows[row].1.link.as_ref().expect("an inner node's rows all have links");
        let child = self.node(link).await?;
        if child.level + 1 != parent.level {
            return Err(link.0.damaged(Damage::Malformed("a node is at the wrong level")));
        }
        Ok(child)
    }
}

fn frames_of(links: &[Link]) -> Vec<FrameRef> {
    links.iter().map(|link| link.0.clone()).collect()
}
