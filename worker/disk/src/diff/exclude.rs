//! The patterns for paths that a diff leaves out.
//!
//! | Pattern | Matches |
//! |---|---|
//! | `node_modules`, `*.pyc` | A name at any depth |
//! | `/var/log` | An absolute path |
//! | `src/**/gen` | A path under the one that is compared |
//! | `build/` | Only directories |

use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

use globset::{GlobBuilder, GlobSet};

use super::limits::{PATTERN_BYTES, PATTERNS};
use crate::{Error, Result};

/// Both sets match absolute paths.
pub struct Exclude {
    anything: GlobSet,
    directories: GlobSet,
}

impl Exclude {
    /// `top` is the path that is compared, with no slash at its end. `built_in` does not count
    /// against the limit on patterns.
    pub fn new(top: &[u8], patterns: &[String], built_in: Option<&str>) -> Result<Self> {
        if patterns.len() > PATTERNS {
            return Err(Error::Invalid(format!("`exclude` takes at most {PATTERNS} patterns")));
        }
        let (mut anything, mut directories) = (Vec::new(), Vec::new());
        for pattern in patterns.iter().map(String::as_str).chain(built_in) {
            let invalid = |why: &dyn std::fmt::Display| {
                Error::Invalid(format!(
                    "`{:.80}` in `exclude` {why}",
                    pattern.escape_debug().to_string()
                ))
            };
            let body = pattern.trim_end_matches('/');
            let absolute = match body {
                _ if pattern.len() > PATTERN_BYTES => {
                    return Err(invalid(&format_args!("is longer than {PATTERN_BYTES} bytes")));
                }
                "" => return Err(invalid(&"names nothing")),
                _ if body.starts_with('!') => return Err(invalid(&"cannot be negated")),
                _ if body.starts_with('/') => body.to_owned(),
                _ if body.contains('/') => {
                    format!("{}/{}", literal(top), body.trim_start_matches("./"))
                }
                _ => format!("**/{body}"),
            };
            let glob = GlobBuilder::new(&absolute).literal_separator(true).build();
            let glob = glob.map_err(|it| invalid(&format_args!("is no pattern: {}", it.kind())))?;
            if pattern.ends_with('/') { &mut directories } else { &mut anything }.push(glob);
        }
        let compile = |globs| {
            GlobSet::new(globs).map_err(|_| Error::Invalid("`exclude` is too complex".into()))
        };
        Ok(Self { anything: compile(anything)?, directories: compile(directories)? })
    }

    pub fn matches(&self, path: &[u8]) -> bool {
        self.anything.is_match(OsStr::from_bytes(path))
    }

    pub fn matches_as_directory(&self, path: &[u8]) -> bool {
        self.directories.is_match(OsStr::from_bytes(path))
    }
}

/// A pattern that matches only `path`.
fn literal(path: &[u8]) -> String {
    let mut pattern = String::new();
    for character in String::from_utf8_lossy(path).chars() {
        if r"\*?[]{},".contains(character) {
            pattern.push('\\');
        }
        pattern.push(character);
    }
    pattern
}
