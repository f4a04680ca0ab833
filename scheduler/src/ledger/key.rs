//! A row's key, as a table and its indexes hold it.

use std::{borrow::Borrow, cmp::Ordering, sync::Arc};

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

impl Borrow<[u8]> for Key {
    fn borrow(&self) -> &[u8] {
        self.as_bytes()
    }
}

impl Ord for Key {
    fn cmp(&self, other: &Self) -> Ordering {
        self.as_bytes().cmp(other.as_bytes())
    }
}

impl PartialOrd for Key {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
