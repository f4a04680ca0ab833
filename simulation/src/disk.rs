//! The disk under a scheduler's log. A loss of power keeps some prefix of the writes, which is
//! never shorter than what was synced.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    ops::{Bound, Range},
    sync::Arc,
};

use bytes::Bytes;
use coppice_scheduler::{Rows, Synced};
use futures::FutureExt;
use parking_lot::Mutex;

use crate::{
    plant::PlantedBug,
    random::{chance, sleep_random},
};

#[derive(Clone, Debug, Default)]
pub struct Disk(Arc<Mutex<State>>);

/// Sets each key's value, or removes it.
type Write = Vec<(Bytes, Option<Bytes>)>;

#[derive(Debug, Default)]
struct State {
    rows: BTreeMap<Bytes, Bytes>,
    /// How to undo each write that is not yet synced, oldest first.
    unsynced: VecDeque<Write>,
    written: usize,
    /// Held for the length of a sync, so that they end in order.
    device: Arc<tokio::sync::Mutex<()>>,
}

impl State {
    /// Returns the write that undoes this one.
    fn apply(&mut self, write: Write) -> Write {
        let set = |(key, value): (Bytes, Option<Bytes>)| match value {
            Some(value) => (key.clone(), self.rows.insert(key, value)),
            None => (key.clone(), self.rows.remove(&key)),
        };
        write.into_iter().map(set).collect()
    }
}

impl Disk {
    /// Returns how many writes were lost.
    pub fn lose_power(&self) -> usize {
        let state = &mut *self.0.lock();
        let mut unsynced = std::mem::take(&mut state.unsynced);
        let lost = unsynced.split_off(rand::random_range(0..=unsynced.len()));
        let count = lost.len();
        lost.into_iter().rev().for_each(|undo| _ = state.apply(undo));
        count
    }

    fn write(&self, write: Write) -> io::Result<()> {
        let state = &mut *self.0.lock();
        let undo = state.apply(write);
        state.unsynced.push_back(undo);
        state.written += 1;
        Ok(())
    }

    /// Makes the first `covered` writes durable.
    async fn flush(self, covered: usize) {
        let device = self.0.lock().device.clone();
        let _turn = device.lock().await;
        sleep_random(if chance(3) { 20..=150 } else { 1..=5 }).await;
        let mut state = self.0.lock();
        let synced = state.unsynced.len().saturating_sub(state.written - covered);
        state.unsynced.drain(..synced);
    }
}

impl coppice_scheduler::Disk for Disk {
    fn get(&self, key: &[u8]) -> io::Result<Option<Bytes>> {
        Ok(self.0.lock().rows.get(key).cloned())
    }

    fn range(&self, keys: Range<&[u8]>) -> Rows<'_> {
        let bounds = (Bound::Included(keys.start), Bound::Excluded(keys.end.max(keys.start)));
        let state = self.0.lock();
        let rows = state.rows.range::<[u8], _>(bounds);
        Box::new(
            Vec::from_iter(rows.map(|(key, value)| Ok((key.clone(), value.clone())))).into_iter(),
        )
    }

    fn put(&self, key: &[u8], value: Vec<u8>) -> io::Result<()> {
        self.write(vec![(Bytes::copy_from_slice(key), Some(value.into()))])
    }

    fn remove(&self, keys: Vec<Bytes>) -> io::Result<()> {
        self.write(keys.into_iter().map(|key| (key, None)).collect())
    }

    fn sync(&self, done: Synced) {
        let (disk, covered) = (self.clone(), self.0.lock().written);
        if PlantedBug::EarlyAcknowledgement.is_planted() {
            done(Ok(()));
            tokio::spawn(sleep_random(1000..=1000).then(move |()| disk.flush(covered)));
        } else {
            tokio::spawn(disk.flush(covered).map(|()| done(Ok(()))));
        }
    }
}
