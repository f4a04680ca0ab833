//! One watcher's latest changes.

use std::collections::VecDeque;

use coppice_proto::{
    Code, Error, Result,
    agent::{Change, change::Kind},
    limits::CHUNK_BYTES,
};
use prost::Message;

/// Past this the oldest changes are dropped, and a reader that missed them is told.
pub const LOG_BYTES: usize = 512 << 10;

#[derive(Default)]
pub struct Log {
    changes: VecDeque<Change>,
    bytes: usize,
    /// The position of the latest change. They count from 1.
    pub end: u64,
    /// Why there will be no more.
    pub ended: Option<Error>,
}

impl Log {
    pub fn push(&mut self, change: Change) {
        self.end += 1;
        let change = Change { position: self.end, ..change };
        self.bytes += cost(&change);
        self.changes.push_back(change);
        while self.bytes > LOG_BYTES
            && let Some(oldest) = self.changes.pop_front()
        {
            self.bytes -= cost(&oldest);
        }
    }

    /// One message's worth of the changes after `position`.
    pub fn after(&self, position: u64) -> Result<Vec<Change>> {
        if position > self.end {
            return Err(Code::InvalidRequest.because("the watcher has logged no such change"));
        }
        let dropped = self.end - self.changes.len() as u64;
        let overflow =
            Change { position: dropped, kind: Kind::Overflow.into(), ..Change::default() };
        let mut bytes = 0;
        let unread = self.changes.partition_point(|change| change.position <= position);
        let kept = self.changes.range(unread..).map_while(|change| {
            let fits = bytes < CHUNK_BYTES;
            bytes += cost(change);
            fits.then(|| change.clone())
        });
        Ok((position < dropped).then_some(overflow).into_iter().chain(kept).collect())
    }
}

fn cost(change: &Change) -> usize {
    size_of::<Change>() + change.encoded_len()
}
