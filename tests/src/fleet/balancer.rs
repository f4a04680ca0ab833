//! HAProxy in front of the gateways.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    os::fd::OwnedFd,
    path::Path,
    process::Command,
};

use anyhow::Result;

use crate::{Namespace, Server};

const SETTINGS: &str = "\
global
    maxconn 2000
    nbthread 1
listen coppice
    bind fd@3
    mode http
    balance roundrobin
    option httpchk GET /readyz
    option redispatch 1
    retries 3
    timeout connect 2s
    timeout client 1h
    timeout server 1h
    default-server check inter 250ms fall 2 rise 1
";

/// It runs in `namespace`, and takes clients from `listener`, which can be in another.
pub fn start(
    dir: &Path,
    namespace: &Namespace,
    listener: TcpListener,
    gateways: impl Iterator<Item = (String, SocketAddr)>,
) -> Result<Server> {
    let servers: String = gateways.map(|(name, at)| format!("    server {name} {at}\n")).collect();
    let config = dir.join("haproxy.cfg");
    fs::write(&config, SETTINGS.to_owned() + &servers)?;
    let mut command = Command::new("sh");
    command.args(["-c", r#"exec haproxy -db -f "$0" 3<&0 </dev/null"#]).arg(config);
    command.stdin(OwnedFd::from(listener));
    let server = Server::new("haproxy", dir.join("haproxy.log"));
    namespace.enter(|| server.start(&mut command))?;
    Ok(server)
}
