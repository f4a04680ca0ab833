//! One regular file, read or replaced.

use std::{ops::Range, time::Duration};

use bytes::{Bytes, BytesMut};
use coppice_proto::Code;
use coppice_proto::agent::{Data, Extent, PathRequest, RangeRequest, entry::Kind, upload::Target};
use coppice_proto::limits::CHUNK_BYTES;
use coppice_proto::volumes::{Attributes, OpenFile, Rename, SetAttributes};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use nix::libc::S_IFREG;
use tokio::sync::mpsc;

use super::failure::{Failure, Result, invalid};
use super::resolve::{Follow, Location, Owner};
use super::{Files, checked_mode, kind_of, path_of};
use crate::Errno;
use crate::validate::PERMISSIONS;

const FILE_MODE: u32 = 0o644;
/// The agent names its unfinished uploads in the same way.
const TEMPORARY_PREFIX: &str = ".coppice-";
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
const READ_BYTES: u32 = 1 << 20;
/// This much of an upload is received before anything is made. So a short one that breaks leaves
/// no directory behind, and a short file is committed without its temporary name.
const BUFFERED_BYTES: usize = 4 << 20;

/// The data of an upload. One that is cut short ends with an error.
pub type Incoming = BoxStream<'static, coppice_proto::Result<Bytes>>;

/// Cuts a download into messages. The first also says what is being sent.
pub(super) struct Outgoing<'a> {
    messages: &'a mpsc::Sender<Data>,
    first: Option<Data>,
    buffer: BytesMut,
}

impl<'a> Outgoing<'a> {
    pub fn new(messages: &'a mpsc::Sender<Data>, of: &Attributes, extent: Option<Extent>) -> Self {
        let first = Data { bytes: Bytes::new(), mode: Some(of.mode & PERMISSIONS), extent };
        Self { messages, first: Some(first), buffer: BytesMut::new() }
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.buffer.extend_from_slice(bytes);
        while self.buffer.len() >= CHUNK_BYTES {
            self.send(CHUNK_BYTES).await?;
        }
        Ok(())
    }

    pub async fn finish(mut self) -> Result<()> {
        if self.first.is_some() || !self.buffer.is_empty() {
            self.send(self.buffer.len()).await?;
        }
        Ok(())
    }

    async fn send(&mut self, len: usize) -> Result<()> {
        let data = Data {
            bytes: self.buffer.split_to(len).freeze(),
            ..self.first.take().unwrap_or_default()
        };
        let sent = self.messages.send_timeout(data, SILENCE_TIMEOUT).await;
        Ok(sent.map_err(|_| Code::RequestTimeout.because("the caller took nothing for 60 s"))?)
    }
}

impl Files {
    pub async fn read_file(
        &self,
        request: &PathRequest,
        messages: &mpsc::Sender<Data>,
    ) -> coppice_proto::Result<()> {
        self.reading("read", path_of(request), self.read(request, None, messages)).await
    }

    pub async fn read_range(
        &self,
        request: RangeRequest,
        messages: &mpsc::Sender<Data>,
    ) -> coppice_proto::Result<()> {
        let (file, range) = (request.file.unwrap_or_default(), (request.offset, request.length));
        self.reading("read", path_of(&file), self.read(&file, Some(range), messages)).await
    }

    /// Replaces a file's content in one step, or makes the file. It calls `opened` before it takes
    /// any data, unless it can tell by then that it will fail.
    pub async fn write_file(
        &self,
        target: &Target,
        mut incoming: Incoming,
        opened: impl FnOnce(),
    ) -> coppice_proto::Result<()> {
        let path = target.path.as_bytes();
        let write = async {
            let (owner, mode) = (Owner::parse(&target.user)?, checked_mode(target.mode)?);
            match self.locate(path, Follow::Yes).await {
                Err(failure) if failure.is_not_found() => {}
                location => location?.found.as_ref().map_or(Ok(()), require_regular)?,
            }
            opened();
            let (mut start, mut len) = (Vec::new(), 0);
            while len <= BUFFERED_BYTES {
                let Some(piece) = incoming.try_next().await? else {
                    incoming = stream::empty().boxed();
                    break;
                };
                len += piece.len();
                start.push(Ok(piece));
            }
            let location =
                self.locate_new(&[], path, Follow::Yes, owner.unwrap_or_default()).await?;
            let attributes = SetAttributes {
                mode,
                uid: owner.map(|owner| owner.uid),
                gid: owner.map(|owner| owner.gid),
                ..SetAttributes::default()
            };
            self.put_file(&location, attributes, stream::iter(start).chain(incoming).boxed()).await
        };
        self.changing("write", path, write).await
    }

    /// Gives the file at `location` this content and these attributes, and makes it if it is
    /// missing. If the content is cut short, the volume is as it was.
    pub(super) async fn put_file(
        &self,
        location: &Location,
        attributes: SetAttributes,
        content: BoxStream<'_, coppice_proto::Result<Bytes>>,
    ) -> Result<()> {
        if let Some(found) = &location.found {
            return self.overwrite(found, attributes, content).await;
        }
        // A new file is empty until it is published, so it gets its name only then.
        let mut new = location.clone();
        if self.client.session().backend().has_cheap_renames() {
            new.name = format!("{TEMPORARY_PREFIX}{:016x}", rand::random::<u64>()).into();
        }
        let owner = Owner { uid: attributes.uid.unwrap_or(0), gid: attributes.gid.unwrap_or(0) };
        let mode = S_IFREG | attributes.mode.unwrap_or(FILE_MODE);
        let found = self.client.create(owner.create(&new, mode)).await?;
        new.found = Some(found);
        let mut outcome = self.overwrite(&found, attributes, content).await;
        if outcome.is_ok() && new.name != location.name {
            let (parent, name, new_name) = (new.parent(), new.name.clone(), location.name.clone());
            let rename = Rename { parent, name, new_parent: parent, new_name, no_replace: false };
            outcome = self.client.rename(rename).await.map_err(Failure::from);
        }
        if outcome.is_err() {
            self.unlink(&new).await?;
        }
        outcome
    }

    async fn overwrite(
        &self,
        found: &Attributes,
        attributes: SetAttributes,
        mut content: BoxStream<'_, coppice_proto::Result<Bytes>>,
    ) -> Result<()> {
        let (mut file, _) = self.open_regular(found).await?;
        let write = async {
            self.client.truncate(&mut file, 0).await?;
            let mut offset = 0;
            while let Some(piece) = content.try_next().await? {
                let len = piece.len() as u64;
                self.client.write(&mut file, offset, piece).await?;
                offset += len;
            }
            Result::Ok(self.client.publish(&file).await?)
        };
        let written = write.await;
        self.client.close(file).await?;
        written?;
        if attributes != SetAttributes::default() {
            self.client.set_attributes(SetAttributes { inode: found.inode, ..attributes }).await?;
        }
        Ok(())
    }

    /// `range` is an offset and a length, as in a [`RangeRequest`].
    async fn read(
        &self,
        request: &PathRequest,
        range: Option<(Option<u64>, Option<u64>)>,
        messages: &mpsc::Sender<Data>,
    ) -> Result<()> {
        let location = self.locate(path_of(request), Follow::Yes).await?;
        let (file, found) = self.open_regular(&location.existing()?).await?;
        let ((offset, length), file_size) = (range.unwrap_or_default(), found.size);
        let length = length.unwrap_or(file_size);
        let offset = offset.unwrap_or(file_size.saturating_sub(length)).min(file_size);
        let length = length.min(file_size - offset);
        let mut outgoing =
            Outgoing::new(messages, &found, range.map(|_| Extent { offset, length, file_size }));
        self.send_and_close(file, offset..offset + length, &mut outgoing).await?;
        outgoing.finish().await
    }

    pub(super) async fn open_regular(&self, found: &Attributes) -> Result<(OpenFile, Attributes)> {
        require_regular(found)?;
        Ok(self.client.open(found.inode).await?)
    }

    pub(super) async fn send_and_close(
        &self,
        file: OpenFile,
        mut range: Range<u64>,
        outgoing: &mut Outgoing<'_>,
    ) -> Result<()> {
        while !range.is_empty() {
            let length = u32::try_from(range.end - range.start).unwrap_or(u32::MAX).min(READ_BYTES);
            let data = self.client.read(&file, range.start, length).await?;
            if data.is_empty() {
                return Err(Errno::ESTALE.into());
            }
            range.start += data.len() as u64;
            outgoing.write(&data).await?;
        }
        Ok(self.client.close(file).await?)
    }
}

fn require_regular(found: &Attributes) -> Result<()> {
    match kind_of(found) {
        Kind::File => Ok(()),
        Kind::Folder => Err(invalid("it is a folder; transfer it as an archive")),
        Kind::Symlink | Kind::Other => Err(invalid("it is not a regular file")),
    }
}
