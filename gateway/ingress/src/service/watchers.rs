//! Watching a directory for changes. The watcher lives in the agent, so a client can return to it
//! through any gateway.
//!
//! [`Watchers::follow`] is a resumable stream, in which the client keeps the position. `start`,
//! `read` and `stop` are separate calls, and there the agent keeps it.

use std::{fmt, str::FromStr, sync::Arc};

use async_stream::try_stream;
use coppice_proto::{
    Code, Error, Result,
    agent::{Change, DESCRIPTION_BYTES, ReadWatchRequest, StopWatchRequest, WatchRequest},
    api::{FileChange, GuestPath},
};
use futures::{StreamExt, stream::BoxStream};

use super::{
    agents::{Agents, untrusted},
    caller::{Caller, Trace},
    check::{self, path_request},
    ids::SandboxRef,
    routes::Routes,
    streams::StreamLimit,
};

/// The limit on changes in one message. An honest agent sends fewer.
const MESSAGE_CHANGES: usize = 1024;

pub struct Watchers {
    pub(super) routes: Arc<Routes>,
    pub(super) agents: Arc<Agents>,
    pub(super) streams: StreamLimit,
}

#[derive(Clone, Copy, Debug)]
pub struct WatcherId(u64);

/// A position in a watcher's log.
#[derive(Clone, Copy, Debug)]
pub struct FileChangeId {
    generation: u32,
    watcher: u64,
    position: u64,
}

/// This stream ends only with an error.
pub type FileChanges = BoxStream<'static, Result<(FileChangeId, FileChange)>>;

impl Watchers {
    /// Starts a watcher, or resumes the one that `after` came from. Also returns the starting
    /// position.
    pub async fn follow(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        at: GuestPath,
        recursive: bool,
        after: Option<FileChangeId>,
    ) -> Result<(FileChangeId, FileChanges)> {
        let (watcher, position) = after.map_or((rand::random(), 0), |id| (id.watcher, id.position));
        let (id, folder) = (format!("{watcher:x}"), Some(path_request(at)?));
        let start = &WatchRequest { id: id.clone(), folder, recursive, entries: false };
        let read = &ReadWatchRequest { id, position: Some(position), follow: true };
        let permit = self.streams.acquire()?;
        if let Some(after) = after {
            self.routes.refresh_if_before(caller, sandbox, after.generation).await?;
        }
        let opened = self.agents.call_repeatable(caller, sandbox, |agent| async move {
            let generation = agent.placement.sandbox.generation;
            let mut client = agent.client().max_decoding_message_size(DESCRIPTION_BYTES);
            match after.map(|after| after.generation) {
                None => {
                    untrusted::reply(client.start_watch(agent.request(start.clone())).await)?;
                }
                Some(then) if then == generation => {}
                Some(_) => {
                    return Err(Code::HistoryChanged.because(
                        "the event is from another generation of the sandbox; watch anew",
                    ));
                }
            }
            let stream = untrusted::reply(client.read_watch(agent.request(read.clone())).await)?;
            Ok((agent.placement, stream))
        });
        let (placement, mut stream) = opened.await?;
        let (agents, caller) = (Arc::clone(&self.agents), caller.clone());
        let generation = placement.sandbox.generation;
        let mut id = FileChangeId { generation, watcher, position };
        let first = id;
        let changes = try_stream! {
            let _permit = permit;
            loop {
                let message = match untrusted::next_message(&mut stream).await {
                    Ok(message) => message,
                    Err(error) => Err(agents.explain_eviction(&caller, &placement.sandbox, error).await)?,
                };
                let message = message.filter(|message| message.items.len() <= MESSAGE_CHANGES);
                for change in message.ok_or_else(|| untrusted::protocol_violation("a malformed watch"))?.items {
                    id.position = change.position;
                    yield (id, change.into());
                }
            }
        };
        Ok((first, changes.boxed()))
    }

    /// With `entries`, each change includes the file's metadata.
    pub async fn start(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        at: GuestPath,
        recursive: bool,
        entries: bool,
    ) -> Result<WatcherId> {
        let (watcher, folder) = (WatcherId(rand::random()), Some(path_request(at)?));
        let request = &WatchRequest { id: watcher.to_string(), folder, recursive, entries };
        let done = self.agents.call_repeatable(caller, sandbox, |agent| async move {
            untrusted::reply(agent.client().start_watch(agent.request(request.clone())).await)
        });
        done.await.map(|_| watcher)
    }

    /// Returns the changes that no reader has been sent yet. With `follow`, it also streams later
    /// ones.
    pub async fn read(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        watcher: WatcherId,
        follow: bool,
    ) -> Result<BoxStream<'static, Result<Change>>> {
        let request = &ReadWatchRequest { id: watcher.to_string(), position: None, follow };
        let permit = self.streams.acquire()?;
        let opened = self.agents.call(caller, sandbox, |agent| async move {
            let mut client = agent.client().max_decoding_message_size(DESCRIPTION_BYTES);
            untrusted::reply(client.read_watch(agent.request(request.clone())).await)
        });
        let mut stream = opened.await?;
        let changes = try_stream! {
            let _permit = permit;
            while let Some(message) = untrusted::next_message(&mut stream).await? {
                if message.items.len() > MESSAGE_CHANGES {
                    Err(untrusted::protocol_violation("a malformed watch"))?;
                }
                for change in message.items {
                    yield change;
                }
            }
        };
        Ok(changes.boxed())
    }

    pub async fn stop(
        &self,
        caller: &Caller,
        sandbox: &SandboxRef,
        watcher: WatcherId,
    ) -> Result<()> {
        let done = self.agents.call(caller, sandbox, |agent| async move {
            let request = agent.request(StopWatchRequest { id: watcher.to_string() });
            untrusted::reply(agent.client().stop_watch(request).await)
        });
        done.await.map(drop)
    }

    /// Stops a watcher that is no longer needed, unless that would wake its sandbox. A watcher that
    /// is left behind expires by itself.
    pub async fn abandon(&self, caller: &Caller, sandbox: &SandboxRef, watcher: WatcherId) {
        if self.routes.running(caller, sandbox).is_some() {
            // The caller's token may have been revoked, so this acts as the tenant.
            let owner = Caller::on_behalf_of(caller.tenant().into(), Trace::default());
            _ = self.stop(&owner, sandbox, watcher).await;
        }
    }
}

impl fmt::Display for WatcherId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

impl FromStr for WatcherId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let unknown = |_| Code::NotFound.because(format!("there is no watcher {text:.80?}"));
        u64::from_str_radix(text, 16).map(Self).map_err(unknown)
    }
}

impl fmt::Display for FileChangeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}-{:x}-{:x}", self.generation, self.watcher, self.position)
    }
}

impl FromStr for FileChangeId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut numbers = text.splitn(3, '-').map(|digits| u64::from_str_radix(digits, 16).ok());
        let mut parse = || {
            let generation = numbers.next()??.try_into().ok()?;
            Some(Self { generation, watcher: numbers.next()??, position: numbers.next()?? })
        };
        parse().ok_or_else(|| check::invalid(format!("{text:?} is not the id of a watch's event")))
    }
}
