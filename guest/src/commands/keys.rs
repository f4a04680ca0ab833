//! Idempotency keys, kept as hashes so that each costs the same few bytes.

use std::{
    collections::{HashMap, VecDeque},
    hash::{BuildHasher, RandomState},
    time::{Duration, Instant},
};

use coppice_proto::{Code, Idempotency, Result};

use crate::failure::quoted;

/// This is counted only while the guest runs, so it is never less than a day by the client's clock.
const LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);

type Fingerprint = [u64; 2];

pub struct IdempotencyKeys<T> {
    /// Each key's request digest and outcome.
    outcomes: HashMap<Fingerprint, (u64, T)>,
    by_age: VecDeque<(Instant, Fingerprint)>,
    capacity: usize,
    hasher: RandomState,
}

impl<T: Copy> IdempotencyKeys<T> {
    pub fn new(capacity: usize) -> Self {
        let (outcomes, by_age, hasher) = Default::default();
        Self { outcomes, by_age, capacity, hasher }
    }

    /// The outcome of an earlier request with this key.
    pub fn find(&mut self, key: Option<&Idempotency>, now: Instant) -> Result<Option<T>> {
        let Some(key) = key else { return Ok(None) };
        while self.by_age.front().is_some_and(|&(since, _)| now - since > LIFETIME) {
            self.forget_oldest();
        }
        match self.outcomes.get(&self.fingerprint(key)) {
            Some(&(digest, _)) if digest != self.hasher.hash_one(&key.digest) => {
                Err(Code::IdempotencyMismatch.because(format!(
                    "idempotency key {} was used for a different request; choose a new one",
                    quoted(&key.key)
                )))
            }
            found => Ok(found.map(|&(_, outcome)| outcome)),
        }
    }

    pub fn is_full(&self) -> bool {
        self.by_age.len() >= self.capacity
    }

    /// Adds a key that was not found, in place of the oldest if the table is full.
    pub fn record(&mut self, key: Option<&Idempotency>, outcome: T, now: Instant) {
        let Some(key) = key else { return };
        if self.is_full() {
            self.forget_oldest();
        }
        let fingerprint = self.fingerprint(key);
        self.outcomes.insert(fingerprint, (self.hasher.hash_one(&key.digest), outcome));
        self.by_age.push_back((now, fingerprint));
    }

    fn forget_oldest(&mut self) {
        if let Some((_, fingerprint)) = self.by_age.pop_front() {
            self.outcomes.remove(&fingerprint);
        }
    }

    fn fingerprint(&self, key: &Idempotency) -> Fingerprint {
        [0u8, 1].map(|half| self.hasher.hash_one((half, &key.key)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_expires_after_a_day() {
        let (mut keys, start) = (IdempotencyKeys::new(1), Instant::now());
        let key = Idempotency { key: "k".into(), digest: "d".into() };
        keys.record(Some(&key), 7, start);
        assert_eq!(keys.find(Some(&key), start + LIFETIME), Ok(Some(7)));
        assert!(keys.is_full());
        assert_eq!(keys.find(Some(&key), start + LIFETIME * 2), Ok(None));
        assert!(!keys.is_full());
    }
}
