//! API keys.

use std::fmt;

const PREFIX: &str = "cop_";
const RANDOM_BYTES: usize = 20;

/// A client's secret. The cluster stores only its digest.
#[derive(Clone, PartialEq, Eq)]
pub struct ApiKey(String);

impl ApiKey {
    pub fn random() -> Self {
        Self(format!("{PREFIX}{}", hex::encode(rand::random::<[u8; RANDOM_BYTES]>())))
    }

    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// A key has 160 random bits, so a fast hash is enough. The prefix is left out, so that a
    /// stored digest can also match the key under another prefix.
    pub fn digest(&self) -> [u8; 32] {
        let secret = self.0.strip_prefix(PREFIX).unwrap_or(&self.0);
        blake3::derive_key("coppice api key v1", secret.as_bytes())
    }

    /// Whether [`Self::random`] could have made it.
    pub fn is_well_formed(&self) -> bool {
        let secret = self.0.strip_prefix(PREFIX).unwrap_or(&self.0);
        hex::decode_to_slice(secret, &mut [0; RANDOM_BYTES]).is_ok()
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ApiKey(..)")
    }
}
