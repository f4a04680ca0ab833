//! The bytes of a regular file, in memory and in the store.
//!
//! A [`Content`] never changes. A [`Draft`] is a content with writes over it, and sealing it gives
//! another content, which stays in memory until it is stored. So a write never waits for the store,
//! and what is being uploaded cannot change meanwhile.
//!
//! In the store, a file is blocks of [`BLOCK_BYTES`]. A block leaves out its final zeros, and is
//! absent if it has nothing else. A file of one block links to that blob, and a longer one to a
//! table from block numbers to blobs. No block has bytes past the file's end.

use std::collections::{BTreeMap, BTreeSet};
use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use coppice_storage::{Link, MAX_BLOB_LEN, Result, TableWriter, Tables, Value};
use futures::{StreamExt, TryStreamExt, future::try_join_all, stream};
use parking_lot::Mutex;

use super::extents::Extents;
use crate::MemoryAccount;
use crate::memory::Charge;

pub(super) const BLOCK_BYTES: u64 = MAX_BLOB_LEN as u64;
/// How many blocks one thread compresses at a time.
const BATCH_BLOCKS: usize = 16;
const BATCHES_AT_ONCE: usize = 3;
/// The charge for sealing a draft over a content that is still in memory. It bounds the length of
/// such a chain, which every read walks, at about a thousand.
const CHAIN_LINK_BYTES: u64 = 64 << 10;

/// Clones share their source, so all of them let go of the memory once one has been stored.
#[derive(Clone)]
pub(super) struct Content {
    size: u64,
    source: Arc<Mutex<Source>>,
}

#[derive(Clone)]
enum Source {
    Stored(Option<Link>),
    Sealed(Arc<SealedDraft>),
}

struct SealedDraft {
    draft: Draft,
    _charge: Option<Charge>,
}

impl Content {
    pub fn stored(size: u64, link: Option<Link>) -> Self {
        Self { size, source: Arc::new(Source::Stored(link).into()) }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn is_stored(&self) -> bool {
        matches!(self.source(), Source::Stored(_))
    }

    /// Equal for clones, and different for any other content that exists at the same time.
    pub fn id(&self) -> usize {
        Arc::as_ptr(&self.source).addr()
    }

    /// What it needs of the store. Once it is stored, that is all of it.
    pub fn link(&self) -> Option<Link> {
        Draft::over(self.clone()).flatten(0..0).base
    }

    /// Writes it, unless it is stored already. The link is good once `writer` has finished.
    pub async fn write(&self, tables: &Tables, writer: &TableWriter) -> Result<Option<Link>> {
        let patch = match self.source() {
            Source::Stored(link) => return Ok(link),
            Source::Sealed(sealed) => sealed.draft.flatten(0..self.size),
        };
        patch.write(tables, writer).await
    }

    pub fn set_stored(&self, link: Option<Link>) {
        *self.source.lock() = Source::Stored(link);
    }

    fn source(&self) -> Source {
        self.source.lock().clone()
    }
}

/// A content with writes over it.
pub(super) struct Draft {
    parent: Content,
    /// How many of the parent's bytes no truncation has cut off.
    kept: u64,
    size: u64,
    writes: Extents,
    /// Charges for the rest of each block that is only partly changed, since storing the draft
    /// rewrites that too. So a mount's bound on memory also bounds the work of a commit.
    rewrites: Vec<Charge>,
}

impl Draft {
    pub fn over(parent: Content) -> Self {
        let (size, writes, rewrites) = (parent.size, Extents::default(), Vec::new());
        Self { parent, kept: size, size, writes, rewrites }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// What it needs of the store.
    pub fn link(&self) -> Option<Link> {
        self.parent.link()
    }

    pub fn write(&mut self, offset: u64, data: Bytes, memory: &Arc<MemoryAccount>) {
        if data.is_empty() {
            return;
        }
        let end = offset + data.len() as u64;
        self.size = self.size.max(end);
        let around =
            [block_start(offset)..offset, end..end.next_multiple_of(BLOCK_BYTES).min(self.size)];
        for rest in around {
            self.charge_rewrite(rest, memory);
        }
        self.writes.insert(offset, data);
    }

    pub fn truncate(&mut self, size: u64, memory: &Arc<MemoryAccount>) {
        self.writes.truncate(size);
        if size < self.kept {
            self.charge_rewrite(block_start(size)..size, memory);
        }
        (self.size, self.kept) = (size, self.kept.min(size));
    }

    /// Charges for `rest`, which lies in one block, unless the draft has already written there.
    fn charge_rewrite(&mut self, rest: Range<u64>, memory: &Arc<MemoryAccount>) {
        let block = block_start(rest.start);
        if !rest.is_empty() && self.writes.within(block..block + BLOCK_BYTES).next().is_none() {
            self.rewrites.push(memory.charge(rest.end - rest.start));
        }
    }

    /// Returns the bytes as they are now. Later writes go over that content.
    pub fn seal(&mut self, memory: &Arc<MemoryAccount>) -> Content {
        let rewrites = std::mem::take(&mut self.rewrites);
        if !self.writes.is_empty() || self.kept != self.parent.size || self.size != self.kept {
            let _charge = (!self.parent.is_stored()).then(|| memory.charge(CHAIN_LINK_BYTES));
            let (parent, writes) = (self.parent.clone(), std::mem::take(&mut self.writes));
            let draft = Self { parent, kept: self.kept, size: self.size, writes, rewrites };
            let source = Source::Sealed(Arc::new(SealedDraft { draft, _charge }));
            *self = Self::over(Content { size: self.size, source: Arc::new(source.into()) });
        }
        self.parent.clone()
    }

    /// The draft as a difference from the nearest stored content, with only the writes in `range`.
    pub fn flatten(&self, range: Range<u64>) -> Patch {
        let (mut chain, mut parent) = (Vec::new(), self.parent.clone());
        let base = loop {
            match parent.source() {
                Source::Stored(link) => break link,
                Source::Sealed(sealed) => {
                    parent = sealed.draft.parent.clone();
                    chain.push(sealed);
                }
            }
        };
        let (mut kept, mut writes) = (parent.size, Extents::default());
        for draft in chain.iter().rev().map(|sealed| &sealed.draft).chain([self]) {
            kept = kept.min(draft.kept);
            writes.truncate(draft.kept);
            draft
                .writes
                .within(range.clone())
                .for_each(|(offset, data)| writes.insert(offset, data));
        }
        let base = base.filter(|_| kept > 0);
        Patch { base, is_cut: kept < parent.size, kept, size: self.size, writes }
    }
}

/// The first `kept` bytes of a stored content, then zeros up to `size`, with `writes` over both.
pub(super) struct Patch {
    pub base: Option<Link>,
    /// Whether the base is longer than `kept`.
    is_cut: bool,
    kept: u64,
    size: u64,
    writes: Extents,
}

impl Patch {
    /// The bytes of `range`, or fewer if the file ends first.
    pub async fn read(&self, tables: &Tables, range: Range<u64>) -> Result<Bytes> {
        let range = range.start.min(self.size)..range.end.min(self.size);
        let gaps = self.writes.gaps(range.start.min(self.kept)..range.end.min(self.kept));
        let mut pieces = Extents::default();
        if let (Some(first), Some(last)) = (gaps.first(), gaps.last()) {
            let needed = BTreeSet::from_iter(gaps.iter().cloned().flat_map(blocks_of));
            let stored = self.base_blocks(tables, first.start..last.end).await?.into_iter();
            let (blocks, links): (Vec<_>, Vec<_>) =
                stored.filter(|(block, _)| needed.contains(block)).unzip();
            for (block, data) in blocks.into_iter().zip(tables.blobs(&links).await?) {
                pieces.insert(block * BLOCK_BYTES, data);
            }
            pieces.truncate(self.kept);
        }
        self.writes.within(range.clone()).for_each(|(offset, data)| pieces.insert(offset, data));
        Ok(pieces.assemble(range))
    }

    /// The base's blocks that hold any of the kept part of `bytes`, by their numbers.
    pub async fn base_blocks(
        &self,
        tables: &Tables,
        bytes: Range<u64>,
    ) -> Result<Vec<(u64, Link)>> {
        let blocks = blocks_of(bytes.start..bytes.end.min(self.kept));
        if let Some(blob) = self.base.as_ref().filter(|base| base.is_blob()) {
            return Ok(Vec::from_iter(blocks.contains(&0).then(|| (0, blob.clone()))));
        }
        let (start, end) = (block_key(blocks.start), block_key(blocks.end));
        let rows = tables.scan(self.base.as_ref(), &start[..]..&end[..], blocks.count()).await?;
        let block = |(key, value): (Bytes, Value)| {
            Some((u64::from_be_bytes(*key.first_chunk()?), value.link?))
        };
        Ok(rows.into_iter().filter_map(block).collect())
    }

    async fn write(&self, tables: &Tables, writer: &TableWriter) -> Result<Option<Link>> {
        let written = self.writes.within(0..self.size);
        let written =
            written.flat_map(|(offset, data)| blocks_of(offset..offset + data.len() as u64));
        let cut_short = self.is_cut && !self.kept.is_multiple_of(BLOCK_BYTES);
        let changed =
            BTreeSet::from_iter(written.chain(cut_short.then_some(self.kept / BLOCK_BYTES)));
        let changed = Vec::from_iter(changed);
        let batches =
            changed.chunks(BATCH_BLOCKS).map(|batch| self.write_blocks(tables, writer, batch));
        let batches = stream::iter(Vec::from_iter(batches)).buffered(BATCHES_AT_ONCE);
        let mut blocks = BTreeMap::from_iter(batches.try_concat().await?);

        // The first block moves between a table and the inode as the file grows and shrinks.
        let table = self.base.as_ref().filter(|base| !base.is_blob() && self.size > BLOCK_BYTES);
        if table.is_none() && !blocks.contains_key(&0) {
            let first = self.base_blocks(tables, 0..BLOCK_BYTES).await?;
            blocks.extend(first.into_iter().map(|(block, link)| (block, Some(link))));
        }
        if self.size <= BLOCK_BYTES {
            return Ok(blocks.remove(&0).flatten());
        }
        let edits =
            blocks.into_iter().map(|(block, link)| (block_key(block), link.map(Value::from)));
        let cut = self.is_cut.then(|| block_key(self.kept.div_ceil(BLOCK_BYTES)));
        writer.update(table, edits.collect(), cut.as_deref()).await
    }

    async fn write_blocks(
        &self,
        tables: &Tables,
        writer: &TableWriter,
        blocks: &[u64],
    ) -> Result<Vec<(u64, Option<Link>)>> {
        let read = |block: &u64| self.read(tables, block * BLOCK_BYTES..(block + 1) * BLOCK_BYTES);
        let mut data = try_join_all(blocks.iter().map(read)).await?;
        for data in &mut data {
            data.truncate(data.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1));
        }
        let blobs = data.iter().filter(|data| !data.is_empty()).cloned().collect();
        let mut links = writer.put_blobs(blobs).await?.into_iter();
        let link = |data: &Bytes| if data.is_empty() { None } else { links.next() };
        Ok(blocks.iter().copied().zip(data.iter().map(link)).collect())
    }
}

/// The numbers of the blocks that hold `bytes`.
fn blocks_of(bytes: Range<u64>) -> Range<u64> {
    if bytes.is_empty() { 0..0 } else { bytes.start / BLOCK_BYTES..bytes.end.div_ceil(BLOCK_BYTES) }
}

fn block_start(offset: u64) -> u64 {
    offset - offset % BLOCK_BYTES
}

fn block_key(block: u64) -> Bytes {
    Bytes::copy_from_slice(&block.to_be_bytes())
}
