//! Files and archives, passed through a chunk at a time.

use std::{pin::pin, time::Duration};

use async_stream::try_stream;
use bytes::Bytes;
use coppice_proto::{
    Code, Result,
    agent::{
        Done, PathRequest, Upload,
        upload::{Part, Target},
    },
    api::GuestPath,
    limits::CHUNK_BYTES,
};
use futures::{Stream, StreamExt, TryStreamExt, stream::BoxStream};
use tokio::{sync::mpsc, time::timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::{Caller, Operations, channel, check, distrust};

/// Ends in an error unless it is whole.
pub type Download = BoxStream<'static, Result<Bytes>>;

/// What a transfer carries.
#[derive(Clone, Copy)]
pub enum Content {
    File,
    /// A folder, as a tar.
    Archive,
}

impl Operations {
    /// The permission bits of the file or folder, and its content.
    pub async fn download(
        &self,
        caller: &Caller,
        sandbox: &str,
        content: Content,
        at: GuestPath,
    ) -> Result<(Option<u32>, Download)> {
        let request = &path_request(at)?;
        let place = self.open_stream()?;
        let opened =
            self.reach_repeatable(caller, sandbox, Duration::ZERO, |workspace| async move {
                let request = workspace.request(request.clone());
                let mut stream = distrust::answer(match content {
                    Content::File => workspace.client().read_file(request).await,
                    Content::Archive => workspace.client().read_archive(request).await,
                })?;
                // Until the first piece, a failure can still be answered as one.
                Ok((distrust::next(&mut stream).await?, stream))
            });
        let (mut next, mut stream) = opened.await?;
        let mode = next.as_ref().and_then(|data| data.mode).map(|mode| mode & 0o7777);
        let limit = self.limits.answer_time;
        let pieces = try_stream! {
            let _place = place;
            while let Some(data) = next {
                yield data.bytes;
                next = moving(limit, distrust::next(&mut stream)).await??;
            }
        };
        Ok((mode, pieces.boxed()))
    }

    /// Reads nothing of `body` until the target is open, so that the call can be made again.
    pub async fn upload(
        &self,
        caller: &Caller,
        sandbox: &str,
        content: Content,
        at: GuestPath,
        body: impl Stream<Item = Result<Bytes>>,
    ) -> Result<()> {
        if matches!(content, Content::File) && at.path.ends_with('/') {
            return Err(check::invalid("`path` ends in `/`, as a folder's does; name the file"));
        }
        let mode = at.mode;
        let PathRequest { path, user } = path_request(at)?;
        let target = &Upload { part: Some(Part::Target(Target { path, user, mode })) };
        let _place = self.open_stream()?;
        let opened = self.reach(caller, sandbox, |workspace| async move {
            let (parts, queued) = mpsc::channel(2);
            let all = tokio_stream::once(target.clone()).chain(ReceiverStream::new(queued));
            let request = workspace.request(all);
            let mut answers = distrust::answer(match content {
                Content::File => workspace.client().write_file(request).await,
                Content::Archive => workspace.client().write_archive(request).await,
            })?;
            acknowledged(distrust::next(&mut answers).await?)?;
            Ok((parts, answers, workspace.placement))
        });
        let (parts, answers, placement) = opened.await?;
        match transfer(body, parts, answers, self.limits.answer_time).await {
            Ok(()) => Ok(()),
            Err(error) => Err(self.explain_eviction(caller, &placement.sandbox, error).await),
        }
    }

    pub async fn remove_file(&self, caller: &Caller, sandbox: &str, at: GuestPath) -> Result<()> {
        let request = &path_request(at)?;
        let done = self.reach(caller, sandbox, |workspace| async move {
            let request = workspace.request(request.clone());
            distrust::answer(workspace.client().remove_file(request).await)
        });
        done.await.map(drop)
    }
}

/// Sends the body to a target that is open, and waits for the agent to keep it.
async fn transfer(
    body: impl Stream<Item = Result<Bytes>>,
    parts: mpsc::Sender<Upload>,
    mut answers: Streaming<Done>,
    limit: Duration,
) -> Result<()> {
    let whole = tokio::select! {
        biased;
        whole = send(body, parts, limit) => whole?,
        // A full disk, say, is told at once, however much the client has still to send.
        early = distrust::next(&mut answers) => return early.and(Err(answered_early())),
    };
    acknowledged(moving(limit, distrust::next(&mut answers)).await??)?;
    channel::let_finish(answers);
    whole.then_some(()).ok_or_else(answered_early)
}

/// Whether the agent took all of the body. `end` follows only a body that came whole, as it is
/// what makes the agent keep the file.
async fn send(
    body: impl Stream<Item = Result<Bytes>>,
    parts: mpsc::Sender<Upload>,
    limit: Duration,
) -> Result<bool> {
    let mut body = pin!(body);
    while let Some(mut bytes) = body.try_next().await? {
        while !bytes.is_empty() {
            let data = Part::Data(bytes.split_to(bytes.len().min(CHUNK_BYTES)));
            if moving(limit, parts.send(Upload { part: Some(data) })).await?.is_err() {
                return Ok(false);
            }
        }
    }
    Ok(moving(limit, parts.send(Upload { part: Some(Part::End(Done {})) })).await?.is_ok())
}

/// An agent can pass the worker's probes, and still hold a transfer up for ever.
pub async fn moving<T>(limit: Duration, step: impl Future<Output = T>) -> Result<T> {
    let stood_still = || format!("the transfer stood still for {} s", limit.as_secs());
    timeout(limit, step).await.map_err(|_| Code::AgentUnresponsive.because(stood_still()))
}

pub fn path_request(at: GuestPath) -> Result<PathRequest> {
    Ok(PathRequest { path: check::path("path", at.path)?, user: check::user(at.user)? })
}

fn acknowledged(answer: Option<Done>) -> Result<()> {
    answer.map(drop).ok_or_else(|| distrust::nonsense("it left an upload unanswered"))
}

fn answered_early() -> coppice_proto::Error {
    distrust::nonsense("it stopped an upload before its end")
}
