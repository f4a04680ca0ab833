//! Writing tables and blobs.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::future::{BoxFuture, FutureExt};
use futures::{StreamExt, TryStreamExt, stream};

use super::{Link, MAX_BLOB_LEN, MAX_ROW_LEN, Row, TableNode, Tables, Value};
use crate::chunk::{Compressor, Content, check_upload_id};
use crate::packer::Packer;
use crate::{Error, Result, compute};

/// Nodes are split to hold about this much. Readers do not depend on it.
const NODE_WEIGHT: usize = 32 << 10;
/// What a row weighs beside its key and its value. That leaves a node at most 512 links, which fit
/// in a frame even if each names another upload.
const ROW_WEIGHT: usize = 64;
const CHILDREN_AT_ONCE: usize = 16;
/// Compressing this many bytes is quicker than handing them to another thread. So few are also
/// kept in memory, since a small write is often followed by another to the same blob.
const SHORT_BATCH_LEN: usize = 128 << 10;

/// A key's new value, or `None` to remove it.
type Edit = (Bytes, Option<Value>);

/// Tables and blobs being written, which share chunks. None can be read, or updated again, until
/// [`TableWriter::finish`] succeeds. Calls may run at the same time.
pub struct TableWriter {
    tables: Tables,
    packer: Packer,
}

impl Tables {
    /// `upload_id` is as for [`Store::upload`](crate::Store::upload).
    pub fn writer(&self, upload_id: &str) -> Result<TableWriter> {
        check_upload_id(upload_id)?;
        let packer = Packer::new(upload_id, &self.key, self.reader.fetcher.clone());
        Ok(TableWriter { tables: self.clone(), packer })
    }
}

impl TableWriter {
    /// Stores blobs of 1 to [`MAX_BLOB_LEN`] bytes each.
    pub async fn put_blobs(&self, blobs: Vec<Bytes>) -> Result<Vec<Link>> {
        if let Some(blob) = blobs.iter().find(|blob| !(1..=MAX_BLOB_LEN).contains(&blob.len())) {
            let reason = format!("{} bytes is not 1 to {MAX_BLOB_LEN}", blob.len());
            return Err(Error::invalid("blob", reason));
        }
        let is_short = blobs.iter().map(Bytes::len).sum::<usize>() <= SHORT_BATCH_LEN;
        let pack = move || {
            let mut compressor = Compressor::new();
            let pack = |blob: Bytes| (compressor.pack(Content::Blob, &blob), blob);
            Ok(Vec::from_iter(blobs.into_iter().map(pack)))
        };
        let mut links = Vec::new();
        for (packed, blob) in compute(is_short, pack).await? {
            let frame = self.packer.append(packed).await?;
            if is_short {
                self.tables.reader.remember(&frame, blob.to_vec());
            }
            links.push(Link(frame));
        }
        Ok(links)
    }

    /// Writes the table that is `table` without its rows from the key `cut` on, and then with
    /// `edits`, in which `None` removes a key. A key and its value may have 8 KiB together.
    ///
    /// A node is dropped once it is empty, and is merged only with neighbours that change with it.
    pub async fn update(
        &self,
        table: Option<&Link>,
        edits: BTreeMap<Bytes, Option<Value>>,
        cut: Option<&[u8]>,
    ) -> Result<Option<Link>> {
        if edits.is_empty() && cut.is_none() {
            return Ok(table.cloned());
        }
        let edits = Vec::from_iter(edits);
        let len = |(key, value): &Edit| key.len() + value.as_ref().map_or(0, |it| it.bytes.len());
        if edits.iter().any(|edit| len(edit) > MAX_ROW_LEN) {
            return Err(Error::invalid("row", format!("it has over {MAX_ROW_LEN} bytes")));
        }
        let (mut level, mut rows) = match table {
            None => (0, edited_leaf(&[], &edits)),
            Some(table) => {
                let root = self.tables.node(table).await?;
                (root.level, self.edited(&root, &edits, cut).await?)
            }
        };
        while rows.len() > usize::from(level > 0) {
            rows = self.put_nodes(level, rows).await?;
            level += 1;
        }
        Ok(rows.pop().and_then(|(_, root)| root.link))
    }

    /// Makes all that was written durable, and returns the size of its chunks.
    pub async fn finish(self) -> Result<u64> {
        self.packer.flush().await
    }

    /// The rows that replace those of `node`. It stores the nodes below them.
    fn edited<'a>(
        &'a self,
        node: &'a TableNode,
        edits: &'a [Edit],
        cut: Option<&'a [u8]>,
    ) -> BoxFuture<'a, Result<Vec<Row>>> {
        async move {
            let kept = node.rows.partition_point(|(key, _)| cut.is_none_or(|cut| **key < *cut));
            if node.level == 0 {
                return Ok(edited_leaf(&node.rows[..kept], edits));
            }
            // The last child that is kept takes the cut, and all the edits beyond it.
            let last = kept.saturating_sub(1);
            let mut children = Vec::new();
            let mut rest = edits;
            for index in 0..=last {
                let is_here = |(key, _): &Edit| index == last || *key < node.rows[index + 1].0;
                let here;
                (here, rest) = rest.split_at(rest.partition_point(is_here));
                let cut = cut.filter(|_| index == last);
                if !here.is_empty() || cut.is_some() {
                    children.push(self.edited_child(node, index, here, cut));
                }
            }
            let children = stream::iter(children).buffer_unordered(CHILDREN_AT_ONCE);
            let mut children: BTreeMap<usize, Vec<Row>> = children.try_collect().await?;

            let (mut rows, mut run) = (Vec::new(), Vec::new());
            for (index, row) in node.rows[..=last].iter().enumerate() {
                if let Some(below) = children.remove(&index) {
                    run.extend(below);
                } else {
                    rows.extend(self.put_nodes(node.level - 1, std::mem::take(&mut run)).await?);
                    rows.push(row.clone());
                }
            }
            rows.extend(self.put_nodes(node.level - 1, run).await?);
            Ok(rows)
        }
        .boxed()
    }

    async fn edited_child(
        &self,
        parent: &TableNode,
        index: usize,
        edits: &[Edit],
        cut: Option<&[u8]>,
    ) -> Result<(usize, Vec<Row>)> {
        let child = self.tables.child(parent, index).await?;
        Ok((index, self.edited(&child, edits, cut).await?))
    }

    /// Stores `rows` in the fewest nodes, evenly filled, and returns their parent's rows for them.
    async fn put_nodes(&self, level: u32, rows: Vec<Row>) -> Result<Vec<Row>> {
        let weight = |(key, value): &Row| ROW_WEIGHT + key.len() + value.bytes.len();
        let total: usize = rows.iter().map(weight).sum();
        let share = total.div_ceil(total.div_ceil(NODE_WEIGHT).max(1));
        let (mut rows, mut parent) = (rows.into_iter().peekable(), Vec::new());
        while rows.peek().is_some() {
            let (mut node, mut filled) = (TableNode { level, rows: Vec::new() }, 0);
            while let Some(row) = rows.next_if(|_| filled < share) {
                filled += weight(&row);
                node.rows.push(row);
            }
            let plain = node.encode();
            let packed = Compressor::new().pack(Content::Table, &plain);
            let frame = self.packer.append(packed).await?;
            self.tables.reader.remember(&frame, plain);
            parent.push((node.rows[0].0.clone(), Link(frame).into()));
        }
        Ok(parent)
    }
}

fn edited_leaf(rows: &[Row], edits: &[Edit]) -> Vec<Row> {
    let mut edited = Vec::with_capacity(rows.len() + edits.len());
    let mut rows = rows.iter().peekable();
    for (key, value) in edits {
        while let Some(row) = rows.next_if(|(old, _)| old <= key) {
            edited.extend((row.0 != *key).then(|| row.clone()));
        }
        edited.extend(value.clone().map(|value| (key.clone(), value)));
    }
    edited.extend(rows.cloned());
    edited
}
