//! Detects a connection's protocol from the guest's first bytes, however they are split.

use coppice_proto::network::Name;
use rustls::server::{Acceptor, ClientHello};

use super::{http::Version, socket::Socket};
use crate::refusal::Refusal;

const MAX_HELLO: usize = 64 << 10;
const MAX_METHOD: usize = 20;
const TLS_HANDSHAKE: [u8; 2] = [22, 3];
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2";
const BAD_HELLO: Refusal = Refusal::Malformed("the TLS hello is malformed, or older than TLS 1.2");

#[derive(Debug, PartialEq, Eq)]
pub enum Preamble {
    Tls(Hello),
    Http(Version),
    Other,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Hello {
    pub name: Option<Name>,
    /// Whether the hello offers HTTP by ALPN. `None` if it lists no protocols.
    pub offers_http: Option<bool>,
}

/// Detects the protocol. The bytes that this reads stay buffered in `guest`.
pub async fn read(guest: &mut Socket) -> Result<Preamble, Refusal> {
    let mut reader = Reader::default();
    loop {
        if let Some(opening) = reader.advance(guest.unread())? {
            return Ok(opening);
        }
        if !guest.read_ahead().await.is_ok_and(|count| count > 0) {
            return Ok(Preamble::Other);
        }
    }
}

#[derive(Default)]
pub struct Reader {
    tls: Acceptor,
    given_to_tls: usize,
}

impl Reader {
    /// Takes all the bytes received so far. Returns `None` if it needs more.
    pub fn advance(&mut self, bytes: &[u8]) -> Result<Option<Preamble>, Refusal> {
        match starts_with(bytes, &TLS_HANDSHAKE) {
            None => Ok(None),
            Some(true) => Ok(self.hello(bytes)?.map(Preamble::Tls)),
            Some(false) => Ok(plain(bytes)),
        }
    }

    fn hello(&mut self, bytes: &[u8]) -> Result<Option<Hello>, Refusal> {
        while self.given_to_tls < bytes.len() {
            let mut rest = &bytes[self.given_to_tls..bytes.len().min(MAX_HELLO)];
            let given = self.tls.read_tls(&mut rest).ok().filter(|&count| count > 0);
            self.given_to_tls += given.ok_or(BAD_HELLO)?;
            if let Some(accepted) = self.tls.accept().map_err(|_| BAD_HELLO)? {
                return summarise(&accepted.client_hello()).map(Some);
            }
        }
        Ok(None)
    }
}

fn summarise(hello: &ClientHello<'_>) -> Result<Hello, Refusal> {
    let name = hello.server_name().map(|name| Name::parse(name).ok_or(BAD_HELLO)).transpose()?;
    let is_http = |protocol: &[u8]| protocol == b"h2" || protocol.starts_with(b"http/1.");
    Ok(Hello { name, offers_http: hello.alpn().map(|mut offered| offered.any(is_http)) })
}

/// HTTP/1 begins with a method, a space and a target. Other protocols begin with a word and a space
/// too, so it takes the start of the target to tell them apart.
fn plain(bytes: &[u8]) -> Option<Preamble> {
    if starts_with(bytes, HTTP2_PREFACE)? {
        return Some(Preamble::Http(Version::Two));
    }
    let in_method = |byte: &&u8| byte.is_ascii_uppercase() || **byte == b'-';
    let (method, rest) =
        bytes.split_at(bytes.iter().take(MAX_METHOD).take_while(in_method).count());
    let targets: &[&[u8]] = match method {
        b"" => &[],
        b"CONNECT" => &[b" "],
        b"OPTIONS" => &[b" /", b" http://", b" https://", b" * HTTP"],
        _ => &[b" /", b" http://", b" https://"],
    };
    for target in targets {
        if starts_with(rest, target)? {
            return Some(Preamble::Http(Version::One));
        }
    }
    Some(Preamble::Other)
}

/// Returns `None` if `bytes` is too short to tell.
fn starts_with(bytes: &[u8], prefix: &[u8]) -> Option<bool> {
    let undecided = bytes.len() < prefix.len() && prefix.starts_with(bytes);
    (!undecided).then(|| bytes.starts_with(prefix))
}
