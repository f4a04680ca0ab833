//! A directory as a tar, with modes, times and symlinks. Sockets, FIFOs and devices are left out.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;

use bytes::{Buf, Bytes};
use coppice_proto::agent::{Data, PathRequest, entry::Kind, upload::Target};
use coppice_proto::volumes::{Attributes, Create, SetAttributes};
use coppice_proto::{Code, Error, limits::CHUNK_BYTES};
use futures::{StreamExt, stream};
use nix::libc::S_IFLNK;
use tar::{Archive, Builder, EntryType, Header};
use tokio::{runtime::Handle, sync::mpsc};

use super::failure::{Result, invalid};
use super::resolve::{Ancestor, DIRECTORY_MODE, Follow, Location, Owner, PATH_BYTES, names_of};
use super::transfer::{Incoming, Outgoing};
use super::walk::Walk;
use super::{Files, checked_mode, is_directory, kind_of, path_of};
use crate::validate::PERMISSIONS;
use crate::{Errno, to_usize};

const BLOCK: [u8; 512] = [0; 512];
const NANOSECONDS: i64 = 1_000_000_000;
/// One entry's headers, which the tar reader holds in memory whole.
const HEADER_BYTES: u64 = 1 << 20;
/// Directories' times are set last, since each new entry changes them. Past this many, the rest
/// keep the time of the upload.
const MAX_DIRECTORY_TIMES: usize = 1 << 18;

impl Files {
    pub async fn read_archive(
        &self,
        request: &PathRequest,
        messages: &mpsc::Sender<Data>,
    ) -> coppice_proto::Result<()> {
        let pack = async {
            let root = self.locate(path_of(request), Follow::Yes).await?;
            if !is_directory(&root.existing()?) {
                return Err(invalid("it is not a folder; transfer it as a file"));
            }
            let mut outgoing = Outgoing::new(messages, &root.existing()?, None);
            let mut walk = Walk::new(&self.client, root, usize::MAX)?;
            while let Some(location) = walk.next_entry().await? {
                let name = walk.relative(&location);
                let packed = self.pack(&name, location.existing()?, &mut outgoing).await;
                packed.map_err(|failure| failure.at(&name))?;
            }
            outgoing.write([BLOCK; 2].as_flattened()).await?;
            outgoing.finish().await
        };
        self.reading("read", path_of(request), pack).await
    }

    /// Unpacks a tar into a directory. If it fails, the entries before stay, and each is whole. It
    /// calls `opened` as [`Self::write_file`] does.
    pub async fn write_archive(
        &self,
        target: &Target,
        incoming: Incoming,
        opened: impl FnOnce(),
    ) -> coppice_proto::Result<()> {
        let path = target.path.as_bytes();
        let unpack = async {
            let owner = Owner::parse(&target.user)?.unwrap_or_default();
            let mode = checked_mode(target.mode)?;
            let (root, is_new) = self.make_directories(&[], path, owner, DIRECTORY_MODE).await?;
            let (root, inode) = (root.inside()?, root.existing()?.inode);
            opened();
            let mut unpacker = Unpacker { files: self, root, is_new, owner, times: Vec::new() };
            let mut members = parse_on_a_thread(incoming);
            while let Some(member) = next_part(&mut members).await? {
                let name = member.name.clone();
                unpacker.add(member).await.map_err(|failure| failure.at(&name))?;
            }
            let mode =
                mode.map(|mode| SetAttributes { inode, mode: Some(mode), ..Default::default() });
            for attributes in unpacker.times.into_iter().chain(mode) {
                self.client.set_attributes(attributes).await?;
            }
            Ok(())
        };
        self.changing("write", path, unpack).await
    }

    async fn pack(
        &self,
        name: &[u8],
        found: Attributes,
        outgoing: &mut Outgoing<'_>,
    ) -> Result<()> {
        if name.len() > PATH_BYTES {
            return Err(Code::TooLarge
                .because(format!("a path has over {PATH_BYTES} bytes"))
                .into());
        }
        match kind_of(&found) {
            Kind::Folder => {
                outgoing.write(&headers(EntryType::Directory, name, &found, b"")?).await
            }
            Kind::Symlink => {
                let target = self.client.read_link(found.inode).await?;
                outgoing.write(&headers(EntryType::Symlink, name, &found, &target)?).await
            }
            Kind::File => {
                let (file, found) = self.open_regular(&found).await?;
                outgoing.write(&headers(EntryType::Regular, name, &found, b"")?).await?;
                self.send_and_close(file, 0..found.size, outgoing).await?;
                let padding = found.size.next_multiple_of(BLOCK.len() as u64) - found.size;
                outgoing.write(&BLOCK[..to_usize(padding)]).await
            }
            Kind::Other => Ok(()),
        }
    }
}

/// All that comes before an entry's content.
fn headers(kind: EntryType, name: &[u8], found: &Attributes, target: &[u8]) -> Result<Vec<u8>> {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(if kind.is_file() { found.size } else { 0 });
    header.set_mode(found.mode & PERMISSIONS);
    header.set_uid(found.uid.into());
    header.set_gid(found.gid.into());
    header.set_mtime((found.modified / NANOSECONDS).try_into().unwrap_or(0));
    let (mut tar, name) = (Builder::new(Vec::new()), OsStr::from_bytes(name));
    // `append_link` tidies a short target, which must stay as it is.
    let appended = match header.set_link_name_literal(target) {
        Ok(()) => tar.append_data(&mut header, name, io::empty()),
        Err(_) => tar.append_link(&mut header, name, OsStr::from_bytes(target)),
    };
    appended.map_err(|error| invalid(error.to_string()))?;
    Ok(std::mem::take(tar.get_mut()))
}

/// An entry of a tar that is being received.
struct Member {
    kind: EntryType,
    name: Bytes,
    /// What a symlink or a hard link leads to.
    target: Bytes,
    mode: u32,
    modified: i64,
    content: Parts<Bytes>,
}

/// What the parsing thread sends: its items, and then `None`. If it fails, the channel has its error
/// or just closes.
type Parts<T> = mpsc::Receiver<coppice_proto::Result<Option<T>>>;

async fn next_part<T>(parts: &mut Parts<T>) -> coppice_proto::Result<Option<T>> {
    parts.recv().await.unwrap_or_else(|| Err(Code::Internal.because("the tar's reader stopped")))
}

struct Unpacker<'a> {
    files: &'a Files,
    /// The `parents` of what the target directory holds.
    root: Vec<Ancestor>,
    is_new: bool,
    owner: Owner,
    times: Vec<SetAttributes>,
}

impl Unpacker<'_> {
    async fn add(&mut self, member: Member) -> Result<()> {
        let Self { files, owner, .. } = *self;
        let Member { kind, name, target, mode, modified, content } = member;
        let dated = SetAttributes { modified: Some(modified), ..SetAttributes::default() };
        match kind {
            EntryType::Directory => self.add_directory(&name, mode, dated).await,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                // A file with no other name is overwritten in one step.
                let is_alone =
                    |found: &Attributes| kind_of(found) == Kind::File && found.links == 1;
                let location = self.make_way(&name, is_alone).await?;
                let content = stream::try_unfold(content, |mut content| async {
                    Ok(next_part(&mut content).await?.map(|piece| (piece, content)))
                });
                let (mode, uid, gid) = (Some(mode), Some(owner.uid), Some(owner.gid));
                files
                    .put_file(&location, SetAttributes { mode, uid, gid, ..dated }, content.boxed())
                    .await
            }
            EntryType::Symlink => {
                let create = owner.create(&self.make_way(&name, |_| false).await?, S_IFLNK | 0o777);
                let inode = files.client.create(Create { target, ..create }).await?.inode;
                Ok(files.client.set_attributes(SetAttributes { inode, ..dated }).await.map(drop)?)
            }
            EntryType::Link => {
                let inode = self.locate(&target, Follow::No).await?.existing()?.inode;
                let location = self.make_way(&name, |found| found.inode == inode).await?;
                if location.found.is_none() {
                    files.client.link(inode, location.parent(), &location.name).await?;
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    async fn add_directory(&mut self, name: &[u8], mode: u32, dated: SetAttributes) -> Result<()> {
        // The target directory keeps its mode if it was there before.
        if names_of(name).next().is_none() && !self.is_new {
            return Ok(());
        }
        self.locate(name, Follow::Yes).await?;
        let (location, _) = self.files.make_directories(&self.root, name, self.owner, mode).await?;
        let inode = location.existing()?.inode;
        self.files
            .client
            .set_attributes(SetAttributes { inode, mode: Some(mode), ..dated })
            .await?;
        if self.times.len() < MAX_DIRECTORY_TIMES {
            self.times.push(SetAttributes { inode, ..dated });
        }
        Ok(())
    }

    /// Finds an entry's place, and removes what is there unless it may `stay`.
    async fn make_way(&self, name: &[u8], stay: impl Fn(&Attributes) -> bool) -> Result<Location> {
        let location = self.locate(name, Follow::No).await?;
        match &location.found {
            Some(found) if is_directory(found) => Err(Errno::EISDIR.into()),
            Some(found) if !stay(found) => {
                self.files.unlink(&location).await?;
                Ok(Location { found: None, ..location })
            }
            _ => Ok(location),
        }
    }

    /// Finds a name inside the target directory, and makes the directories above it.
    async fn locate(&self, name: &[u8], follow: Follow) -> Result<Location> {
        if !names_of(name).any(|name| name == "..") {
            let location = self.files.locate_new(&self.root, name, follow, self.owner).await?;
            if location.inside().as_ref().unwrap_or(&location.parents).starts_with(&self.root) {
                return Ok(location);
            }
        }
        Err(invalid("it leads outside the folder"))
    }
}

/// The `tar` crate blocks. Its thread ends when the upload does, or when nobody takes its entries.
fn parse_on_a_thread(incoming: Incoming) -> Parts<Member> {
    let ((sender, members), runtime) = (mpsc::channel(1), Handle::current());
    tokio::task::spawn_blocking(move || {
        let allowance = Cell::new(HEADER_BYTES);
        let reader = UploadReader { incoming, runtime, piece: Bytes::new(), allowance: &allowance };
        _ = sender.blocking_send(parse(reader, &sender).map(|()| None).map_err(explain));
    });
    members
}

fn parse(
    reader: UploadReader,
    members: &mpsc::Sender<coppice_proto::Result<Option<Member>>>,
) -> io::Result<()> {
    let allowance = reader.allowance;
    let mut archive = Archive::new(reader);
    for entry in archive.entries()? {
        let mut entry = entry?;
        allowance.set(u64::MAX);
        let (pieces, content) = mpsc::channel(4);
        let member = Member {
            kind: entry.header().entry_type(),
            name: Bytes::copy_from_slice(&entry.path_bytes()),
            target: Bytes::copy_from_slice(&entry.link_name_bytes().unwrap_or_default()),
            mode: entry.header().mode().unwrap_or(0o644) & PERMISSIONS,
            modified: entry.header().mtime().unwrap_or(0).cast_signed().saturating_mul(NANOSECONDS),
            content,
        };
        members.blocking_send(Ok(Some(member))).map_err(|_| io::ErrorKind::BrokenPipe)?;
        // An entry that is left out takes none of its content, which is read and dropped.
        let mut unread = entry.size();
        while unread > 0 && !members.is_closed() {
            let mut piece = vec![0; to_usize(unread).min(CHUNK_BYTES)];
            if let Err(error) = entry.read_exact(&mut piece) {
                let error = explain(error);
                _ = pieces.blocking_send(Err(error.clone()));
                return Err(io::Error::other(error));
            }
            unread -= piece.len() as u64;
            _ = pieces.blocking_send(Ok(Some(piece.into())));
        }
        _ = pieces.blocking_send(Ok(None));
        allowance.set(HEADER_BYTES);
    }
    // Read the padding after the last entry, up to the message that ends the upload.
    allowance.set(u64::MAX);
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
}

/// The upload's own error, or else the tar's.
fn explain(error: io::Error) -> Error {
    error
        .downcast()
        .unwrap_or_else(|error| Code::InvalidRequest.because(format!("not a whole tar: {error}")))
}

/// An upload as a blocking reader, which fails once it has used up its allowance.
struct UploadReader<'a> {
    incoming: Incoming,
    runtime: Handle,
    piece: Bytes,
    allowance: &'a Cell<u64>,
}

impl Read for UploadReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.piece.is_empty() {
            let Some(piece) = self.runtime.block_on(self.incoming.next()) else {
                self.incoming = stream::empty().boxed();
                return Ok(0);
            };
            self.piece = piece.map_err(io::Error::other)?;
        }
        let len = self.piece.len().min(buffer.len());
        let left = self.allowance.get().checked_sub(len as u64);
        self.allowance
            .set(left.ok_or_else(|| io::Error::other("an entry's headers exceed 1 MiB"))?);
        self.piece.copy_to_slice(&mut buffer[..len]);
        Ok(len)
    }
}
