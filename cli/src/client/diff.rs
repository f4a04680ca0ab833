//! `diff`.

use std::io::{self, IsTerminal};

use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};
use clap::Args;
use coppice_client::{
    Client, Download, Paging, Source,
    api::{Aspect, DiffChange, DiffEntry, DiffOptions, EntryKind, FileAttributes},
};
use tokio::io::AsyncBufReadExt;

use super::{
    file::{show_path, warn_if_behind},
    paging::LARGEST_PAGE,
    reference::Reference,
    save::save,
};
use crate::{
    output::{self, Format},
    progress, units,
};

const ADDED: Style = AnsiColor::Green.on_default();
const MODIFIED: Style = AnsiColor::Yellow.on_default();
const REMOVED: Style = AnsiColor::Red.on_default();

#[derive(Args)]
pub struct Diff {
    /// A sandbox, a snapshot, or a step such as box@7
    target: Reference,
    /// The sandbox, snapshot or step to compare with [default: what the sandbox was created or
    /// branched from; for a step, the machine before it]
    #[arg(long, value_name = "SOURCE")]
    from: Option<Reference>,
    /// Compare only this absolute path. A patch's paths are relative to it
    #[arg(long)]
    path: Option<String>,
    /// Leave out what matches this .gitignore pattern, such as node_modules; may be repeated
    #[arg(short = 'x', long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Print a unified diff that `git apply` takes
    #[arg(short, long, conflicts_with = "json")]
    patch: bool,
    #[command(flatten)]
    format: Format,
}

impl Diff {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut options = DiffOptions::default();
        (options.path, options.exclude) = (self.path, self.exclude);
        let mut target = self.target;
        match (&self.from, &target) {
            (Some(from), _) => options.from = Some(from.resolve(client).await?),
            (None, Reference::Step(reference)) if !reference.before => {
                let step = reference.find(client).await?;
                let after = reference.snapshot(&step)?;
                let unsaved =
                    || format!("the machine before {reference} is not saved; give --from");
                options.from = Some(step.before.with_context(unsaved)?);
                target = Reference::Name(after);
            }
            (None, _) => {}
        }
        let print = async |to: &Source| {
            if self.patch {
                print_patch(progress::during("comparing", client.patch(to, &options)).await?).await
            } else {
                print_changes(client, to, &options, self.format).await
            }
        };
        target.read(client, print).await
    }
}

/// Prints each page as it comes, since a diff may have millions of entries.
async fn print_changes(
    client: &Client,
    to: &Source,
    options: &DiffOptions,
    format: Format,
) -> Result<()> {
    let (mut totals, mut all, mut cursor) = (Totals::default(), Vec::new(), None);
    let (colour, mut behind) = (output::has_colour(), false);
    loop {
        let paging = Paging { limit: Some(LARGEST_PAGE), cursor };
        let page = progress::during("comparing", client.diff_page(to, options, paging)).await?;
        behind |= page.may_be_behind;
        if format.json {
            all.extend(page.items);
        } else {
            page.items.iter().for_each(|entry| totals.count(entry.change));
            let line = |entry| output::paint(style(entry), &describe(entry), colour) + "\n";
            output::write(String::from_iter(page.items.iter().map(line)).as_bytes())?;
        }
        cursor = page.next_cursor;
        if cursor.is_none() {
            break;
        }
    }
    warn_if_behind(behind);
    let Totals { added, modified, removed } = totals;
    if format.json {
        return output::json(&all);
    }
    output::line(format_args!("{added} added, {modified} modified, {removed} removed"))
}

#[derive(Default)]
struct Totals {
    added: u64,
    modified: u64,
    removed: u64,
}

impl Totals {
    fn count(&mut self, change: DiffChange) {
        match change {
            DiffChange::Added => self.added += 1,
            DiffChange::Removed => self.removed += 1,
            _ => self.modified += 1,
        }
    }
}

fn style(entry: &DiffEntry) -> Style {
    match entry.change {
        DiffChange::Added => ADDED,
        DiffChange::Removed => REMOVED,
        _ => MODIFIED,
    }
}

/// An entry's line of the summary, not yet escaped.
fn describe(entry: &DiffEntry) -> String {
    let mut path = show_path(&entry.path, entry.path_base64.as_deref());
    if entry.kind == EntryKind::Folder && !path.ends_with('/') {
        path.push('/');
    }
    let details = match (&entry.before, &entry.after) {
        (Some(before), Some(after)) => {
            entry.changed.iter().map(|&aspect| describe_change(aspect, before, after)).collect()
        }
        (Some(only), None) | (None, Some(only)) => Vec::from_iter(describe_file(only)),
        (None, None) => Vec::new(),
    };
    if details.is_empty() {
        return format!("{:8}  {path}", entry.change);
    }
    format!("{:8}  {path}  ({})", entry.change, details.join(", "))
}

fn describe_file(file: &FileAttributes) -> Option<String> {
    match (file.kind, &file.target) {
        (EntryKind::Folder, _) => None,
        (EntryKind::File, _) => Some(units::show_bytes(file.size)),
        (_, Some(target)) => Some(format!("link to {target}")),
        (kind, None) => Some(kind.to_string()),
    }
}

fn describe_change(aspect: Aspect, before: &FileAttributes, after: &FileAttributes) -> String {
    let both = |show: fn(&FileAttributes) -> String| format!("{} → {}", show(before), show(after));
    match aspect {
        Aspect::Kind => both(|file| file.kind.to_string()),
        Aspect::Content if before.size != after.size => both(|file| units::show_bytes(file.size)),
        Aspect::Mode => format!("mode {}", both(|file| file.mode.clone())),
        Aspect::Owner => format!("owner {}", both(|file| format!("{}:{}", file.uid, file.gid))),
        Aspect::Target => format!("link {}", both(|file| output::or_dash(file.target.as_ref()))),
        other => other.to_string(),
    }
}

/// A patch holds the files' own bytes. A program gets them exactly, and a terminal escaped.
async fn print_patch(patch: Download) -> Result<()> {
    warn_if_behind(patch.may_be_behind());
    if !io::stdout().is_terminal() {
        return save(patch, "-".as_ref()).await;
    }
    let mut painter = PatchPainter { colour: output::has_colour(), in_hunk: false };
    let mut lines = patch.into_reader().split(b'\n');
    while let Some(line) = lines.next_segment().await? {
        output::write((painter.paint(&line) + "\n").as_bytes())?;
    }
    Ok(())
}

struct PatchPainter {
    colour: bool,
    /// Only inside a hunk does a line that starts with `+` or `-` add or remove something.
    in_hunk: bool,
}

impl PatchPainter {
    fn paint(&mut self, line: &[u8]) -> String {
        let style = match line {
            _ if line.starts_with(b"diff --git ") => {
                self.in_hunk = false;
                Style::new().bold()
            }
            [b'@', b'@', ..] => {
                self.in_hunk = true;
                AnsiColor::Cyan.on_default()
            }
            [b'+', ..] if self.in_hunk => ADDED,
            [b'-', ..] if self.in_hunk => REMOVED,
            _ => Style::new(),
        };
        let text = output::decode(line);
        let between_tabs = text.split('\t').map(|part| output::paint(style, part, self.colour));
        Vec::from_iter(between_tabs).join("\t")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn file(size: u64, mode: &str, uid: u32) -> Value {
        json!({"kind": "file", "size": size, "mode": mode, "uid": uid, "gid": 0})
    }

    fn line(change: &str, changed: &[&str], before: Value, after: Value) -> String {
        let kind = if after.is_null() { &before["kind"] } else { &after["kind"] };
        let entry = json!({"path": "/a", "change": change, "kind": kind, "size": 0,
            "changed": changed, "before": before, "after": after});
        describe(&serde_json::from_value(entry).unwrap())
    }

    #[test]
    fn a_line_says_what_changed() {
        assert_eq!(line("added", &[], Value::Null, file(3, "644", 0)), "added     /a  (3 B)");
        let folder = json!({"kind": "folder", "size": 0, "mode": "755", "uid": 0, "gid": 0});
        assert_eq!(line("removed", &[], folder, Value::Null), "removed   /a/");
        assert_eq!(
            line("modified", &["content", "mode", "owner"], file(3, "644", 0), file(5, "755", 7)),
            "modified  /a  (3 B → 5 B, mode 644 → 755, owner 0:0 → 7:0)"
        );
        let same_size = line("modified", &["content"], file(3, "644", 0), file(3, "644", 0));
        assert_eq!(same_size, "modified  /a  (content)");
    }

    #[test]
    fn a_patch_on_a_terminal_has_only_our_own_escape_sequences() {
        let mut painter = PatchPainter { colour: true, in_hunk: false };
        let patch: [&[u8]; 4] = [b"--- a/x", b"@@ -1 +1 @@", b"--- \x1b[2J\xff\r", b"+\tb"];
        let expected = [
            "--- a/x",
            "\x1b[36m@@ -1 +1 @@\x1b[0m",
            "\x1b[31m--- \\u{1b}[2J\\xff\\r\x1b[0m",
            "\x1b[32m+\x1b[0m\t\x1b[32mb\x1b[0m",
        ];
        assert_eq!(patch.map(|line| painter.paint(line)), expected);
    }
}
