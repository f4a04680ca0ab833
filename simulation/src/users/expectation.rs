//! What a sandbox may hold, given all that its user has been told.

use crate::host::Lines;

/// Contents are exact but for the writes that ran beside a snapshot.
#[derive(Clone, Debug, Default)]
pub struct Bounds {
    pub min: Lines,
    pub max: Lines,
}

impl Bounds {
    fn exactly(lines: &Lines) -> Self {
        Self { min: lines.clone(), max: lines.clone() }
    }

    fn admit(&self, lines: &Lines) -> bool {
        self.min.is_subset(lines) && lines.is_subset(&self.max)
    }
}

#[derive(Debug)]
pub struct Expectation {
    /// Within one generation, nothing is ever lost.
    pub generation: u32,
    pub now: Bounds,
    /// What an acknowledged snapshot holds, and so outlasts the sandbox's worker.
    pub durable: Lines,
    /// The targets of rollbacks that failed. A late copy of such a call may yet take effect.
    pub pending_rollbacks: Vec<Bounds>,
    /// An undo has failed, and may yet take effect in the same way.
    pub undo_in_doubt: bool,
}

/// How a sandbox came to hold what it does.
#[derive(Debug, PartialEq, Eq)]
pub enum Explanation {
    Unbroken,
    RolledBack,
    Restored,
}

impl Expectation {
    pub fn new(generation: u32, origin: Bounds) -> Self {
        let (durable, pending_rollbacks) = (origin.min.clone(), Vec::new());
        Self { generation, durable, now: origin, pending_rollbacks, undo_in_doubt: false }
    }

    /// Notes a rollback or an undo that was acknowledged.
    pub fn went_back(&mut self, generation: u32, target: Bounds) {
        (self.generation, self.durable, self.now) = (generation, target.min.clone(), target);
    }

    /// All that an undo can lead to, if nothing is known of its steps.
    pub fn any_earlier_state(&self) -> Bounds {
        let reachable = self.pending_rollbacks.iter().chain([&self.now]);
        Bounds { min: Lines::new(), max: reachable.flat_map(|it| it.max.clone()).collect() }
    }

    pub fn wrote(&mut self, line: &str) {
        self.now.min.insert(line.into());
        self.now.max.insert(line.into());
    }

    /// Explains what was found, and expects just that from here on. `may_restore` says that the
    /// sandbox may have gone back to its last snapshot, by failover or with a lost worker.
    pub fn observe(
        &mut self,
        generation: u32,
        found: &Lines,
        may_restore: bool,
    ) -> Option<Explanation> {
        let restored = Bounds { min: self.durable.clone(), max: self.now.max.clone() };
        let explanation = match generation > self.generation {
            _ if generation < self.generation => return None,
            _ if self.now.admit(found) => Explanation::Unbroken,
            true if self.pending_rollbacks.iter().any(|it| it.admit(found)) => {
                Explanation::RolledBack
            }
            true if self.undo_in_doubt && self.any_earlier_state().admit(found) => {
                Explanation::RolledBack
            }
            true if may_restore && restored.admit(found) => Explanation::Restored,
            _ => return None,
        };
        (self.generation, self.now) = (generation, Bounds::exactly(found));
        self.durable.retain(|line| found.contains(line));
        Some(explanation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(text: &str) -> Lines {
        text.split_whitespace().map(String::from).collect()
    }

    /// Has saved `a`, and then written `b`.
    fn expectation() -> Expectation {
        let mut expectation = Expectation::new(1, Bounds::exactly(&lines("a")));
        expectation.wrote("b");
        expectation
    }

    #[test]
    fn a_generation_loses_nothing_and_gains_nothing() {
        assert_eq!(expectation().observe(1, &lines("a b"), true), Some(Explanation::Unbroken));
        assert_eq!(expectation().observe(1, &lines("a"), true), None);
        assert_eq!(expectation().observe(1, &lines("a b c"), true), None);
        assert_eq!(expectation().observe(0, &lines("a b"), true), None);
    }

    #[test]
    fn a_restore_needs_a_cause_and_keeps_what_was_saved() {
        assert_eq!(expectation().observe(2, &lines("a"), true), Some(Explanation::Restored));
        assert_eq!(expectation().observe(2, &lines("a"), false), None);
        assert_eq!(expectation().observe(2, &lines(""), true), None);
    }

    #[test]
    fn a_rollback_that_failed_may_still_happen() {
        let mut expectation = expectation();
        expectation.pending_rollbacks.push(Bounds::default());
        assert_eq!(expectation.observe(1, &lines(""), false), None);
        assert_eq!(expectation.observe(2, &lines(""), false), Some(Explanation::RolledBack));
    }
}
