//! The client's side of HTTP `CONNECT` and of SOCKS5 (RFC 1928 and 1929).
//!
//! Both read no byte past the proxy's reply, so that the socket can then be spliced.

use std::{io, net::IpAddr};

use coppice_proto::network::{Host, ProxyLogin, ProxyProtocol};
use http::StatusCode;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const MAX_HEAD: usize = 16 << 10;

const SOCKS_VERSION: u8 = 5;
const NO_LOGIN: u8 = 0;
const PASSWORD_LOGIN: u8 = 2;
const LOGIN_VERSION: u8 = 1;
const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

/// Each message follows the words "the upstream proxy". A guest reads it, so it repeats no text
/// from the proxy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("broke off the handshake: {0}")]
    Io(#[from] io::Error),
    #[error("does not speak {0}")]
    Protocol(&'static str),
    #[error("wants a login, and the node has none that it accepts")]
    Login,
    #[error("answered {0}; it must allow CONNECT to this host and port")]
    HttpRefused(StatusCode),
    #[error("could not connect, and answered {0}")]
    HttpFailed(StatusCode),
    #[error("answered: {0}")]
    Socks(&'static str),
}

impl Error {
    /// Whether it is pointless to ask for the target's other addresses. Repeating a failed login
    /// can also lock the account.
    pub fn applies_to_every_address(&self) -> bool {
        matches!(self, Self::Login | Self::Protocol(_))
    }
}

/// Asks the proxy at the other end of `tcp` for a tunnel to `target`.
pub async fn perform(
    protocol: ProxyProtocol,
    tcp: &mut (impl AsyncRead + AsyncWrite + Unpin),
    target: &Host,
    port: u16,
    login: Option<&ProxyLogin>,
) -> Result<(), Error> {
    match protocol {
        ProxyProtocol::Http => http(tcp, target, port, login).await,
        ProxyProtocol::Socks5 => socks5(tcp, target, port, login).await,
    }
}

pub async fn http(
    tcp: &mut (impl AsyncRead + AsyncWrite + Unpin),
    target: &Host,
    port: u16,
    login: Option<&ProxyLogin>,
) -> Result<(), Error> {
    let login = login.map(|it| format!("Proxy-Authorization: {}\r\n", it.basic()));
    let login = login.unwrap_or_default();
    let request =
        format!("CONNECT {target}:{port} HTTP/1.1\r\nHost: {target}:{port}\r\n{login}\r\n");
    tcp.write_all(request.as_bytes()).await?;
    let head = read_head(tcp).await?;
    let digits = head.strip_prefix(b"HTTP/1.").and_then(|rest| rest.get(2..5));
    match digits.and_then(|digits| StatusCode::from_bytes(digits).ok()) {
        None => Err(Error::Protocol("HTTP")),
        Some(status) if status.is_success() => Ok(()),
        Some(StatusCode::PROXY_AUTHENTICATION_REQUIRED) => Err(Error::Login),
        Some(status) if status.is_server_error() => Err(Error::HttpFailed(status)),
        Some(status) => Err(Error::HttpRefused(status)),
    }
}

/// It reads a byte at a time, since the target's first bytes may follow the head at once.
async fn read_head(tcp: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>, Error> {
    let mut head: Vec<u8> = Vec::new();
    while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
        if head.len() == MAX_HEAD {
            return Err(Error::Protocol("HTTP"));
        }
        head.push(tcp.read_u8().await?);
    }
    Ok(head)
}

pub async fn socks5(
    tcp: &mut (impl AsyncRead + AsyncWrite + Unpin),
    target: &Host,
    port: u16,
    login: Option<&ProxyLogin>,
) -> Result<(), Error> {
    let offer: &[u8] = match login {
        Some(_) => &[SOCKS_VERSION, 2, NO_LOGIN, PASSWORD_LOGIN],
        None => &[SOCKS_VERSION, 1, NO_LOGIN],
    };
    tcp.write_all(offer).await?;
    match (read::<2>(tcp).await?, login) {
        ([SOCKS_VERSION, NO_LOGIN], _) => {}
        ([SOCKS_VERSION, PASSWORD_LOGIN], Some(ProxyLogin { username, password })) => {
            let request = [vec![LOGIN_VERSION], counted(username)?, counted(password)?].concat();
            tcp.write_all(&request).await?;
            let [_, 0] = read::<2>(tcp).await? else { return Err(Error::Login) };
        }
        ([SOCKS_VERSION, _], _) => return Err(Error::Login),
        _ => return Err(Error::Protocol("SOCKS5")),
    }

    let (kind, address) = match target {
        Host::Address(IpAddr::V4(address)) => (IPV4, address.octets().to_vec()),
        Host::Address(IpAddr::V6(address)) => (IPV6, address.octets().to_vec()),
        Host::Name(name) => (NAME, counted(name.as_str())?),
    };
    let mut request = vec![SOCKS_VERSION, CONNECT, 0, kind];
    request.extend(address);
    request.extend(port.to_be_bytes());
    tcp.write_all(&request).await?;

    let bound_address = match read::<4>(tcp).await? {
        [SOCKS_VERSION, 0, _, IPV4] => 4,
        [SOCKS_VERSION, 0, _, IPV6] => 16,
        [SOCKS_VERSION, 0, _, NAME] => usize::from(tcp.read_u8().await?),
        [SOCKS_VERSION, code @ 1..=u8::MAX, ..] => return Err(Error::Socks(socks_failure(code))),
        _ => return Err(Error::Protocol("SOCKS5")),
    };
    tcp.read_exact(&mut vec![0; bound_address + size_of::<u16>()]).await?;
    Ok(())
}

async fn read<const N: usize>(tcp: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    tcp.read_exact(&mut bytes).await?;
    Ok(bytes)
}

/// The text's length in one byte, and then the text.
fn counted(text: &str) -> io::Result<Vec<u8>> {
    let mut bytes = vec![u8::try_from(text.len()).map_err(io::Error::other)?];
    bytes.extend_from_slice(text.as_bytes());
    Ok(bytes)
}

fn socks_failure(code: u8) -> &'static str {
    match code {
        2 => "its rules do not allow this connection",
        3 => "the network is unreachable",
        4 => "the host is unreachable",
        5 => "the host refused the connection",
        6 => "the connection timed out",
        7 | 8 => "it does not support this kind of connection",
        _ => "a general failure",
    }
}
