//! What is printed. Text from a server is escaped, so that it cannot drive the terminal.

use std::{
    fmt::{self, Display},
    io::{self, Write},
    process::ExitCode,
};

use anstream::{AutoStream, ColorChoice};
use anstyle::Style;
use anyhow::Result;
use serde::Serialize;

/// What a shell reports for a process that SIGPIPE ended.
const CLOSED_PIPE_STATUS: u8 = 141;

/// The reader of stdout has closed it, which needs no error message.
#[derive(Debug)]
pub struct ClosedPipe;

impl Display for ClosedPipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the output was closed")
    }
}

pub fn write_failed(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => anyhow::Error::msg(ClosedPipe),
        _ => anyhow::Error::new(error).context("cannot write the output"),
    }
}

pub fn write(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(write_failed)
}

pub fn line(text: impl Display) -> Result<()> {
    write(format!("{}\n", escape(&text.to_string())).as_bytes())
}

/// Prints a message on stderr.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "coppice: {}", escape(&text.to_string()));
}

/// Prints why a command failed, and returns the status to exit with.
pub fn report(error: &anyhow::Error, status: u8) -> ExitCode {
    if error.is::<ClosedPipe>() {
        return CLOSED_PIPE_STATUS.into();
    }
    // Some errors quote a log.
    format!("{error:#}").lines().for_each(note);
    if let Some(coppice_client::Error::Api(api)) = error.downcast_ref()
        && api.status >= 500
        && !api.code.is_empty()
    {
        note(format_args!("the request's id is {}", api.request_id));
    }
    status.into()
}

pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for letter in text.chars() {
        if drives_terminal(letter) {
            escaped.extend(letter.escape_default());
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

/// Bytes as text, with `\xNN` for each one that is not UTF-8.
pub fn decode(bytes: &[u8]) -> String {
    let parts = bytes.utf8_chunks();
    parts.map(|part| format!("{}{}", part.valid(), part.invalid().escape_ascii())).collect()
}

/// Whether stdout takes colour: it is a terminal, and `NO_COLOR` is not set.
pub fn has_colour() -> bool {
    AutoStream::choice(&io::stdout()) != ColorChoice::Never
}

/// Escapes the text, and styles it if `colour` is set.
pub fn paint(style: Style, text: &str, colour: bool) -> String {
    let style = if colour { style } else { Style::new() };
    format!("{style}{}{style:#}", escape(text))
}

/// Control characters, line separators, and the marks that reorder the text around them.
fn drives_terminal(letter: char) -> bool {
    letter.is_control()
        || matches!(letter, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The same JSON, safe to show. serde escapes only the characters below a space, so any others
/// are inside strings, where `\uXXXX` means the same.
fn escape_json(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for letter in json.chars() {
        if letter > ' ' && drives_terminal(letter) {
            escaped += &format!("\\u{:04x}", u32::from(letter));
        } else {
            escaped.push(letter);
        }
    }
    escaped
}

/// A cell for a value that may be missing.
pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".into(), |value| value.to_string())
}

#[derive(Clone, Copy, clap::Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints a list, an item to a row.
    pub fn table<T: Serialize, const N: usize>(
        self,
        items: &[T],
        header: [&str; N],
        row: impl Fn(&T) -> [String; N],
    ) -> Result<()> {
        if self.json {
            return json(&items);
        }
        write(tabulate(header, items.iter().map(row)).as_bytes())
    }

    /// Prints one object, a field to a row.
    pub fn record(self, object: &impl Serialize) -> Result<()> {
        if self.json {
            return json(object);
        }
        let object = serde_json::to_value(object)?;
        let rows = object.as_object().into_iter().flatten().map(|(name, value)| {
            let text = match value {
                serde_json::Value::String(text) => text.clone(),
                serde_json::Value::Null => "-".into(),
                other => other.to_string(),
            };
            [name.clone(), text]
        });
        write(align(rows).as_bytes())
    }
}

pub fn json(value: &impl Serialize) -> Result<()> {
    write((escape_json(&serde_json::to_string_pretty(value)?) + "\n").as_bytes())
}

/// Prints one item of a stream.
pub fn json_line(value: &impl Serialize) -> Result<()> {
    write((escape_json(&serde_json::to_string(value)?) + "\n").as_bytes())
}

pub fn tabulate<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    align([header.map(String::from)].into_iter().chain(rows))
}

fn align<const N: usize>(rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.map(|row| row.map(|cell| escape(&cell))).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let mut text = String::new();
    for row in &rows {
        let mut line = String::new();
        for (cell, width) in row.iter().zip(widths) {
            line += cell;
            line += &" ".repeat(width - cell.chars().count() + 2);
        }
        text += line.trim_end();
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cells_are_escaped_before_they_are_aligned() {
        let rows = [["A", "B"], ["é\n", "\x1b[2J"]].map(|row| row.map(String::from));
        assert_eq!(align(rows.into_iter()), "A    B\né\\n  \\u{1b}[2J\n");
    }

    #[test]
    fn json_means_the_same_and_holds_nothing_that_drives_a_terminal() {
        let every: String = ('\0'..='\u{2fff}').collect();
        let value = serde_json::json!({"a\u{9b}\u{202e}": [every]});
        let shown = escape_json(&serde_json::to_string_pretty(&value).unwrap());
        assert!(shown.contains(r#""a\u009b\u202e""#));
        assert!(!shown.replace('\n', "").contains(drives_terminal));
        assert_eq!(serde_json::from_str::<serde_json::Value>(&shown).unwrap(), value);
    }
}
