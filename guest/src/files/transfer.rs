//! Runs blocking file work on a thread of its own, a few pieces ahead of its stream at most.

use std::{
    io::{self, BufRead, BufWriter, Read, Write},
    path::{Path, PathBuf},
};

use bytes::{Buf, Bytes};
use coppice_proto::{
    Code, Result,
    agent::{Data, Done, Extent, PathRequest, Upload, upload::Part},
    limits::CHUNK_BYTES,
};
use futures::{Stream, StreamExt, stream::BoxStream};
use tokio::{runtime::Handle, sync::mpsc, task::spawn_blocking};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::locate;
use crate::{activity, failure::cannot, user::User};

/// Where an upload goes.
pub struct Target {
    pub path: PathBuf,
    pub owner: User,
    /// Whether the request named its user, or left it to the default.
    pub owner_is_named: bool,
    pub mode: Option<u32>,
}

pub type Outgoing = BufWriter<ChunkWriter>;

/// Streams what `produce` writes about the request's path.
pub async fn download(
    request: PathRequest,
    produce: impl FnOnce(&Path, &mut Outgoing) -> io::Result<()> + Send + 'static,
) -> Result<impl Stream<Item = Result<Data>>> {
    stream_from_thread(move |replies| {
        let (path, _) = locate(&request.path, &request.user)?;
        let pieces = ChunkWriter { replies, mode: None, extent: None };
        let mut outgoing = BufWriter::with_capacity(CHUNK_BYTES, pieces);
        let outcome = produce(&path, &mut outgoing).and_then(|()| outgoing.flush());
        // After a failure, what is buffered must not go out ahead of the error.
        drop(outgoing.into_parts());
        outcome.map_err(|error| cannot("read", &path, &error))
    })
    .await
}

/// Passes an upload to `consume`. Replies once when that first asks for data, and again when it is
/// done.
pub async fn upload(
    mut parts: impl Stream<Item = Result<Upload, Status>> + Send + Unpin + 'static,
    consume: fn(&Target, &mut Incoming) -> io::Result<()>,
) -> Result<impl Stream<Item = Result<Done>>> {
    let Some(Upload { part: Some(Part::Target(target)) }) = parts.next().await.transpose()? else {
        return Err(Code::InvalidRequest.because("an upload must begin with its target"));
    };
    if let Some(mode @ 0o10000..) = target.mode {
        return Err(Code::InvalidRequest.because(format!("mode {mode:o} is above 7777")));
    }
    stream_from_thread(move |replies| {
        let (path, owner) = locate(&target.path, &target.user)?;
        let owner_is_named = !target.user.is_empty();
        let target = Target { path, owner, owner_is_named, mode: target.mode };
        let mut incoming = Incoming {
            parts: Some(parts.boxed()),
            piece: Bytes::new(),
            opened: Some(replies.clone()),
        };
        let consumed = consume(&target, &mut incoming);
        activity::note_change();
        consumed.map_err(|error| cannot("write", &target.path, &error))?;
        let _ = replies.blocking_send(Ok(Done {}));
        Ok(())
    })
    .await
}

/// Waits for the first answer, so that work which cannot begin fails the call itself.
async fn stream_from_thread<T: Send + 'static>(
    work: impl FnOnce(mpsc::Sender<Result<T>>) -> Result<()> + Send + 'static,
) -> Result<impl Stream<Item = Result<T>>> {
    let (sender, mut replies) = mpsc::channel(2);
    spawn_blocking(move || {
        if let Err(error) = work(sender.clone()) {
            let _ = sender.blocking_send(Err(error));
        }
    });
    let first = replies.recv().await.transpose()?;
    Ok(futures::stream::iter(first.map(Ok)).chain(ReceiverStream::new(replies)))
}

/// Sends each write as a message.
pub struct ChunkWriter {
    replies: mpsc::Sender<Result<Data>>,
    /// These two go out with the next message.
    pub mode: Option<u32>,
    pub extent: Option<Extent>,
}

impl Write for ChunkWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(CHUNK_BYTES)];
        let data = Data {
            bytes: Bytes::copy_from_slice(piece),
            mode: self.mode.take(),
            extent: self.extent.take(),
        };
        self.replies.blocking_send(Ok(data)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        // An empty file has a mode too.
        if self.mode.is_some() { self.write(&[]).map(drop) } else { Ok(()) }
    }
}

/// An upload's data. It ends only where the sender says so; a stream cut short is an error.
pub struct Incoming {
    parts: Option<BoxStream<'static, Result<Upload, Status>>>,
    piece: Bytes,
    opened: Option<mpsc::Sender<Result<Done>>>,
}

impl BufRead for Incoming {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if let Some(replies) = self.opened.take() {
            let _ = replies.blocking_send(Ok(Done {}));
        }
        while self.piece.is_empty()
            && let Some(parts) = &mut self.parts
        {
            match Handle::current().block_on(parts.next()).and_then(|next| next.ok()?.part) {
                Some(Part::Data(piece)) => self.piece = piece,
                Some(Part::End(_)) => self.parts = None,
                Some(Part::Target(_)) | None => {
                    return Err(io::Error::other("the upload was cut short"));
                }
            }
        }
        Ok(&self.piece)
    }

    fn consume(&mut self, count: usize) {
        self.piece.advance(count);
    }
}

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
