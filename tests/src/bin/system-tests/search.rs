//! Searches disks, memory and logs for a secret.

use nix::libc;

/// Looks for some words in bytes that come a piece at a time.
pub struct Search<'a> {
    words: &'a [String],
    pub found: Vec<&'a str>,
    /// The end of the last piece, where a word may have begun.
    window: Vec<u8>,
}

impl<'a> Search<'a> {
    const LONGEST_WORD: usize = 128;

    pub fn new(words: &'a [String]) -> Self {
        Self { words, found: Vec::new(), window: Vec::new() }
    }

    pub fn feed(&mut self, piece: &[u8]) {
        self.window.extend_from_slice(piece);
        for word in self.words {
            let (hay, needle) = (&self.window, word.as_bytes());
            // A search of our own would take minutes in a debug build.
            // SAFETY: Both pointers are to slices of the lengths given.
            let at = unsafe {
                libc::memmem(hay.as_ptr().cast(), hay.len(), needle.as_ptr().cast(), needle.len())
            };
            if !at.is_null() && !self.found.contains(&word.as_str()) {
                self.found.push(word);
            }
        }
        self.window.drain(..self.window.len().saturating_sub(Self::LONGEST_WORD));
    }
}
