//! From bytes to statements: directives, comments, continuations and heredocs.

use std::{iter::Peekable, vec};

use super::words::{self, Marker};
use crate::{Result, error::invalid};

/// The lines of a text file as any system writes them, numbered from one.
pub fn text_lines(bytes: &[u8]) -> impl Iterator<Item = (usize, Result<&str>)> {
    let bytes = coppice_proto::text::strip_bom_bytes(bytes);
    let lines = bytes.split(|&byte| byte == b'\n').map(|line| {
        match str::from_utf8(line).map(|line| line.trim_end_matches('\r')) {
            Ok(line) if line.contains('\r') => {
                Err(invalid!("it holds a lone carriage return; end lines with LF or CRLF"))
            }
            Ok(line) if !line.contains('\0') => Ok(line),
            _ => Err(invalid!("it is not UTF-8 text; save the file as UTF-8")),
        }
    });
    (1..).zip(lines)
}

pub struct Statement {
    pub line: usize,
    /// The instruction's keyword, in upper case.
    pub keyword: String,
    pub rest: String,
    pub heredocs: Vec<Heredoc>,
}

pub struct Heredoc {
    pub marker: Marker,
    pub body: String,
}

impl Statement {
    /// The statement in short. It goes to the operator's log too, so it has no URL's credentials.
    pub fn title(&self) -> String {
        format!("{:.20} {:.120}", self.keyword, words::without_credentials(&self.rest))
    }
}

pub struct Statements<'a> {
    lines: Peekable<vec::IntoIter<(usize, &'a str)>>,
    pub escape: char,
}

impl<'a> Statements<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        let lines = text_lines(bytes).map(|(n, line)| Ok((n, line.map_err(|it| it.at_line(n))?)));
        let lines = lines.collect::<Result<Vec<_>>>()?.into_iter().peekable();
        let mut statements = Self { lines, escape: '\\' };
        // Directives count only before anything else, a comment or an empty line included.
        while let Some(&(number, line)) = statements.lines.peek()
            && statements.apply_directive(line).map_err(|error| error.at_line(number))?
        {
            statements.lines.next();
        }
        Ok(statements)
    }

    /// Applies the line if it is a parser directive, and returns whether it was.
    fn apply_directive(&mut self, line: &str) -> Result<bool> {
        let directive = line.trim().strip_prefix('#').and_then(|it| it.split_once('='));
        let Some((name, value)) = directive else { return Ok(false) };
        match (name.trim().to_ascii_lowercase().as_str(), value.trim()) {
            ("escape", "\\") => self.escape = '\\',
            ("escape", "`") => self.escape = '`',
            ("escape", _) => return Err(invalid!("the escape character must be \\ or `")),
            ("syntax", syntax) if !syntax.contains("docker/dockerfile") => {
                return Err(invalid!("the syntax `{syntax:.80}` is not docker/dockerfile"));
            }
            ("syntax" | "check", _) => {}
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub fn next(&mut self) -> Result<Option<Statement>> {
        let Some((line, mut last)) = self.next_significant() else { return Ok(None) };
        let mut text = String::new();
        loop {
            let continued = last.trim_end_matches([' ', '\t']).strip_suffix(self.escape);
            let Some(start) = continued.filter(|start| !start.ends_with(self.escape)) else {
                text.push_str(last);
                break;
            };
            text.push_str(start);
            last = self.next_significant().map_or("", |(_, line)| line);
        }
        let (keyword, rest) = words::first(&text);
        let (keyword, mut heredocs) = (keyword.to_ascii_uppercase(), Vec::new());
        let inner = if keyword == "ONBUILD" { words::first(rest).0 } else { keyword.as_str() };
        if matches!(&*inner.to_ascii_uppercase(), "RUN" | "COPY" | "ADD") {
            for marker in words::markers(rest) {
                heredocs.push(self.heredoc(marker).map_err(|error| error.at_line(line))?);
            }
        }
        Ok(Some(Statement { line, keyword, rest: rest.into(), heredocs }))
    }

    fn next_significant(&mut self) -> Option<(usize, &'a str)> {
        self.lines.find(|(_, line)| !matches!(line.trim_start().chars().next(), None | Some('#')))
    }

    fn heredoc(&mut self, marker: Marker) -> Result<Heredoc> {
        let mut body = String::new();
        for (_, line) in &mut self.lines {
            let line = if marker.strips_tabs { line.trim_start_matches('\t') } else { line };
            if line == marker.name {
                return Ok(Heredoc { marker, body });
            }
            body.extend([line, "\n"]);
        }
        Err(invalid!("no line that is exactly `{:.80}` ends its heredoc", marker.name))
    }
}
