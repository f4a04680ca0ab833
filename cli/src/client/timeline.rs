//! `timeline` and `undo`.

use std::time::SystemTime;

use anyhow::Result;
use clap::Args;
use coppice_client::{
    Client,
    api::{ExitReason, MAX_FILES_CHANGED, SandboxState, Step, StepState, TimelineOptions},
};

use super::{
    paging,
    reference::{PARTIAL, no_steps},
};
use crate::{
    output::{self, Format, or_dash},
    progress, units,
};

#[derive(Args)]
pub struct Timeline {
    /// The sandbox's id or name
    sandbox: String,
    /// Do not count the files that each step changed, which takes a diff for each
    #[arg(long)]
    no_files: bool,
    #[command(flatten)]
    format: Format,
}

impl Timeline {
    pub async fn run(self, client: &Client) -> Result<()> {
        let options = TimelineOptions::default().files_changed(!self.no_files);
        let page = async |paging| client.timeline_page(&self.sandbox, &options, paging).await;
        let timeline =
            progress::during("counting the changed files", paging::join(None, page)).await?;
        if timeline.partial {
            output::note(format_args!("warning: {PARTIAL}"));
        } else if timeline.items.is_empty() {
            output::note(no_steps(&self.sandbox));
        }
        self.format.table(
            &timeline.items,
            ["STEP", "STATE", "AGE", "TOOK", "STATUS", "FILES", "COMMAND"],
            row,
        )
    }
}

fn row(step: &Step) -> [String; 7] {
    let state = match (step.state, step.undone) {
        (state, false) => state.to_string(),
        (StepState::Unsaved, true) => "undone, unsaved".into(),
        (_, true) => "undone".into(),
    };
    let took = SystemTime::from(step.at).duration_since(step.started_at.into());
    let took = took.ok().filter(|_| step.state != StepState::Running);
    let files = step.files_changed.map(|count| match count {
        MAX_FILES_CHANGED.. => format!("{count}+"),
        _ => count.to_string(),
    });
    [
        step.number.to_string(),
        state,
        units::show_age(step.at),
        or_dash(took.map(units::show_duration)),
        status(step),
        or_dash(files),
        step.text.clone(),
    ]
}

fn status(step: &Step) -> String {
    match (step.reason, step.signal) {
        (Some(ExitReason::Exited) | None, _) => or_dash(step.exit_code),
        (Some(ExitReason::Signaled), Some(signal)) => format!("signal {signal}"),
        (Some(reason), _) => reason.to_string(),
    }
}

#[derive(Args)]
pub struct Undo {
    /// The sandbox's id or name
    sandbox: String,
    /// How many steps to take back
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    steps: u32,
    #[command(flatten)]
    format: Format,
}

impl Undo {
    pub async fn run(self, client: &Client) -> Result<()> {
        let Self { sandbox, steps, format } = self;
        let undone = progress::during("undoing", client.undo(&sandbox, steps)).await?;
        if format.json {
            output::json(&undone)?;
        } else {
            output::line(format_args!("Undid {steps} step{}.", if steps == 1 { "" } else { "s" }))?;
            if let Some(saved) = undone.last_undo.map(|undo| undo.snapshot) {
                output::line(format_args!("To reverse that: coppice rollback {sandbox} {saved}"))?;
            }
        }
        // The undo stands even if the sandbox did not start again. A failure would invite a second.
        if undone.state != SandboxState::Running {
            let why = undone.reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
            output::note(format_args!("warning: {sandbox} is {}{why}; resume it", undone.state));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The cells other than the age, of a step with these fields.
    fn cells(fields: Value) -> String {
        let mut step = json!({"number": 7, "command": "cm1", "text": "make test",
            "started_at": "2026-03-02T09:14:07Z", "at": "2026-03-02T09:14:08.500Z",
            "state": "saved", "undone": false});
        step.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let mut row = row(&serde_json::from_value(step).unwrap()).to_vec();
        row.remove(2);
        row.join("|")
    }

    #[test]
    fn a_row_marks_steps_that_are_unsaved_or_undone() {
        let failed = json!({"reason": "exited", "exit_code": 2, "files_changed": 3});
        assert_eq!(cells(failed), "7|saved|1.5s|2|3|make test");
        let killed = json!({"reason": "signaled", "signal": 9, "state": "unsaved"});
        assert_eq!(cells(killed), "7|unsaved|1.5s|signal 9|-|make test");
        let late =
            json!({"reason": "timeout", "signal": 9, "undone": true, "files_changed": 10_000});
        assert_eq!(cells(late), "7|undone|1.5s|timeout|10000+|make test");
        assert_eq!(cells(json!({"state": "running"})), "7|running|-|-|-|make test");
    }
}
