//! The integers and checksums of structures on the disk.
//!
//! A field past the end of its bytes reads as zero. That is what ext4 means by the short forms of
//! its structures, and no offset can then cause a panic.

use crc_fast::{CrcAlgorithm, Digest};

pub fn array<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

pub fn byte(bytes: &[u8], offset: usize) -> u8 {
    bytes.get(offset).copied().unwrap_or(0)
}

pub fn le16(bytes: &[u8], offset: usize) -> u16 {
    u16::from_le_bytes(array(bytes, offset))
}

pub fn le32(bytes: &[u8], offset: usize) -> u32 {
    u32::from_le_bytes(array(bytes, offset))
}

pub fn be16(bytes: &[u8], offset: usize) -> u16 {
    u16::from_be_bytes(array(bytes, offset))
}

pub fn be32(bytes: &[u8], offset: usize) -> u32 {
    u32::from_be_bytes(array(bytes, offset))
}

/// A number that is stored as two fields.
pub fn joined(high: impl Into<u64>, low: u32) -> u64 {
    (high.into() << 32) | u64::from(low)
}

pub fn to_usize(number: u64) -> usize {
    number.try_into().unwrap_or(usize::MAX)
}

/// Continues a CRC-32C, without the usual inversions before and after, as the kernel does.
pub fn crc(seed: u32, bytes: &[u8]) -> u32 {
    let mut digest = Digest::new_with_init_state(CrcAlgorithm::Crc32Iscsi, seed.into());
    digest.update(bytes);
    le32(&digest.get_state().to_le_bytes(), 0)
}

/// The checksum of a structure that holds its own, which counts as `N` zeros at `offset`.
pub fn crc_without<const N: usize>(seed: u32, bytes: &[u8], offset: usize) -> u32 {
    let before = crc(seed, bytes.get(..offset).unwrap_or_default());
    crc(crc(before, &[0; N]), bytes.get(offset + N..).unwrap_or_default())
}
