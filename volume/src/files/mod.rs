//! A volume's files by path, for the API. The calls take and give the agent's messages, and answer
//! as an agent does. `protos/volume_files.proto` says what differs.
//!
//! Everything goes through a [`Client`], so no path can leave the volume, and a back end needs to
//! know nothing of this.

mod archive;
mod failure;
mod resolve;
mod transfer;
mod walk;

use bytes::Bytes;
use coppice_proto::agent::entry::{Kind, Link};
use coppice_proto::agent::{
    DESCRIPTION_BYTES, Entry, Folder, LIST_DEPTH, ListRequest, Listing, MoveRequest, PathRequest,
};
use coppice_proto::cluster::{MakeFolderRequest, SetMetadataRequest};
use coppice_proto::volumes::{Attributes, Rename, SetAttributes};
use nix::libc::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};
use prost::Message;

pub use transfer::Incoming;

use crate::validate::PERMISSIONS;
use crate::{Client, Errno};
use failure::{Failure, Result, invalid};
use resolve::{DIRECTORY_MODE, Follow, Location, Owner};
use walk::{Step, Walk};

const PAGE_ENTRIES: u32 = 1000;

/// A change is committed before its call returns. So is whatever a failed one had done.
#[derive(Clone)]
pub struct Files {
    client: Client,
}

impl Files {
    pub fn new(client: Client) -> Self {
        Self { client }
    }

    pub async fn stat(&self, request: &PathRequest) -> coppice_proto::Result<Entry> {
        let path = path_of(request);
        let stat = async { self.describe(&self.locate(path, Follow::No).await?).await };
        self.reading("find", path, stat).await
    }

    pub async fn list(&self, request: ListRequest) -> coppice_proto::Result<Listing> {
        let ListRequest { folder, depth, after, limit } = request;
        let folder = folder.unwrap_or_default();
        let list = async {
            let root = self.locate(path_of(&folder), Follow::Yes).await?;
            let mut walk = Walk::new(&self.client, root, depth.clamp(1, LIST_DEPTH) as usize)?;
            walk.skip_past(&after).await?;
            let (mut listing, mut bytes, mut last) = (Listing::default(), 0, Vec::new());
            while let Some(location) = walk.next_entry().await? {
                let is_full = listing.entries.len() >= limit.clamp(1, PAGE_ENTRIES) as usize;
                if is_full || bytes > DESCRIPTION_BYTES / 2 {
                    return Ok(Listing { next: last.into(), ..listing });
                }
                let entry = self.describe(&location).await?;
                (bytes, last) = (bytes + entry.encoded_len(), walk.relative(&location));
                listing.entries.push(entry);
            }
            Ok(listing)
        };
        self.reading("list", path_of(&folder), list).await
    }

    pub async fn make_folder(&self, request: &MakeFolderRequest) -> coppice_proto::Result<Folder> {
        let path = request.path.as_bytes();
        let make = async {
            let owner = Owner::parse(&request.user)?.unwrap_or_default();
            let mode = checked_mode(request.mode)?.unwrap_or(DIRECTORY_MODE);
            let (location, made) = self.make_directories(&[], path, owner, mode).await?;
            Ok(Folder { entry: Some(self.describe(&location).await?), made })
        };
        self.changing("make the folder", path, make).await
    }

    /// Removes a file, a symlink itself, or a directory with all that it holds.
    pub async fn remove(&self, request: &PathRequest) -> coppice_proto::Result<()> {
        let path = path_of(request);
        let remove = async {
            let root = self.locate(path, Follow::No).await?.unless_root()?;
            if !is_directory(&root.existing()?) {
                return self.unlink(&root).await;
            }
            let mut walk = Walk::new(&self.client, root, usize::MAX)?;
            while let Some(step) = walk.next().await? {
                match step {
                    Step::Enter(location) if is_directory(&location.existing()?) => {}
                    Step::Enter(location) | Step::Leave(location) => self.unlink(&location).await?,
                }
            }
            Ok(())
        };
        self.changing("remove", path, remove).await
    }

    pub async fn rename(&self, request: MoveRequest) -> coppice_proto::Result<Entry> {
        let MoveRequest { source, destination, overwrite } = request;
        let source = source.unwrap_or_default();
        let rename = async {
            let owner = Owner::parse(&source.user)?.unwrap_or_default();
            let from = self.locate(path_of(&source), Follow::No).await?.unless_root()?;
            from.existing()?;
            let to = self.locate_new(&[], destination.as_bytes(), Follow::No, owner).await?;
            let to = to.unless_root()?;
            let rename = Rename {
                parent: from.parent(),
                name: from.name,
                new_parent: to.parent(),
                new_name: to.name.clone(),
                no_replace: !overwrite,
            };
            match self.client.rename(rename).await {
                Err(Errno::EINVAL) => return Err(invalid("the destination is inside it")),
                renamed => renamed?,
            }
            let found = Some(self.client.lookup(to.parent(), &to.name).await?);
            self.describe(&Location { found, ..to }).await
        };
        self.changing("move", path_of(&source), rename).await
    }

    pub async fn set_metadata(&self, request: &SetMetadataRequest) -> coppice_proto::Result<Entry> {
        let SetMetadataRequest { ref path, mode, uid, gid } = *request;
        let set = async {
            let (mode, location) =
                (checked_mode(mode)?, self.locate(path.as_bytes(), Follow::Yes).await?);
            let inode = location.existing()?.inode;
            let new = SetAttributes { inode, mode, uid, gid, ..SetAttributes::default() };
            let found = Some(self.client.set_attributes(new).await?);
            self.describe(&Location { found, ..location }).await
        };
        self.changing("change", path.as_bytes(), set).await
    }

    /// Removes one name. One that has gone meanwhile is no error.
    async fn unlink(&self, location: &Location) -> Result<()> {
        let is_directory = is_directory(&location.existing()?);
        match self.client.remove(location.parent(), &location.name, is_directory).await {
            Err(Errno::ENOENT) => Ok(()),
            removed => Ok(removed?),
        }
    }

    async fn describe(&self, location: &Location) -> Result<Entry> {
        let mut entry = entry_of(location)?;
        if entry.kind() == Kind::Symlink {
            let target = self.client.read_link(location.existing()?.inode).await?;
            let end = self.resolve(&location.parents, &location.name, Follow::Yes, None).await;
            let resolved = end.and_then(|end| entry_of(&end)).ok().map(Box::new);
            let target = String::from_utf8_lossy(&target).into_owned();
            entry.link = Some(Box::new(Link { target, resolved }));
        }
        Ok(entry)
    }

    /// Awaits `work`. If it fails, the error says that one cannot `verb` the path.
    async fn reading<T>(
        &self,
        verb: &str,
        path: &[u8],
        work: impl Future<Output = Result<T>>,
    ) -> coppice_proto::Result<T> {
        let explain =
            |failure: Failure| failure.explain(verb, path, self.client.session().backend().stall());
        work.await.map_err(explain)
    }

    /// Like [`Self::reading`], and then waits for the commit.
    async fn changing<T>(
        &self,
        verb: &str,
        path: &[u8],
        work: impl Future<Output = Result<T>>,
    ) -> coppice_proto::Result<T> {
        let commit = async {
            let (outcome, synced) = (work.await, self.client.sync().await);
            outcome.and_then(|done| Ok(synced.map(|()| done)?))
        };
        self.reading(verb, path, commit).await
    }
}

fn path_of(request: &PathRequest) -> &[u8] {
    if request.raw_path.is_empty() { request.path.as_bytes() } else { &request.raw_path }
}

fn checked_mode(mode: Option<u32>) -> Result<Option<u32>> {
    match mode {
        Some(mode) if mode > PERMISSIONS => Err(invalid(format!("mode {mode:o} is above 7777"))),
        mode => Ok(mode),
    }
}

fn kind_of(attributes: &Attributes) -> Kind {
    match attributes.mode & S_IFMT {
        S_IFREG => Kind::File,
        S_IFDIR => Kind::Folder,
        S_IFLNK => Kind::Symlink,
        _ => Kind::Other,
    }
}

fn is_directory(attributes: &Attributes) -> bool {
    kind_of(attributes) == Kind::Folder
}

/// Describes a file, but not what a symlink leads to.
fn entry_of(location: &Location) -> Result<Entry> {
    let (found, path) = (location.existing()?, location.path());
    Ok(Entry {
        path: String::from_utf8_lossy(&path).into_owned(),
        raw_path: if str::from_utf8(&path).is_ok() { Bytes::new() } else { path.into() },
        kind: kind_of(&found).into(),
        size: found.size,
        mode: found.mode & PERMISSIONS,
        uid: found.uid,
        gid: found.gid,
        owner: found.uid.to_string(),
        group: found.gid.to_string(),
        modified_unix_ms: (found.modified / 1_000_000).try_into().unwrap_or(0),
        ..Entry::default()
    })
}
