//! Following the changes to a folder. The watcher is the agent's, so a client can come back to it
//! through any gateway.

use std::{fmt, str::FromStr, sync::Arc, time::Duration};

use async_stream::try_stream;
use coppice_proto::{
    Code, Error, Result,
    agent::{DESCRIPTION_BYTES, ReadWatchRequest, WatchRequest},
    api::{FileChange, GuestPath},
};
use futures::{StreamExt, stream::BoxStream};

use super::{Caller, Operations, check, distrust, files::path_request};

/// More than an agent puts in one message.
pub(super) const MESSAGE_CHANGES: usize = 1024;

/// A place in a watcher's log.
#[derive(Clone, Copy, Debug)]
pub struct FileChangeId {
    generation: u32,
    watcher: u64,
    position: u64,
}

/// Ends only with an error.
pub type FileChanges = BoxStream<'static, Result<(FileChangeId, FileChange)>>;

impl Operations {
    /// Starts a watcher, or goes back to the one that `after` is from. Gives where it begins.
    pub async fn watch_folder(
        self: &Arc<Self>,
        caller: &Caller,
        sandbox: &str,
        at: GuestPath,
        recursive: bool,
        after: Option<FileChangeId>,
    ) -> Result<(FileChangeId, FileChanges)> {
        let (watcher, position) = after.map_or((rand::random(), 0), |id| (id.watcher, id.position));
        let (id, folder) = (format!("{watcher:x}"), Some(path_request(at)?));
        let start = &WatchRequest { id: id.clone(), folder, recursive, entries: false };
        let read = &ReadWatchRequest { id, position: Some(position), follow: true };
        let place = self.open_stream()?;
        if let (Some(after), Some(known)) = (after, self.known(caller, sandbox))
            && after.generation > known.sandbox.generation
        {
            // The client may have heard of a rollback before our copy of the routes did.
            self.sandbox(caller, sandbox.to_owned()).await?;
        }
        let opened =
            self.reach_repeatable(caller, sandbox, Duration::ZERO, |workspace| async move {
                let generation = workspace.placement.sandbox.generation;
                let mut client = workspace.client().max_decoding_message_size(DESCRIPTION_BYTES);
                match after.map(|after| after.generation) {
                    None => drop(distrust::answer(
                        client.start_watch(workspace.request(start.clone())).await,
                    )?),
                    Some(then) if then == generation => {}
                    Some(_) => {
                        return Err(Code::HistoryChanged.because(
                            "the event is from another generation of the sandbox; watch anew",
                        ));
                    }
                }
                let stream =
                    distrust::answer(client.read_watch(workspace.request(read.clone())).await)?;
                Ok((workspace.placement, stream))
            });
        let (placement, mut stream) = opened.await?;
        let (operations, caller) = (Arc::clone(self), caller.clone());
        let generation = placement.sandbox.generation;
        let mut id = FileChangeId { generation, watcher, position };
        let first = id;
        let changes = try_stream! {
            let _place = place;
            loop {
                let message = match distrust::next(&mut stream).await {
                    Ok(message) => message,
                    Err(error) => Err(operations.explain_eviction(&caller, &placement.sandbox, error).await)?,
                };
                let message = message.filter(|message| message.items.len() <= MESSAGE_CHANGES);
                for change in message.ok_or_else(|| distrust::nonsense("a malformed watch"))?.items {
                    id.position = change.position;
                    yield (id, change.into());
                }
            }
        };
        Ok((first, changes.boxed()))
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
