//! The fence's state and its wire protocol. A fence outlives upgrades, so a new worker speaks this
//! to an old fence: add to it, but change nothing.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::sys::cgroup::Cgroup;

/// Unlike the monotonic clock, this one keeps counting while the machine sleeps, as the schedulers'
/// clocks do.
pub fn boot_time() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has a boot clock").into()
}

/// A request is one line of JSON. The reply is one line with the resulting [`State`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Show,
    /// Merges in the state of an earlier fence.
    Learn(State),
    Extend {
        until: Duration,
    },
    Hold {
        placement: String,
        record: PathBuf,
    },
    LetGo {
        placement: String,
    },
    /// Exit, if nothing is held.
    Retire,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    /// The lease's end, on the boot clock.
    pub until: Duration,
    pub held: BTreeMap<String, Registration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registration {
    /// The file that names the VM's cgroup, once it has one.
    pub record: PathBuf,
    /// A lease ended while the placement was held, so its VM must be killed.
    pub doomed: bool,
}

impl State {
    pub fn apply(&mut self, request: Request, now: Duration) {
        // Expire first, so that a late renewal cannot hide the gap before it.
        self.expire(now);
        self.note(request);
        self.expire(now);
    }

    pub fn note(&mut self, request: Request) {
        match request {
            Request::Show | Request::Retire => {}
            Request::Learn(earlier) => {
                self.until = self.until.max(earlier.until);
                for (placement, held) in earlier.held {
                    let doomed = held.doomed;
                    self.held.entry(placement).or_insert(held).doomed |= doomed;
                }
            }
            Request::Extend { until } => self.until = self.until.max(until),
            Request::Hold { placement, record } => {
                self.held.entry(placement).or_insert(Registration { record, doomed: false });
            }
            Request::LetGo { placement } => _ = self.held.remove(&placement),
        }
    }

    pub fn expire(&mut self, now: Duration) {
        if now >= self.until {
            self.held.values_mut().for_each(|held| held.doomed = true);
        }
    }

    /// Sends `SIGKILL` and does not wait: a guest stops as soon as the signal is sent.
    pub fn kill_expired(&self) {
        for held in self.held.values().filter(|held| held.doomed) {
            Cgroup::recorded(&held.record).kill();
        }
    }
}
