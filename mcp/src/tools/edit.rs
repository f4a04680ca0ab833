//! Writing and editing files.
//!
//! On a timeline only commands are steps, but a model expects an undo to take back its last edit. So
//! each write happens while a command waits on its stdin, and that command's step holds the change.

use std::path::Path;

use coppice_client::{
    Code,
    api::{GuestPath, KeyScope, RunCommand, Sandbox},
};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::AsyncReadExt;

use super::{Effect, Tool};
use crate::{
    access::Access,
    error::{Result, ToolError},
    lock::lock_sandbox,
    text,
};

/// The largest file that can be edited, before and after the edit.
const EDIT_BYTES: usize = 2 << 20;
/// Ends a step's command if the call that started it is cancelled.
const STEP_TIMEOUT_S: u32 = 60;
const STEP_PATH_BYTES: usize = 512;
const MAX_SYMLINKS: usize = 8;

/// Create a text file in a sandbox, or replace all of one. Missing directories are created. To change
/// a part of a file, use edit_file.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    /// The sandbox's id.
    sandbox: String,
    /// The path. A relative one starts where commands do.
    path: String,
    /// The file's whole content.
    content: String,
}

impl Tool for WriteFile {
    const NAME: &str = "write_file";
    const EFFECT: Effect = Effect::Destructive;
    const SCOPE: KeyScope = KeyScope::Use;

    async fn call(self, access: &Access) -> Result<String> {
        let sandbox = access.sandbox(&self.sandbox).await?;
        let _lock = lock_sandbox(&sandbox.id).await;
        let size = self.content.len();
        write_as_step(access, &sandbox, Self::NAME, &self.path, self.content).await?;
        Ok(format!("Wrote {size} bytes."))
    }
}

/// Replace exact text in a file in a sandbox. Nothing changes unless old_text occurs exactly once, or
/// replace_all is set.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EditFile {
    /// The sandbox's id.
    sandbox: String,
    /// The path. A relative one starts where commands do.
    path: String,
    /// The text to replace, with its indentation, and without the line numbers of read_file.
    old_text: String,
    /// The text to put in its place.
    new_text: String,
    /// Whether to replace every occurrence. The default is false.
    replace_all: Option<bool>,
}

impl Tool for EditFile {
    const NAME: &str = "edit_file";
    const EFFECT: Effect = Effect::Destructive;
    const SCOPE: KeyScope = KeyScope::Use;

    async fn call(self, access: &Access) -> Result<String> {
        let sandbox = access.sandbox(&self.sandbox).await?;
        let _lock = lock_sandbox(&sandbox.id).await;
        let file = access.client.read_file(&sandbox.id, &self.path).await?;
        let mut bytes = Vec::new();
        file.into_reader().take(EDIT_BYTES as u64 + 1).read_to_end(&mut bytes).await?;
        let all = self.replace_all.unwrap_or(false);
        let (content, summary) = replace(&bytes, &self.old_text, &self.new_text, all)?;
        write_as_step(access, &sandbox, Self::NAME, &self.path, content).await?;
        Ok(summary)
    }
}

/// Returns the new content, and a sentence on what changed.
fn replace(file: &[u8], old: &str, new: &str, all: bool) -> Result<(String, String)> {
    let refuse = |why: &str| ToolError::new(format!("Nothing was changed: {why}."));
    let too_large = || {
        let mib = EDIT_BYTES >> 20;
        refuse(&format!("edit_file is for files of up to {mib} MiB. Use run_command with sed"))
    };
    if file.len() > EDIT_BYTES {
        return Err(too_large());
    }
    let file = str::from_utf8(file)
        .map_err(|_| refuse("the file is not UTF-8. Use run_command with sed"))?;
    if old.is_empty() {
        return Err(refuse("old_text is empty. To write a whole file, use write_file"));
    }
    // A model does not see carriage returns, so its text takes the file's line endings.
    let is_crlf = file.contains('\n') && file.matches("\r\n").count() == file.matches('\n').count();
    let [old, new] = [old, new].map(|text| match is_crlf {
        true => text.replace("\r\n", "\n").replace('\n', "\r\n"),
        false => text.to_owned(),
    });
    let Some(first) = file.find(&old) else {
        return Err(refuse(
            "old_text is not in the file. Call read_file, and copy the text with its whitespace",
        ));
    };
    if !all && file.rfind(&old) != Some(first) {
        return Err(refuse(
            "old_text occurs more than once. Include more lines around it, or set replace_all",
        ));
    }
    let count = file.matches(&old).count();
    if file.len() - count * old.len() + count * new.len() > EDIT_BYTES {
        return Err(too_large());
    }
    let line = file[..first].matches('\n').count() + 1;
    let summary = match count {
        1 => format!("Replaced the text at line {line}."),
        _ => format!("Replaced {count} occurrences, the first at line {line}."),
    };
    Ok((file.replace(&old, &new), summary))
}

async fn write_as_step(
    access: &Access,
    sandbox: &Sandbox,
    tool: &str,
    path: &str,
    content: String,
) -> Result<()> {
    let (client, id) = (&access.client, &sandbox.id);
    let destination = keeping_owner(access, id, path).await?;
    if sandbox.timeline.is_none() {
        return Ok(client.write_file(id, destination, content).await?);
    }
    // The path has no line break, so it stays within the comment.
    let script = format!("read -r _ # {tool} {}", text::one_line(path, STEP_PATH_BYTES));
    let request = RunCommand::shell(script).stdin_open(true).timeout_s(STEP_TIMEOUT_S);
    let step = access.once().start(id, &request).await?;
    let written = client.write_file(id, destination, content).await;
    // A line makes `read` succeed, and none makes it fail, so the step ends as the write did. If it
    // cannot be told, it times out, and the write's outcome stands.
    let told = match written {
        Ok(()) => access.once().write_stdin(id, &step.id, "\n").await,
        Err(_) => access.once().close_stdin(id, &step.id).await,
    };
    if told.is_ok() {
        let _ = client.wait(id, &step.id, STEP_TIMEOUT_S).await;
    }
    Ok(written?)
}

/// An upload belongs to the user that it names, so a file that exists is written as its owner.
async fn keeping_owner(access: &Access, sandbox: &str, path: &str) -> Result<GuestPath> {
    let mut current = path.to_owned();
    // A write follows symlinks, and a stat does not.
    for _ in 0..MAX_SYMLINKS {
        let entry = match access.client.stat(sandbox, &current).await {
            Err(error) if error.code() == Some(Code::NotFound) => break,
            entry => entry?,
        };
        let Some(target) = entry.target else {
            return Ok(GuestPath::new(entry.path).user(format!("{}:{}", entry.owner, entry.group)));
        };
        current = Path::new(&entry.path).with_file_name("").join(target).display().to_string();
    }
    Ok(path.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_replaced_in_the_files_own_line_endings() {
        let edited = |file: &str, old, new, all| replace(file.as_bytes(), old, new, all).unwrap();
        let (content, summary) = edited("a\nb\n", "b", "c", false);
        assert_eq!((&*content, &*summary), ("a\nc\n", "Replaced the text at line 2."));
        assert_eq!(edited("a a", "a", "aa", true).0, "aa aa");
        assert_eq!(edited("a\r\nb\r\n", "a\nb", "x\ny\nz", false).0, "x\r\ny\r\nz\r\n");
        assert_eq!(edited("a\r\nb\n", "b\n", "c\n", false).0, "a\r\nc\n");
    }

    #[test]
    fn an_edit_that_could_lose_or_misplace_text_is_refused() {
        let (large, long) = (vec![b'a'; EDIT_BYTES + 1], "b".repeat(EDIT_BYTES));
        for (file, old, new, all, why) in [
            (&b"a"[..], "b", "", false, "not in the file"),
            (b"a a", "a", "", false, "more than once"),
            (b"aaa", "aa", "", false, "more than once"),
            (b"a", "", "b", true, "is empty"),
            (b"a\xff", "a", "", false, "not UTF-8"),
            (&large, "a", "", true, "up to 2 MiB"),
            (b"aa", "a", &long, true, "up to 2 MiB"),
        ] {
            assert!(replace(file, old, new, all).unwrap_err().message.contains(why), "{why}");
        }
    }
}
