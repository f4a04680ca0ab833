//! `.dockerignore`.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use globset::GlobSet;

use crate::{
    Error, Result,
    archive::tidy,
    dockerfile::text_lines,
    error::invalid,
    limits::{DOCKERFILE_BYTES, IGNORE_PATTERNS},
    pattern,
};

/// What a context leaves out. The last pattern that matches a path, or a folder above it, decides.
#[derive(Debug, Default)]
pub struct Ignore {
    patterns: GlobSet,
    /// For each pattern that begins with `!`, its parts before the first wildcard.
    exceptions: Vec<Option<PathBuf>>,
}

impl Ignore {
    /// Reads `NAME.dockerignore` beside the Dockerfile, or else the folder's `.dockerignore`.
    pub fn find(folder: &Path, dockerfile: &Path) -> Result<Self> {
        for path in [dockerfile.with_added_extension("dockerignore"), folder.join(".dockerignore")]
        {
            match fs::read(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                read => {
                    let parsed = read.map_err(Error::Io).and_then(|bytes| Self::parse(&bytes));
                    return parsed.map_err(|error| error.about(path.display()));
                }
            }
        }
        Ok(Self::default())
    }

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.len() > DOCKERFILE_BYTES {
            return Err(Error::TooLarge(format!("it exceeds {} KiB", DOCKERFILE_BYTES >> 10)));
        }
        let (mut globs, mut exceptions) = (Vec::new(), Vec::new());
        for (number, line) in text_lines(bytes) {
            let here = |error: Error| error.about(format_args!("line {number}"));
            let line = line.map_err(here)?;
            let exception = line.trim().strip_prefix('!').map(str::trim);
            if exception == Some("") {
                return Err(here(invalid!("`!` needs a pattern after it")));
            }
            let path = tidy(exception.unwrap_or(line.trim()).as_ref());
            if line.starts_with('#') || path == Path::new("") {
                continue;
            } else if globs.len() == IGNORE_PATTERNS {
                return Err(Error::TooLarge(format!(
                    "it has more than {IGNORE_PATTERNS} patterns"
                )));
            }
            let text = path.to_string_lossy();
            let parts: Vec<_> = text.split('/').map(spell_out).collect();
            globs.push(pattern::parse(&parts.join("/"), true).map_err(here)?);
            let fixed =
                text.split('/').take_while(|it| !pattern::is_wild(it) && !it.contains('\\'));
            exceptions.push(exception.map(|_| fixed.collect()));
        }
        Ok(Self { patterns: pattern::compile(globs)?, exceptions })
    }

    /// `path` is relative to the context.
    pub fn excludes(&self, path: &Path) -> bool {
        let levels = path.ancestors().filter(|level| *level != "");
        let last = levels.flat_map(|level| self.patterns.matches(level)).max();
        last.is_some_and(|last| self.exceptions[last].is_none())
    }

    /// Whether an exception could bring back something in an excluded folder.
    pub(super) fn may_except_inside(&self, folder: &Path) -> bool {
        let mut fixed = self.exceptions.iter().flatten();
        fixed.any(|fixed| fixed.starts_with(folder) || folder.starts_with(fixed))
    }
}

/// To Docker, `**.log` crosses folders as `**/*.log` does.
fn spell_out(part: &str) -> String {
    match part.strip_prefix("**") {
        Some(rest) if !rest.is_empty() => format!("**/*{}", rest.trim_start_matches('*')),
        _ => part.into(),
    }
}
