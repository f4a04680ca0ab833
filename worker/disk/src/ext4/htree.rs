//! A large directory's index, a B-tree by the hashes of its names. With it, finding one name among
//! a million reads three or four blocks.

use bytes::Bytes;

use super::{
    Filesystem, Inode,
    fields::{byte, crc, le16, le32},
};
use crate::Result;

/// Where a node's table begins: in the root, after `.`, `..` and the index's own header; in any
/// other, after one unused entry.
const ROOT_TABLE: usize = 32;
const NODE_TABLE: usize = 8;
/// A row is a hash and a block. The first has the table's capacity and count in place of a hash.
const ROW_BYTES: usize = 8;
const MAX_INNER_LEVELS: u8 = 2;

const HALF_MD4: u8 = 1;
const HALF_MD4_UNSIGNED: u8 = 4;

pub struct Index<'a> {
    filesystem: &'a Filesystem,
    dir: &'a Inode,
    root: Bytes,
}

impl<'a> Index<'a> {
    /// Returns nothing if the directory has no index, or one by a hash other than ext4's default.
    pub fn open(filesystem: &'a Filesystem, dir: &'a Inode) -> Result<Option<Self>> {
        if !dir.has_plain_index() || !filesystem.superblock().has_directory_indexes() {
            return Ok(None);
        }
        let root = filesystem.directory_block(dir, 0)?.unwrap_or_default();
        let is_known = matches!(byte(&root, 28), HALF_MD4 | HALF_MD4_UNSIGNED);
        Ok(is_known.then_some(Self { filesystem, dir, root }))
    }

    pub fn lookup(&self, name: &[u8]) -> Result<Option<u32>> {
        let superblock = self.filesystem.superblock();
        let is_unsigned = superblock.has_unsigned_hash || byte(&self.root, 28) == HALF_MD4_UNSIGNED;
        let hash = half_md4(name, &superblock.hash_seed, is_unsigned);
        self.search(&self.root, byte(&self.root, 30), hash, name)
    }

    fn search(&self, node: &[u8], levels: u8, hash: u32, name: &[u8]) -> Result<Option<u32>> {
        let rows = self.rows(node).filter(|_| levels <= MAX_INNER_LEVELS);
        let rows = rows.ok_or_else(|| self.dir.corrupt("is a directory with an invalid index"))?;
        let first = rows[1..].partition_point(|row| le32(row, 0) <= hash);
        // Names with one hash may fill more than a block. The lowest bit marks the later ones.
        let more = rows[first + 1..].iter().take_while(|row| le32(*row, 0) & !1 == hash).count();
        for row in &rows[first..=first + more] {
            let child = u64::from(le32(row, 4) & 0x0FFF_FFFF);
            let found = if levels == 0 {
                self.filesystem.find_in_block(self.dir, child, name)?
            } else {
                let child = self.filesystem.directory_block(self.dir, child)?;
                self.search(&child.unwrap_or_default(), levels - 1, hash, name)?
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// The rows of a valid node, of which there is at least one.
    fn rows<'n>(&self, node: &'n [u8]) -> Option<&'n [[u8; ROW_BYTES]]> {
        let table = table_offset(node)?;
        let rows = node.get(table..)?.as_chunks().0.get(..usize::from(le16(node, table + 2)))?;
        let is_intact = self.dir.checksum_seed.is_none_or(|seed| is_intact(seed, node, table));
        (is_intact && !rows.is_empty()).then_some(rows)
    }
}

/// Where the table begins, if this block of a directory has the shape of an index's node.
pub fn table_offset(block: &[u8]) -> Option<usize> {
    match (usize::from(le16(block, 4)), usize::from(le16(block, 16))) {
        (first, _) if first == block.len() => Some(NODE_TABLE),
        (12, second) if 12 + second == block.len() => Some(ROOT_TABLE),
        _ => None,
    }
}

/// The checksum covers the rows in use, and follows the last one that there is room for.
pub fn is_intact(seed: u32, node: &[u8], table: usize) -> bool {
    let [tail, used] =
        [0, 2].map(|field| table + usize::from(le16(node, table + field)) * ROW_BYTES);
    let (Some(rows), Some(reserved)) = (node.get(..used), node.get(tail..tail + 4)) else {
        return false;
    };
    crc(crc(crc(seed, rows), reserved), &[0; 4]) == le32(node, tail + 4)
}

/// ext4's hash of a name: MD4's three rounds, on eight words at a time in place of sixteen.
fn half_md4(name: &[u8], seed: &[u8; 16], is_unsigned: bool) -> u32 {
    type Round = (fn(u32, u32, u32) -> u32, u32, [usize; 8], [u32; 4]);
    const ROUNDS: [Round; 3] = [
        (|x, y, z| (x & y) | (!x & z), 0, [0, 1, 2, 3, 4, 5, 6, 7], [3, 7, 11, 19]),
        (|x, y, z| (x & y) | (z & (x | y)), 0x5A82_7999, [1, 3, 5, 7, 0, 2, 4, 6], [3, 5, 9, 13]),
        (|x, y, z| x ^ y ^ z, 0x6ED9_EBA1, [3, 7, 2, 6, 1, 5, 0, 4], [3, 9, 11, 15]),
    ];
    let mut state = [0, 4, 8, 12].map(|offset| le32(seed, offset));
    if state == [0; 4] {
        state = [0x6745_2301, 0xEFCD_AB89, 0x98BA_DCFE, 0x1032_5476];
    }
    for start in (0..name.len()).step_by(32) {
        let input = padded_words(&name[start..], is_unsigned);
        let [mut a, mut b, mut c, mut d] = state;
        for (mix, constant, order, shifts) in ROUNDS {
            for (step, word) in order.into_iter().enumerate() {
                let sum = a.wrapping_add(mix(b, c, d)).wrapping_add(input[word]);
                (a, b, c, d) = (d, sum.wrapping_add(constant).rotate_left(shifts[step % 4]), b, c);
            }
        }
        for (word, mixed) in state.iter_mut().zip([a, b, c, d]) {
            *word = word.wrapping_add(mixed);
        }
    }
    // The lowest bit is the index's own, and the highest even number means the directory's end.
    (state[1] & !1).min(0xFFFF_FFFC)
}

/// The first 32 bytes of `rest`, padded with its length. Whether a byte has a sign depends on the
/// architecture that made the filesystem.
fn padded_words(rest: &[u8], is_unsigned: bool) -> [u32; 8] {
    let widen = |byte: u8| {
        if is_unsigned { u32::from(byte) } else { i32::from(byte.cast_signed()).cast_unsigned() }
    };
    let mut words = [u32::from_le_bytes([rest.len().to_le_bytes()[0]; 4]); 8];
    for (word, bytes) in words.iter_mut().zip(rest.chunks(4)) {
        *word = bytes.iter().fold(*word, |word, &byte| (word << 8).wrapping_add(widen(byte)));
    }
    words
}
