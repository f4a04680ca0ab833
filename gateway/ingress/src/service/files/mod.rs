//! Files and directories. A running sandbox's can be changed, and a volume's. [`read`] has the reads.

mod procfs;
mod read;
mod volume;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::{
    Code, Result,
    agent::{
        AttributesRequest, Done, Entry, MoveRequest, PathRequest, Upload,
        upload::{Part, Target},
    },
    api::GuestPath,
    cluster::MakeFolderRequest,
    limits::CHUNK_BYTES,
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

pub use self::read::FileSource;
use self::volume::{VolumeAccess, VolumeConnection};
use super::{
    agents::{
        AgentConnection, Agents,
        untrusted::{self, Peer},
    },
    caller::Caller,
    check::{self, path_request},
    disks::Disks,
    ids::{SandboxRef, VolumeRef},
    leader::Leader,
    routes::Routes,
    streams::{StreamLimit, drain_in_background},
};
use crate::limits::Limits;

pub struct Files {
    pub(super) leader: Leader,
    pub(super) routes: Arc<Routes>,
    pub(super) agents: Arc<Agents>,
    pub(super) disks: Arc<Disks>,
    pub(super) streams: StreamLimit,
    pub(super) limits: Limits,
}

/// What a transfer carries.
#[derive(Clone, Copy)]
pub enum Content {
    File,
    /// A directory, as a tar.
    Archive,
}

/// Where files are changed.
#[derive(Clone, Copy)]
pub enum FileTarget<'a> {
    /// A sandbox's VM, which is woken as for any request.
    Sandbox(&'a SandboxRef),
    Volume(&'a VolumeRef),
}

impl<'a> From<&'a SandboxRef> for FileTarget<'a> {
    fn from(sandbox: &'a SandboxRef) -> Self {
        Self::Sandbox(sandbox)
    }
}

impl<'a> From<&'a VolumeRef> for FileTarget<'a> {
    fn from(volume: &'a VolumeRef) -> Self {
        Self::Volume(volume)
    }
}

/// What takes one attempt at a change.
enum FileWriter {
    Agent(AgentConnection),
    Volume(VolumeConnection),
}

impl FileWriter {
    fn peer(&self) -> Peer {
        match self {
            Self::Agent(_) => Peer::Agent,
            Self::Volume(_) => Peer::Volume,
        }
    }
}

/// Calls the method that both writers have under this name.
macro_rules! call_writer {
    ($writer:ident.$method:ident($message:expr)) => {
        $writer.peer().reply(match &$writer {
            FileWriter::Agent(agent) => agent.client().$method(agent.request($message)).await,
            FileWriter::Volume(volume) => volume.client().$method(volume.request($message)).await,
        })
    };
}

impl Files {
    /// Reads nothing of `body` until the target is open, so that opening it can be retried.
    pub async fn upload<'a>(
        &self,
        caller: &Caller,
        target: impl Into<FileTarget<'a>>,
        content: Content,
        at: GuestPath,
        body: BoxStream<'_, Result<Bytes>>,
    ) -> Result<()> {
        if matches!(content, Content::File) && at.path.ends_with('/') {
            return Err(check::invalid("`path` ends in `/`, as a folder's does; name the file"));
        }
        let mode = at.mode;
        let PathRequest { path, user, .. } = path_request(at)?;
        let first = &Upload { part: Some(Part::Target(Target { path, user, mode })) };
        let _permit = self.streams.acquire()?;
        let opened = self.change(caller, target.into(), |writer| async move {
            let (parts, queued) = mpsc::channel(2);
            let all = tokio_stream::once(first.clone()).chain(ReceiverStream::new(queued));
            let mut replies = match content {
                Content::File => call_writer!(writer.write_file(all)),
                Content::Archive => call_writer!(writer.write_archive(all)),
            }?;
            acknowledged(writer.peer(), writer.peer().next_message(&mut replies).await?)?;
            Ok((parts, replies, writer))
        });
        let (parts, replies, writer) = opened.await?;
        let sent = transfer(writer.peer(), body, parts, replies, self.limits.response_timeout);
        match (sent.await, writer) {
            (Err(error), FileWriter::Agent(agent)) => {
                Err(self.agents.explain_eviction(caller, &agent.placement.sandbox, error).await)
            }
            (sent, _) => sent,
        }
    }

    pub fn upload_batch<'a>(&'a self, caller: &Caller, sandbox: &'a SandboxRef) -> UploadBatch<'a> {
        let mut caller = caller.clone();
        caller.call.sync = Some(false);
        UploadBatch { files: self, caller, sandbox, generation: None }
    }

    /// Returns the directory, and whether it had to be created.
    pub async fn make_dir<'a>(
        &self,
        caller: &Caller,
        target: impl Into<FileTarget<'a>>,
        at: GuestPath,
    ) -> Result<(Entry, bool)> {
        let request = &path_request(at)?;
        let sandbox = match target.into() {
            FileTarget::Sandbox(sandbox) => sandbox,
            FileTarget::Volume(volume) => {
                let PathRequest { path, user, .. } = request.clone();
                let request = MakeFolderRequest { path, user, mode: None };
                return self.make_volume_dir(caller, volume, &request).await;
            }
        };
        let folder = self.agents.call(caller, sandbox, |agent| async move {
            let request = agent.request(request.clone());
            untrusted::reply(agent.client().make_folder(request).await)
        });
        let folder = folder.await?;
        let entry =
            folder.entry.ok_or_else(|| untrusted::protocol_violation("a folder with no entry"))?;
        Ok((entry, folder.made))
    }

    pub async fn rename<'a>(
        &self,
        caller: &Caller,
        target: impl Into<FileTarget<'a>>,
        source: GuestPath,
        destination: String,
        overwrite: bool,
    ) -> Result<Entry> {
        let (path, user) = (check::path("source", source.path)?, check::user(source.user)?);
        let request = &MoveRequest {
            source: Some(PathRequest { path, user, ..PathRequest::default() }),
            destination: check::path("destination", destination)?,
            overwrite,
        };
        let entry = self.change(caller, target.into(), |writer| async move {
            call_writer!(writer.r#move(request.clone()))
        });
        entry.await
    }

    pub async fn remove<'a>(
        &self,
        caller: &Caller,
        target: impl Into<FileTarget<'a>>,
        at: GuestPath,
    ) -> Result<()> {
        let request = &path_request(at)?;
        let done = self.change(caller, target.into(), |writer| async move {
            call_writer!(writer.remove_file(request.clone()))
        });
        done.await.map(drop)
    }

    /// `attempt` runs again only if it has had no effect.
    async fn change<T, F: Future<Output = Result<T>>>(
        &self,
        caller: &Caller,
        target: FileTarget<'_>,
        attempt: impl Fn(FileWriter) -> F,
    ) -> Result<T> {
        match target {
            FileTarget::Sandbox(sandbox) => {
                self.agents.call(caller, sandbox, |agent| attempt(FileWriter::Agent(agent))).await
            }
            FileTarget::Volume(volume) => {
                let on_worker = |server| attempt(FileWriter::Volume(server));
                self.call_volume(caller, volume, VolumeAccess::Write, on_worker).await
            }
        }
    }

    /// Adds to a file's extended attributes. Names are given without their `user.` prefix.
    async fn set_attributes(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        at: GuestPath,
        attributes: BTreeMap<String, Bytes>,
    ) -> Result<Entry> {
        let request = &AttributesRequest { file: Some(path_request(at)?), attributes };
        let entry = self.agents.call_repeatable(caller, sandbox, |agent| async move {
            let request = agent.request(request.clone());
            untrusted::reply(agent.client().set_attributes(request).await)
        });
        entry.await
    }
}

/// Uploads that share one sync of the sandbox's disk. The files are durable only once
/// [`Self::sync`] has succeeded.
pub struct UploadBatch<'a> {
    files: &'a Files,
    caller: Caller,
    sandbox: &'a SandboxRef,
    /// The sandbox's generation when the first file was written.
    generation: Option<u32>,
}

impl UploadBatch<'_> {
    /// Makes a new file, so the attributes of one that it replaces are gone.
    pub async fn write(
        &mut self,
        at: GuestPath,
        attributes: BTreeMap<String, Bytes>,
        content: BoxStream<'_, Result<Bytes>>,
    ) -> Result<Entry> {
        let Self { files, caller, sandbox, generation } = self;
        files.upload(caller, *sandbox, Content::File, at.clone(), content).await?;
        let placement = files.routes.cached(caller, sandbox);
        *generation = generation.or(placement.map(|placement| placement.sandbox.generation));
        files.set_attributes(caller, sandbox, at, attributes).await
    }

    /// The sync is requested through a `Stat` call, which workers of every release serve.
    pub async fn sync(self) -> Result<()> {
        let Self { files, mut caller, sandbox, generation } = self;
        caller.call.sync = Some(true);
        let synced = files.agents.call_repeatable(&caller, sandbox, |agent| async move {
            if generation.is_some_and(|first| first != agent.placement.sandbox.generation) {
                return Err(Code::HistoryChanged.because(
                    "the sandbox was rolled back or rebooted during the upload; send it again",
                ));
            }
            let root = PathRequest { path: "/".into(), user: "0".into(), raw_path: Bytes::new() };
            untrusted::reply(agent.client().stat(agent.request(root)).await)
        });
        synced.await.map(drop)
    }
}

/// Sends the body to an open target, and waits for the peer to commit the file.
async fn transfer(
    peer: Peer,
    body: BoxStream<'_, Result<Bytes>>,
    parts: mpsc::Sender<Upload>,
    mut replies: Streaming<Done>,
    limit: Duration,
) -> Result<()> {
    let ended_early = || peer.protocol_violation("it stopped an upload before its end");
    let whole = tokio::select! {
        biased;
        whole = send(peer, body, parts, limit) => whole?,
        // An early error, such as a full disk, is reported at once, however much the client has
        // left to send.
        early = peer.next_message(&mut replies) => return early.and(Err(ended_early())),
    };
    acknowledged(peer, with_stall_timeout(peer, limit, peer.next_message(&mut replies)).await??)?;
    drain_in_background(replies);
    whole.then_some(()).ok_or_else(ended_early)
}

/// Returns whether the peer took the whole body. `end` makes it commit the file, so that is sent only
/// after a complete body.
async fn send(
    peer: Peer,
    mut body: BoxStream<'_, Result<Bytes>>,
    parts: mpsc::Sender<Upload>,
    limit: Duration,
) -> Result<bool> {
    let send = |part| with_stall_timeout(peer, limit, parts.send(Upload { part: Some(part) }));
    while let Some(mut bytes) = body.try_next().await? {
        while !bytes.is_empty() {
            if send(Part::Data(bytes.split_to(bytes.len().min(CHUNK_BYTES)))).await?.is_err() {
                return Ok(false);
            }
        }
    }
    Ok(send(Part::End(Done {})).await?.is_ok())
}

/// Times out one step of a transfer. An agent can pass the worker's health probes and still stall a
/// transfer for ever.
async fn with_stall_timeout<T>(
    peer: Peer,
    limit: Duration,
    step: impl Future<Output = T>,
) -> Result<T> {
    timeout(limit, step).await.map_err(|_| peer.stalled(limit))
}

fn acknowledged(peer: Peer, reply: Option<Done>) -> Result<()> {
    reply.map(drop).ok_or_else(|| peer.protocol_violation("it left an upload unanswered"))
}
