//! Reads of files and directories. A VM's agent, the reader of a stored disk and a volume's server
//! answer with the same messages, so all take the same path from here on.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use coppice_proto::{
    Code, Error, Result,
    agent::{DESCRIPTION_BYTES, Entry, LIST_DEPTH, ListRequest, PathRequest, RangeRequest},
    api::{GuestPath, Page},
    cluster::Scope,
    disks::{OpenRequest, Subject, open_request::Purpose},
    limits::AGENT_MESSAGE_BYTES,
};

use super::{
    Content, Files, procfs,
    volume::{VolumeAccess, VolumeConnection},
};
use crate::service::{
    agents::{
        AgentConnection, unavailable_reason,
        untrusted::{Peer, Reply},
    },
    caller::Caller,
    check,
    disks::ReaderConnection,
    download::{DataStream, Download, Range},
    ids::{SandboxRef, SnapshotRef, VolumeRef},
    leader::leader_too_old,
    paging::Paging,
};

/// What files are read from.
#[derive(Clone, Copy)]
pub enum FileSource<'a> {
    /// A sandbox's VM. It is woken as for any request, and a sandbox that has none is an error.
    Vm(&'a SandboxRef),
    /// The same, but a sandbox that stays suspended, has failed, or was deleted with `history_s` is
    /// read from its stored disk.
    Sandbox(&'a SandboxRef),
    Snapshot(&'a SnapshotRef),
    Volume(&'a VolumeRef),
}

/// What answers one attempt at a read.
enum FileServer {
    Agent(AgentConnection),
    Reader(ReaderConnection),
    Volume(VolumeConnection),
}

impl FileServer {
    /// Refuses a download that could show variables to a key that may not see them. A stored disk
    /// has no processes.
    async fn check_download(&self, caller: &Caller, path: &PathRequest) -> Result<()> {
        match self {
            Self::Agent(agent) if !caller.grant().allows(Scope::Use) => {
                Box::pin(procfs::refuse(agent, path)).await
            }
            _ => Ok(()),
        }
    }
}

/// Calls the method that every server has under this name, for messages of at most `$bytes`.
macro_rules! call_server {
    ($server:ident.$method:ident($request:expr), $bytes:expr) => {
        match $server {
            FileServer::Agent(agent) => {
                let mut client = agent.client().max_decoding_message_size($bytes);
                Peer::Agent.read_reply(client.$method(agent.request($request.clone())).await)
            }
            FileServer::Volume(volume) => {
                let mut client = volume.client().max_decoding_message_size($bytes);
                Peer::Volume.read_reply(client.$method(volume.request($request.clone())).await)
            }
            FileServer::Reader(reader) => {
                let mut client = reader.client().max_decoding_message_size($bytes);
                reader.reply(client.$method(reader.request($request.clone())).await)
            }
        }
    };
}

impl Files {
    pub async fn download(
        &self,
        caller: &Caller,
        source: FileSource<'_>,
        content: Content,
        at: GuestPath,
    ) -> Result<Download> {
        let request = &check::read_request(at)?;
        let permit = self.streams.acquire()?;
        let stream = self.read(caller, source, request, |server| async move {
            server.check_download(caller, request).await?;
            let reply = match content {
                Content::File => call_server!(server.read_file(request), AGENT_MESSAGE_BYTES),
                Content::Archive => call_server!(server.read_archive(request), AGENT_MESSAGE_BYTES),
            };
            DataStream::begin(reply?).await
        });
        stream.await?.into_download(None, permit, self.limits.response_timeout)
    }

    pub async fn download_range(
        &self,
        caller: &Caller,
        source: FileSource<'_>,
        at: GuestPath,
        range: Range,
    ) -> Result<Download> {
        let (offset, length) = match range {
            Range::From { offset, length } => (Some(offset), length),
            Range::Last(length) => (None, Some(length)),
        };
        let file = &check::read_request(at)?;
        let request = &RangeRequest { file: Some(file.clone()), offset, length };
        let permit = self.streams.acquire()?;
        let stream = self.read(caller, source, file, |server| async move {
            server.check_download(caller, file).await?;
            let reply = call_server!(server.read_range(request), AGENT_MESSAGE_BYTES);
            DataStream::begin(reply?).await
        });
        stream.await?.into_download(Some(range), permit, self.limits.response_timeout)
    }

    pub async fn stat(
        &self,
        caller: &Caller,
        source: FileSource<'_>,
        at: GuestPath,
    ) -> Result<Reply<Entry>> {
        let request = &check::read_request(at)?;
        let entry = self.read(caller, source, request, |server| async move {
            call_server!(server.stat(request), AGENT_MESSAGE_BYTES)
        });
        entry.await
    }

    pub async fn list(
        &self,
        caller: &Caller,
        source: FileSource<'_>,
        at: GuestPath,
        depth: Option<u32>,
        paging: Paging,
    ) -> Result<Page<Entry>> {
        let limit = paging.checked_limit()?;
        let after = BASE64.decode(paging.cursor.unwrap_or_default());
        let folder = check::read_request(at)?;
        let request = &ListRequest {
            folder: Some(folder.clone()),
            depth: check::within("depth", depth.unwrap_or(1), 1..=LIST_DEPTH)?,
            after: after.map_err(|_| check::foreign_cursor())?.into(),
            limit,
        };
        let listing = self.read(caller, source, &folder, |server| async move {
            call_server!(server.list_folder(request), DESCRIPTION_BYTES)
        });
        let Reply { message: listing, peer, may_be_behind } = listing.await?;
        if listing.entries.len() > limit as usize {
            return Err(peer.protocol_violation("more entries than were asked for"));
        }
        if !listing.next.is_empty() && listing.next == request.after {
            return Err(peer.protocol_violation("a page that leads back to itself"));
        }
        let next = (!listing.next.is_empty()).then(|| BASE64.encode(listing.next));
        let mut page = Page::new(listing.entries, next);
        page.may_be_behind = may_be_behind;
        Ok(page)
    }

    async fn read<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        source: FileSource<'_>,
        path: &PathRequest,
        attempt: impl Fn(FileServer) -> F,
    ) -> Result<T> {
        let in_vm = |agent| attempt(FileServer::Agent(agent));
        let subject = match source {
            FileSource::Vm(sandbox) => {
                return self.agents.call_repeatable(caller, sandbox, in_vm).await;
            }
            // A path in base64 asks for the stored disk. An agent could take it only if it were UTF-8.
            FileSource::Sandbox(sandbox) if !path.raw_path.is_empty() => {
                Subject::sandbox(sandbox.as_str())
            }
            FileSource::Sandbox(sandbox) => {
                match self.agents.call_unless_stored(caller, sandbox, in_vm).await? {
                    Some(reply) => return Ok(reply),
                    None => Subject::sandbox(sandbox.as_str()),
                }
            }
            FileSource::Snapshot(snapshot) => Subject::snapshot(&snapshot.0),
            FileSource::Volume(volume) => {
                let on_worker = |server| attempt(FileServer::Volume(server));
                return self.call_volume(caller, volume, VolumeAccess::Read, on_worker).await;
            }
        };
        let open = OpenRequest {
            purpose: Purpose::Files.into(),
            subject: Some(subject),
            ..OpenRequest::default()
        };
        let read = self.disks.call(caller, &open, |reader| attempt(FileServer::Reader(reader)));
        match (read.await, source) {
            // Until the fleet can read disks, the sandbox's state is the cause, and a resume the cure.
            (Err(error), FileSource::Sandbox(sandbox)) if needs_upgrade(&error) => {
                let placement = self.routes.fetch(caller, sandbox).await?;
                Err(unavailable_reason(&placement.sandbox).unwrap_or(error))
            }
            (reply, _) => reply,
        }
    }
}

fn needs_upgrade(error: &Error) -> bool {
    error.code == Code::NoCompatibleWorker || *error == leader_too_old()
}
