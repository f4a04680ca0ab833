//! The join token, which admits one named node to one cluster.

use std::{fmt, str::FromStr};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use coppice_proto::{
    Code, Error, Result,
    cluster::{self, join_token::Grant},
};
use prost::Message;

use crate::Node;

const PREFIX: &str = "copjoin1_";

/// A secret. It names its node, so that a worker cannot use its own token to impersonate another.
#[derive(Clone)]
pub struct JoinToken {
    pub(crate) wire: cluster::JoinToken,
    pub(crate) expires_unix_ms: u64,
    node: Node,
}

impl JoinToken {
    pub(crate) fn open(wire: cluster::JoinToken) -> Option<Self> {
        let Grant { role, name, minted_unix_ms, expires_unix_ms } =
            Grant::decode(&wire.grant[..]).ok()?;
        let node = Node { role: role.parse().ok()?, name, admitted_unix_ms: minted_unix_ms };
        (!wire.root.is_empty()).then_some(Self { wire, expires_unix_ms, node })
    }

    /// The node that the token claims to admit. Only a scheduler can verify the claim.
    pub fn node(&self) -> &Node {
        &self.node
    }

    pub fn expose(&self) -> String {
        format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(self.wire.encode_to_vec()))
    }
}

impl FromStr for JoinToken {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let read = || {
            let text = coppice_proto::text::strip_bom(text).trim().strip_prefix(PREFIX)?;
            Self::open(cluster::JoinToken::decode(&URL_SAFE_NO_PAD.decode(text).ok()?[..]).ok()?)
        };
        read().ok_or_else(|| {
            Code::InvalidRequest
                .because("this is not a whole join token; `coppice scheduler token` makes one")
        })
    }
}

impl fmt::Debug for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "JoinToken({}, ..)", self.node)
    }
}
