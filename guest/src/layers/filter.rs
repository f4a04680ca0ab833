//! The patterns of `COPY --parents` and `--exclude`, for files that come from another stage.

use std::{
    ffi::{CString, OsStr},
    os::unix::ffi::OsStrExt,
    path::Path,
};

/// Selects paths below a directory. A pattern that matches a directory matches all that is in it.
#[derive(Default)]
pub struct Filter {
    /// If this is empty, everything is included.
    include: Vec<Pattern>,
    /// The last pattern that matches decides.
    exclude: Vec<Pattern>,
}

struct Pattern {
    parts: Vec<String>,
    /// It began with `!`, and so brings back what an earlier pattern excluded.
    is_exception: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    No,
    /// The path does not match, but one below it may.
    Below,
    Yes,
}

impl Filter {
    pub fn new(include: &[String], exclude: &[String]) -> Self {
        let parse = |texts: &[String]| -> Vec<Pattern> {
            let patterns = texts.iter().map(|text| Pattern::parse(text));
            patterns.filter(|pattern| !pattern.parts.is_empty()).collect()
        };
        Self { include: parse(include), exclude: parse(exclude) }
    }

    /// The included paths that have no wildcard, and so must exist.
    pub fn required(&self) -> impl Iterator<Item = String> {
        let paths = self.include.iter().map(|pattern| pattern.parts.join("/"));
        paths.filter(|path| !has_wildcard(path.as_ref()))
    }

    pub fn selects(&self, path: &Path) -> bool {
        self.includes(path) == Match::Yes && !self.excludes(path)
    }

    pub fn may_select_below(&self, dir: &Path) -> bool {
        let may_except = self.exclude.iter().any(|pattern| pattern.is_exception);
        self.includes(dir) != Match::No && (may_except || !self.excludes(dir))
    }

    fn includes(&self, path: &Path) -> Match {
        self.include.iter().map(|pattern| pattern.test(path)).max().unwrap_or(Match::Yes)
    }

    fn excludes(&self, path: &Path) -> bool {
        let last = self.exclude.iter().rfind(|pattern| pattern.test(path) == Match::Yes);
        last.is_some_and(|pattern| !pattern.is_exception)
    }
}

impl Pattern {
    fn parse(text: &str) -> Self {
        let (exception, mut parts) = (text.strip_prefix('!'), Vec::new());
        for part in exception.unwrap_or(text).split('/').filter(|it| !matches!(*it, "" | ".")) {
            // `**.log` matches across directories, as `**/*.log` does.
            if part.starts_with("**") && part != "**" {
                parts.push("**".to_owned());
            }
            parts.push(part.to_owned());
        }
        Self { parts, is_exception: exception.is_some() }
    }

    fn test(&self, path: &Path) -> Match {
        test(&self.parts, &path.iter().collect::<Vec<_>>())
    }
}

fn test(pattern: &[String], path: &[&OsStr]) -> Match {
    match (pattern, path) {
        ([], _) => Match::Yes,
        (_, []) => Match::Below,
        ([part, rest @ ..], [_, below @ ..]) if part == "**" => {
            test(rest, path).max(test(pattern, below))
        }
        ([part, rest @ ..], [name, below @ ..]) if glob_matches(part.as_ref(), name) => {
            test(rest, below)
        }
        _ => Match::No,
    }
}

pub fn has_wildcard(text: &OsStr) -> bool {
    text.as_bytes().iter().any(|byte| b"*?[".contains(byte))
}

/// A pattern that holds a NUL matches no name.
pub fn glob_matches(pattern: &OsStr, name: &OsStr) -> bool {
    let (Ok(pattern), Ok(name)) = (CString::new(pattern.as_bytes()), CString::new(name.as_bytes()))
    else {
        return false;
    };
    // SAFETY: both strings end in NUL.
    unsafe { libc::fnmatch(pattern.as_ptr(), name.as_ptr(), 0) == 0 }
}
