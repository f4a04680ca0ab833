//! Permissions that the scheduler sends ahead of one call of a user.
//!
//! The scheduler's own call stays open until the user's has ended, which is how it knows how long to
//! keep what that call reads from collection.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::timeout};

/// How long a ticket waits for its call.
const TICKET_LIFE: Duration = Duration::from_secs(10);

/// Keeps the scheduler's call open until it is dropped.
pub type InUse = oneshot::Receiver<()>;

/// What each unused ticket permits.
pub struct TicketTable<T>(Arc<Mutex<HashMap<String, T>>>);

impl<T> Default for TicketTable<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Send + 'static> TicketTable<T> {
    /// Yields a new ticket, and ends once its permission has been dropped. The ticket is void if it
    /// is still unused when the stream is dropped.
    pub fn issue(&self, permission: impl FnOnce(InUse) -> T) -> stream::BoxStream<'static, String> {
        let (mut released, in_use) = oneshot::channel();
        let ticket = format!("{:032x}", rand::random::<u128>());
        self.0.lock().insert(ticket.clone(), permission(in_use));
        let expiry = Expiry { unused: self.0.clone(), ticket: ticket.clone() };
        let end = stream::once(async move {
            _ = timeout(TICKET_LIFE, released.closed()).await;
            drop(expiry);
            released.closed().await;
        });
        stream::iter([ticket]).chain(end.flat_map(|()| stream::empty())).boxed()
    }

    /// Uses up a ticket.
    pub fn redeem(&self, ticket: &str) -> Option<T> {
        self.0.lock().remove(ticket)
    }
}

/// Voids a ticket that is still unused when this is dropped.
struct Expiry<T> {
    unused: Arc<Mutex<HashMap<String, T>>>,
    ticket: String,
}

impl<T> Drop for Expiry<T> {
    fn drop(&mut self) {
        self.unused.lock().remove(&self.ticket);
    }
}
