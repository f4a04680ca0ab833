//! Why a guest did not get what it asked for. The guest and its owner both read these, so none
//! holds a header, a path or an address that the gateway looked up.

use std::{fmt::Display, sync::Arc};

use coppice_proto::network::{Denied, Host, Name, NetworkOutcome};
use http::StatusCode;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Policy(#[from] Denied),
    #[error("its address is {0}, and the operator has not opened that range")]
    ReservedAddress(Reserved),
    #[error(
        "its address stands for a name that the gateway no longer knows; look the name up again"
    )]
    UnknownSyntheticAddress,
    #[error("its name, or an alias that it leads to, is in one of the operator's internal zones")]
    InternalZone,
    #[error(
        "the node cannot resolve its name, and the upstream proxy is asked for an unchecked name \
         only if the operator sets --proxy-blocks-private"
    )]
    Unresolved,
    #[error("the worker cannot resolve its name, so it cannot check the rule `{0}` in `deny`")]
    UncheckedRange(Arc<str>),
    #[error("no rule in `allow_udp` matches it")]
    NoUdpRule,
    #[error("the upstream proxy carries no UDP, and the operator has not listed it in --no-proxy")]
    UdpBehindProxy,
    #[error("the TLS hello names no server")]
    NoTlsName,
    #[error("the connection was made for `{0}`, and a request's host must be the same")]
    NotTheTlsName(Name),
    #[error("the rule `{0}` lets through only the HTTP and TLS that the gateway has checked")]
    Unchecked(Arc<str>),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Malformed(&'static str),
    #[error("the handshake took too long")]
    HandshakeTimeout,
    #[error("the sandbox is at its limit of {0} connections")]
    TooManyConnections(u32),
    #[error("the sandbox is at its limit of {0} requests at once")]
    TooManyRequests(u32),
    #[error("the sandbox's connections passed their limit of {0} MiB, and this one held the most")]
    TooMuchMemory(u32),
    /// The connection was allowed, but failed.
    #[error("{0}")]
    Failed(String),
    /// The connection was allowed, but the operator's proxy did not make it.
    #[error("the upstream proxy {0}")]
    Proxy(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Reserved {
    #[error("a loopback one")]
    Loopback,
    #[error("private")]
    Private,
    #[error("link-local")]
    LinkLocal,
    #[error("reserved for a special use")]
    Special,
    #[error("one of the platform's own")]
    Own,
}

impl Refusal {
    pub fn failed<E: Display>(step: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::Failed(format!("{step}: {cause}"))
    }

    pub fn status(&self) -> StatusCode {
        match self {
            Self::Malformed(_) => StatusCode::BAD_REQUEST,
            Self::TooManyConnections(_) | Self::TooManyRequests(_) => StatusCode::TOO_MANY_REQUESTS,
            Self::Failed(_) | Self::Proxy(_) => StatusCode::BAD_GATEWAY,
            _ => StatusCode::FORBIDDEN,
        }
    }

    pub fn outcome(&self) -> NetworkOutcome {
        match self {
            Self::Failed(_) | Self::Proxy(_) => NetworkOutcome::Failed,
            _ => NetworkOutcome::Refused,
        }
    }
}

/// A refusal, with what was refused.
#[derive(Clone)]
pub struct Refused {
    pub host: Host,
    pub why: Refusal,
}
