//! Decompresses tars, within a budget.

use std::{
    cell::Cell,
    io::{self, BufReader, BufWriter, Cursor, Read, Write},
};

use bytes::Bytes;
use bzip2::bufread::MultiBzDecoder;
use coppice_proto::limits::CHUNK_BYTES;
use flate2::bufread::MultiGzDecoder;
use futures::Stream;
use lzma_rust2::XzReader;
use tar::{Archive, Entry};
use tokio::sync::mpsc;

use crate::{
    Budget, Error, Result,
    error::invalid,
    limits::{HEADER_BYTES, XZ_MEMORY_KIB},
};

pub const BLOCK: u64 = 512;

/// Detects the format by the first bytes, since media types and file names are often wrong.
pub fn decompress<'a>(mut source: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut start = Vec::new();
    source.by_ref().take(10).read_to_end(&mut start)?;
    let source = BufReader::with_capacity(64 << 10, Cursor::new(start.clone()).chain(source));
    Ok(match start[..] {
        [0x1f, 0x8b, 8, ..] => Box::new(MultiGzDecoder::new(source)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(source)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => {
            Box::new(XzReader::new_mem_limit(source, true, XZ_MEMORY_KIB))
        }
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => Box::new(MultiBzDecoder::new(source)),
        _ => Box::new(source),
    })
}

/// Whether the decoder may work through a large block, however short the source, for one byte.
pub fn is_slow_to_start(source: impl Read) -> io::Result<bool> {
    let mut start = Vec::new();
    source.take(3).read_to_end(&mut start)?;
    Ok(matches!(&start[..], b"BZh" | b"\xfd7z"))
}

/// Copies a tar to `out`, decompressed and otherwise exact, and shows each entry to `visit`.
pub fn walk(
    source: impl Read,
    out: impl Write,
    budget: &Budget,
    mut visit: impl FnMut(&mut Entry<&mut dyn Read>) -> Result<()>,
) -> Result<()> {
    let allowance = Cell::new(HEADER_BYTES);
    let mut tee = Tee { source: decompress(source)?, out, budget, allowance: &allowance };
    let mut archive = Archive::new(&mut tee as &mut dyn Read);
    for entry in archive.entries()? {
        let mut entry = entry.map_err(malformed)?;
        budget.spend_entry()?;
        if entry.header().entry_type().is_gnu_sparse() {
            return Err(invalid!("it holds a sparse file; make the tar without --sparse"));
        }
        allowance.set(entry.size().saturating_add(BLOCK));
        visit(&mut entry)?;
        io::copy(&mut entry, &mut io::sink()).map_err(malformed)?;
        allowance.set(HEADER_BYTES);
    }
    allowance.set(u64::MAX);
    io::copy(&mut tee, &mut io::sink()).map_err(malformed)?;
    Ok(tee.out.flush()?)
}

pub fn malformed(error: io::Error) -> Error {
    match error.into() {
        Error::Io(error) if error.kind() == io::ErrorKind::OutOfMemory => Error::TooLarge(format!(
            "it needs more than {} MiB of memory to decompress",
            XZ_MEMORY_KIB >> 10
        )),
        // The library's message may quote a header.
        Error::Io(error) if error.raw_os_error().is_none() => {
            invalid!("it is not a whole tar: {:.80}", error.to_string().escape_debug().to_string())
        }
        error => error,
    }
}

struct Tee<'a, R, W> {
    source: R,
    out: W,
    budget: &'a Budget,
    /// How many more bytes may be read before `walk` resets this for the next header or entry.
    allowance: &'a Cell<u64>,
}

impl<R: Read, W: Write> Read for Tee<'_, R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.budget.spend_bytes(count as u64)?;
        let left = self.allowance.get().checked_sub(count as u64);
        let exceeded = || Error::TooLarge("an entry's headers exceed 1 MiB".into());
        self.allowance.set(left.ok_or_else(exceeded)?);
        self.out.write_all(&buffer[..count]).map_err(Error::Io)?;
        Ok(count)
    }
}

/// Runs `produce` on a thread, at most a few pieces ahead of the stream, and stops it when the
/// stream is dropped. The data is valid only if the stream ends without an error.
pub fn stream<F>(produce: F) -> impl Stream<Item = Result<Bytes>> + Send + Unpin + use<F>
where
    F: FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
{
    let (sender, pieces) = mpsc::channel(2);
    let thread = tokio::task::spawn_blocking(move || {
        let mut out = BufWriter::with_capacity(CHUNK_BYTES, ChannelWriter(sender));
        produce(&mut out).and_then(|()| Ok(out.flush()?))
    });
    Box::pin(futures::stream::try_unfold((pieces, thread), |(mut pieces, thread)| async {
        match pieces.recv().await {
            Some(piece) => Ok(Some((piece, (pieces, thread)))),
            None => thread.await.map_err(io::Error::other)?.map(|()| None),
        }
    }))
}

struct ChannelWriter(mpsc::Sender<Bytes>);

impl Write for ChannelWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = Bytes::copy_from_slice(&bytes[..bytes.len().min(CHUNK_BYTES)]);
        let count = piece.len();
        self.0.blocking_send(piece).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
