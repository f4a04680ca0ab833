//! Typed calls to a session, for a caller on the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use coppice_proto::volumes::{
    Attributes, Close, Create, DATA_BYTES, GetAttributes, GetUsage, Link, Listing, Lookup, Open,
    OpenFile, Publish, Read, ReadDirectory, ReadLink, Remove, Rename, SetAttributes, Truncate,
    Usage, Write, reply::Outcome, request::Operation,
};

use crate::{Errno, Session};

type Result<T> = std::result::Result<T, Errno>;

/// Handles count up from here, clear of a guest's and of other clients'.
static NEXT_HANDLE: AtomicU64 = AtomicU64::new(1 << 63);

/// Makes an operation, and takes the one kind of outcome that it has.
macro_rules! call {
    ($client:expr, $operation:ident($arguments:expr) => $outcome:ident) => {
        match $client.session.call(Operation::$operation($arguments), now()).await? {
            Some(Outcome::$outcome(outcome)) => Ok(outcome),
            _ => Err(Errno::EPROTO),
        }
    };
}

/// Each method is the operation of the same name in `protos/volumes.proto`.
#[derive(Clone)]
pub struct Client {
    session: Arc<Session>,
}

impl Client {
    pub fn new(session: Arc<Session>) -> Self {
        Self { session }
    }

    pub fn session(&self) -> &Arc<Session> {
        &self.session
    }

    pub async fn lookup(&self, parent: u64, name: impl AsRef<[u8]>) -> Result<Attributes> {
        call!(self, Lookup(Lookup { parent, name: owned(name) }) => Attributes)
    }

    pub async fn attributes(&self, inode: u64) -> Result<Attributes> {
        call!(self, GetAttributes(GetAttributes { inode }) => Attributes)
    }

    pub async fn set_attributes(&self, attributes: SetAttributes) -> Result<Attributes> {
        call!(self, SetAttributes(attributes) => Attributes)
    }

    pub async fn read_link(&self, inode: u64) -> Result<Bytes> {
        call!(self, ReadLink(ReadLink { inode }) => Data)
    }

    pub async fn read_directory(&self, inode: u64, after: impl AsRef<[u8]>) -> Result<Listing> {
        call!(self, ReadDirectory(ReadDirectory { inode, after: owned(after) }) => Listing)
    }

    pub async fn usage(&self) -> Result<Usage> {
        call!(self, GetUsage(GetUsage {}) => Usage)
    }

    pub async fn create(&self, create: Create) -> Result<Attributes> {
        call!(self, Create(create) => Attributes)
    }

    pub async fn link(
        &self,
        inode: u64,
        parent: u64,
        name: impl AsRef<[u8]>,
    ) -> Result<Attributes> {
        call!(self, Link(Link { inode, parent, name: owned(name) }) => Attributes)
    }

    pub async fn remove(
        &self,
        parent: u64,
        name: impl AsRef<[u8]>,
        is_directory: bool,
    ) -> Result<()> {
        self.run(Operation::Remove(Remove { parent, name: owned(name), is_directory })).await
    }

    pub async fn rename(&self, rename: Rename) -> Result<()> {
        self.run(Operation::Rename(rename)).await
    }

    /// The file stays open until [`Self::close`], or the session's end.
    pub async fn open(&self, inode: u64) -> Result<(OpenFile, Attributes)> {
        let handle = NEXT_HANDLE.fetch_add(1, Ordering::Relaxed);
        let attributes: Attributes = call!(self, Open(Open { inode, handle }) => Attributes)?;
        Ok((OpenFile { handle, inode, version: attributes.version }, attributes))
    }

    pub async fn read(&self, file: &OpenFile, offset: u64, length: u32) -> Result<Bytes> {
        call!(self, Read(Read { file: Some(*file), offset, length }) => Data)
    }

    /// Writes data of any length, in as many operations as it takes.
    pub async fn write(&self, file: &mut OpenFile, mut offset: u64, mut data: Bytes) -> Result<()> {
        while !data.is_empty() {
            let data = data.split_to(data.len().min(DATA_BYTES));
            let len = data.len() as u64;
            file.version =
                call!(self, Write(Write { file: Some(*file), offset, data }) => Version)?;
            offset += len;
        }
        Ok(())
    }

    pub async fn truncate(&self, file: &mut OpenFile, size: u64) -> Result<()> {
        file.version = call!(self, Truncate(Truncate { file: Some(*file), size }) => Version)?;
        Ok(())
    }

    pub async fn publish(&self, file: &OpenFile) -> Result<()> {
        let now = now();
        self.run(Operation::Publish(Publish { file: Some(*file), modified: now, changed: now }))
            .await
    }

    pub async fn close(&self, file: OpenFile) -> Result<()> {
        self.run(Operation::Close(Close { handle: file.handle })).await
    }

    pub async fn sync(&self) -> Result<()> {
        self.session.sync().await
    }

    async fn run(&self, operation: Operation) -> Result<()> {
        self.session.call(operation, now()).await.map(drop)
    }
}

fn owned(name: impl AsRef<[u8]>) -> Bytes {
    Bytes::copy_from_slice(name.as_ref())
}

fn now() -> i64 {
    let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    since_1970.as_nanos().try_into().unwrap_or(i64::MAX)
}
