//! What the logs hold, and what is dropped when. It has no clock and never waits.
//!
//! A position counts a command's bytes, both sources together. Output arrives in whole characters
//! and leaves in whole chunks, so no position that is handed out lies inside a character.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use bytes::Bytes;

/// A follower that takes nothing for this long no longer keeps output from being dropped.
pub const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The memory that a chunk is charged beyond its bytes.
const CHUNK_OVERHEAD: usize = 160;
/// Writes are merged into chunks of up to this size.
const MERGE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Stdout,
    Stderr,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Piece {
    Output(Source, Bytes),
    /// This many bytes were dropped before they were read.
    Gap(u64),
}

#[derive(Debug, PartialEq, Eq)]
pub enum Next {
    /// A piece, and the position after it.
    Piece(Piece, u64),
    Pending,
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LogId(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FollowerId(u64);

pub struct Store {
    /// Oldest first.
    logs: BTreeMap<LogId, LogBuffer>,
    ids: u64,
    cost: usize,
    log_limit: usize,
    total_limit: usize,
}

#[derive(Default)]
struct LogBuffer {
    chunks: VecDeque<Chunk>,
    cost: usize,
    end: u64,
    closed: bool,
    cursors: Vec<Cursor>,
}

struct Chunk {
    source: Source,
    bytes: Bytes,
    /// The position after it.
    end: u64,
}

struct Cursor {
    follower: FollowerId,
    position: u64,
    /// When it last took a piece, or had none to take.
    moved: Instant,
}

impl Store {
    pub fn new(log_limit: usize, total_limit: usize) -> Self {
        Self { logs: BTreeMap::new(), ids: 0, cost: 0, log_limit, total_limit }
    }

    pub fn create(&mut self) -> LogId {
        self.ids += 1;
        self.logs.insert(LogId(self.ids), LogBuffer::default());
        LogId(self.ids)
    }

    pub fn remove(&mut self, id: LogId) {
        self.cost -= self.logs.remove(&id).map_or(0, |log| log.cost);
    }

    pub fn close(&mut self, id: LogId) {
        self.log(id).closed = true;
    }

    pub fn end(&mut self, id: LogId) -> u64 {
        self.log(id).end
    }

    pub fn append(&mut self, id: LogId, source: Source, bytes: Vec<u8>, now: Instant) {
        self.cost += self.log(id).append(source, bytes, now);
        self.trim(id, now);
    }

    /// Drops what the limits demand, but nothing that a follower is about to read. If that is not
    /// enough, the log's writer should wait for a follower to move, or until the time returned.
    /// One whose followers have read everything never waits, so logs cannot hold each other up.
    pub fn trim(&mut self, id: LogId, now: Instant) -> Option<Instant> {
        let limit = self.log_limit;
        while self.log(id).cost > limit && self.log(id).can_drop(now) {
            self.cost -= self.log(id).drop_oldest();
        }
        while self.cost > self.total_limit
            && let Some(log) = self.eviction_candidate(now)
        {
            self.cost -= log.drop_oldest();
        }
        let over = self.log(id).cost > limit || self.cost > self.total_limit;
        self.log(id).pinned_until(now).filter(|_| over)
    }

    pub fn follow(&mut self, id: LogId, position: u64, now: Instant) -> FollowerId {
        self.ids += 1;
        let follower = FollowerId(self.ids);
        self.log(id).cursors.push(Cursor { follower, position, moved: now });
        follower
    }

    pub fn unfollow(&mut self, id: LogId, follower: FollowerId) {
        self.log(id).cursors.retain(|cursor| cursor.follower != follower);
    }

    pub fn next(&mut self, id: LogId, follower: FollowerId, now: Instant) -> Next {
        let log = self.log(id);
        let Some(index) = log.cursors.iter().position(|cursor| cursor.follower == follower) else {
            return Next::Closed;
        };
        let next = log.after(log.cursors[index].position);
        if let Next::Piece(_, position) = next {
            log.cursors[index] = Cursor { follower, position, moved: now };
        }
        next
    }

    /// The oldest log of an ended command, or else the largest.
    fn eviction_candidate(&mut self, now: Instant) -> Option<&mut LogBuffer> {
        let droppable = self.logs.values_mut().filter(|log| log.can_drop(now));
        droppable.min_by_key(|log| if log.closed { 0 } else { usize::MAX - log.cost })
    }

    fn log(&mut self, id: LogId) -> &mut LogBuffer {
        self.logs.get_mut(&id).expect("a log is removed only by its one owner")
    }
}

impl LogBuffer {
    /// Returns the cost added.
    fn append(&mut self, source: Source, bytes: Vec<u8>, now: Instant) -> usize {
        for cursor in self.cursors.iter_mut().filter(|cursor| cursor.position == self.end) {
            cursor.moved = now;
        }
        self.end += bytes.len() as u64;
        let mut cost = bytes.len();
        match self.chunks.back_mut() {
            Some(last) if last.source == source && last.bytes.len() + cost <= MERGE_BYTES => {
                last.bytes = [&last.bytes[..], &bytes].concat().into();
                last.end = self.end;
            }
            _ => {
                let bytes = bytes.into_boxed_slice().into();
                self.chunks.push_back(Chunk { source, bytes, end: self.end });
                cost += CHUNK_OVERHEAD;
            }
        }
        self.cost += cost;
        cost
    }

    fn after(&self, position: u64) -> Next {
        let next = self.chunks.get(self.chunks.partition_point(|chunk| chunk.end <= position));
        let start = next.map_or(self.end, |chunk| chunk.end - chunk.bytes.len() as u64);
        match (position.checked_sub(start), next) {
            (None, _) => Next::Piece(Piece::Gap(start - position), start),
            (Some(read), Some(chunk)) => {
                let unread = chunk.bytes.slice(usize::try_from(read).unwrap_or_default()..);
                Next::Piece(Piece::Output(chunk.source, unread), chunk.end)
            }
            (Some(_), None) if self.closed => Next::Closed,
            (Some(_), None) => Next::Pending,
        }
    }

    /// When the last follower that still needs the oldest chunk will count as stalled.
    fn pinned_until(&self, now: Instant) -> Option<Instant> {
        let oldest = self.chunks.front()?;
        let behind = self.cursors.iter().filter(|cursor| cursor.position < oldest.end);
        behind.map(|cursor| cursor.moved + STALL_TIMEOUT).max().filter(|&until| until > now)
    }

    fn can_drop(&self, now: Instant) -> bool {
        !self.chunks.is_empty() && self.pinned_until(now).is_none()
    }

    /// Returns the cost freed.
    fn drop_oldest(&mut self) -> usize {
        let cost = self.chunks.pop_front().map_or(0, |chunk| chunk.bytes.len() + CHUNK_OVERHEAD);
        if self.chunks.len() < self.chunks.capacity() / 4 {
            self.chunks.shrink_to_fit();
        }
        self.cost -= cost;
        cost
    }
}
