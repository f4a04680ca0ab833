//! A command's stdin: a bounded queue that takes each write whole or not at all.

use std::{io, sync::Arc, time::Duration};

use coppice_proto::{Code, Error, Result};
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::timeout,
};

use super::stdio::{End, end_of_file};

/// Queued for one command. A single write may be larger, and then has the queue to itself.
const QUEUE_BYTES: u32 = 1 << 20;
/// What a write costs beyond its bytes.
const PIECE_OVERHEAD: usize = 128;
/// How long a write waits for room.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Input {
    /// Absent once it is closed.
    queue: Mutex<Option<mpsc::UnboundedSender<Typed>>>,
    own_room: Arc<Semaphore>,
    shared_room: Arc<Semaphore>,
    terminal: bool,
}

/// Bytes, with their room in the queue.
pub struct Piece {
    bytes: Vec<u8>,
    _room: [OwnedSemaphorePermit; 2],
}

struct Typed {
    piece: Piece,
    /// Whether a terminal's EOF character follows.
    end_of_file: bool,
}

/// The queue's other end.
pub struct Feed {
    queue: mpsc::UnboundedReceiver<Typed>,
    end: End,
}

impl Input {
    pub fn new(
        end: Option<End>,
        terminal: bool,
        shared_room: Arc<Semaphore>,
    ) -> (Self, Option<Feed>) {
        let open = |end| {
            let (sender, queue) = mpsc::unbounded_channel();
            (sender, Feed { queue, end })
        };
        let (queue, feed) = end.map(open).unzip();
        let own_room = Arc::new(Semaphore::new(QUEUE_BYTES as usize));
        (Self { queue: Mutex::new(queue), own_room, shared_room, terminal }, feed)
    }

    /// Waits for room, but not for ever.
    pub async fn reserve(&self, bytes: &[u8]) -> Result<Piece> {
        let cost = cost(bytes);
        let room = async {
            let own = self.own_room.clone().acquire_many_owned(cost.min(QUEUE_BYTES)).await.ok()?;
            Some([own, self.shared_room.clone().acquire_many_owned(cost).await.ok()?])
        };
        let room = timeout(PATIENCE, room).await.ok().flatten().ok_or_else(full)?;
        Ok(Piece { bytes: bytes.to_vec(), _room: room })
    }

    pub fn try_reserve(&self, bytes: &[u8]) -> Result<Piece> {
        let cost = cost(bytes);
        let take = |room: &Arc<Semaphore>, cost| {
            room.clone().try_acquire_many_owned(cost).map_err(|_| full())
        };
        let room = [take(&self.own_room, cost.min(QUEUE_BYTES))?, take(&self.shared_room, cost)?];
        Ok(Piece { bytes: bytes.to_vec(), _room: room })
    }

    /// Closing a terminal only types its EOF character, and more input may follow.
    pub fn send(&self, piece: Piece, close: bool) -> Result<()> {
        let mut queue = self.queue.lock();
        let only_closes = close && piece.bytes.is_empty();
        let typed = Typed { piece, end_of_file: close && self.terminal };
        let sent = queue.as_ref().is_some_and(|queue| queue.send(typed).is_ok());
        if close && !self.terminal {
            *queue = None;
        }
        if sent || only_closes {
            return Ok(());
        }
        Err(Code::Conflict.because(
            "the command's stdin is closed: it has ended or closed it, or did not get `stdin_open`",
        ))
    }

    /// Frees the queue of a command that has ended, which may be remembered for long.
    pub fn close(&self) {
        *self.queue.lock() = None;
    }
}

/// A write that only closes needs no room, so a full queue can be closed.
fn cost(bytes: &[u8]) -> u32 {
    if bytes.is_empty() { 0 } else { (bytes.len() + PIECE_OVERHEAD).try_into().unwrap_or(u32::MAX) }
}

fn full() -> Error {
    Code::LimitExceeded
        .because("too much input is waiting to be read; none of this was taken, so send it again")
}

impl Feed {
    /// Passes input on until either side closes.
    pub async fn run(mut self) -> io::Result<()> {
        let mut mid_line = false;
        while let Some(typed) = self.queue.recv().await {
            self.write(&typed.piece.bytes).await?;
            mid_line = typed.piece.bytes.last().map_or(mid_line, |last| !b"\r\n".contains(last));
            if typed.end_of_file {
                // After part of a line, the first one only hands that part over.
                let presses = 1 + usize::from(std::mem::take(&mut mid_line));
                self.write(&[end_of_file(&self.end)?; 2][..presses]).await?;
            }
        }
        Ok(())
    }

    async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut ready = self.end.writable().await?;
            match ready.try_io(|end| Ok(nix::unistd::write(end, bytes)?)) {
                Ok(written) => bytes = &bytes[written?..],
                // A hang-up counts as ready for ever.
                Err(_) if ready.ready().is_write_closed() => break,
                Err(_) => {}
            }
        }
        Ok(())
    }
}
