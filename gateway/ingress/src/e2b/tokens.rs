//! A sandbox's two tokens, and the signatures of its files' URLs.
//!
//! The tokens are derived from its id and their [`Binding`], and not stored. So a key gets the same
//! ones after a pause, a fork has its own, and any gateway checks one with no scheduler.

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD as BASE64};
use coppice_proto::SandboxId;
use http::HeaderMap;
use ring::digest::{Context, SHA256};

use crate::service::{Binding, Signer};

pub const ACCESS_HEADER: &str = "x-access-token";
pub const TRAFFIC_HEADER: &str = "e2b-traffic-access-token";

#[derive(Clone, Copy)]
pub enum Token {
    /// Opens everything in the sandbox.
    Access,
    /// Opens its ports, as far as they would be open to all if they were public.
    Traffic,
}

impl Token {
    pub fn of(self, signer: &Signer, sandbox: &str, binding: &Binding) -> String {
        format!("{}{binding}", self.hash(signer, sandbox, binding))
    }

    /// The binding of the request's token, if it has one that we signed. It may have been revoked.
    pub fn verify(
        self,
        headers: &HeaderMap,
        signer: &Signer,
        sandbox: &SandboxId,
    ) -> Option<Binding> {
        let header = match self {
            Self::Access => ACCESS_HEADER,
            Self::Traffic => TRAFFIC_HEADER,
        };
        headers.get_all(header).iter().find_map(|token| {
            let (hash, binding) = Binding::split(token.to_str().ok()?)?;
            let hash = blake3::Hash::from_hex(hash).ok()?;
            // `blake3::Hash` compares in constant time.
            (hash == self.hash(signer, sandbox.as_str(), &binding)).then_some(binding)
        })
    }

    fn hash(self, signer: &Signer, sandbox: &str, binding: &Binding) -> blake3::Hash {
        let purpose = match self {
            Self::Access => "access",
            Self::Traffic => "traffic",
        };
        signer.derive(purpose, &format!("{sandbox}{binding}"))
    }
}

/// A URL's signature, with all that it covers but the access token.
pub struct Signature {
    digest: blake3::Hash,
    /// The digest of the text that comes before the token.
    start: Context,
    end: String,
}

impl Signature {
    /// `None` if the text is no signature at all. `operation` is `read` or `write`.
    pub fn new(
        text: &str,
        path: &str,
        operation: &str,
        user: &str,
        expiry: Option<i64>,
    ) -> Option<Self> {
        // A client that leaves `+` as it is in a query has it read as a space.
        let digest = BASE64.decode(text.strip_prefix("v1_")?.replace(' ', "+")).ok()?;
        let mut start = Context::new(&SHA256);
        start.update(format!("{path}:{operation}:{user}:").as_bytes());
        let end = expiry.map(|expiry| format!(":{expiry}")).unwrap_or_default();
        Some(Self { digest: blake3::Hash::from_slice(&digest).ok()?, start, end })
    }

    pub fn is_signed_by(&self, signer: &Signer, sandbox: &str, binding: &Binding) -> bool {
        let mut whole = self.start.clone();
        whole.update(Token::Access.of(signer, sandbox, binding).as_bytes());
        whole.update(self.end.as_bytes());
        self.digest == *whole.finish().as_ref()
    }
}
