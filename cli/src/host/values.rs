//! Parsers for values that several roles' flags share.

use std::{io, net::SocketAddr};

use anyhow::{Context, Result, ensure};
use tokio::net::{TcpListener, TcpSocket};

use super::config_file::ConfigFile;

/// The kernel's default maximum. With the usual 128, a burst of connections overflows the queue, and
/// each that does waits a second to try again.
const BACKLOG: u32 = 4096;

pub fn name(text: &str) -> Result<String> {
    Ok(coppice_mesh::check_name(text).map(|()| text.to_owned())?)
}

pub fn address(text: &str) -> Result<String> {
    Ok(coppice_mesh::check_address(text).map(|()| text.to_owned())?)
}

pub fn pair(text: &str) -> Result<(String, String)> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.into(), value.into())).context("write NAME=VALUE")
}

pub fn factor(text: &str) -> Result<f64> {
    let factor = text.parse().unwrap_or(f64::NAN);
    ensure!((0.01..=1000.0).contains(&factor), "write a number from 0.01 to 1000");
    Ok(factor)
}

pub fn bind(address: SocketAddr, file: &ConfigFile) -> Result<TcpListener> {
    listen(address)
        .with_context(|| format!("{}: cannot listen on {address}", file.setting("listen")))
}

pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
