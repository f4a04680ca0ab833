//! When each worker's lease has surely ended, and with it the VMs of its `failover` sandboxes.
//!
//! A worker counts a lease from before it asks, and the leader from after it is asked. An earlier
//! leader confirmed its quorum after being asked and before this one was elected, so whatever it
//! granted ends within one lease of this one's start.

use std::{collections::BTreeMap, time::Duration};

use coppice_proto::{Code, Result};
use parking_lot::Mutex;
use tokio::time::Instant;

/// For the worker's fence to wake and kill.
const KILLING: Duration = Duration::from_millis(500);

pub struct Leases {
    terms: Mutex<BTreeMap<String, Term>>,
    length: Duration,
}

#[derive(Clone, Copy)]
enum Term {
    Until(Instant),
    /// A failover is on its way into the log. A lease granted now could cover a VM that it replaces.
    Withheld,
}

/// The latest that a lease which starts now can end. The worker's clock may run a fifth slower.
fn surely_over(length: Duration) -> Instant {
    Instant::now() + length * 5 / 4 + KILLING
}

impl Leases {
    pub fn new(known: &[String], length: Duration, longest_ever: Duration) -> Self {
        let inherited = Term::Until(surely_over(longest_ever.max(length)));
        let terms = known.iter().map(|name| (name.clone(), inherited));
        Self { terms: Mutex::new(terms.collect()), length }
    }

    pub fn extend(&self, worker: &str) -> Result<()> {
        let (mut terms, end) = (self.terms.lock(), surely_over(self.length));
        match terms.entry(worker.to_owned()).or_insert(Term::Until(end)) {
            Term::Until(until) => *until = end.max(*until),
            Term::Withheld => {
                let message = format!("the sandboxes of {worker} are being failed over");
                return Err(Code::Unavailable.because(message));
            }
        }
        Ok(())
    }

    /// Withholds those that have ended and that `matter`, and names all that are withheld.
    pub fn withhold_ended(&self, matter: impl Fn(&str) -> bool) -> Vec<String> {
        let (mut withheld, now) = (Vec::new(), Instant::now());
        for (worker, term) in self.terms.lock().iter_mut() {
            if matches!(term, Term::Until(until) if *until > now || !matter(worker)) {
                continue;
            }
            *term = Term::Withheld;
            withheld.push(worker.clone());
        }
        withheld
    }

    /// For when the failover has been applied.
    pub fn release(&self, worker: &str) {
        self.terms.lock().insert(worker.to_owned(), Term::Until(Instant::now()));
    }
}
