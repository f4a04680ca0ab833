//! When arrivals are due. The times are fixed beforehand, and no answer of the server's moves them.

use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use crate::{
    scenario::{COUNT, MAX_DURATION},
    show::whole,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    /// Independent of each other, as in a Poisson process.
    Random,
    Even,
    /// All at once.
    Burst,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Arrivals {
    pub pattern: Pattern,
    /// Arrivals per second.
    pub rate: Option<f64>,
    /// Arrivals end at `count` or after `duration`, whichever comes first.
    pub count: Option<u64>,
    pub duration: Option<Duration>,
}

/// The arrivals' times, from the start.
#[derive(Clone, Debug)]
pub struct Schedule {
    pub rate: Option<f64>,
    pub count: u64,
    /// The time within which all arrivals are due.
    pub window: Duration,
    pattern: Pattern,
    taken: u64,
    /// The time of the last arrival, as a fraction of the window.
    last: f64,
    rng: SmallRng,
}

impl Arrivals {
    /// Applies the command line's flags. A count or duration there replaces both of the file's.
    pub fn with(self, rate: Option<f64>, count: Option<u64>, duration: Option<Duration>) -> Self {
        let spread = self.pattern == Pattern::Burst && rate.is_some();
        let pattern = if spread { Pattern::Even } else { self.pattern };
        let is_bounded = count.is_some() || duration.is_some();
        let (count, duration) =
            if is_bounded { (count, duration) } else { (self.count, self.duration) };
        Self { pattern, rate: rate.or(self.rate), count, duration }
    }

    /// Builds the schedule, or returns the key that is at fault and why.
    pub fn schedule(self, seed: u64) -> Result<Schedule, (&'static str, String)> {
        let Self { pattern, rate, count, duration } = self;
        let fault = |key, why: &str| Err((key, why.into()));
        let (count, seconds) = match (pattern, rate, count, duration) {
            (Pattern::Burst, Some(_), ..) => return fault("rate", "a burst has none"),
            (Pattern::Burst, .., Some(_)) => return fault("duration", "a burst has none"),
            (Pattern::Burst, _, None, _) => return fault("count", "a burst needs one"),
            (Pattern::Burst, _, Some(count), _) => (count, 0.0),
            (_, None, ..) => return fault("rate", "[arrivals] needs one, or pattern = \"burst\""),
            (.., None, None) => return fault("count", "[arrivals] needs this, or a `duration`"),
            (_, Some(rate), ..) => {
                let fit = duration.map(|time| whole((rate * time.as_secs_f64()).round()).max(1));
                let count = count.into_iter().chain(fit).min().unwrap_or(1);
                let seconds = count as f64 / rate;
                (count, duration.map_or(seconds, |time| seconds.min(time.as_secs_f64())))
            }
        };
        if !COUNT.contains(&count) {
            return fault("duration", &format!("a run has {} arrivals at most", COUNT.end()));
        }
        if seconds > MAX_DURATION.as_secs_f64() {
            return fault("count", "at this rate they would take more than 7 days");
        }
        let (window, rng) = (Duration::from_secs_f64(seconds), SmallRng::seed_from_u64(seed));
        Ok(Schedule { rate, count, window, pattern, taken: 0, last: 0.0, rng })
    }
}

impl Iterator for Schedule {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        let left = Some(self.count - self.taken).filter(|left| *left > 0)?;
        self.last = match self.pattern {
            // Take the minimum of `left` uniform draws. That gives a Poisson process with a known
            // count, so even a short run offers exactly the rate that it names.
            Pattern::Random if self.taken > 0 => {
                let gap = 1.0 - self.rng.random::<f64>().powf(1.0 / left as f64);
                self.last + (1.0 - self.last) * gap
            }
            _ => self.taken as f64 / self.count as f64,
        };
        self.taken += 1;
        Some(self.window.mul_f64(self.last))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paced(pattern: Pattern, rate: f64, count: Option<u64>, seconds: Option<u64>) -> Arrivals {
        Arrivals { pattern, rate: Some(rate), count, duration: seconds.map(Duration::from_secs) }
    }

    #[test]
    fn times_are_in_order_within_both_bounds_and_the_same_for_a_seed() {
        for seed in 0..300 {
            let mut rng = SmallRng::seed_from_u64(seed);
            let pattern = if rng.random() { Pattern::Even } else { Pattern::Random };
            let (most, seconds) = (rng.random_range(1..400), rng.random_range(1..60));
            let rate = rng.random_range(0.01..50.0);
            let schedule = paced(pattern, rate, Some(most), Some(seconds)).schedule(seed).unwrap();
            let times = Vec::from_iter(schedule.clone());
            assert_eq!(times, Vec::from_iter(schedule), "seed {seed}");
            assert!(times.is_sorted() && times[0].is_zero(), "seed {seed}");
            assert!(times.iter().all(|time| *time <= Duration::from_secs(seconds)), "seed {seed}");
            let expected = (rate * seconds as f64).clamp(1.0, most as f64);
            assert!((times.len() as f64 - expected).abs() <= 0.5, "seed {seed}");
        }
    }

    #[test]
    fn random_gaps_are_exponential() {
        let schedule = paced(Pattern::Random, 10.0, Some(20_000), None).schedule(7).unwrap();
        let times = Vec::from_iter(schedule.map(|time| time.as_secs_f64()));
        for means in [0.5, 1.0, 3.0_f64] {
            let longer = times.windows(2).filter(|pair| pair[1] - pair[0] > means / 10.0).count();
            assert!((longer as f64 / 20_000.0 - (-means).exp()).abs() < 0.01, "{means}: {longer}");
        }
    }

    #[test]
    fn a_flag_replaces_both_bounds_and_a_rate_spreads_a_burst() {
        let file = paced(Pattern::Even, 2.0, None, Some(1));
        let times = Vec::from_iter(file.with(None, Some(4), None).schedule(0).unwrap());
        assert_eq!(times, [0, 500, 1000, 1500].map(Duration::from_millis));
        let burst =
            Arrivals { pattern: Pattern::Burst, rate: None, count: Some(2), duration: None };
        assert!(burst.schedule(0).unwrap().eq([Duration::ZERO; 2]));
        assert_eq!(burst.with(Some(1.0), None, None).schedule(0).unwrap().window.as_secs(), 2);
    }
}
