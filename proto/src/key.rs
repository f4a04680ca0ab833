//! API keys.

mod grant;

use std::fmt;

const PREFIX: &str = "cop_";
/// E2B's older clients refuse a key with any other prefix.
const E2B_PREFIX: &str = "e2b_";
const RANDOM_BYTES: usize = 20;

/// A client's secret. The cluster stores only its digest.
#[derive(Clone, PartialEq, Eq)]
pub struct ApiKey(String);

impl ApiKey {
    pub fn random() -> Self {
        Self(format!("{PREFIX}{}", hex::encode(rand::random::<[u8; RANDOM_BYTES]>())))
    }

    /// The key that another secret stands for. `context` names the kind of secret.
    pub fn derive(context: &str, secret: &str) -> Self {
        let bytes = blake3::derive_key(context, secret.as_bytes());
        Self(format!("{PREFIX}{}", hex::encode(&bytes[..RANDOM_BYTES])))
    }

    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// The same key, as E2B's clients expect one to look.
    #[must_use]
    pub fn for_e2b(&self) -> Self {
        Self(format!("{E2B_PREFIX}{}", self.secret()))
    }

    /// A key has 160 random bits, so a fast hash is enough. The prefix is left out, so that a
    /// stored digest matches the key in either form.
    pub fn digest(&self) -> [u8; 32] {
        blake3::derive_key("coppice api key v1", self.secret().as_bytes())
    }

    /// Whether [`Self::random`] could have made it.
    pub fn is_well_formed(&self) -> bool {
        hex::decode_to_slice(self.secret(), &mut [0; RANDOM_BYTES]).is_ok()
    }

    /// The lines of an `env` file, which point Coppice's clients and E2B's at `url`.
    pub fn exports(&self, url: &str) -> String {
        let variables = [
            ("COPPICE_URL", url),
            ("COPPICE_API_KEY", self.expose()),
            // Whatever a client does not send to these URLs would go to the hosted service.
            ("E2B_DOMAIN", "coppice.invalid"),
            ("E2B_API_URL", url),
            ("E2B_SANDBOX_URL", url),
            ("E2B_VOLUME_API_URL", url),
            ("E2B_API_KEY", &self.for_e2b().0),
        ];
        variables.map(|(name, value)| format!("export {name}={value}")).join("\n")
    }

    fn secret(&self) -> &str {
        self.0.strip_prefix(PREFIX).or(self.0.strip_prefix(E2B_PREFIX)).unwrap_or(&self.0)
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ApiKey(..)")
    }
}
