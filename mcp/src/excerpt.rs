//! The start and the end of a command's output, however long that is.

use std::collections::VecDeque;

use anstream::adapter::strip_str;

use crate::text::CONTENT_BYTES;

const HALF_BYTES: usize = CONTENT_BYTES / 2;

/// Is fed a command's output from its first byte, and keeps both ends of what follows an offset.
/// Positions count the bytes of stdout and stderr together, as the command's `output_bytes` does.
#[derive(Default)]
pub struct Excerpt {
    offset: u64,
    /// How many bytes at the offset the sandbox had dropped. The head follows them.
    dropped: u64,
    head: Vec<u8>,
    /// How many bytes lie between the head and the tail.
    cut: u64,
    tail: VecDeque<u8>,
    position: u64,
}

impl Excerpt {
    pub fn from_offset(offset: u64) -> Self {
        Self { offset, ..Self::default() }
    }

    /// How much of the output has gone by.
    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let wanted = usize::try_from(self.advance(bytes.len() as u64)).unwrap_or(bytes.len());
        let bytes = &bytes[bytes.len() - wanted..];
        let room = if self.cut == 0 { HALF_BYTES - self.head.len() } else { 0 };
        let (head, tail) = bytes.split_at(room.min(bytes.len()));
        self.head.extend_from_slice(head);
        self.tail.extend(tail);
        self.cut_tail_to(HALF_BYTES);
    }

    /// Passes over bytes that the sandbox no longer has.
    pub fn skip(&mut self, count: u64) {
        let wanted = self.advance(count);
        if self.head.is_empty() {
            self.dropped = self.dropped.saturating_add(wanted);
        } else {
            self.cut_tail_to(0);
            self.cut = self.cut.saturating_add(wanted);
        }
    }

    /// The text without its terminal escapes, and with a note wherever some is missing.
    pub fn into_text(self) -> String {
        let Self { offset, dropped, mut head, cut, tail, .. } = self;
        let mut text = String::new();
        if dropped > 0 {
            text += &format!("[The sandbox no longer has the first {dropped} bytes of this.]\n");
        }
        if cut == 0 {
            head.extend(tail);
            return text + &plain(&head);
        }
        let resume = offset.saturating_add(dropped).saturating_add(head.len() as u64);
        let (head, tail) = (plain(&head), plain(&Vec::from(tail)));
        format!(
            "{text}{head}\n[{cut} bytes cut. For them, call read_output with offset={resume}.]\n{tail}"
        )
    }

    /// Moves past `count` bytes, and returns how many of them follow the offset.
    fn advance(&mut self, count: u64) -> u64 {
        self.position = self.position.saturating_add(count);
        self.position.saturating_sub(self.offset).min(count)
    }

    fn cut_tail_to(&mut self, length: usize) {
        let excess = self.tail.len().saturating_sub(length);
        self.tail.drain(..excess);
        self.cut = self.cut.saturating_add(excess as u64);
    }
}

/// Strips each line apart, since an escape that never ends would swallow all that follows it.
fn plain(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    Vec::from_iter(text.split('\n').map(|line| strip_str(line).to_string())).join("\n")
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), cases: 32, ..Default::default()
        })]

        #[test]
        fn every_byte_after_the_offset_is_shown_or_counted(
            length in 0..40_000_usize, offset in 0..20_000_usize, chunk in 1..30_000_usize,
        ) {
            let output = String::from_iter(('a'..='w').cycle().take(length));
            let mut excerpt = Excerpt::from_offset(offset as u64);
            output.as_bytes().chunks(chunk).for_each(|bytes| excerpt.push(bytes));
            let wanted = output.get(offset..).unwrap_or_default();
            let expected = match wanted.len().saturating_sub(CONTENT_BYTES) {
                0 => wanted.to_owned(),
                cut => format!(
                    "{}\n[{cut} bytes cut. For them, call read_output with offset={}.]\n{}",
                    &wanted[..HALF_BYTES],
                    offset + HALF_BYTES,
                    &wanted[HALF_BYTES + cut..],
                ),
            };
            prop_assert_eq!(excerpt.position(), length as u64);
            prop_assert_eq!(excerpt.into_text(), expected);
        }
    }

    #[test]
    fn a_gap_is_never_hidden() {
        let mut excerpt = Excerpt::from_offset(4);
        excerpt.skip(10);
        excerpt.push(b"ab");
        excerpt.skip(5);
        excerpt.push(b"cd");
        assert_eq!(
            excerpt.into_text(),
            "[The sandbox no longer has the first 6 bytes of this.]\nab\n\
             [5 bytes cut. For them, call read_output with offset=12.]\ncd"
        );
    }

    #[test]
    fn colours_are_removed_and_other_bytes_become_text() {
        let mut excerpt = Excerpt::default();
        excerpt.push(b"\x1b[31mred\x1b[0m\t\xff\n\x1b]unended\nFAILED\n");
        assert_eq!(excerpt.into_text(), "red\t\u{fffd}\n\nFAILED\n");
    }
}
