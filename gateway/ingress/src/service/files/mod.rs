//! Files and directories. Only a running sandbox's can be changed, and [`read`] has the reads.

mod procfs;
mod read;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::{
    Code, Result,
    agent::{
        AttributesRequest, Done, Entry, MoveRequest, PathRequest, Upload,
        upload::{Part, Target},
    },
    api::GuestPath,
    limits::CHUNK_BYTES,
};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

pub use self::read::FileSource;
use super::{
    agents::{
        Agents,
        untrusted::{self, Peer},
    },
    caller::Caller,
    check::{self, path_request},
    disks::Disks,
    ids::SandboxRef,
    routes::Routes,
    streams::{StreamLimit, drain_in_background},
};
use crate::limits::Limits;

pub struct Files {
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

impl Files {
    /// Reads nothing of `body` until the target is open, so that opening it can be retried.
    pub async fn upload(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        content: Content,
        at: GuestPath,
        body: BoxStream<'_, Result<Bytes>>,
    ) -> Result<()> {
        if matches!(content, Content::File) && at.path.ends_with('/') {
            return Err(check::invalid("`path` ends in `/`, as a folder's does; name the file"));
        }
        let mode = at.mode;
        let PathRequest { path, user, .. } = path_request(at)?;
        let target = &Upload { part: Some(Part::Target(Target { path, user, mode })) };
        let _permit = self.streams.acquire()?;
        let opened = self.agents.call(caller, sandbox, |agent| async move {
            let (parts, queued) = mpsc::channel(2);
            let all = tokio_stream::once(target.clone()).chain(ReceiverStream::new(queued));
            let request = agent.request(all);
            let mut replies = untrusted::reply(match content {
                Content::File => agent.client().write_file(request).await,
                Content::Archive => agent.client().write_archive(request).await,
            })?;
            acknowledged(untrusted::next_message(&mut replies).await?)?;
            Ok((parts, replies, agent.placement))
        });
        let (parts, replies, placement) = opened.await?;
        match transfer(body, parts, replies, self.limits.response_timeout).await {
            Ok(()) => Ok(()),
            Err(error) => {
                Err(self.agents.explain_eviction(caller, &placement.sandbox, error).await)
            }
        }
    }

    pub fn upload_batch<'a>(&'a self, caller: &Caller, sandbox: &'a SandboxRef) -> UploadBatch<'a> {
        let mut caller = caller.clone();
        caller.call.sync = Some(false);
        UploadBatch { files: self, caller, sandbox, generation: None }
    }

    /// Returns the directory, and whether it had to be created.
    pub async fn make_dir(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        at: GuestPath,
    ) -> Result<(Entry, bool)> {
        let request = &path_request(at)?;
        let folder = self.agents.call(caller, sandbox, |agent| async move {
            let request = agent.request(request.clone());
            untrusted::reply(agent.client().make_folder(request).await)
        });
        let folder = folder.await?;
        let entry =
            folder.entry.ok_or_else(|| untrusted::protocol_violation("a folder with no entry"))?;
        Ok((entry, folder.made))
    }

    pub async fn rename(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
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
        let entry = self.agents.call(caller, sandbox, |agent| async move {
            untrusted::reply(agent.client().r#move(agent.request(request.clone())).await)
        });
        entry.await
    }

    pub async fn remove(&self, caller: &Caller, sandbox: &SandboxRef, at: GuestPath) -> Result<()> {
        let request = &path_request(at)?;
        let done = self.agents.call(caller, sandbox, |agent| async move {
            let request = agent.request(request.clone());
            untrusted::reply(agent.client().remove_file(request).await)
        });
        done.await.map(drop)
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
        files.upload(caller, sandbox, Content::File, at.clone(), content).await?;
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

/// Sends the body to an open target, and waits for the agent to commit the file.
async fn transfer(
    body: BoxStream<'_, Result<Bytes>>,
    parts: mpsc::Sender<Upload>,
    mut replies: Streaming<Done>,
    limit: Duration,
) -> Result<()> {
    let whole = tokio::select! {
        biased;
        whole = send(body, parts, limit) => whole?,
        // An early error, such as a full disk, is reported at once, however much the client has
        // left to send.
        early = untrusted::next_message(&mut replies) => return early.and(Err(ended_early())),
    };
    acknowledged(with_stall_timeout(limit, untrusted::next_message(&mut replies)).await??)?;
    drain_in_background(replies);
    whole.then_some(()).ok_or_else(ended_early)
}

/// Returns whether the agent took the whole body. `end` makes the agent commit the file, so it is
/// sent only after a complete body.
async fn send(
    mut body: BoxStream<'_, Result<Bytes>>,
    parts: mpsc::Sender<Upload>,
    limit: Duration,
) -> Result<bool> {
    while let Some(mut bytes) = body.try_next().await? {
        while !bytes.is_empty() {
            let data = Part::Data(bytes.split_to(bytes.len().min(CHUNK_BYTES)));
            if with_stall_timeout(limit, parts.send(Upload { part: Some(data) })).await?.is_err() {
                return Ok(false);
            }
        }
    }
    Ok(with_stall_timeout(limit, parts.send(Upload { part: Some(Part::End(Done {})) }))
        .await?
        .is_ok())
}

/// Times out one step of a transfer. An agent can pass the worker's health probes and still stall a
/// transfer for ever.
async fn with_stall_timeout<T>(limit: Duration, step: impl Future<Output = T>) -> Result<T> {
    timeout(limit, step).await.map_err(|_| Peer::Agent.stalled(limit))
}

fn acknowledged(reply: Option<Done>) -> Result<()> {
    reply.map(drop).ok_or_else(|| untrusted::protocol_violation("it left an upload unanswered"))
}

fn ended_early() -> coppice_proto::Error {
    untrusted::protocol_violation("it stopped an upload before its end")
}
