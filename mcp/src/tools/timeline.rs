//! A sandbox's steps: listing them, comparing disks, and going back.

use std::time::Duration;

use coppice_client::{
    Paging, Source,
    api::{DiffEntry, DiffOptions, EntryKind, KeyScope, Sandbox, Step, StepState},
};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::{io::AsyncReadExt, time::sleep};

use super::{Effect, Tool, commands::describe_exit};
use crate::{
    access::Access,
    error::{Result, ToolError},
    lock::lock_sandbox,
    text::{self, CONTENT_BYTES},
};

const STEP_TEXT_BYTES: usize = 160;
const STEP_POLL_INTERVAL: Duration = Duration::from_millis(250);
const DIFF_ENTRIES: u32 = 300;
const PATH_BYTES: usize = 512;
const DEFAULT_EXCLUDE: [&str; 3] = [".git", "node_modules", "__pycache__"];

/// List a sandbox's recent steps, newest first: each command and file change, with its number, its
/// command id and how it ended.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListSteps {
    /// The sandbox's id.
    sandbox: String,
}

impl Tool for ListSteps {
    const NAME: &str = "list_steps";
    const EFFECT: Effect = Effect::ReadOnly;
    const SCOPE: KeyScope = KeyScope::Read;

    async fn call(self, access: &Access) -> Result<String> {
        let steps = steps(access, &access.sandbox(&self.sandbox).await?).await?;
        if steps.is_empty() {
            return Ok("The sandbox has no steps yet.".into());
        }
        Ok(list_steps(steps.iter().rev()))
    }
}

/// Show which files changed in a sandbox since it was created or branched. It can also show what one
/// step changed, or how two sandboxes differ. This covers the whole disk, and needs no git.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Diff {
    /// The sandbox's id.
    sandbox: String,
    /// Only this directory or file, as an absolute path.
    path: Option<String>,
    /// Whether to show the changed lines, as a patch that `git apply` takes in `path`. The default is
    /// to list only the paths.
    patch: Option<bool>,
    /// Show only what this step of list_steps changed.
    step: Option<u64>,
    /// Compare with this other sandbox, which is then the old side. Not with step.
    against: Option<String>,
    /// Patterns to leave out, as in .gitignore. The default is .git, node_modules and __pycache__.
    exclude: Option<Vec<String>>,
}

impl Tool for Diff {
    const NAME: &str = "diff";
    const EFFECT: Effect = Effect::ReadOnly;
    const SCOPE: KeyScope = KeyScope::Read;

    async fn call(self, access: &Access) -> Result<String> {
        let sandbox = access.sandbox(&self.sandbox).await?;
        let (from, to) = match (self.step, self.against) {
            (Some(_), Some(_)) => return Err(ToolError::new("Give step or against, not both.")),
            (Some(number), None) => {
                let SavedStep { before, after } = saved_step(access, &sandbox, number).await?;
                (Some(before), Source::Snapshot(after))
            }
            (None, Some(other)) => {
                (Some(access.sandbox(&other).await?.id), Source::Sandbox(sandbox.id))
            }
            (None, None) => (None, Source::Sandbox(sandbox.id)),
        };
        let mut options = DiffOptions::default();
        (options.from, options.path) = (from, self.path);
        options.exclude = self.exclude.unwrap_or_else(|| DEFAULT_EXCLUDE.map(Into::into).into());
        let reply = match self.patch {
            Some(true) => patch(access, to, &options).await?,
            _ => changed_paths(access, to, &options).await?,
        };
        Ok(if reply.is_empty() { "No files differ.".into() } else { reply })
    }
}

/// Take back a sandbox's last steps. Each run_command, write_file and edit_file is one step, even a
/// command that changed nothing. Its files, memory and processes all go back. What a command did
/// outside the sandbox, such as a git push, stays done.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Undo {
    /// The sandbox's id.
    sandbox: String,
    /// How many steps to take back, not counting those already undone. The default is 1.
    #[schemars(range(min = 1))]
    steps: Option<u32>,
}

impl Tool for Undo {
    const NAME: &str = "undo";
    const EFFECT: Effect = Effect::Destructive;
    const SCOPE: KeyScope = KeyScope::Manage;

    async fn call(self, access: &Access) -> Result<String> {
        let (sandbox, count) = (access.sandbox(&self.sandbox).await?, self.steps.unwrap_or(1));
        let _lock = lock_sandbox(&sandbox.id).await;
        let steps = steps(access, &sandbox).await?;
        let undone = list_steps(steps.iter().rev().filter(|it| !it.undone).take(count as usize));
        let Sandbox { id, last_undo, .. } = access.once().undo(&sandbox.id, count).await?;
        let reverse = last_undo.map(|undo| {
            format!("The user can reverse this with `coppice rollback {id} {}`.", undo.snapshot)
        });
        Ok(format!("Took back these steps:\n{undone}{}", reverse.unwrap_or_default()))
    }
}

/// The ids of a step's snapshots.
pub struct SavedStep {
    pub before: String,
    pub after: String,
}

/// A command answers before its step is saved, so this waits for that. The server marks a step
/// `unsaved` once it is overdue.
pub async fn saved_step(access: &Access, sandbox: &Sandbox, number: u64) -> Result<SavedStep> {
    loop {
        let step = steps(access, sandbox).await?.into_iter().find(|it| it.number == number);
        let why = match step {
            Some(Step { before: Some(before), snapshot: Some(after), .. }) => {
                return Ok(SavedStep { before, after });
            }
            Some(Step { state: StepState::Saving, .. }) => {
                sleep(STEP_POLL_INTERVAL).await;
                continue;
            }
            Some(Step { state: StepState::Running, .. }) => "is still running",
            Some(_) => "could not be saved",
            None => "does not exist, or is too old",
        };
        return Err(ToolError::new(format!("Step {number} {why}. Pick one from list_steps.")));
    }
}

async fn steps(access: &Access, sandbox: &Sandbox) -> Result<Vec<Step>> {
    if sandbox.timeline.is_none() {
        return Err(ToolError::new(format!(
            "This sandbox keeps no steps. Work in a branch of it, or ask the user to run \
             `coppice update {} --timeline 50`.",
            sandbox.id
        )));
    }
    Ok(access.client.timeline(&sandbox.id).await?)
}

fn list_steps<'a>(steps: impl Iterator<Item = &'a Step>) -> String {
    let line = |step: &Step| {
        let Step { number, command, exit_code, signal, .. } = step;
        let end = step.reason.map_or("running".into(), |it| describe_exit(it, *exit_code, *signal));
        let undone = if step.undone { ", undone" } else { "" };
        let text = text::one_line(&step.text, STEP_TEXT_BYTES);
        format!("{number}  {command}  ({end}{undone})  {text}")
    };
    text::list(steps.map(line), false, "The rest are older.")
}

async fn changed_paths(access: &Access, to: Source, options: &DiffOptions) -> Result<String> {
    let paging = Paging { limit: Some(DIFF_ENTRIES), cursor: None };
    let page = access.client.diff_page(to, options, paging).await?;
    let line = |entry: &DiffEntry| {
        let slash = if entry.kind == EntryKind::Folder { "/" } else { "" };
        format!("{:8}  {}{slash}", entry.change, text::one_line(&entry.path, PATH_BYTES))
    };
    let if_cut = "Narrow it with path or exclude.";
    Ok(text::list(page.items.iter().map(line), page.next_cursor.is_some(), if_cut))
}

async fn patch(access: &Access, to: Source, options: &DiffOptions) -> Result<String> {
    let patch = access.client.patch(to, options).await?.into_reader();
    let mut bytes = Vec::new();
    // One byte more than fits is enough for the list to be cut.
    patch.take(CONTENT_BYTES as u64 + 1).read_to_end(&mut bytes).await?;
    let patch = String::from_utf8_lossy(&bytes);
    let if_cut = "Do not apply this part. Narrow it with path, or use read_file for a large file.";
    let mut reply = text::list(patch.split_terminator('\n').map(Into::into), false, if_cut);
    if bytes.len() <= CONTENT_BYTES && str::from_utf8(&bytes).is_err() {
        reply += "[Bytes that are not UTF-8 were replaced, so do not apply this patch.]";
    }
    Ok(reply)
}
