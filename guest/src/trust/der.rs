//! As much of ASN.1's DER as it takes to find a certificate's names and to extend a key store.

pub const OCTET_STRING: u8 = 0x04;
pub const BMP_STRING: u8 = 0x1e;
pub const SEQUENCE: u8 = 0x30;
pub const SET: u8 = 0x31;
/// The explicit tag `[0]`.
pub const TAGGED: u8 = 0xa0;

#[derive(Clone, Copy)]
pub struct Value<'a> {
    /// The content with its tag and length.
    pub whole: &'a [u8],
    pub content: &'a [u8],
}

/// Splits off the first `N` values, and returns what follows them too.
pub fn leading<const N: usize>(mut bytes: &[u8]) -> Option<([Value<'_>; N], &[u8])> {
    let mut values = [Value { whole: &[], content: &[] }; N];
    for value in &mut values {
        let (header, length) = match *bytes.get(1)? {
            short @ 0..=0x7f => (2, usize::from(short)),
            long @ 0x81..=0x84 => {
                let digits = bytes.get(2..)?.get(..usize::from(long & 0x7f))?;
                (
                    2 + digits.len(),
                    digits.iter().fold(0_usize, |sum, &it| (sum << 8) | usize::from(it)),
                )
            }
            _ => return None,
        };
        let (whole, rest) = bytes.split_at_checked(header + length)?;
        *value = Value { whole, content: &whole[header..] };
        bytes = rest;
    }
    Some((values, bytes))
}

/// Reads `N` values that nothing follows.
pub fn exactly<const N: usize>(bytes: &[u8]) -> Option<[Value<'_>; N]> {
    leading(bytes).and_then(|(values, rest)| rest.is_empty().then_some(values))
}

pub fn encode(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let content = parts.concat();
    let mut encoded = vec![tag];
    match u8::try_from(content.len()) {
        Ok(short @ 0..=0x7f) => encoded.push(short),
        _ => {
            let digits = content.len().to_be_bytes().into_iter().skip_while(|&digit| digit == 0);
            encoded.push(digits.clone().fold(0x80, |count, _| count + 1));
            encoded.extend(digits);
        }
    }
    encoded.extend(content);
    encoded
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    #[test]
    fn a_value_of_any_length_is_read_back_unless_it_is_cut_short() {
        for (length, header) in [(0, 2), (127, 2), (128, 3), (255, 3), (256, 4), (70_000, 5)] {
            let content = vec![7; length];
            let encoded = encode(SET, &[&content]);
            assert_eq!(encoded.len(), header + length);
            assert!(exactly::<1>(&encoded).unwrap()[0].content == content);
            assert!(exactly::<1>(&encoded[..encoded.len() - 1]).is_none());
        }
    }

    proptest! {
        #[test]
        fn any_bytes_are_split_without_loss_or_refused(bytes in vec(0..0x86_u8, 0..300)) {
            if let Some(([first, second], rest)) = leading::<2>(&bytes) {
                prop_assert_eq!(&[first.whole, second.whole, rest].concat(), &bytes);
            }
        }
    }
}
