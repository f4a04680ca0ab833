//! A folder's watcher as a thing of its own, which is started, read and stopped in separate calls.

use std::{fmt, str::FromStr, time::Duration};

use async_stream::try_stream;
use coppice_proto::{
    Code, Error, Result,
    agent::{Change, DESCRIPTION_BYTES, ReadWatchRequest, StopWatchRequest, WatchRequest},
    api::GuestPath,
};
use futures::{StreamExt, stream::BoxStream};

use super::{
    Caller, Operations, Trace, distrust, file_watch::MESSAGE_CHANGES, files::path_request,
};

#[derive(Clone, Copy, Debug)]
pub struct WatcherId(u64);

impl Operations {
    /// With `entries`, each change describes what it happened to.
    pub async fn start_watcher(
        &self,
        caller: &Caller,
        sandbox: &str,
        at: GuestPath,
        recursive: bool,
        entries: bool,
    ) -> Result<WatcherId> {
        let (watcher, folder) = (WatcherId(rand::random()), Some(path_request(at)?));
        let request = &WatchRequest { id: watcher.to_string(), folder, recursive, entries };
        let done = self.reach_repeatable(caller, sandbox, Duration::ZERO, |workspace| async move {
            distrust::answer(
                workspace.client().start_watch(workspace.request(request.clone())).await,
            )
        });
        done.await.map(|_| watcher)
    }

    /// The changes that no reader has been sent: those so far, or with `follow` all that come.
    pub async fn read_watcher(
        &self,
        caller: &Caller,
        sandbox: &str,
        watcher: WatcherId,
        follow: bool,
    ) -> Result<BoxStream<'static, Result<Change>>> {
        let request = &ReadWatchRequest { id: watcher.to_string(), position: None, follow };
        let place = self.open_stream()?;
        let opened = self.reach(caller, sandbox, |workspace| async move {
            let mut client = workspace.client().max_decoding_message_size(DESCRIPTION_BYTES);
            distrust::answer(client.read_watch(workspace.request(request.clone())).await)
        });
        let mut stream = opened.await?;
        let changes = try_stream! {
            let _place = place;
            while let Some(message) = distrust::next(&mut stream).await? {
                if message.items.len() > MESSAGE_CHANGES {
                    Err(distrust::nonsense("a malformed watch"))?;
                }
                for change in message.items {
                    yield change;
                }
            }
        };
        Ok(changes.boxed())
    }

    pub async fn stop_watcher(
        &self,
        caller: &Caller,
        sandbox: &str,
        watcher: WatcherId,
    ) -> Result<()> {
        let done = self.reach(caller, sandbox, |workspace| async move {
            let request = workspace.request(StopWatchRequest { id: watcher.to_string() });
            distrust::answer(workspace.client().stop_watch(request).await)
        });
        done.await.map(drop)
    }

    /// Stops a watcher that nobody will come back to, unless that would wake its sandbox. One that
    /// is left ends by itself in time.
    pub async fn abandon_watcher(&self, caller: &Caller, sandbox: &str, watcher: WatcherId) {
        if self.known(caller, sandbox).is_some_and(|known| known.is_running()) {
            // The caller's token may be what has ended.
            let owner = Caller::on_behalf_of(caller.tenant().into(), Trace::default());
            _ = self.stop_watcher(&owner, sandbox, watcher).await;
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
