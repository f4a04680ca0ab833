//! The head and the tail of an output of any length.

use std::collections::VecDeque;

pub struct HeadTailBuffer {
    /// How many bytes the head and the tail each keep.
    half: usize,
    head: Vec<u8>,
    tail: VecDeque<u8>,
    cut: bool,
}

impl HeadTailBuffer {
    pub fn new(limit: usize) -> Self {
        Self { half: limit / 2, head: Vec::new(), tail: VecDeque::new(), cut: false }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(self.half - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(self.half);
        self.tail.drain(..excess);
        self.cut |= excess > 0;
    }

    pub fn is_cut(&self) -> bool {
        self.cut
    }

    pub fn into_text(mut self) -> String {
        let mut tail = &*self.tail.make_contiguous();
        if self.cut {
            // Drop the parts of the characters that the cut went through.
            let broken = self.head.utf8_chunks().last().map_or(0, |chunk| chunk.invalid().len());
            self.head.truncate(self.head.len() - broken);
            tail = &tail[tail.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count()..];
        }
        self.head.extend_from_slice(tail);
        String::from_utf8_lossy(&self.head).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn both_ends_keep_whole_characters(text in "[aé€🌳]{0,24}", chunk in 1..40_usize) {
            let mut buffer = HeadTailBuffer::new(32);
            text.as_bytes().chunks(chunk).for_each(|bytes| buffer.push(bytes));
            let expected = match text.len() {
                ..=32 => text.clone(),
                len => {
                    let head = &text[..text.floor_char_boundary(16)];
                    head.to_owned() + &text[text.ceil_char_boundary(len - 16)..]
                }
            };
            prop_assert_eq!(buffer.is_cut(), text.len() > 32);
            prop_assert_eq!(buffer.into_text(), expected);
        }
    }
}
