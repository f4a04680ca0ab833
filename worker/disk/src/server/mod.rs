//! The loop of a reader process. It answers the calls of `DiskReader`, one at a time, for one disk
//! or one pair of them.
//!
//! It needs nothing of its host but memory and one socket, over which it also asks for the disks'
//! bytes. The worker can therefore take everything else away from it.

#[cfg(test)]
mod tests;
pub mod wire;

use std::{
    cell::OnceCell,
    fs::File,
    io::{self, BufReader, BufWriter, Read, Write},
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use bytes::Bytes;
use coppice_proto::{Code, Error, Result, agent::Data, limits::CHUNK_BYTES};
use parking_lot::Mutex;
use prost::Message;

use self::wire::{HEADER_BYTES, MAX_READ_BYTES, ReadRequest, Tag};
use crate::{Image, diff::Differ, ext4::Filesystem, files::Files};

/// The connection to the worker.
pub struct Connection(Mutex<(BufReader<File>, BufWriter<File>)>);

impl Connection {
    pub fn new(socket: File) -> io::Result<Self> {
        let output = BufWriter::with_capacity(2 * CHUNK_BYTES, socket.try_clone()?);
        Ok(Self(Mutex::new((BufReader::new(socket), output))))
    }

    /// Serves until the worker hangs up.
    pub fn serve(self) -> io::Result<()> {
        let connection = Arc::new(self);
        let sizes = wire::parse_numbers(&connection.receive(Tag::Sizes)?).collect();
        let (disks, changed) = Default::default();
        let mut server = Server { connection: connection.clone(), sizes, disks, changed };
        loop {
            let call = match connection.receive(Tag::Call) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
                call => call?,
            };
            let outcome = catch_unwind(AssertUnwindSafe(|| server.answer(&call)));
            let outcome = outcome.unwrap_or_else(|panic| {
                server.disks.clear();
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
                Err(Code::DiskUnreadable.because(format!("the disk's reader failed: {text}")))
            });
            match outcome {
                Ok(()) => connection.send(Tag::Done, &[])?,
                Err(Error { code, message }) => connection
                    .send(Tag::Failed, format!("{}\n{message}", code.name()).as_bytes())?,
            }
        }
    }

    /// The frame may stay in a buffer until the next one is received.
    fn send(&self, tag: Tag, payload: &[u8]) -> io::Result<()> {
        let output = &mut self.0.lock().1;
        output.write_all(&tag.header(payload.len()))?;
        output.write_all(payload)
    }

    fn receive(&self, expected: Tag) -> io::Result<Vec<u8>> {
        let (input, output) = &mut *self.0.lock();
        output.flush()?;
        let mut header = [0; HEADER_BYTES];
        input.read_exact(&mut header)?;
        let frame = Tag::parse(header).filter(|(tag, _)| *tag == expected);
        let mut payload = vec![0; frame.ok_or(io::ErrorKind::InvalidData)?.1];
        input.read_exact(&mut payload)?;
        Ok(payload)
    }

    fn ask(&self, tag: Tag, payload: &[u8]) -> io::Result<Vec<u8>> {
        self.send(tag, payload)?;
        self.receive(Tag::Bytes)
    }
}

struct Server {
    connection: Arc<Connection>,
    sizes: Vec<u64>,
    /// Opened by the first call, and kept with their caches for later ones.
    disks: Vec<Files>,
    /// The byte ranges outside which a pair of images is equal.
    changed: OnceCell<Vec<Range<u64>>>,
}

impl Server {
    fn answer(&mut self, call: &[u8]) -> Result<()> {
        if self.disks.is_empty() {
            self.disks = self.open()?;
        }
        if self.disks.iter().any(|disk| disk.filesystem().may_be_behind().is_some()) {
            self.connection.send(Tag::Behind, &[]).map_err(crate::Error::Io)?;
        }
        let mut parts = call.splitn(2, |byte| *byte == b'\n');
        let (method, request) = (parts.next().unwrap_or(b""), parts.next().unwrap_or(b""));
        let send = |data: Data| self.connection.send(Tag::Message, &data.encode_to_vec());
        match (method, &self.disks[..]) {
            (b"ReadFile", [disk]) => disk.read_file(&decode(request)?, send),
            (b"ReadRange", [disk]) => disk.read_range(&decode(request)?, send),
            (b"ReadArchive", [disk]) => disk.read_archive(&decode(request)?, send),
            (b"Stat", [disk]) => self.reply(&disk.stat(&decode(request)?)?),
            (b"ListFolder", [disk]) => self.reply(&disk.list(&decode(request)?)?),
            (b"Diff", [from, to]) => {
                self.reply(&Differ::new(from, to, self.compare()?).page(&decode(request)?)?)
            }
            (b"CountChanges", [from, to]) => {
                self.reply(&Differ::new(from, to, self.compare()?).count(&decode(request)?)?)
            }
            (b"Patch", [from, to]) => {
                let patch = Differ::new(from, to, self.compare()?).patch(&decode(request)?)?;
                // Even an empty patch is one message, so that `Behind` reaches the caller.
                let patch = Bytes::from(patch);
                (0..patch.len().max(1)).step_by(CHUNK_BYTES).try_for_each(|start| {
                    let bytes = patch.slice(start..patch.len().min(start + CHUNK_BYTES));
                    self.reply(&Data { bytes, ..Data::default() })
                })
            }
            _ => Err(Code::InvalidRequest
                .because(format!("the ticket does not allow {}", method.escape_ascii()))),
        }
    }

    fn open(&self) -> Result<Vec<Files>> {
        let open = |(index, size): (u8, &u64)| {
            let image = RemoteImage { connection: self.connection.clone(), index, size: *size };
            Ok(Files::new(Filesystem::open(image)?))
        };
        (0..).zip(&self.sizes).map(open).collect()
    }

    fn compare(&self) -> Result<Vec<Range<u64>>> {
        if let Some(changed) = self.changed.get() {
            return Ok(changed.clone());
        }
        let ranges = self.connection.ask(Tag::Compare, &[]).map_err(crate::Error::Io)?;
        Ok(self.changed.get_or_init(|| wire::parse_ranges(&ranges)).clone())
    }

    fn reply(&self, message: &impl Message) -> Result<()> {
        let sent = self.connection.send(Tag::Message, &message.encode_to_vec());
        Ok(sent.map_err(crate::Error::Io)?)
    }
}

fn decode<T: Message + Default>(request: &[u8]) -> Result<T> {
    T::decode(request).map_err(|error| Code::InvalidRequest.because(error.to_string()))
}

/// An image whose bytes the worker fetches and decrypts.
struct RemoteImage {
    connection: Arc<Connection>,
    index: u8,
    size: u64,
}

impl Image for RemoteImage {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_exact_at(&self, buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        for piece in buffer.chunks_mut(MAX_READ_BYTES as usize) {
            let len = u32::try_from(piece.len()).map_err(io::Error::other)?;
            let request = ReadRequest { image: self.index, offset, len };
            self.connection.ask(Tag::Read, &request.encode())?.as_slice().read_exact(piece)?;
            offset += u64::from(len);
        }
        Ok(())
    }
}
