//! Asks the host's kernel which pages of a VMM's memory file are in use, and which were written.

use std::{
    fs::{self, File},
    ops::Range,
    os::unix::fs::FileExt,
};

use anyhow::{Context, Result};

use super::name;
use crate::sys::process::Process;

pub const PAGE: u64 = 4096;
const ENTRY_BYTES: usize = 8;
const PAGES_PER_READ: usize = 16 << 10;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;

/// A run of pages, in the process and in the memory file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    pub address: u64,
    pub offset: u64,
    pub len: u64,
}

impl Run {
    /// Where it lies in the file.
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.len
    }
}

/// Where a VMM has mapped its memory file.
pub struct MemoryMap {
    pagemap: File,
    mappings: Vec<Run>,
}

impl MemoryMap {
    pub fn of(process: &Process) -> Result<Self> {
        Self::select(process, parse_mapping)
    }

    /// For a guest whose memory is anonymous: the VMM's mappings of exactly that length.
    pub fn anonymous(process: &Process, bytes: u64) -> Result<Self> {
        Self::select(process, |line| parse_anonymous(line).filter(|run| run.len == bytes))
    }

    /// The anonymous memory that the VMM has mapped over parts of its memory file of `bytes`.
    pub fn remapped(process: &Process, bytes: u64) -> Result<Self> {
        Self::open(process, |maps| parse_remapped(maps, bytes))
    }

    fn select(process: &Process, parse: impl Fn(&str) -> Option<Run>) -> Result<Self> {
        Self::open(process, |maps| maps.lines().filter_map(parse).collect())
    }

    fn open(process: &Process, parse: impl FnOnce(&str) -> Vec<Run>) -> Result<Self> {
        let maps = fs::read_to_string(process.proc("maps")).context("reading the VMM's maps")?;
        Ok(Self { pagemap: File::open(process.proc("pagemap"))?, mappings: parse(&maps) })
    }

    pub fn mappings(&self) -> &[Run] {
        &self.mappings
    }

    pub fn mapped_bytes(&self) -> u64 {
        self.mappings.iter().map(|run| run.len).sum()
    }

    /// The parts of the file that the guest has read or written since it started.
    pub fn touched(&self) -> Result<Vec<Range<u64>>> {
        self.ranges(|entry| entry & (PRESENT | SWAPPED) != 0)
    }

    /// The parts that have no page, either in memory or in swap.
    pub fn untouched(&self) -> Result<Vec<Range<u64>>> {
        self.ranges(|entry| entry & (PRESENT | SWAPPED) == 0)
    }

    /// The pages that it has written since it started, which are now private copies.
    pub fn written(&self) -> Result<Vec<Run>> {
        self.scan(|entry| entry & (PRESENT | SWAPPED) != 0 && entry & FILE_BACKED == 0)
    }

    fn ranges(&self, wanted: impl Fn(u64) -> bool) -> Result<Vec<Range<u64>>> {
        let mut runs = self.scan(wanted)?;
        runs.sort_unstable_by_key(|run| run.offset);
        Ok(runs.iter().map(Run::range).collect())
    }

    fn scan(&self, wanted: impl Fn(u64) -> bool) -> Result<Vec<Run>> {
        let mut runs: Vec<Run> = Vec::new();
        let mut buffer = vec![0; PAGES_PER_READ * ENTRY_BYTES];
        for mapping in &self.mappings {
            let first_run = runs.len();
            let mut at = 0;
            while at < mapping.len {
                let pages = usize::try_from((mapping.len - at) / PAGE)?.min(PAGES_PER_READ);
                let entries = &mut buffer[..pages * ENTRY_BYTES];
                let position = (mapping.address + at) / PAGE * ENTRY_BYTES as u64;
                self.pagemap.read_exact_at(entries, position).context("reading the page map")?;
                for entry in entries.as_chunks().0 {
                    if wanted(u64::from_ne_bytes(*entry)) {
                        let (address, offset) = (mapping.address + at, mapping.offset + at);
                        match runs[first_run..].last_mut() {
                            Some(run) if run.offset + run.len == offset => run.len += PAGE,
                            _ => runs.push(Run { address, offset, len: PAGE }),
                        }
                    }
                    at += PAGE;
                }
            }
        }
        Ok(runs)
    }
}

/// A line of `/proc/PID/maps`, if it maps the memory file.
fn parse_mapping(line: &str) -> Option<Run> {
    let (run, _, path) = parse_line(line)?;
    (path?.strip_prefix('/')? == name::MEMORY).then_some(run)
}

/// A line of `/proc/PID/maps`, if it is private, writable memory with no file or name.
fn parse_anonymous(line: &str) -> Option<Run> {
    let (run, permissions, path) = parse_line(line)?;
    (permissions == "rw-p" && path.is_none()).then_some(run)
}

/// The anonymous mappings that lie between two pieces of one mapping of the memory file.
///
/// Two pieces are of one mapping if they are as far apart in the process as in the file. Nothing
/// else shows where a mapping ends, so anonymous memory beyond its outermost pieces is left out.
fn parse_remapped(maps: &str, bytes: u64) -> Vec<Run> {
    let shift = |piece: Run| piece.address.wrapping_sub(piece.offset);
    let (mut remapped, mut between, mut last) = (Vec::new(), Vec::new(), None);
    for line in maps.lines() {
        let Some(piece) = parse_mapping(line) else {
            between.extend(parse_anonymous(line));
            continue;
        };
        if last.replace(shift(piece)) == Some(shift(piece)) && piece.offset < bytes {
            let place = |&run: &Run| Run { offset: run.address.wrapping_sub(shift(piece)), ..run };
            remapped.extend(between.iter().map(place).filter(|run| run.offset < piece.offset));
        }
        between.clear();
    }
    remapped
}

/// Returns a mapping with its permissions and its path.
fn parse_line(line: &str) -> Option<(Run, &str, Option<&str>)> {
    let mut fields = line.split_whitespace();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (start, end) = fields.next()?.split_once('-')?;
    let (permissions, offset) = (fields.next()?, fields.next()?);
    let run = Run { address: hex(start)?, offset: hex(offset)?, len: hex(end)? - hex(start)? };
    Some((run, permissions, fields.nth(2)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_memory_file_counts_as_guest_memory() {
        let line = "7f0000000000-7f0040000000 rw-p c0000000 00:2f 5      /memory";
        let run = Run { address: 0x7f00_0000_0000, offset: 3 << 30, len: 1 << 30 };
        assert_eq!(parse_mapping(line), Some(run));
        assert_eq!(parse_mapping("1000-2000 r-xp 00000000 fe:00 9 /usr/lib/memory"), None);
        assert_eq!(parse_mapping("1000-2000 rw-p 00000000 00:00 0"), None);
    }

    #[test]
    fn only_anonymous_memory_within_one_part_of_the_guest_counts_as_remapped() {
        // The guest's upper part lies first, and the VMM's own memory lies around both parts.
        let maps = "\
            10000-11000 rw-p 00000000 00:00 0\n\
            11000-12000 rw-p 00008000 00:2f 5 /memory\n\
            12000-14000 rw-p 00000000 00:00 0\n\
            14000-15000 rw-p 0000b000 00:2f 5 /memory\n\
            15000-20000 rw-p 00000000 00:00 0\n\
            20000-21000 rw-p 00000000 00:2f 5 /memory\n\
            21000-22000 rw-p 00000000 00:00 0\n\
            22000-23000 rw-p 00000000 00:00 0\n\
            23000-24000 rw-p 00003000 00:2f 5 /memory\n\
            24000-29000 rw-p 00000000 00:00 0\n";
        let ranges = |bytes| Vec::from_iter(parse_remapped(maps, bytes).iter().map(Run::range));
        assert_eq!(ranges(0xc000), [0x9000..0xb000, 0x1000..0x2000, 0x2000..0x3000]);
        assert_eq!(ranges(0x8000), [0x1000..0x2000, 0x2000..0x3000]);
    }

    #[test]
    fn anonymous_memory_is_writable_and_has_no_name() {
        let run = Run { address: 0x1000, offset: 0, len: 0x2000 };
        assert_eq!(parse_anonymous("1000-3000 rw-p 00000000 00:00 0 "), Some(run));
        assert_eq!(parse_anonymous("1000-3000 ---p 00000000 00:00 0"), None);
        assert_eq!(parse_anonymous("1000-3000 rw-p 00000000 00:00 0   [heap]"), None);
    }
}
