//! Replays ext4's journal, jbd2, without writing anything.
//!
//! The journal is a ring of transactions. Each has descriptor blocks, which say where the copies
//! that follow them belong; revoke blocks, which cancel copies up to that transaction; and a commit
//! block. The replay reads only those three kinds, and notes where the last copy of each block is.
//! A copy is read, and its checksum verified, when its block is needed.
//!
//! Where the log cannot be followed, the replay keeps the whole transactions before that point,
//! which are a state that the filesystem really had, and says that it may be behind.

use std::collections::BTreeMap;

use super::{
    Extent, Filesystem,
    fields::{array, be16, be32, crc, crc_without, joined, to_usize},
};
use crate::{Error, Result};

const MAGIC: u32 = 0xC03B_3998;
const HEADER_BYTES: usize = 12;

const DESCRIPTOR: u32 = 1;
const COMMIT: u32 = 2;
const SUPERBLOCK: u32 = 4;
const REVOKE: u32 = 5;

const FEATURE_64BIT: u32 = 0x2;
const FEATURE_ASYNC_COMMIT: u32 = 0x4;
const FEATURE_CSUM_V2: u32 = 0x8;
const FEATURE_CSUM_V3: u32 = 0x10;
const FEATURE_FAST_COMMIT: u32 = 0x20;
const FEATURES_KNOWN: u32 = 0x3F;
const DEFAULT_FAST_COMMIT_BLOCKS: u32 = 256;

const TAG_ESCAPED: u16 = 0x1;
const TAG_SAME_UUID: u16 = 0x2;
const TAG_LAST: u16 = 0x8;

/// These bound the replay's memory and time. Our guests' journals have 8,192 blocks.
const MAX_LOG_BLOCKS: u32 = 1 << 18;
const MAX_REVOKES: usize = 1 << 21;
const MAX_EXTENTS: usize = 1 << 12;

const DAMAGED: &str = "the journal is damaged";
const TOO_LONG: &str = "the journal is too long to replay";

/// The blocks whose latest content is in the journal.
#[derive(Default)]
pub struct Replay {
    pub blocks: BTreeMap<u64, Logged>,
    format: Format,
}

/// A copy of a block, in the journal.
pub struct Logged {
    /// The block of the disk that holds the copy.
    pub location: u64,
    sequence: u32,
    checksum: u32,
    /// The block began with the journal's magic number, which the copy has as zeros.
    pub is_escaped: bool,
}

#[derive(Clone, Copy, Default)]
struct Format {
    features: u32,
    checksum_seed: Option<u32>,
}

/// Why the replay stopped before the log's end.
enum Stop {
    Behind(&'static str),
    Failed(Error),
}

type Scan<T> = std::result::Result<T, Stop>;

/// Reads the ring.
struct Log<'a> {
    filesystem: &'a Filesystem,
    extents: Vec<Extent>,
    /// The ring's bounds, and the next block to read, as blocks of the journal.
    first: u32,
    end: u32,
    next: u32,
    sequence: u32,
    format: Format,
    blocks_passed: u32,
    revokes_passed: usize,
}

#[derive(Default)]
struct Transaction {
    copies: Vec<(u64, Logged)>,
    revoked: Vec<u64>,
}

/// Returns what the journal commits, and why the guest may have written more than that.
pub fn replay(filesystem: &Filesystem) -> Result<(Replay, Option<&'static str>)> {
    let mut replay = Replay::default();
    match replay.fill(filesystem) {
        Ok(()) => Ok((replay, None)),
        Err(Stop::Behind(why)) => Ok((replay, Some(why))),
        Err(Stop::Failed(error)) => Err(error),
    }
}

impl Replay {
    fn fill(&mut self, filesystem: &Filesystem) -> Scan<()> {
        let superblock = filesystem.superblock();
        if !superblock.has_journal() && !superblock.was_unmounted {
            return Err(Stop::Behind("the filesystem was in use, and has no journal"));
        } else if !superblock.has_journal() || !superblock.needs_recovery() {
            return Ok(());
        }
        let filesystem = filesystem.with_budget(MAX_EXTENTS as u64);
        let Some(mut log) = Log::open(&filesystem)? else { return Ok(()) };
        self.format = log.format;
        while let Some(Transaction { copies, revoked }) = log.transaction()? {
            self.blocks.extend(copies);
            for block in revoked {
                self.blocks.remove(&block);
            }
        }
        if self.format.has(FEATURE_FAST_COMMIT) {
            return Err(Stop::Behind("the journal's fast commits are not replayed"));
        } else if self.format.has(FEATURE_ASYNC_COMMIT) {
            return Err(Stop::Behind("the journal may commit a transaction before it is written"));
        }
        Ok(())
    }

    /// Turns a copy, as the journal holds it, into the block.
    pub fn restore(&self, logged: &Logged, block: &mut [u8]) -> Result<()> {
        if let Some(seed) = self.format.checksum_seed {
            let checksum = crc(crc(seed, &logged.sequence.to_be_bytes()), block);
            let stored_bits = if self.format.has(FEATURE_CSUM_V3) { u32::MAX } else { 0xFFFF };
            if checksum & stored_bits != logged.checksum {
                return Err(Error::Corrupt("a block in the journal has a wrong checksum".into()));
            }
        }
        if logged.is_escaped {
            block[..4].copy_from_slice(&MAGIC.to_be_bytes());
        }
        Ok(())
    }
}

impl Format {
    fn has(self, feature: u32) -> bool {
        self.features & feature != 0
    }

    fn tag_bytes(self) -> usize {
        if self.has(FEATURE_CSUM_V3) {
            return 16;
        }
        8 + 4 * usize::from(self.has(FEATURE_64BIT)) + 2 * usize::from(self.has(FEATURE_CSUM_V2))
    }

    /// Verifies the checksum that a block holds at `offset`.
    fn verify(self, block: &[u8], offset: usize) -> Scan<()> {
        let is_intact = |seed| crc_without::<4>(seed, block, offset) == be32(block, offset);
        if self.checksum_seed.is_none_or(is_intact) { Ok(()) } else { Err(Stop::Behind(DAMAGED)) }
    }

    /// Verifies a descriptor or revoke block, and returns it without its checksum.
    fn without_tail(self, block: &[u8]) -> Scan<&[u8]> {
        self.verify(block, block.len() - 4)?;
        Ok(if self.checksum_seed.is_some() { &block[..block.len() - 4] } else { block })
    }
}

impl<'a> Log<'a> {
    /// Returns nothing if the log is empty.
    fn open(filesystem: &'a Filesystem) -> Scan<Option<Self>> {
        let inode = filesystem.inode(filesystem.superblock().journal_inode)?;
        let extents =
            filesystem.extents(&inode, 0).take(MAX_EXTENTS).collect::<Result<Vec<_>>>()?;
        let block = filesystem.block(locate(&extents, 0)?)?;
        let raw = &block[..1024];
        let block_size = u64::from(be32(raw, 0xC));
        if (be32(raw, 0), be32(raw, 4), block_size) != (MAGIC, SUPERBLOCK, filesystem.block_size())
        {
            return Err(Stop::Behind(DAMAGED));
        }
        let features = be32(raw, 0x28);
        if features & !FEATURES_KNOWN != 0 {
            return Err(Stop::Behind("the journal has an unknown format"));
        }
        let has_checksums = features & (FEATURE_CSUM_V2 | FEATURE_CSUM_V3) != 0;
        Format { features, checksum_seed: has_checksums.then_some(!0) }.verify(raw, 0xFC)?;
        let checksum_seed = has_checksums.then(|| crc(!0, &array::<16>(raw, 0x30)));
        let format = Format { features, checksum_seed };

        let fast_commit_blocks = match be32(raw, 0x54) {
            _ if !format.has(FEATURE_FAST_COMMIT) => 0,
            0 => DEFAULT_FAST_COMMIT_BLOCKS,
            blocks => blocks,
        };
        let (first, end) = (be32(raw, 0x14), be32(raw, 0x10).saturating_sub(fast_commit_blocks));
        let next @ 1.. = be32(raw, 0x1C) else { return Ok(None) };
        if first == 0 || !(first..end).contains(&next) {
            return Err(Stop::Behind(DAMAGED));
        }
        Ok(Some(Self {
            filesystem,
            extents,
            first,
            end,
            next,
            sequence: be32(raw, 0x18),
            format,
            blocks_passed: 0,
            revokes_passed: 0,
        }))
    }

    /// Reads the next transaction, unless the log has ended.
    fn transaction(&mut self) -> Scan<Option<Transaction>> {
        let (mut transaction, mut has_begun) = (Transaction::default(), false);
        let mut block = vec![0; to_usize(self.filesystem.block_size())];
        loop {
            self.filesystem.read_blocks(self.advance()?, &mut block)?;
            // Anything else is left from an earlier lap of the ring.
            if (be32(&block, 0), be32(&block, 8)) != (MAGIC, self.sequence) {
                let unfinished = Stop::Behind("the journal's last transaction was not committed");
                return if has_begun { Err(unfinished) } else { Ok(None) };
            }
            match be32(&block, 4) {
                DESCRIPTOR => self.read_tags(&block, &mut transaction)?,
                REVOKE => self.read_revokes(&block, &mut transaction)?,
                COMMIT => {
                    self.format.verify(&block, 16)?;
                    self.sequence = self.sequence.wrapping_add(1);
                    return Ok(Some(transaction));
                }
                _ => return Err(Stop::Behind(DAMAGED)),
            }
            has_begun = true;
        }
    }

    fn read_tags(&mut self, block: &[u8], into: &mut Transaction) -> Scan<()> {
        let format = self.format;
        let (block, mut offset) = (format.without_tail(block)?, HEADER_BYTES);
        while let Some(tag) = block.get(offset..offset + format.tag_bytes()) {
            let high = if format.has(FEATURE_64BIT) { be32(tag, 8) } else { 0 };
            let (target, flags) = (joined(high, be32(tag, 0)), be16(tag, 6));
            if target >= self.filesystem.shared.device.block_count() {
                return Err(Stop::Behind(DAMAGED));
            }
            let checksum =
                if format.has(FEATURE_CSUM_V3) { be32(tag, 12) } else { be16(tag, 4).into() };
            let (location, sequence) = (self.advance()?, self.sequence);
            let is_escaped = flags & TAG_ESCAPED != 0;
            into.copies.push((target, Logged { location, sequence, checksum, is_escaped }));
            if flags & TAG_LAST != 0 {
                break;
            }
            offset += tag.len() + if flags & TAG_SAME_UUID == 0 { 16 } else { 0 };
        }
        Ok(())
    }

    fn read_revokes(&mut self, block: &[u8], into: &mut Transaction) -> Scan<()> {
        let used = to_usize(be32(block, HEADER_BYTES).into());
        let records = self.format.without_tail(block)?.get(HEADER_BYTES + 4..used);
        let record_bytes = if self.format.has(FEATURE_64BIT) { 8 } else { 4 };
        let records = records.ok_or(Stop::Behind(DAMAGED))?.chunks_exact(record_bytes);
        self.revokes_passed += records.len();
        if self.revokes_passed > MAX_REVOKES {
            return Err(Stop::Behind(TOO_LONG));
        }
        let number = |record: &[u8]| record.iter().fold(0, |sum, &it| (sum << 8) | u64::from(it));
        into.revoked.extend(records.map(number));
        Ok(())
    }

    /// Moves past the next block of the ring, and returns where on the disk it is.
    fn advance(&mut self) -> Scan<u64> {
        // A full ring is followed by its own first block, which then ends the log.
        self.blocks_passed += 1;
        if self.blocks_passed > self.end - self.first + 1 {
            return Err(Stop::Behind(DAMAGED));
        } else if self.blocks_passed > MAX_LOG_BLOCKS {
            return Err(Stop::Behind(TOO_LONG));
        }
        let location = locate(&self.extents, self.next.into())?;
        self.next = if self.next + 1 == self.end { self.first } else { self.next + 1 };
        Ok(location)
    }
}

fn locate(extents: &[Extent], logical: u64) -> Scan<u64> {
    let extent = extents.get(extents.partition_point(|extent| extent.end() <= logical));
    let extent = extent.filter(|extent| extent.logical <= logical).ok_or(Stop::Behind(DAMAGED))?;
    Ok(extent.physical + logical - extent.logical)
}

/// A disk that cannot be fetched must fail, or a slow bucket would show older files.
impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        if matches!(error, Error::Io(_)) { Self::Failed(error) } else { Self::Behind(DAMAGED) }
    }
}
