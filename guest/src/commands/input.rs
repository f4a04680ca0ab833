//! A command's stdin: a bounded queue that takes each write whole or not at all.

use std::{io, sync::Arc, time::Duration};

use coppice_proto::{Code, Error, Result};
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::timeout,
};

use super::stdio::{AgentEnd, end_of_file};

/// The most input that is queued for one command. A single write may be larger, and then has the
/// queue to itself.
const QUEUE_BYTES: u32 = 1 << 20;
/// The memory that a write is charged beyond its bytes.
const PIECE_OVERHEAD: usize = 128;
/// How long a write waits for room.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Input {
    /// This is `None` once stdin is closed.
    queue: Mutex<Option<mpsc::UnboundedSender<QueuedInput>>>,
    own_capacity: Arc<Semaphore>,
    shared_capacity: Arc<Semaphore>,
    terminal: bool,
}

/// Bytes, with the queue capacity that is reserved for them.
pub struct Piece {
    bytes: Vec<u8>,
    _permits: [OwnedSemaphorePermit; 2],
}

struct QueuedInput {
    piece: Piece,
    /// Whether a terminal's EOF character follows.
    end_of_file: bool,
}

/// Writes the queued input to the command.
pub struct InputWriter {
    queue: mpsc::UnboundedReceiver<QueuedInput>,
    end: AgentEnd,
}

impl Input {
    pub fn new(
        end: Option<AgentEnd>,
        terminal: bool,
        shared_capacity: Arc<Semaphore>,
    ) -> (Self, Option<InputWriter>) {
        let open = |end| {
            let (sender, queue) = mpsc::unbounded_channel();
            (sender, InputWriter { queue, end })
        };
        let (queue, writer) = end.map(open).unzip();
        let own_capacity = Arc::new(Semaphore::new(QUEUE_BYTES as usize));
        (Self { queue: Mutex::new(queue), own_capacity, shared_capacity, terminal }, writer)
    }

    /// Waits for space in the queue, up to a timeout.
    pub async fn reserve(&self, bytes: &[u8]) -> Result<Piece> {
        let cost = cost(bytes);
        let room = async {
            let own =
                self.own_capacity.clone().acquire_many_owned(cost.min(QUEUE_BYTES)).await.ok()?;
            Some([own, self.shared_capacity.clone().acquire_many_owned(cost).await.ok()?])
        };
        let room = timeout(WRITE_TIMEOUT, room).await.ok().flatten().ok_or_else(full)?;
        Ok(Piece { bytes: bytes.to_vec(), _permits: room })
    }

    pub fn try_reserve(&self, bytes: &[u8]) -> Result<Piece> {
        let cost = cost(bytes);
        let take = |room: &Arc<Semaphore>, cost| {
            room.clone().try_acquire_many_owned(cost).map_err(|_| full())
        };
        let room =
            [take(&self.own_capacity, cost.min(QUEUE_BYTES))?, take(&self.shared_capacity, cost)?];
        Ok(Piece { bytes: bytes.to_vec(), _permits: room })
    }

    /// Closing a terminal only types its EOF character, and more input may follow.
    pub fn send(&self, piece: Piece, close: bool) -> Result<()> {
        let mut queue = self.queue.lock();
        let only_closes = close && piece.bytes.is_empty();
        let queued = QueuedInput { piece, end_of_file: close && self.terminal };
        let sent = queue.as_ref().is_some_and(|queue| queue.send(queued).is_ok());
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

impl InputWriter {
    /// Passes input on until either side closes.
    pub async fn run(mut self) -> io::Result<()> {
        let mut mid_line = false;
        while let Some(queued) = self.queue.recv().await {
            self.write(&queued.piece.bytes).await?;
            mid_line = queued.piece.bytes.last().map_or(mid_line, |last| !b"\r\n".contains(last));
            if queued.end_of_file {
                // After a partial line, the first EOF character only flushes that line, so send
                // two.
                let count = 1 + usize::from(std::mem::take(&mut mid_line));
                self.write(&[end_of_file(&self.end)?; 2][..count]).await?;
            }
        }
        Ok(())
    }

    async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut ready = self.end.writable().await?;
            match ready.try_io(|end| Ok(nix::unistd::write(end, bytes)?)) {
                Ok(written) => bytes = &bytes[written?..],
                // After a hang-up the descriptor stays ready, so stop instead of spinning.
                Err(_) if ready.ready().is_write_closed() => break,
                Err(_) => {}
            }
        }
        Ok(())
    }
}
