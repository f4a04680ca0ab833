//! The parsers as the fuzz targets call them. Each panics if it finds a broken rule, and says
//! whether the input was understood.

use std::net::Ipv4Addr;

use coppice_proto::network::{
    Credential, Host, Name, Network, Policy, ProxyLogin, SecretValue, Secrets,
};
use futures::FutureExt;
use hickory_proto::{op::Message, rr};
use http::{Request, header::HOST};
use http_body_util::Empty;

use crate::{
    connection::{
        http::{Version, head},
        preamble::{Preamble, Reader},
    },
    dns::{lookup::FORWARDED_TYPES, message},
    gateway::{Resolver, handshake, names_in},
};

/// A reply must fit in a datagram, and be one to this query.
pub fn dns(query: &[u8]) -> bool {
    let Some(request) = message::Request::parse(query) else { return false };
    // A short name's addresses fit in the datagram, and a long name's do not.
    let answer = message::Answer::Addresses(vec![Ipv4Addr::LOCALHOST; 16]);
    let Some(reply) = request.reply(answer, message::MAX_DATAGRAM) else { return false };
    assert!(reply.len() <= 512);
    assert_eq!(reply[..2], query[..2]);
    Message::from_vec(&reply).is_ok_and(|reply| !reply.answers.is_empty())
}

/// Takes a resolver's reply. None of its names that pass may be in an internal zone, and what the
/// guest is sent must fit in a datagram.
pub fn dns_answer(bytes: &[u8]) -> bool {
    let Ok(Message { queries, mut answers, .. }) = Message::from_vec(bytes) else { return false };
    // This resolver only checks names, and sends nothing.
    let zones = Vec::from_iter(Name::parse("corp.test"));
    let resolver = Resolver::new(Some((Ipv4Addr::LOCALHOST, 0).into()), zones);
    if resolver.check_answers(&answers).is_err() {
        return false;
    }
    let zone = rr::Name::from_ascii("corp.test.").unwrap();
    for name in names_in(&answers) {
        assert!(!zone.zone_of(name), "{name}");
        _ = name.parse_arpa_name();
    }

    let Ok(query) = Message::query().add_queries(queries).to_vec() else { return false };
    let Some(request) = message::Request::parse(&query) else { return false };
    answers.retain(|record| FORWARDED_TYPES.contains(&record.record_type()));
    let reply = request.reply(message::Answer::Records(answers), message::MAX_DATAGRAM);
    let Some(reply) = reply else { return false };
    assert!(reply.len() <= 512);
    Message::from_vec(&reply).is_ok_and(|reply| !reply.answers.is_empty())
}

/// Takes all that a proxy sends. A handshake must read the whole of its reply, and none of the
/// target's bytes after it.
pub fn proxy_reply(bytes: &[u8]) -> bool {
    let mut is_understood = false;
    for is_socks in [false, true] {
        let Some(length) = handshake_length(bytes, is_socks) else { continue };
        let followed = [&bytes[..length], b"\r\n\r\n".as_slice()].concat();
        assert_eq!(handshake_length(&followed, is_socks), Some(length));
        assert_eq!(handshake_length(&bytes[..length - 1], is_socks), None);
        is_understood = true;
    }
    is_understood
}

/// How many bytes a handshake read, if it succeeded.
fn handshake_length(bytes: &[u8], is_socks: bool) -> Option<usize> {
    let target = Host::Address(Ipv4Addr::LOCALHOST.into());
    let login = ProxyLogin { username: "me".into(), password: "secret".into() };
    let mut proxy = tokio::io::join(bytes, Vec::<u8>::new());
    let outcome = if is_socks {
        handshake::socks5(&mut proxy, &target, 443, Some(&login)).now_or_never()
    } else {
        handshake::http(&mut proxy, &target, 443, Some(&login)).now_or_never()
    };
    outcome.expect("nothing here has to wait").ok()?;
    Some(bytes.len() - proxy.reader().len())
}

/// A preamble must be detected the same way when it arrives a byte at a time.
pub fn opening(bytes: &[u8]) -> bool {
    let Ok(Some(whole)) = Reader::default().advance(bytes) else { return false };
    let mut reader = Reader::default();
    let split = (1..=bytes.len()).find_map(|end| reader.advance(&bytes[..end]).transpose());
    assert_eq!(split.and_then(Result::ok).as_ref(), Some(&whole));
    whole != Preamble::Other
}

/// Takes a request's target and then its `Host` headers, one to a line. What is forwarded must
/// name the host that was checked, once.
pub fn request(bytes: &[u8]) -> bool {
    let mut lines = bytes.split(|&byte| byte == b'\n');
    let request = Request::get(lines.next().unwrap_or_default());
    let request = lines.take(8).fold(request, |request, host| request.header(HOST, host));
    let Ok(mut request) = request.body(Empty::<&[u8]>::new()) else { return false };
    let Ok(target) = head::target(&request, 443) else { return false };
    let path = request.uri().path().to_owned();
    for version in [Version::One, Version::Two] {
        if head::set_target(&mut request, &target, version, true).is_err() {
            return false;
        }
        let in_uri = request.uri().authority().iter().count();
        assert_eq!(request.headers().get_all(HOST).iter().count() + in_uri, 1);
        assert_eq!(head::target(&request, 443).as_ref(), Ok(&target));
        assert_eq!(request.uri().path(), path);
    }
    true
}

/// Takes a rule, a host, a credential's path prefix and value, and a path, one to a line.
pub fn policy(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let mut lines = text.split('\n');
    let [rule, host, prefix, value, path] = [(); 5].map(|()| lines.next().unwrap_or_default());
    let credential = Credential {
        host: "api.test".into(),
        path_prefix: prefix.into(),
        header: "key".into(),
        value: format!("={value}"),
        basic: None,
    };
    let network = Network {
        allow: vec![rule.into()],
        deny: vec![rule.into()],
        credentials: vec![credential],
        ..Network::default()
    };
    let Ok(policy) = Policy::parse(&network) else { return false };

    if let Some((host, port)) = Host::parse_with_port(host) {
        assert_eq!(Host::parse_with_port(&host.to_string()), Some((host.clone(), None)));
        assert!(policy.decide(&host, port.unwrap_or(443)).is_err(), "deny must win");
    }
    let secret = |name: &str| SecretValue {
        name: name.into(),
        value: "v".into(),
        hosts: vec!["api.test".into()],
    };
    let secrets = Secrets::parse(policy.secrets().into_iter().map(secret).collect()).unwrap();
    let headers =
        policy.credentials(&Name::parse("api.test").unwrap(), 443, path, &secrets).unwrap();
    if !headers.is_empty() && prefix.len() > 1 {
        assert!(path.starts_with(prefix) && !path.split('/').any(|segment| segment == ".."));
    }
    true
}
