//! Gives every item to each task that asked for them.

use parking_lot::Mutex;
use tokio::sync::mpsc;

/// No item is ever dropped, so a subscriber must keep up, or stay only briefly.
pub struct Subscribers<T>(Mutex<Vec<mpsc::UnboundedSender<T>>>);

impl<T: Clone> Subscribers<T> {
    pub fn subscribe(&self) -> mpsc::UnboundedReceiver<T> {
        let (sender, receiver) = mpsc::unbounded_channel();
        let mut senders = self.0.lock();
        senders.retain(|sender| !sender.is_closed());
        senders.push(sender);
        receiver
    }

    pub(super) fn publish(&self, items: &[T]) {
        for item in items {
            self.0.lock().retain(|sender| sender.send(item.clone()).is_ok());
        }
    }
}

impl<T> Default for Subscribers<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}
