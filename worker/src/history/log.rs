//! A history's records: their stored form, which of them are kept, and what they add up to.
//!
//! ```text
//! "coppice history 1\n"  then, for each record:  length (u32)  checksum (u32)  protobuf
//! ```
//!
//! Both numbers are little-endian, and the checksum is the low half of the record's XXH3. A crash
//! can tear the end of a file, so a log ends before the first record that does not check out.

use std::{
    collections::{HashMap, HashSet},
    io::{self, Write},
};

use anyhow::{Context, Result};
use bytes::{Buf, Bytes};
use coppice_proto::{
    agent::{Command, Event, event},
    cluster::{NetworkOutcome, NetworkRecord},
    history::{Output, Placed, Record, Replay, Sample, record::Kind},
    limits::{ENDED_COMMANDS, RUNNING_COMMANDS},
};
use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

pub const HEADER: &[u8] = b"coppice history 1\n";
/// A record's length and checksum.
const PREFIX_BYTES: usize = 2 * size_of::<u32>();

/// The output that is kept of one command, and of all together. The oldest goes first.
pub const COMMAND_OUTPUT_BYTES: usize = 1 << 20;
pub const SANDBOX_OUTPUT_BYTES: usize = 4 << 20;
/// What a record is charged beyond its output, so that tiny ones are bounded too.
pub const RECORD_COST: usize = 128;
/// Adjacent output is merged into records of up to this size.
const MERGE_BYTES: usize = 4096;
/// The limit for each of three sections, so that a flood in one cannot push out another.
pub const CONNECTIONS: usize = 256;
/// This many of the latest samples are kept, and as many again from all the time before them.
pub const SAMPLES: usize = 360;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Log {
    records: Vec<Kind>,
}

impl Log {
    /// Decodes a stored log, and keeps what the limits allow.
    pub fn read(bytes: &Bytes) -> Result<Self> {
        let (mut log, _) = Self::decode(bytes)?;
        log.trim();
        Ok(log)
    }

    /// Returns all the records, and the length of the bytes that are intact.
    pub fn decode(bytes: &Bytes) -> Result<(Self, usize)> {
        let body = bytes.strip_prefix(HEADER).context("the history is from a later release")?;
        let (mut rest, mut log) = (bytes.slice_ref(body), Self::default());
        while let Some((record, len)) = decode_record(rest.clone()) {
            log.records.extend(record.kind);
            rest.advance(len);
        }
        Ok((log, bytes.len() - rest.len()))
    }

    /// Writes the records one at a time, without the header.
    pub fn write_to(&self, out: &mut impl Write) -> io::Result<()> {
        let mut record = Vec::new();
        for kind in &self.records {
            record.clear();
            // A `Record` has no field but its kind.
            kind.encode(&mut record);
            out.write_all(&u32::try_from(record.len()).expect("a record is short").to_le_bytes())?;
            out.write_all(&checksum(&record).to_le_bytes())?;
            out.write_all(&record)?;
        }
        Ok(())
    }

    /// How many bytes [`Self::write_to`] writes.
    pub fn stored_len(&self) -> u64 {
        self.records.iter().map(|kind| (PREFIX_BYTES + kind.encoded_len()) as u64).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub fn push(&mut self, record: Kind) {
        if let (Some(Kind::Output(last)), Kind::Output(next)) = (self.records.last_mut(), &record)
            && (&last.command, last.is_stderr) == (&next.command, next.is_stderr)
            && end_of(last) == next.position
            && last.bytes.len() + next.bytes.len() <= MERGE_BYTES
        {
            last.bytes = [&last.bytes[..], &next.bytes].concat().into();
        } else {
            self.records.push(record);
        }
    }

    pub fn append(&mut self, mut later: Self) {
        self.records.append(&mut later.records);
    }

    /// Drops the records that later ones replace, and those past the limits. The log may be only
    /// the end of a history, so a command's records are kept without its start.
    pub fn trim(&mut self) {
        let mut budget = Budget { samples: thin(&self.samples()), ..Budget::default() };
        let mut kept = Vec::from_iter(self.records.iter().rev().map(|it| budget.admits(it)));
        self.records.retain(|_| kept.pop() == Some(true));
    }

    pub fn placed(&self) -> Option<Placed> {
        self.records.iter().rev().find_map(|record| match record {
            Kind::Placed(placed) => Some(*placed),
            _ => None,
        })
    }

    /// Oldest first. Like the other views, it expects a log that was trimmed.
    pub fn commands(&self) -> Vec<Command> {
        let (mut commands, mut places) = (Vec::<Command>::new(), HashMap::<&str, usize>::new());
        for record in &self.records {
            let (id, printed, exit) = match record {
                Kind::Started(command) => {
                    places.insert(&command.id, commands.len());
                    commands.push(command.clone());
                    continue;
                }
                Kind::Output(output) => (&output.command, end_of(output), None),
                Kind::Ended(ended) => (&ended.command, ended.output_bytes, ended.exit),
                _ => continue,
            };
            if let Some(command) = places.get(id.as_str()).map(|&place| &mut commands[place]) {
                command.output_bytes = command.output_bytes.max(printed);
                command.exit = exit.or(command.exit);
            }
        }
        commands.sort_by_key(|command| command.started_unix_ms);
        commands
    }

    /// A command with its output after `position`. Whatever is missing of that becomes a gap.
    pub fn replay(&self, id: &str, mut position: u64) -> Option<Replay> {
        let command = self.commands().into_iter().find(|command| command.id == id)?;
        let mut pieces = Vec::from_iter(self.records.iter().filter_map(|record| match record {
            Kind::Output(output) if output.command == id => Some(output),
            _ => None,
        }));
        // A retried request can make two readers record one command.
        pieces.sort_by_key(|piece| piece.position);
        let gap = |from: u64, position: u64| {
            (position > from)
                .then(|| Event { position, kind: Some(event::Kind::Gap(position - from)) })
        };
        let mut output = Vec::new();
        for piece in pieces {
            if end_of(piece) <= position {
                continue;
            }
            output.extend(gap(position, piece.position));
            let read = usize::try_from(position.saturating_sub(piece.position)).ok()?;
            let kind = if piece.is_stderr { event::Kind::Stderr } else { event::Kind::Stdout };
            position = end_of(piece);
            output.push(Event { position, kind: Some(kind(piece.bytes.slice(read..))) });
        }
        output.extend(gap(position, command.output_bytes));
        Some(Replay { command: Some(command), output })
    }

    /// The latest is last. What several VMs did alike is counted in one record.
    pub fn connections(&self) -> Vec<NetworkRecord> {
        let (mut merged, mut places) = (Vec::<NetworkRecord>::new(), HashMap::<_, usize>::new());
        for record in self.records.iter().rev() {
            let Kind::Connection(record) = record else { continue };
            let place = *places.entry(event_of(record)).or_insert(merged.len());
            let Some(later) = merged.get_mut(place) else {
                merged.push(record.clone());
                continue;
            };
            later.first_at_ms = later.first_at_ms.min(record.first_at_ms);
            later.count += record.count;
        }
        merged.reverse();
        merged.sort_by_key(|record| record.last_at_ms);
        merged
    }

    pub fn samples(&self) -> Vec<Sample> {
        let samples = self.records.iter().filter_map(|record| match record {
            Kind::Sample(sample) => Some(*sample),
            _ => None,
        });
        samples.collect()
    }
}

/// What the records that are kept have used of each limit. It sees the newest record first.
#[derive(Default)]
struct Budget<'a> {
    has_placed: bool,
    /// The commands whose earlier records are all dropped.
    forgotten: HashSet<&'a str>,
    ended: HashSet<&'a str>,
    running: usize,
    output: HashMap<&'a str, usize>,
    all_output: usize,
    connections: HashSet<(NetworkEvent<'a>, u64)>,
    sections: [usize; 3],
    /// Whether to keep each sample that is still to come. The newest is last.
    samples: Vec<bool>,
}

impl<'a> Budget<'a> {
    fn admits(&mut self, record: &'a Kind) -> bool {
        match record {
            Kind::Placed(_) => !std::mem::replace(&mut self.has_placed, true),
            Kind::Started(Command { id, .. }) => {
                self.forgotten.insert(id)
                    && (self.ended.contains(id.as_str())
                        || spend(&mut self.running, 1, 2 * RUNNING_COMMANDS))
            }
            Kind::Ended(ended) => {
                let id = ended.command.as_str();
                if self.ended.len() >= ENDED_COMMANDS && !self.ended.contains(id) {
                    self.forgotten.insert(id);
                }
                !self.forgotten.contains(id) && self.ended.insert(id)
            }
            Kind::Output(Output { command, bytes, .. }) => {
                let used = self.output.entry(command).or_default();
                !self.forgotten.contains(command.as_str())
                    && spend(used, bytes.len(), COMMAND_OUTPUT_BYTES)
                    && spend(&mut self.all_output, cost(record), SANDBOX_OUTPUT_BYTES)
            }
            Kind::Connection(it) => {
                let was_refused = it.outcome() != NetworkOutcome::Allowed;
                let section = if it.protocol == "dns" { 2 } else { usize::from(was_refused) };
                self.connections.insert((event_of(it), it.first_at_ms))
                    && spend(&mut self.sections[section], 1, CONNECTIONS)
            }
            Kind::Sample(_) => self.samples.pop() == Some(true),
        }
    }
}

/// Returns whether any of `limit` was left.
fn spend(used: &mut usize, amount: usize, limit: usize) -> bool {
    let was_left = *used < limit;
    *used += amount;
    was_left
}

/// Whether to keep each sample: all of the latest, and of the rest the first in each of [`SAMPLES`]
/// equal periods. Samples hold totals, so the rates between those that are left stay right.
fn thin(samples: &[Sample]) -> Vec<bool> {
    let mut kept = vec![true; samples.len()];
    let older = &samples[..samples.len().saturating_sub(SAMPLES)];
    if older.len() > SAMPLES {
        let times = older.iter().map(|sample| sample.unix_ms);
        let (first, last) = (times.clone().min().unwrap_or(0), times.clone().max().unwrap_or(0));
        let (period, mut seen) = ((last - first) / SAMPLES as u64 + 1, HashSet::new());
        kept.iter_mut()
            .zip(times)
            .for_each(|(kept, at)| *kept = seen.insert((at - first) / period));
    }
    kept
}

/// The protocol, host, port, outcome and detail of a network record.
type NetworkEvent<'a> = (&'a str, &'a str, u32, i32, &'a str);

fn event_of(record: &NetworkRecord) -> NetworkEvent<'_> {
    (&record.protocol, &record.host, record.port, record.outcome, &record.detail)
}

pub fn cost(record: &Kind) -> usize {
    RECORD_COST + if let Kind::Output(output) = record { output.bytes.len() } else { 0 }
}

fn end_of(output: &Output) -> u64 {
    output.position.saturating_add(output.bytes.len() as u64)
}

/// The first record in `bytes`, and how many of them it takes.
fn decode_record(mut bytes: Bytes) -> Option<(Record, usize)> {
    let len = usize::try_from(bytes.try_get_u32_le().ok()?).ok()?;
    let expected = bytes.try_get_u32_le().ok()?;
    bytes.get(..len).filter(|record| checksum(record) == expected)?;
    Some((Record::decode(bytes.slice(..len)).ok()?, PREFIX_BYTES + len))
}

#[expect(clippy::cast_possible_truncation, reason = "the checksum is the hash's low half")]
fn checksum(record: &[u8]) -> u32 {
    xxh3_64(record) as u32
}
