//! Tells each gateway's watch which API keys have changed, so that none has to compare them all.

use std::{
    collections::BTreeSet,
    sync::{Arc, Weak},
};

use bytes::Bytes;
use parking_lot::Mutex;

type Digests = Mutex<BTreeSet<Bytes>>;

#[derive(Default)]
pub struct KeyChanges {
    subscribers: Mutex<Vec<Weak<Digests>>>,
}

/// Collects the digests of the keys that are added or removed. [`Topic::Routes`](super::Topic)
/// wakes its reader.
pub struct KeySubscription(Arc<Digests>);

impl KeyChanges {
    pub fn subscribe(&self) -> KeySubscription {
        let (changed, mut subscribers) = (Arc::<Digests>::default(), self.subscribers.lock());
        subscribers.retain(|it| it.strong_count() > 0);
        subscribers.push(Arc::downgrade(&changed));
        KeySubscription(changed)
    }

    pub(super) fn publish(&self, digests: &[Bytes]) {
        for changed in self.subscribers.lock().iter().filter_map(Weak::upgrade) {
            // A digest is copied, since it may be a slice of a much larger buffer.
            changed.lock().extend(digests.iter().map(|digest| Bytes::copy_from_slice(digest)));
        }
    }
}

impl KeySubscription {
    pub fn pop(&self) -> Option<Bytes> {
        self.0.lock().pop_first()
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }
}
