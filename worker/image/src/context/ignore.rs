//! `.dockerignore`.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use globset::{Glob, GlobSet};

use crate::{
    Error, Result,
    archive::normalize,
    dockerfile::text_lines,
    error::invalid,
    limits::{DOCKERFILE_BYTES, IGNORE_PATTERNS},
    pattern,
};

/// What a context leaves out. The last pattern that matches a path, or a directory above it,
/// decides.
#[derive(Debug, Default)]
pub struct Ignore {
    patterns: GlobSet,
    /// For each pattern that begins with `!`, its parts before the first wildcard.
    exceptions: Vec<Option<PathBuf>>,
}

impl Ignore {
    /// Reads `NAME.dockerignore` beside the Dockerfile, or else the directory's `.dockerignore`.
    pub fn find(dir: &Path, dockerfile: &Path) -> Result<Self> {
        for path in [dockerfile.with_added_extension("dockerignore"), dir.join(".dockerignore")] {
            match fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                read => {
                    let parsed = read.map_err(Error::Io).and_then(|bytes| Self::parse(&bytes));
                    return parsed.map_err(|error| error.with_context(path.display()));
                }
            }
        }
        Ok(Self::default())
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > DOCKERFILE_BYTES {
            return Err(Error::TooLarge(format!("it exceeds {} KiB", DOCKERFILE_BYTES >> 10)));
        }
        let mut rules = Vec::new();
        for (number, line) in text_lines(bytes) {
            let here = |error: Error| error.with_context(format_args!("line {number}"));
            let line = line.map_err(here)?;
            if !line.starts_with('#') {
                rules.extend(rule(line).map_err(here)?);
            }
            if rules.len() > IGNORE_PATTERNS {
                return Err(Error::TooLarge(format!(
                    "it has more than {IGNORE_PATTERNS} patterns"
                )));
            }
        }
        Self::compile(rules)
    }

    /// Takes the patterns from an instruction.
    pub(super) fn of(patterns: &[String]) -> Result<Self> {
        Self::compile(patterns.iter().filter_map(|it| rule(it).transpose()).collect::<Result<_>>()?)
    }

    fn compile(rules: Vec<Rule>) -> Result<Self> {
        let (globs, exceptions): (Vec<_>, _) = rules.into_iter().unzip();
        Ok(Self { patterns: pattern::compile(globs)?, exceptions })
    }

    /// `path` is relative to the context.
    pub fn excludes(&self, path: &Path) -> bool {
        let levels = path.ancestors().filter(|level| *level != "");
        let last = levels.flat_map(|level| self.patterns.matches(level)).max();
        last.is_some_and(|last| self.exceptions[last].is_none())
    }

    /// Whether an exception could bring back something in an excluded directory.
    pub(super) fn may_except_inside(&self, dir: &Path) -> bool {
        let mut fixed = self.exceptions.iter().flatten();
        fixed.any(|fixed| fixed.starts_with(dir) || dir.starts_with(fixed))
    }
}

/// A pattern, and its entry in [`Ignore::exceptions`].
type Rule = (Glob, Option<PathBuf>);

fn rule(line: &str) -> Result<Option<Rule>> {
    let exception = line.trim().strip_prefix('!').map(str::trim);
    if exception == Some("") {
        return Err(invalid!("`!` needs a pattern after it"));
    }
    let path = normalize(exception.unwrap_or(line.trim()).as_ref());
    let text = path.to_string_lossy();
    if text.is_empty() {
        return Ok(None);
    }
    let parts: Vec<_> = text.split('/').map(expand_double_star).collect();
    Ok(Some((pattern::parse(&parts.join("/"))?, exception.map(|_| fixed_start(&text)))))
}

/// A pattern's parts before its first wildcard or escape.
pub(super) fn fixed_start(pattern: &str) -> PathBuf {
    let parts = pattern.split('/').filter(|part| !part.is_empty());
    parts.take_while(|part| !pattern::has_wildcard(part) && !part.contains('\\')).collect()
}

/// Docker lets `**.log` match across directories, as `**/*.log` does.
fn expand_double_star(part: &str) -> String {
    match part.strip_prefix("**") {
        Some(rest) if !rest.is_empty() => format!("**/*{}", rest.trim_start_matches('*')),
        _ => part.into(),
    }
}
