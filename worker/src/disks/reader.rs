//! The worker's end of one reader process. Nothing that comes from the process is trusted.

use std::{io, time::Duration};

use bytes::Bytes;
use coppice_disk::server::wire::{self, HEADER_BYTES, MAX_FRAME_BYTES, ReadRequest, Tag};
use coppice_proto::{Code, Error, Result};
use coppice_storage::Image;
use coppice_telemetry::Counter;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufStream},
    net::UnixStream,
    time::{Instant, sleep},
};

use super::process::MEMORY_MIB;
use crate::{error::explain, sys::process::Process};

/// What a reader may spend on each message of an answer. The second includes waits for the store.
const CPU_LIMIT: Duration = Duration::from_secs(60);
const TIME_LIMIT: Duration = Duration::from_secs(180);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The most ranges in which a reader is told that two images differ.
const MAX_RANGES: usize = 1 << 20;
const MAX_ERROR_BYTES: usize = 1024;

static FAILURES: Counter<1> = Counter::new(
    "coppice_worker_disk_reader_failures",
    "Disk reader processes that crashed, ran out of time or broke their protocol",
    ["cause"],
);

/// What a reader says next about its call.
pub enum Output {
    /// An encoded message, and whether the disk may lack some of its guest's writes.
    Message { bytes: Vec<u8>, may_be_behind: bool },
    /// The call is over, and the reader can take another.
    End(Result<()>),
}

/// Dropping it kills the process. It must be dropped if a method fails or is cancelled.
pub struct Reader {
    process: Process,
    socket: BufStream<UnixStream>,
    /// Comparing two images is the worker's own work, so a reader may ask for it only once.
    has_compared: bool,
}

impl Reader {
    pub async fn new(process: Process, socket: UnixStream, images: &[Image]) -> Result<Self> {
        let mut reader = Self { process, socket: BufStream::new(socket), has_compared: false };
        reader.send(Tag::Sizes, &wire::encode_numbers(images.iter().map(Image::len))).await?;
        Ok(reader)
    }

    pub fn has_exited(&self) -> bool {
        self.process.has_exited()
    }

    pub async fn begin(&mut self, method: &str, request: &[u8]) -> Result<()> {
        let call = [method.as_bytes(), b"\n", request].concat();
        let sent = tokio::time::timeout(TIME_LIMIT, self.send(Tag::Call, &call)).await;
        sent.unwrap_or_else(|_| Err(too_slow()))
    }

    /// Gives the reader the parts of `images` that it asks for, until it has something to say.
    pub async fn next(&mut self, images: &[Image]) -> Result<Output> {
        let process = self.process.clone();
        // The limits come first, or a reader that never pauses could keep them from being checked.
        tokio::select! {
            biased;
            error = exceeds_limits(&process) => Err(error),
            output = self.serve_reads(images) => output,
        }
    }

    async fn serve_reads(&mut self, images: &[Image]) -> Result<Output> {
        let unreadable = |error: coppice_storage::Error| {
            explain(Code::Internal, "reading the disk", &error.into())
        };
        let mut may_be_behind = false;
        loop {
            let (tag, payload) = self.receive().await?;
            let bytes = match (tag, images) {
                (Tag::Behind, _) if !may_be_behind => {
                    may_be_behind = true;
                    continue;
                }
                (Tag::Message, _) => return Ok(Output::Message { bytes: payload, may_be_behind }),
                (Tag::Done, _) => return Ok(Output::End(Ok(()))),
                (Tag::Failed, _) => return Ok(Output::End(Err(parse_error(&payload)))),
                (Tag::Read, _) => {
                    let read = ReadRequest::parse(&payload).ok_or_else(broke_protocol)?;
                    let image = images.get(usize::from(read.image)).ok_or_else(broke_protocol)?;
                    image.read(read.offset, read.len.into()).await.map_err(unreadable)?
                }
                (Tag::Compare, [from, to]) if !self.has_compared => {
                    self.has_compared = true;
                    let ranges = to.difference(from, u64::MAX).await.map_err(unreadable)?;
                    let ranges = ranges.expect("no difference exceeds the limit");
                    Bytes::from(wire::encode_ranges(&ranges, MAX_RANGES))
                }
                _ => return Err(broke_protocol()),
            };
            self.send(Tag::Bytes, &bytes).await?;
        }
    }

    async fn send(&mut self, tag: Tag, payload: &[u8]) -> Result<()> {
        self.socket.write_all(&tag.header(payload.len())).await.map_err(crashed)?;
        self.socket.write_all(payload).await.map_err(crashed)?;
        self.socket.flush().await.map_err(crashed)
    }

    async fn receive(&mut self) -> Result<(Tag, Vec<u8>)> {
        let mut header = [0; HEADER_BYTES];
        self.socket.read_exact(&mut header).await.map_err(crashed)?;
        let frame = Tag::parse(header).filter(|(_, len)| *len <= MAX_FRAME_BYTES);
        let (tag, len) = frame.ok_or_else(broke_protocol)?;
        let mut payload = vec![0; len];
        self.socket.read_exact(&mut payload).await.map_err(crashed)?;
        Ok((tag, payload))
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.process.kill();
    }
}

async fn exceeds_limits(process: &Process) -> Error {
    let (started, cpu_before) = (Instant::now(), process.cpu_time());
    loop {
        sleep(CHECK_INTERVAL).await;
        if process.cpu_time().saturating_sub(cpu_before) >= CPU_LIMIT {
            return too_much_work();
        }
        if started.elapsed() >= TIME_LIMIT {
            return too_slow();
        }
    }
}

/// A reader may say what is wrong with the request or the disk. It may not pose as the platform,
/// for example with a code that makes a gateway retry or wake a sandbox.
fn parse_error(payload: &[u8]) -> Error {
    let text = String::from_utf8_lossy(&payload[..payload.len().min(MAX_ERROR_BYTES)]);
    let (code, message) = text.split_once('\n').unwrap_or_default();
    let is_allowed = |code: &Code| matches!(code.http_status(), 400 | 404 | 413 | 416 | 422);
    Code::from_name(code).filter(is_allowed).unwrap_or(Code::DiskUnreadable).because(message)
}

fn failure(cause: &'static str, message: String) -> Error {
    FAILURES.add([cause], 1);
    tracing::warn!("{message}");
    Code::DiskUnreadable.because(message)
}

fn crashed(_: io::Error) -> Error {
    let why = format!("it crashed, was killed, or needed over {MEMORY_MIB} MiB of memory");
    failure("crashed", format!("the disk's reader ended before it had answered: {why}"))
}

fn broke_protocol() -> Error {
    failure("protocol", "the disk's reader sent an invalid answer".into())
}

fn too_much_work() -> Error {
    let why = format!("took over {} s of CPU time", CPU_LIMIT.as_secs());
    failure("timeout", format!("reading the disk {why}; ask for less at once"))
}

/// The reader has mostly waited for its blocks, and a retry finds many of them cached.
fn too_slow() -> Error {
    let message = format!("reading the disk took over {} s; try again", TIME_LIMIT.as_secs());
    Error { code: Code::StoreUnavailable, ..failure("timeout", message) }
}

pub fn init_metrics() {
    ["crashed", "protocol", "timeout"].into_iter().for_each(|cause| FAILURES.add([cause], 0));
}
