//! A build's progress log.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use coppice_image::Location;
use coppice_proto::{
    agent::{Exit, event, exit},
    cluster::{BuildLine, build_line::Kind},
    limits::{BUILD_OUTPUT_BYTES, LOG_LINE_COST},
};

use super::mask::Mask;

/// A longer line is split.
const LINE_BYTES: usize = 4096;
/// An error quotes this many of a command's last lines.
const QUOTED_LINES: usize = 10;
const QUOTED_LINE_BYTES: usize = 240;

pub struct Progress {
    send: Box<dyn Fn(BuildLine) + Send + Sync>,
    printed: AtomicUsize,
    mask: Mask,
}

impl Progress {
    pub fn new(send: impl Fn(BuildLine) + Send + Sync + 'static) -> Self {
        Self { send: Box::new(send), printed: AtomicUsize::new(0), mask: Mask::default() }
    }

    pub(super) fn with_mask(self, mask: Mask) -> Self {
        Self { mask, ..self }
    }

    pub fn silent() -> Self {
        Self::new(drop)
    }

    pub(super) fn step(&self, step: impl Into<String>) {
        self.step_at(step.into(), None);
    }

    /// Logs the start of a step, with the instruction that asked for it.
    pub(super) fn step_at(&self, title: String, location: Option<Location>) {
        tracing::info!(step = title);
        let mut entry = BuildLine::new(Kind::Step, title);
        match location {
            Some(Location::Line(number)) => entry.line = number.try_into().ok(),
            Some(Location::Step(number)) => entry.step = number.try_into().ok(),
            None => {}
        }
        (self.send)(entry);
    }

    pub(super) fn note(&self, text: impl Into<String>) {
        // A note may name a host that a step chose.
        let text = self.mask.apply(text.into().into_bytes());
        (self.send)(BuildLine::new(Kind::Note, String::from_utf8_lossy(&text)));
    }

    fn print(&self, kind: Kind, text: &str) {
        let cost = text.len() + LOG_LINE_COST;
        let before = self.printed.fetch_add(cost, Relaxed);
        if before + cost <= BUILD_OUTPUT_BYTES {
            (self.send)(BuildLine::new(kind, text));
        } else if before <= BUILD_OUTPUT_BYTES {
            self.note(format!("output past {} MiB is left out", BUILD_OUTPUT_BYTES >> 20));
        }
    }
}

/// Turns one command's output into lines.
pub struct CommandOutput<'a> {
    progress: &'a Progress,
    /// The unfinished last lines of stdout and stderr.
    partial_lines: [Vec<u8>; 2],
    last: VecDeque<String>,
}

impl<'a> CommandOutput<'a> {
    pub fn new(progress: &'a Progress) -> Self {
        Self { progress, partial_lines: Default::default(), last: VecDeque::new() }
    }

    /// Handles one event. Returns the exit status if the command has ended.
    pub fn push(&mut self, event: event::Kind) -> Option<Exit> {
        match event {
            event::Kind::Stdout(bytes) => self.write(Kind::Stdout, &bytes),
            event::Kind::Stderr(bytes) => self.write(Kind::Stderr, &bytes),
            event::Kind::Started(_) | event::Kind::Gap(_) => {}
            event::Kind::Ended(exit) => {
                self.flush();
                return Some(exit);
            }
        }
        None
    }

    /// Makes an error of `problem` and the command's last lines.
    pub fn explain(&mut self, problem: &str) -> anyhow::Error {
        self.flush();
        let quoted: String = self.last.iter().map(|line| format!("\n  {line}")).collect();
        anyhow::anyhow!("{problem}{}{quoted}", if quoted.is_empty() { "" } else { ", after:" })
    }

    fn write(&mut self, kind: Kind, bytes: &[u8]) {
        for &byte in bytes {
            let partial_lines = &mut self.partial_lines[usize::from(kind == Kind::Stderr)];
            let is_end = matches!(byte, b'\n' | b'\r');
            let starts_a_char = byte & 0xc0 != 0x80;
            let limit = if starts_a_char { LINE_BYTES } else { LINE_BYTES + 3 };
            if is_end {
                self.end_line(kind);
            } else if partial_lines.len() >= limit {
                self.split_line(kind);
            }
            self.partial_lines[usize::from(kind == Kind::Stderr)].extend((!is_end).then_some(byte));
        }
    }

    fn flush(&mut self) {
        self.end_line(Kind::Stdout);
        self.end_line(Kind::Stderr);
    }

    /// Ends a line that is too long. Its last bytes move to the next line, if a secret may start in
    /// them.
    fn split_line(&mut self, kind: Kind) {
        let (mask, stream) = (&self.progress.mask, usize::from(kind == Kind::Stderr));
        let mut line = mask.apply(std::mem::take(&mut self.partial_lines[stream]));
        let latest = line.len().saturating_sub(mask.undecided_bytes());
        let starts_a_char = |at: &usize| line.get(*at).is_none_or(|byte| byte & 0xc0 != 0x80);
        let at = (latest.saturating_sub(3)..=latest).rfind(starts_a_char).unwrap_or(latest);
        let rest = line.split_off(at);
        self.partial_lines[stream] = line;
        self.end_line(kind);
        self.partial_lines[stream] = rest;
    }

    fn end_line(&mut self, kind: Kind) {
        let bytes = std::mem::take(&mut self.partial_lines[usize::from(kind == Kind::Stderr)]);
        if bytes.is_empty() {
            return;
        }
        let bytes = self.progress.mask.apply(bytes);
        let text = String::from_utf8_lossy(&bytes);
        self.progress.print(kind, &text);
        if self.last.len() == QUOTED_LINES {
            self.last.pop_front();
        }
        self.last.push_back(text[..text.floor_char_boundary(QUOTED_LINE_BYTES)].into());
    }
}

/// How a command failed, if it did.
pub fn failure(exit: Exit) -> Option<String> {
    Some(match (exit.reason(), exit.code) {
        (exit::Reason::Oom, _) => "ran out of memory; give the build more memory_mib".into(),
        (_, Some(0)) => return None,
        (_, Some(code)) => format!("ended with status {code}"),
        (_, None) => format!("was ended by signal {}", exit.signal()),
    })
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    fn lines_of(writes: impl IntoIterator<Item = Vec<u8>>) -> (Vec<BuildLine>, String) {
        masked_lines_of(Mask::default(), writes)
    }

    fn masked_lines_of(
        mask: Mask,
        writes: impl IntoIterator<Item = Vec<u8>>,
    ) -> (Vec<BuildLine>, String) {
        let (send, lines) = mpsc::channel();
        let progress = Progress::new(move |line| send.send(line).unwrap()).with_mask(mask);
        let mut output = CommandOutput::new(&progress);
        for bytes in writes {
            output.push(event::Kind::Stdout(bytes.into()));
        }
        let error = output.explain("it failed").to_string();
        (lines.try_iter().collect(), error)
    }

    #[test]
    fn lines_are_whole_however_they_are_written_and_ended() {
        let (lines, error) = lines_of(["o", "ne\r\ntw", "o\rthree"].map(Vec::from));
        assert!(lines.iter().map(|line| &line.text).eq(["one", "two", "three"]));
        assert_eq!(error, "it failed, after:\n  one\n  two\n  three");
    }

    #[test]
    fn a_long_line_is_split_between_characters() {
        let text = format!("a{}", "é".repeat(LINE_BYTES));
        let (lines, _) = lines_of([text.clone().into()]);
        assert!(lines.iter().map(|line| line.text.len()).eq([LINE_BYTES + 1, LINE_BYTES]));
        assert_eq!(lines.into_iter().map(|line| line.text).collect::<String>(), text);
    }

    #[test]
    fn a_secret_is_hidden_however_it_is_cut() {
        let mask = || Mask::new([&b"sesame\n"[..], &b"{\r\n  first line\r\n}"[..]]).unwrap();
        let writes = ["a ses", "ame b\n{\n  first line\n}"].map(Vec::from);
        assert_eq!(
            masked_lines_of(mask(), writes).1,
            "it failed, after:\n  a **** b\n  {\n    ****\n  }"
        );

        for start in LINE_BYTES - 8..LINE_BYTES + 2 {
            let before = "x".repeat(start);
            let (lines, _) = masked_lines_of(mask(), [format!("{before}sesame!").into_bytes()]);
            let text: String = lines.into_iter().map(|line| line.text).collect();
            assert_eq!(text, format!("{before}****!"));
        }
    }

    #[test]
    fn a_flood_is_cut_once_and_its_end_is_still_quoted() {
        let (lines, error) = lines_of([b"y\n".repeat(BUILD_OUTPUT_BYTES / 16), b"the end".into()]);
        assert_eq!(lines.len(), BUILD_OUTPUT_BYTES / (1 + LOG_LINE_COST) + 1);
        assert_eq!(lines.last().unwrap().kind(), Kind::Note);
        assert!(error.ends_with("the end"), "{error}");
    }
}
