//! The control protocol's messages. A new worker meets an old gateway, so tags never change.

use std::fmt;

use coppice_proto::network::{EgressAuthority, Network, NetworkRecord, SecretValue};
use prost::{Message, Oneof};

/// Raise this when a gateway that ignored a new field would do harm. A gateway refuses a higher
/// version than its own.
pub const VERSION: u32 = 1;

#[derive(Message)]
pub struct Request {
    #[prost(uint32, tag = "1")]
    pub version: u32,
    #[prost(oneof = "Call", tags = "2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16")]
    pub call: Option<Call>,
}

#[derive(Oneof)]
pub enum Call {
    #[prost(message, tag = "2")]
    Hello(()),
    /// Comes with three descriptors, in the order of the fields of `Sockets`.
    #[prost(message, tag = "3")]
    Attach(Sandbox),
    #[prost(message, tag = "4")]
    Update(Sandbox),
    #[prost(string, tag = "5")]
    Detach(String),
    #[prost(message, tag = "6")]
    Attachments(()),
    #[prost(message, tag = "7")]
    SetAuthority(EgressAuthority),
    #[prost(message, tag = "8")]
    SetFleet(Fleet),
    #[prost(string, tag = "9")]
    Log(String),
    #[prost(string, tag = "10")]
    Lookups(String),
    #[prost(message, tag = "11")]
    Retire(()),
    #[prost(string, tag = "12")]
    Addresses(String),
    #[prost(message, tag = "13")]
    SetProxyLogin(Login),
    #[prost(string, tag = "14")]
    MissingUdpPorts(String),
    /// Comes with a descriptor for each port.
    #[prost(string, tag = "15")]
    AddUdpSockets(String),
    #[prost(message, tag = "16")]
    CountFlows(()),
}

#[derive(Message)]
pub struct Sandbox {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, required, tag = "2")]
    pub network: Network,
    #[prost(message, repeated, tag = "3")]
    pub secrets: Vec<SecretValue>,
    #[prost(string, repeated, tag = "4")]
    pub lookups: Vec<String>,
}

/// With an empty user name, the proxy needs no login.
#[derive(Message)]
#[prost(skip_debug)]
pub struct Login {
    #[prost(string, tag = "1")]
    pub username: String,
    #[prost(string, tag = "2")]
    pub password: String,
}

impl fmt::Debug for Login {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Login(hidden)")
    }
}

#[derive(Message)]
pub struct Fleet {
    #[prost(string, repeated, tag = "1")]
    pub ranges: Vec<String>,
}

#[derive(Message)]
pub struct Reply {
    #[prost(oneof = "Failure", tags = "1, 2")]
    pub failure: Option<Failure>,
    #[prost(string, repeated, tag = "3")]
    pub names: Vec<String>,
    #[prost(message, repeated, tag = "4")]
    pub records: Vec<NetworkRecord>,
    #[prost(uint32, repeated, tag = "5")]
    pub ports: Vec<u32>,
    #[prost(uint64, tag = "6")]
    pub tcp_flows: u64,
    #[prost(uint64, tag = "7")]
    pub udp_flows: u64,
}

#[derive(Oneof)]
pub enum Failure {
    #[prost(string, tag = "1")]
    Refused(String),
    #[prost(string, tag = "2")]
    NotAttached(String),
}
