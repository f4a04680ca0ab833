//! A sandbox's two tokens, and the signatures of its files' URLs.
//!
//! The tokens are derived from its id and not stored. So they last through a pause, a fork has its
//! own, and any gateway checks one with no scheduler.

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD as BASE64};
use http::HeaderMap;
use ring::digest::{Context, SHA256};

use crate::operations::Signer;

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
    pub fn of(self, signer: &Signer, sandbox: &str) -> String {
        self.hash(signer, sandbox).to_string()
    }

    pub fn is_in(self, headers: &HeaderMap, signer: &Signer, sandbox: &str) -> bool {
        let header = match self {
            Self::Access => ACCESS_HEADER,
            Self::Traffic => TRAFFIC_HEADER,
        };
        let mut shown = headers.get_all(header).iter().flat_map(blake3::Hash::from_hex);
        // A hash compares in constant time.
        shown.any(|shown| shown == self.hash(signer, sandbox))
    }

    fn hash(self, signer: &Signer, sandbox: &str) -> blake3::Hash {
        let purpose = match self {
            Self::Access => "access",
            Self::Traffic => "traffic",
        };
        signer.lasting(purpose, sandbox)
    }
}

/// A URL's signature, with all that it covers but the access token.
pub struct Signature {
    digest: blake3::Hash,
    /// Has taken in what comes before the token.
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

    pub fn is_by(&self, signer: &Signer, sandbox: &str) -> bool {
        let mut whole = self.start.clone();
        whole.update(Token::Access.hash(signer, sandbox).to_hex().as_bytes());
        whole.update(self.end.as_bytes());
        self.digest == *whole.finish().as_ref()
    }
}
