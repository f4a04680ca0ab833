//! Ports in a sandbox.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Timestamp;

/// These two choose a sandbox, by id, and its port, where the host name cannot.
pub const SANDBOX_HEADER: &str = "coppice-sandbox-id";
pub const PORT_HEADER: &str = "coppice-port";
pub const PORT_TOKEN_HEADER: &str = "coppice-port-token";

/// On a tunnel's WebSocket, the text with which either side says that it has sent all.
pub const TUNNEL_END: &str = "end";
/// The largest message on a tunnel's WebSocket.
pub const TUNNEL_MESSAGE_BYTES: usize = 256 << 10;

/// Asks for a URL that opens one port.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct CreatePortUrl {
    /// How long it lasts: an hour if left out, and 30 days at most.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ttl_s: Option<u32>,
}

impl CreatePortUrl {
    setters! {
        ttl_s: u32;
    }
}

/// Opens one port of one sandbox to whoever has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct PortUrl {
    /// It holds the token, which a browser then keeps as a cookie.
    pub url: String,
    /// For programs to send as `Coppice-Port-Token`.
    pub token: String,
    /// It ends sooner if its API key, or the sandbox's tokens, are revoked.
    pub expires_at: Timestamp,
}

impl PortUrl {
    pub fn new(url: String, token: String, expires_at: Timestamp) -> Self {
        Self { url, token, expires_at }
    }
}
