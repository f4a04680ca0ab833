//! After a failure: is everything that was acknowledged still there?
//!
//! A create, a snapshot and a suspend are durable. What a sandbox did since its last save is not,
//! so a failover that takes it back that far, or a VM that dies, is an error but no loss.

use coppice_client::{
    Code,
    api::{ResumeSandbox, SandboxState},
};

use super::{
    arrival::Guest,
    calls::{Failure, Result},
    steps::{COMMAND_LOST, DISK_MARK},
};
use crate::report::cause::{LOST, ROLLED_BACK, UNVERIFIED, WRONG};

const AUDIT: &str = "audit";

impl Failure {
    pub fn lost_if_not_found(self, id: &str) -> Self {
        if !self.is_not_found() {
            return self;
        }
        Self::new(LOST, format!("{id} was acknowledged, and is gone")).during(&self.operation)
    }
}

impl Guest<'_> {
    /// The failure, as it is to be counted.
    pub async fn audit(&self, failure: Failure) -> Failure {
        // Do not add load to a cluster that is merely overloaded, unless the scenario tests faults.
        let suspects =
            [LOST, WRONG, ROLLED_BACK, Code::NotFound.name(), Code::SandboxFailed.name()];
        let is_suspect =
            suspects.contains(&failure.cause.as_str()) || failure.cause == COMMAND_LOST;
        if failure.is_stop() || !(is_suspect || self.load.run.scenario.retry) {
            return failure;
        }
        match self.load.unless_stopped(self.examine()).await {
            Ok(Some(found)) => found.during(&failure.operation),
            Ok(None) => failure,
            Err(found) if found.cause == LOST => found.during(&failure.operation),
            Err(found) if found.is_stop() || [LOST, WRONG].contains(&&*failure.cause) => failure,
            Err(Failure { cause, message, .. }) => {
                let why = format!(
                    "{} failed with {}, and then {cause}: {message}",
                    self.id, failure.cause
                );
                Failure::new(UNVERIFIED, why).during(&failure.operation)
            }
        }
    }

    /// Fails if something was lost, or if it could not check. It may return a more precise cause
    /// for the original failure.
    async fn examine(&self) -> Result<Option<Failure>> {
        let (load, id) = (self.load, &self.id);
        for id in self.snapshots.iter().map(|(snapshot, _)| &snapshot.id) {
            let found = load.call(AUDIT, |api| async move { api.snapshot(id).await }).await;
            found.map_err(|failure| failure.lost_if_not_found(id))?;
        }
        // Its worker may be declared lost meanwhile, which changes what there is to check.
        let mut rounds = 0;
        loop {
            let record = load.call(AUDIT, |api| async move { api.sandbox(id).await }).await;
            let record = record.map_err(|failure| failure.lost_if_not_found(id))?;
            if record.state == SandboxState::Deleted {
                let why = record.reason.map(|it| it.message).unwrap_or_default();
                let why = format!("{id} was deleted, and not by this run: {why}");
                return Err(Failure::new(LOST, why));
            }
            rounds += 1;
            match self.find_save(record.state).await {
                Err(failure) if rounds < 3 && is_a_change_of_state(&failure) => continue,
                result => result?,
            }
            let why = format!("{id} went back, and no further than its last acknowledged save");
            return Ok(
                (record.generation != self.generation).then(|| Failure::new(ROLLED_BACK, why))
            );
        }
    }

    async fn find_save(&self, state: SandboxState) -> Result<()> {
        let (load, id) = (self.load, &self.id);
        if self.saved_mark == 0 {
            return Ok(());
        }
        let how = &ResumeSandbox::default().disk_only(state == SandboxState::Failed);
        load.call(AUDIT, |api| async move { api.resume_with(id, how).await }).await?;
        let text = self.get(AUDIT, DISK_MARK).await?.unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        let mark =
            text.strip_prefix(&self.expected.token).and_then(|it| it.trim().parse::<u32>().ok());
        load.check(mark.is_some_and(|mark| mark >= self.saved_mark), LOST, || {
            let found = mark.map_or("none".into(), |mark| format!("only save {mark}"));
            format!("save {} of {id} was acknowledged, and its disk has {found}", self.saved_mark)
        })
    }
}

fn is_a_change_of_state(failure: &Failure) -> bool {
    use Code::*;
    let codes = [NotFound, Conflict, SandboxFailed, SandboxSuspended];
    codes.iter().any(|code| code.name() == failure.cause)
}
