//! Reading files and directories.

use coppice_client::{
    Paging,
    api::{Entry, EntryKind, KeyScope},
};
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};

use super::{Effect, Tool, check_range};
use crate::{
    access::Access,
    error::{Result, ToolError},
    text::{self, CONTENT_BYTES},
};

const LINE_BYTES: usize = 2000;
/// How far into a file a line is searched for.
const SCAN_BYTES: u64 = 16 << 20;
const DIRECTORY_ENTRIES: u32 = 500;
const NAME_BYTES: usize = 512;

/// Read a text file in a sandbox, or list a directory. Each line comes after its number and a tab,
/// which are not part of the file. A long file is cut, and the reply says where to go on.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadFile {
    /// The sandbox's id.
    sandbox: String,
    /// The path. A relative one starts where commands do.
    path: String,
    /// The first line to show. The default is 1.
    #[schemars(range(min = 1))]
    start_line: Option<u32>,
    /// The most lines to show. The default is as many as fit.
    #[schemars(range(min = 1))]
    max_lines: Option<u32>,
}

impl Tool for ReadFile {
    const NAME: &str = "read_file";
    const EFFECT: Effect = Effect::ReadOnly;
    const SCOPE: KeyScope = KeyScope::Read;

    async fn call(self, access: &Access) -> Result<String> {
        let first = check_range("start_line", self.start_line.unwrap_or(1), 1..=u32::MAX)?;
        let count = check_range("max_lines", self.max_lines.unwrap_or(u32::MAX), 1..=u32::MAX)?;
        let (client, sandbox) = (&access.client, access.sandbox(&self.sandbox).await?);
        let entry = client.stat(&sandbox.id, &self.path).await?;
        if entry.target_kind.unwrap_or(entry.kind) != EntryKind::Folder {
            let file = client.read_file(&sandbox.id, &self.path).await?;
            return numbered_lines(file.into_reader(), first, count).await;
        }
        let paging = Paging { limit: Some(DIRECTORY_ENTRIES), cursor: None };
        let page = client.list_folder_page(&sandbox.id, &self.path, 1, &paging).await?;
        if page.items.is_empty() {
            return Ok("[The directory is empty.]".into());
        }
        let if_cut = "For the rest, use run_command with ls or find.";
        Ok(text::list(page.items.iter().map(describe_entry), page.next_cursor.is_some(), if_cut))
    }
}

fn describe_entry(entry: &Entry) -> String {
    let name = text::one_line(&entry.name, NAME_BYTES);
    match (entry.kind, &entry.target) {
        (EntryKind::Folder, _) => format!("{name}/"),
        (_, Some(target)) => format!("{name} -> {}", text::one_line(target, NAME_BYTES)),
        _ => format!("{name}  ({} bytes)", entry.size_bytes),
    }
}

async fn numbered_lines(file: impl AsyncBufRead + Unpin, first: u32, count: u32) -> Result<String> {
    let mut file = file.take(SCAN_BYTES);
    let (mut text, mut line, mut number) = (String::new(), Vec::new(), 0);
    while let Some(cut) = next_line(&mut file, &mut line).await? {
        number += 1;
        if number < first {
            continue;
        }
        if line.contains(&0) {
            return Err(ToolError::new(
                "That file is not text. Use run_command to examine it, for example with od.",
            ));
        }
        let content = String::from_utf8_lossy(line.strip_suffix(b"\r").unwrap_or(&line));
        let note = if cut > 0 { format!("[… {cut} more bytes]") } else { String::new() };
        let numbered = format!("{number}\t{content}{note}\n");
        if number - first == count || text.len() + numbered.len() > CONTENT_BYTES {
            return Ok(text + &format!("[The file goes on. Read on with start_line={number}.]"));
        }
        text += &numbered;
    }
    if file.limit() == 0 {
        let mib = SCAN_BYTES >> 20;
        text += &format!("[Only a file's first {mib} MiB are read. Use run_command with tail.]");
    } else if text.is_empty() {
        text = format!("[The file has {number} lines.]");
    }
    Ok(text)
}

/// Reads the start of a line into `line`, and returns how many more bytes it had. At the file's end
/// it returns `None`.
async fn next_line(
    file: &mut (impl AsyncBufRead + Unpin),
    line: &mut Vec<u8>,
) -> Result<Option<usize>> {
    line.clear();
    let mut cut = 0;
    loop {
        let buffer = file.fill_buf().await?;
        if buffer.is_empty() {
            return Ok((!line.is_empty()).then_some(cut));
        }
        let newline = buffer.iter().position(|&byte| byte == b'\n');
        let length = newline.unwrap_or(buffer.len());
        let kept = length.min(LINE_BYTES - line.len());
        line.extend_from_slice(&buffer[..kept]);
        cut += length - kept;
        file.consume(length + usize::from(newline.is_some()));
        if newline.is_some() {
            return Ok(Some(cut));
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{BufReader, repeat};

    use super::*;

    async fn read(file: &str, first: u32, count: u32) -> String {
        numbered_lines(BufReader::with_capacity(3, file.as_bytes()), first, count).await.unwrap()
    }

    #[tokio::test]
    async fn a_range_of_lines_says_whether_more_follow() {
        assert_eq!(read("a\r\n\nccccc", 1, 3).await, "1\ta\n2\t\n3\tccccc\n");
        assert_eq!(
            read("a\nb\nc\n", 2, 1).await,
            "2\tb\n[The file goes on. Read on with start_line=3.]"
        );
        assert_eq!(read("a\nb\n", 3, 1).await, "[The file has 2 lines.]");
        assert_eq!(read("", 1, 1).await, "[The file has 0 lines.]");
    }

    #[tokio::test]
    async fn long_lines_and_long_files_are_cut() {
        let text = read(&("x".repeat(LINE_BYTES + 7) + "\n").repeat(20), 1, u32::MAX).await;
        assert!(text.lines().next().unwrap().ends_with("x[… 7 more bytes]"));
        assert!(text.ends_with("start_line=9.]") && text.len() < CONTENT_BYTES + 100);
    }

    #[tokio::test]
    async fn a_file_without_end_is_not_read_to_it() {
        let endless = |byte| numbered_lines(BufReader::new(repeat(byte)), 1, 1);
        assert!(endless(b'x').await.unwrap().contains("first 16 MiB"));
        assert!(endless(0).await.unwrap_err().message.contains("not text"));
    }
}
