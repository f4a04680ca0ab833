//! How the command line names a sandbox, a snapshot or a step.
//!
//! `box@7` is the snapshot of the sandbox `box` after its step 7, `box@7^` is the one before that
//! step, and `box@last` is the latest step that is not undone. No name or id may contain `@`, so
//! these are unambiguous.

use std::{fmt, str::FromStr, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use coppice_client::{
    Client, Code, Error, Source,
    api::{Page, Step, StepState, TimelineOptions},
};
use coppice_proto::SnapshotId;
use tokio::time::sleep;

use super::paging::{self, LARGEST_PAGE};
use crate::progress;

/// The wait between looks at a step that is being saved doubles from the first to the second.
const POLL_INTERVALS: (Duration, Duration) = (Duration::from_millis(50), Duration::from_secs(1));

pub const PARTIAL: &str =
    "steps may be missing, because the leader or the sandbox's worker did not answer";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reference {
    /// The id or name of a sandbox or a snapshot.
    Name(String),
    Step(StepReference),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StepReference {
    pub sandbox: String,
    /// `None` means `last`.
    number: Option<u64>,
    /// Whether it means the machine before the step, and not after it.
    pub before: bool,
}

impl FromStr for Reference {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((sandbox, step)) = text.split_once('@') else {
            return Ok(Self::Name(text.into()));
        };
        let malformed = || format!("{text:?} is not a step, such as box@7, box@7^ or box@last");
        let (step, before) = step.strip_suffix('^').map_or((step, false), |step| (step, true));
        let number = match step {
            _ if sandbox.is_empty() => return Err(malformed()),
            "last" => None,
            digits => Some(digits.parse().map_err(|_| malformed())?),
        };
        Ok(Self::Step(StepReference { sandbox: sandbox.into(), number, before }))
    }
}

impl Reference {
    /// For a command that needs a sandbox, because it changes or watches files.
    pub fn sandbox(&self) -> Result<&str> {
        match self {
            Self::Name(name) if !self.is_snapshot() => Ok(name),
            _ => bail!("{self} is a snapshot, which never changes; name a sandbox"),
        }
    }

    /// Whether its form alone shows that it means a snapshot.
    pub fn is_snapshot(&self) -> bool {
        match self {
            Self::Name(name) => SnapshotId::could_be(name),
            Self::Step(_) => true,
        }
    }

    /// The id or name that the API knows it by.
    pub async fn resolve(&self, client: &Client) -> Result<String> {
        match self {
            Self::Name(name) => Ok(name.clone()),
            Self::Step(step) => step.snapshot(&step.find(client).await?),
        }
    }

    /// Calls `read` with the sandbox or snapshot that this means. A name means a sandbox if there
    /// is one. It is tried as that first, so that reading a running sandbox needs no leader.
    pub async fn read<T>(
        &self,
        client: &Client,
        read: impl AsyncFn(&Source) -> Result<T>,
    ) -> Result<T> {
        let name = self.resolve(client).await?;
        if self.is_snapshot() {
            return read(&Source::Snapshot(name)).await;
        }
        let outcome = read(&Source::sandbox(&name)).await;
        let error = outcome.as_ref().err().and_then(anyhow::Error::downcast_ref);
        if error.is_some_and(is_not_found)
            && let Ok(snapshot) = client.snapshot(&name).await
            && client.sandbox(&name).await.is_err_and(|error| is_not_found(&error))
        {
            return read(&Source::Snapshot(snapshot.id)).await;
        }
        outcome
    }
}

fn is_not_found(error: &Error) -> bool {
    error.code() == Some(Code::NotFound)
}

impl StepReference {
    /// Finds the step. A command answers before its step is saved, so this waits while the snapshot
    /// that it means is on its way. The server marks a step `unsaved` once that is overdue.
    pub async fn find(&self, client: &Client) -> Result<Step> {
        let options = TimelineOptions::default();
        let page = async |paging| client.timeline_page(&self.sandbox, &options, paging).await;
        progress::during("waiting for the step to be saved", async {
            let (mut interval, longest) = POLL_INTERVALS;
            loop {
                let step = self.select(paging::join(Some(LARGEST_PAGE), &page).await?)?;
                if step.state != StepState::Saving || self.snapshot(&step).is_ok() {
                    return Ok(step);
                }
                sleep(interval).await;
                interval = longest.min(interval * 2);
            }
        })
        .await
    }

    /// The id of the snapshot that this means, of the step that [`Self::find`] gave.
    pub fn snapshot(&self, step: &Step) -> Result<String> {
        let snapshot = if self.before { &step.before } else { &step.snapshot };
        snapshot
            .clone()
            .with_context(|| format!("{self} has no snapshot: the step is {}", step.state))
    }

    fn select(&self, mut timeline: Page<Step>) -> Result<Step> {
        let (sandbox, steps) = (&self.sandbox, &mut timeline.items);
        let found = match self.number {
            Some(number) => steps.iter().position(|step| step.number == number),
            // The latest step may be among those that are missing.
            None => steps.iter().rposition(|step| !step.undone).filter(|_| !timeline.partial),
        };
        if let Some(index) = found {
            return Ok(steps.swap_remove(index));
        }
        ensure!(!timeline.partial, "cannot find {self}: {PARTIAL}");
        let (first, last) = steps.first().zip(steps.last()).with_context(|| no_steps(sandbox))?;
        ensure!(
            self.number.is_some(),
            "all the steps of {sandbox} are undone; give a step's number"
        );
        bail!("there is no step {self}; the timeline has {} to {}", first.number, last.number)
    }
}

pub fn no_steps(sandbox: &str) -> String {
    format!("{sandbox} has no steps; only a sandbox with --timeline makes them")
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => f.write_str(name),
            Self::Step(step) => step.fmt(f),
        }
    }
}

impl fmt::Display for StepReference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let number = self.number.map_or_else(|| "last".into(), |number| number.to_string());
        write!(f, "{}@{number}{}", self.sandbox, if self.before { "^" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Reference {
        text.parse().unwrap()
    }

    #[test]
    fn a_reference_is_shown_as_it_was_written() {
        for text in ["box", "box@7", "box@7^", "box@last", "box@last^"] {
            assert_eq!(parse(text).to_string(), text);
        }
        let step = StepReference { sandbox: "box".into(), number: Some(7), before: true };
        assert_eq!(parse("box@7^"), Reference::Step(step));
    }

    #[test]
    fn a_malformed_step_is_refused() {
        for text in ["box@", "@7", "box@-1", "box@7^^", "box@first", "box@7@8"] {
            assert!(text.parse::<Reference>().is_err_and(|it| it.contains(text)), "{text}");
        }
    }

    #[test]
    fn only_what_could_be_a_sandbox_can_be_changed() {
        assert_eq!(parse("snake").sandbox().unwrap(), "snake");
        assert!(parse("box@7").sandbox().is_err());
        assert!(parse(SnapshotId::random().as_str()).sandbox().is_err());
    }
}
