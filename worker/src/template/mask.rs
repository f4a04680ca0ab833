//! Hides a build's secrets in its steps' output.

use aho_corasick::{AhoCorasick, MatchKind};
use anyhow::{Context, Result};

/// Hiding a shorter text, such as a line of JSON with one brace, would garble the log.
const SHORTEST_BYTES: usize = 4;
/// A longer line of a secret is looked for in pieces.
const PIECE_BYTES: usize = 256;

#[derive(Default)]
pub struct Mask(Option<AhoCorasick>);

impl Mask {
    /// Output is masked a line at a time, so each line of a secret is looked for by itself.
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a [u8]>) -> Result<Self> {
        let mut pieces = Vec::new();
        for secret in secrets {
            for line in secret.split(|byte| matches!(byte, b'\n' | b'\r')) {
                pieces.extend(line.trim_ascii().chunks(PIECE_BYTES));
            }
        }
        pieces.retain(|piece| piece.len() >= SHORTEST_BYTES);
        if pieces.is_empty() {
            return Ok(Self(None));
        }
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(pieces);
        Ok(Self(Some(finder.context("preparing to hide the build's secrets")?)))
    }

    pub fn apply(&self, text: Vec<u8>) -> Vec<u8> {
        let Some(finder) = &self.0 else { return text };
        let mut masked = Vec::new();
        finder.replace_all_with_bytes(&text, &mut masked, |_, _, masked| {
            masked.extend_from_slice(b"****");
            true
        });
        masked
    }

    /// How many bytes at the end of an unfinished line may be the start of a secret.
    pub fn undecided_bytes(&self) -> usize {
        self.0.as_ref().map_or(0, AhoCorasick::max_pattern_len)
    }
}
