//! Stores the scheduler's signed record of a placement, for [`super::reclaim`].

use coppice_proto::cluster::{Assignment, State};

use super::backend::HostBackend;

#[derive(Default)]
pub struct RecordStore {
    /// The assignment whose record the machine last stored.
    stored: Option<Assignment>,
}

impl RecordStore {
    /// This must happen before the local changes that a new head holds are dropped. During an
    /// operation it is skipped unless the head has changed, to save the sync.
    pub async fn store(&mut self, backend: &dyn HostBackend, assignment: &Assignment) {
        let Assignment { record, head, operation, .. } = assignment;
        let is_stored = |stored: &Assignment| {
            stored.record == *record || (operation.is_some() && stored.head == *head)
        };
        let is_starting = assignment.settled() == State::Unspecified;
        if record.is_empty() || is_starting || self.stored.as_ref().is_some_and(is_stored) {
            return;
        }
        // Only warn, since on a full disk it matters more to drop the changes. The old record then
        // no longer matches the base, so it is never offered.
        match backend.store_record(assignment).await {
            Ok(()) => self.stored = Some(assignment.clone()),
            Err(error) => tracing::warn!("storing the sandbox's record: {error:#}"),
        }
    }
}
