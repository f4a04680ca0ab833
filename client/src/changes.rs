//! The changes to a tenant's sandboxes, as they happen.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use async_stream::try_stream;
use coppice_proto::api::{Change, Map};
use futures::{Stream, StreamExt, stream::BoxStream};

use crate::{
    Client, Result, paging,
    sse::{Connection, ResumableStream},
};

/// A [`Stream`] of changes, which ends only after an error.
///
/// It reconnects by itself, with no change lost or repeated, and gives up after a minute.
/// [`Client::changes_after`] can then resume from [`Self::last_event_id`].
pub struct Changes {
    last_event_id: String,
    /// Each event's id, and its change if it is one.
    rest: BoxStream<'static, Result<(String, Option<Change>)>>,
}

impl Client {
    /// Follows the sandboxes that have all these labels. No change after it returns is missed.
    pub async fn changes(&self, labels: &Map) -> Result<Changes> {
        Changes::open(self.clone(), labels, None).await
    }

    /// Follows from just after the change with this id.
    pub async fn changes_after(&self, labels: &Map, event: &str) -> Result<Changes> {
        Changes::open(self.clone(), labels, Some(event)).await
    }
}

impl Changes {
    async fn open(client: Client, labels: &Map, after: Option<&str>) -> Result<Self> {
        let labels = paging::label_query(labels);
        let follow = move || client.get(&["events"]).map(|request| request.query(&labels));
        let first = match after {
            Some(event) => follow()?.header("last-event-id", event),
            None => follow()?,
        };
        let (connection, start) = Connection::open(first).await?;
        let mut stream = ResumableStream::new(connection, &start, follow);
        let rest = try_stream! {
            loop {
                let message = stream.next().await?;
                let data = (message.event == "sandbox").then_some(&*message.data);
                yield (message.id, data.map(serde_json::from_str).transpose()?);
            }
        };
        Ok(Self { last_event_id: start.id, rest: rest.boxed() })
    }

    /// The id of the last event that was read.
    pub fn last_event_id(&self) -> &str {
        &self.last_event_id
    }
}

impl Stream for Changes {
    type Item = Result<Change>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        while let Some((id, change)) = ready!(self.rest.poll_next_unpin(cx)).transpose()? {
            self.last_event_id = id;
            if let Some(change) = change {
                return Poll::Ready(Some(Ok(change)));
            }
        }
        Poll::Ready(None)
    }
}

impl fmt::Debug for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Changes").field("after", &self.last_event_id).finish_non_exhaustive()
    }
}
