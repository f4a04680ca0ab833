//! A row's key, as a table and its indexes hold it.

use std::{cmp::Ordering, sync::Arc};

/// The longest key that fits in the space which `Key::Long` takes anyway.
const INLINE: usize = 22;

/// Short keys such as ids are stored inline, so that a lookup among millions chases no pointers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    Short { len: u8, bytes: [u8; INLINE] },
    Long(Arc<str>),
}

impl Key {
    pub fn as_str(&self) -> &str {
        str::from_utf8(self.as_bytes()).expect("a key is made from text")
    }

    /// The first 16 bytes, padded with zeros. They decide most comparisons without a call.
    #[inline]
    fn prefix(&self) -> u128 {
        let bytes = match self {
            Self::Short { bytes, .. } => bytes.as_slice(),
            Self::Long(text) => text.as_bytes(),
        };
        u128::from_be_bytes(*bytes.first_chunk().expect("both kinds hold at least `INLINE` bytes"))
    }

    fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Short { len, bytes } => &bytes[..usize::from(*len)],
            Self::Long(text) => text.as_bytes(),
        }
    }
}

/// The smallest key.
impl Default for Key {
    fn default() -> Self {
        Self::from("")
    }
}

impl From<&str> for Key {
    fn from(text: &str) -> Self {
        let mut bytes = [0; INLINE];
        match (bytes.get_mut(..text.len()), u8::try_from(text.len())) {
            (Some(start), Ok(len)) => {
                start.copy_from_slice(text.as_bytes());
                Self::Short { len, bytes }
            }
            _ => Self::Long(text.into()),
        }
    }
}

impl Ord for Key {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.prefix().cmp(&other.prefix()).then_with(|| self.as_bytes().cmp(other.as_bytes()))
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_sort_as_their_text_does() {
        let stems = [0, 1, 15, 16, 21, 22, 30].map(|len| "a".repeat(len));
        let texts = stems.map(|stem| ["", "\0", "\0a", "b", "é"].map(|end| format!("{stem}{end}")));
        for a in texts.as_flattened() {
            for b in texts.as_flattened() {
                assert_eq!(Key::from(&**a).cmp(&Key::from(&**b)), a.cmp(b), "{a:?} and {b:?}");
            }
        }
    }
}
