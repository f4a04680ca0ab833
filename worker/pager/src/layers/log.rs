//! The record of which pages a layer holds. This is stored data: see `docs/pager.md`.
//!
//! ```text
//! log    = "coplayer" version:u32 record*
//! record = runs:u32 boot:u128 (first_page:u64 pages:u64)* xxh3:u64     all little-endian
//! ```

use std::{fs, io, ops::Range};

use bytes::{Buf, BufMut};
use xxhash_rust::xxh3::xxh3_64;

const MAGIC: &[u8; 8] = b"coplayer";
const VERSION: u32 = 1;
const HEADER: usize = 12;
const RUNS_PER_RECORD: usize = 1 << 16;

/// The id of one boot of the host, which is also the lifetime of its page cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BootId(pub u128);

impl BootId {
    pub fn current() -> io::Result<Self> {
        let id = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        u128::from_str_radix(&id.trim().replace('-', ""), 16).map(Self).map_err(io::Error::other)
    }
}

/// How long a record's claim on its pages is valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// The pages were synced before the record was written.
    Durable,
    /// The pages may be only in the page cache, so the record means nothing in another boot.
    During(BootId),
}

/// The records of a log, up to the first torn one.
#[derive(Default)]
pub struct Contents {
    pub runs: Vec<(Claim, Range<u64>)>,
    /// Where the next record belongs.
    pub end: u64,
}

/// The bytes that add `runs` to a log of `len` bytes.
pub fn encode(len: u64, claim: Claim, runs: &[Range<u64>]) -> Vec<u8> {
    let mut out = Vec::new();
    if len == 0 {
        out.put_slice(MAGIC);
        out.put_u32_le(VERSION);
    }
    for runs in runs.chunks(RUNS_PER_RECORD) {
        let start = out.len();
        out.put_u32_le(u32::try_from(runs.len()).expect("a record's runs are bounded"));
        out.put_u128_le(match claim {
            Claim::Durable => 0,
            Claim::During(boot) => boot.0,
        });
        for run in runs {
            out.put_u64_le(run.start);
            out.put_u64_le(run.end - run.start);
        }
        out.put_u64_le(xxh3_64(&out[start..]));
    }
    out
}

pub fn decode(log: &[u8]) -> io::Result<Contents> {
    let invalid = |why: String| Err(io::Error::new(io::ErrorKind::InvalidData, why));
    // A log that was never synced may come back short or as zeros. It promised nothing.
    let Some((header, mut rest)) = log.split_at_checked(HEADER) else {
        return Ok(Contents::default());
    };
    if header == [0; HEADER] {
        return Ok(Contents::default());
    }
    let Some(version) = header.strip_prefix(MAGIC).map(|mut version| version.get_u32_le()) else {
        return invalid("it is not a layer's log".into());
    };
    if version != VERSION {
        return invalid(format!("it has format {version}; use the release that wrote it"));
    }

    let mut runs = Vec::new();
    while let Some((mut record, after)) = split_record(rest) {
        let claim = match record.get_u128_le() {
            0 => Claim::Durable,
            boot => Claim::During(BootId(boot)),
        };
        while record.has_remaining() {
            let first = record.get_u64_le();
            runs.push((claim, first..first.saturating_add(record.get_u64_le())));
        }
        rest = after;
    }
    Ok(Contents { runs, end: (log.len() - rest.len()) as u64 })
}

/// The boot and runs of the first record, if it is whole, and what follows it.
fn split_record(log: &[u8]) -> Option<(&[u8], &[u8])> {
    let runs = u32::from_le_bytes(*log.first_chunk()?) as usize;
    let (record, mut rest) = log.split_at_checked(4 + 16 + runs * 16)?;
    (rest.try_get_u64_le().ok()? == xxh3_64(record)).then_some((&record[4..], rest))
}
