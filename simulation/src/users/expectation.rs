//! What a sandbox may hold, given all that its user has been told.

use crate::host::Lines;

/// Contents are exact but for the writes that ran beside a snapshot.
#[derive(Clone, Debug, Default)]
pub struct Bounds {
    pub least: Lines,
    pub most: Lines,
}

impl Bounds {
    fn exactly(lines: &Lines) -> Self {
        Self { least: lines.clone(), most: lines.clone() }
    }

    fn admit(&self, lines: &Lines) -> bool {
        self.least.is_subset(lines) && lines.is_subset(&self.most)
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
    pub doubts: Vec<Bounds>,
}

/// How a sandbox came to hold what it does.
#[derive(Debug, PartialEq, Eq)]
pub enum Course {
    Unbroken,
    RolledBack,
    Restored,
}

impl Expectation {
    pub fn new(generation: u32, origin: Bounds) -> Self {
        Self { generation, durable: origin.least.clone(), now: origin, doubts: Vec::new() }
    }

    pub fn wrote(&mut self, line: &str) {
        self.now.least.insert(line.into());
        self.now.most.insert(line.into());
    }

    /// Explains what was found, and expects just that from here on. `may_restore` says that the
    /// sandbox may have gone back to its last snapshot, by failover or with a lost worker.
    pub fn observe(&mut self, generation: u32, found: &Lines, may_restore: bool) -> Option<Course> {
        let restored = Bounds { least: self.durable.clone(), most: self.now.most.clone() };
        let course = match generation > self.generation {
            _ if generation < self.generation => return None,
            _ if self.now.admit(found) => Course::Unbroken,
            true if self.doubts.iter().any(|it| it.admit(found)) => Course::RolledBack,
            true if may_restore && restored.admit(found) => Course::Restored,
            _ => return None,
        };
        (self.generation, self.now) = (generation, Bounds::exactly(found));
        self.durable.retain(|line| found.contains(line));
        Some(course)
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
        assert_eq!(expectation().observe(1, &lines("a b"), true), Some(Course::Unbroken));
        assert_eq!(expectation().observe(1, &lines("a"), true), None);
        assert_eq!(expectation().observe(1, &lines("a b c"), true), None);
        assert_eq!(expectation().observe(0, &lines("a b"), true), None);
    }

    #[test]
    fn a_restore_needs_a_cause_and_keeps_what_was_saved() {
        assert_eq!(expectation().observe(2, &lines("a"), true), Some(Course::Restored));
        assert_eq!(expectation().observe(2, &lines("a"), false), None);
        assert_eq!(expectation().observe(2, &lines(""), true), None);
    }

    #[test]
    fn a_rollback_that_failed_may_still_happen() {
        let mut expectation = expectation();
        expectation.doubts.push(Bounds::default());
        assert_eq!(expectation.observe(1, &lines(""), false), None);
        assert_eq!(expectation.observe(2, &lines(""), false), Some(Course::RolledBack));
    }
}
