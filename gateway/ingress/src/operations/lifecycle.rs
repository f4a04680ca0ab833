//! Following the changes to a tenant's sandboxes, from one leader to the next.

use std::sync::Arc;

use coppice_proto::{
    Code, Error, Result,
    api::Map,
    cluster::{LifecycleEvent, WatchEventsRequest},
};
use tokio::sync::OwnedSemaphorePermit;
use tonic::Streaming;

use super::{Caller, Operations, Repeat, backoff::Backoff, call, check, scheduler_error};
use crate::limits::EVENT_ID_BYTES;

/// Events are read from the leader only as they are asked for.
pub struct Lifecycle {
    operations: Arc<Operations>,
    caller: Caller,
    /// What would carry on from the last event.
    rest: WatchEventsRequest,
    stream: Streaming<LifecycleEvent>,
    _place: OwnedSemaphorePermit,
}

impl Operations {
    /// The id that the events begin after, and the events.
    pub async fn lifecycle(
        self: &Arc<Self>,
        caller: &Caller,
        labels: Map,
        after: Option<String>,
    ) -> Result<(String, Lifecycle)> {
        check::text("Last-Event-ID", after.as_deref().unwrap_or_default(), EVENT_ID_BYTES)?;
        let _place = self.open_stream()?;
        let mut rest = WatchEventsRequest { after, labels };
        let (start, stream) = self.watch_events(caller, rest.clone()).await?;
        rest.after = Some(start.clone());
        let (operations, caller) = (Arc::clone(self), caller.clone());
        Ok((start, Lifecycle { operations, caller, rest, stream, _place }))
    }

    async fn watch_events(
        &self,
        caller: &Caller,
        request: WatchEventsRequest,
    ) -> Result<(String, Streaming<LifecycleEvent>)> {
        let mut stream =
            call!(self.scheduler().watch_events, caller, Repeat::Safe, request).await?;
        Ok((next(&mut stream).await?.id, stream))
    }
}

impl Lifecycle {
    /// Waits for as long as there is no leader, since nothing changes without one. An event with
    /// no sandbox only moves the position on.
    pub async fn next(&mut self) -> Result<LifecycleEvent> {
        let mut backoff = Backoff::new();
        loop {
            match next(&mut self.stream).await {
                Ok(event) => {
                    self.rest.after = Some(event.id.clone());
                    return Ok(event);
                }
                Err(error) if leader_left(&error) => self.reopen(&mut backoff).await?,
                Err(error) => return Err(error),
            }
        }
    }

    async fn reopen(&mut self, backoff: &mut Backoff) -> Result<()> {
        loop {
            backoff.wait().await;
            match self.operations.watch_events(&self.caller, self.rest.clone()).await {
                Err(error) if leader_left(&error) => {}
                opened => return opened.map(|(_, stream)| self.stream = stream),
            }
        }
    }
}

async fn next(stream: &mut Streaming<LifecycleEvent>) -> Result<LifecycleEvent> {
    let event = stream.message().await.map_err(scheduler_error)?;
    event.ok_or_else(|| Code::Unavailable.because("the scheduler ended the events; try again"))
}

fn leader_left(error: &Error) -> bool {
    matches!(error.code, Code::Unavailable | Code::NoLeader)
}
