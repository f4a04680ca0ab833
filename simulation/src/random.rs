//! The simulation's random choices. Like all randomness in a run, they come from its seed.

use std::{ops::RangeInclusive, time::Duration};

use rand::seq::IteratorRandom;

pub fn chance(percent: u32) -> bool {
    rand::random_ratio(percent, 100)
}

pub fn millis(range: RangeInclusive<u64>) -> Duration {
    Duration::from_millis(rand::random_range(range))
}

pub async fn sleep_random(range_ms: RangeInclusive<u64>) {
    tokio::time::sleep(millis(range_ms)).await;
}

pub fn one_of<T>(items: impl IntoIterator<Item = T>) -> Option<T> {
    items.into_iter().choose(&mut rand::rng())
}

/// One of the choices, each as likely as its weight.
pub fn weighted<T: Copy>(choices: &[(u32, T)]) -> T {
    let tickets = choices.iter().flat_map(|&(weight, choice)| (0..weight).map(move |_| choice));
    one_of(tickets).expect("some choice has a weight")
}
