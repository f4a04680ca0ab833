//! Wildcards as Docker reads them: `*`, `?`, `[a-z]` and `\`, with braces as plain text.

use globset::{Glob, GlobBuilder};

use crate::{Result, error::invalid, limits::PATTERN_BYTES};

pub fn has_wildcard(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// Only `**` matches a slash.
pub fn parse(text: &str) -> Result<Glob> {
    if text.len() > PATTERN_BYTES {
        return Err(invalid!("the pattern `{text:.40}…` is longer than {PATTERN_BYTES} bytes"));
    }
    let (mut glob, mut characters, mut in_class) = (String::new(), text.chars(), false);
    while let Some(character) = characters.next() {
        match character {
            '{' | '}' if !in_class => glob.push('\\'),
            '[' | ']' => in_class = character == '[',
            _ => {}
        }
        glob.push(character);
        if character == '\\' {
            glob.extend(characters.next());
        }
    }
    let glob = GlobBuilder::new(&glob).literal_separator(true).backslash_escape(true).build();
    glob.map_err(|error| invalid!("`{text:.80}` is not a pattern: {}", error.kind()))
}

/// Unlike a single glob's matcher, a set reports a pattern that is too complex.
pub fn compile(globs: impl IntoIterator<Item = Glob>) -> Result<globset::GlobSet> {
    globset::GlobSet::new(globs).map_err(|error| invalid!("a pattern is too complex: {error:.80}"))
}
