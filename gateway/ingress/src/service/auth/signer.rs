//! Tokens that each open one port of one sandbox for a time. They are signed and not stored, so
//! any gateway can make and check one with no scheduler.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use coppice_proto::{Code, Result};

use super::binding::Binding;
use crate::service::ids::Port;

pub struct Signer([u8; 32]);

impl Signer {
    /// Refuses an empty key, with which anybody could sign.
    pub fn new(port_key: &[u8]) -> Result<Self> {
        if port_key.is_empty() {
            return Err(
                Code::Unavailable.because("this gateway has no key for ports yet; try again")
            );
        }
        Ok(Self(blake3::derive_key("coppice port token v1", port_key)))
    }

    pub fn sign(&self, port: &Port, expires_unix_s: u64, binding: &Binding) -> String {
        let signature = self.signature(port, expires_unix_s, binding);
        let bytes = [&expires_unix_s.to_be_bytes()[..], signature.as_bytes()].concat();
        format!("{}{binding}", BASE64.encode(bytes))
    }

    /// Returns the token's expiry and binding, if it was signed for this port.
    pub fn verify(&self, port: &Port, token: &str) -> Option<(u64, Binding)> {
        let (encoded, binding) = Binding::split(token)?;
        let bytes = BASE64.decode(encoded).ok()?;
        let (expiry, signature) = bytes.split_first_chunk()?;
        let expiry = u64::from_be_bytes(*expiry);
        // `blake3::Hash` compares in constant time.
        (self.signature(port, expiry, &binding) == *signature).then_some((expiry, binding))
    }

    /// Derives a secret that is always the same for one purpose and subject. `purpose` must have no
    /// spaces.
    pub fn derive(&self, purpose: &str, subject: &str) -> blake3::Hash {
        blake3::keyed_hash(&self.0, format!("{purpose} {subject}").as_bytes())
    }

    fn signature(&self, port: &Port, expiry: u64, binding: &Binding) -> blake3::Hash {
        let Port { sandbox, number } = port;
        blake3::keyed_hash(&self.0, format!("{expiry} {number} {sandbox}{binding}").as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_valid_only_unmodified_and_for_its_own_port_and_cluster() {
        let (signer, port) = (Signer::new(b"key").unwrap(), Port::parse("sb1", "80").unwrap());
        let binding = Binding { generation: 3, key: Some("ky1".into()) };
        let token = signer.sign(&port, 7, &binding);
        assert_eq!(signer.verify(&port, &token), Some((7, binding)));
        assert_eq!(signer.verify(&port, &token.replace(".3.", ".4.")), None);
        assert_eq!(Signer::new(b"other").unwrap().verify(&port, &token), None);
        for (sandbox, number) in [("sb1", "81"), ("sb2", "80")] {
            assert_eq!(signer.verify(&Port::parse(sandbox, number).unwrap(), &token), None);
        }
        for at in 0..token.len() {
            let mut changed = token.clone();
            changed.replace_range(at..=at, if token[at..].starts_with('A') { "Q" } else { "A" });
            assert_eq!(signer.verify(&port, &changed).or(signer.verify(&port, &token[..at])), None);
        }
        assert!(Signer::new(b"").is_err());
    }
}
