//! Files and directories, streamed in and out.

use std::{
    fmt, io,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use coppice_proto::api::{BEHIND_HEADER, GuestPath, MODE_HEADER};
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use reqwest::{Body, Method, Response};
use tokio::io::{AsyncBufRead, AsyncRead};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::{Client, Error, Result, Source, request::Request};

const READ_BYTES: usize = 64 << 10;

/// Each `path` is a string, or a [`GuestPath`] where a user or a mode matters.
impl Client {
    pub async fn read_file(
        &self,
        source: impl Into<Source>,
        path: impl Into<GuestPath>,
    ) -> Result<Download> {
        self.file_request(Method::GET, &source.into(), &["files"], &path.into())?
            .send_raw()
            .await
            .map(Download::new)
    }

    /// Replaces the file at once, or not at all. Makes the directories above it.
    pub async fn write_file(
        &self,
        target: impl Into<Source>,
        path: impl Into<GuestPath>,
        content: impl Into<Upload>,
    ) -> Result<()> {
        self.file_request(Method::PUT, &target.into(), &["files"], &path.into())?
            .body(content.into().0)
            .send()
            .await
    }

    /// Removes a file, or a directory with all that it holds.
    pub async fn remove_file(
        &self,
        target: impl Into<Source>,
        path: impl Into<GuestPath>,
    ) -> Result<()> {
        self.file_request(Method::DELETE, &target.into(), &["files"], &path.into())?.send().await
    }

    /// A directory's content as a tar. The guest writes it, so treat it as untrusted when you
    /// unpack it.
    pub async fn read_archive(
        &self,
        source: impl Into<Source>,
        path: impl Into<GuestPath>,
    ) -> Result<Download> {
        self.file_request(Method::GET, &source.into(), &["archive"], &path.into())?
            .send_raw()
            .await
            .map(Download::new)
    }

    /// Unpacks a tar into a directory.
    pub async fn write_archive(
        &self,
        target: impl Into<Source>,
        path: impl Into<GuestPath>,
        tar: impl Into<Upload>,
    ) -> Result<()> {
        self.file_request(Method::PUT, &target.into(), &["archive"], &path.into())?
            .body(tar.into().0)
            .send()
            .await
    }

    pub(crate) fn file_request(
        &self,
        method: Method,
        source: &Source,
        route: &[&str],
        at: &GuestPath,
    ) -> Result<Request> {
        let path = match &at.path_base64 {
            Some(exact) => ("path_base64", Some(exact)),
            None => ("path", Some(&at.path)),
        };
        let mode = at.mode.filter(|_| method == Method::PUT).map(|mode| format!("{mode:o}"));
        let query = [path, ("user", at.user.as_ref()), ("mode", mode.as_ref())];
        Ok(self.request(method, &source.route(route))?.query(&query))
    }
}

/// What to send. Strings and bytes convert into one.
#[derive(Debug)]
pub struct Upload(pub(crate) Body);

impl Upload {
    /// An error from the reader abandons the upload.
    pub fn from_reader(reader: impl AsyncRead + Send + 'static) -> Self {
        Self::from_stream(ReaderStream::with_capacity(reader, READ_BYTES))
    }

    /// An error in the stream abandons the upload.
    pub fn from_stream(stream: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Self {
        Self(Body::wrap_stream(stream))
    }
}

impl<T: Into<Bytes>> From<T> for Upload {
    fn from(content: T) -> Self {
        Self(content.into().into())
    }
}

/// A [`Stream`] of bytes. One that breaks off ends in an error.
pub struct Download {
    size: Option<u64>,
    mode: Option<u32>,
    may_be_behind: bool,
    chunks: BoxStream<'static, Result<Bytes>>,
}

impl Download {
    pub(crate) fn new(response: Response) -> Self {
        let size = response.content_length();
        let mode = response.headers().get(MODE_HEADER);
        let mode = mode.and_then(|mode| u32::from_str_radix(mode.to_str().ok()?, 8).ok());
        let may_be_behind = response.headers().get(BEHIND_HEADER).is_some_and(|it| it == "true");
        let chunks = response.bytes_stream().map_err(Error::from).boxed();
        Self { size, mode, may_be_behind, chunks }
    }

    /// At most `length` bytes of it, from `offset` on.
    pub(crate) fn slice(self, mut offset: u64, mut length: u64) -> Self {
        let chunks = self.chunks.map_ok(move |mut chunk| {
            let at_most = |count: u64, size: usize| size.min(count.try_into().unwrap_or(size));
            offset -= chunk.split_to(at_most(offset, chunk.len())).len() as u64;
            chunk.truncate(at_most(length, chunk.len()));
            length -= chunk.len() as u64;
            chunk
        });
        Self { size: None, chunks: chunks.boxed(), ..self }
    }

    /// The whole size in bytes, where the server knows it ahead, as it does for a disk.
    pub fn size(&self) -> Option<u64> {
        self.size
    }

    /// The permission bits that the file or directory has in its sandbox.
    pub fn mode(&self) -> Option<u32> {
        self.mode
    }

    /// Whether it comes from a stored disk that may lack its guest's last writes.
    pub fn may_be_behind(&self) -> bool {
        self.may_be_behind
    }

    /// Reads all of it into memory.
    pub async fn bytes(mut self) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        while let Some(chunk) = self.try_next().await? {
            all.extend_from_slice(&chunk);
        }
        Ok(all)
    }

    pub fn into_reader(self) -> impl AsyncBufRead + Send + Unpin + 'static {
        StreamReader::new(self.map_err(io::Error::other))
    }
}

impl Stream for Download {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.chunks.poll_next_unpin(cx)
    }
}

impl fmt::Debug for Download {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Download").field("size", &self.size).finish_non_exhaustive()
    }
}
