//! Finds the real addresses of names, by asking the operator's resolver.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use coppice_proto::network::Name;
use hickory_proto::{
    op::{Message, MessageType, Query, ResponseCode},
    rr::{self, RData, Record, RecordType},
};
use lru::LruCache;
use parking_lot::Mutex;
use tokio::{net::TcpStream, time::timeout};

use crate::{
    dns_framing::{read_message, write_message},
    refusal::Refusal,
    sockets::{DNS_PORT, connect_udp},
};

const CACHE_SIZE: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
const MAX_TTL_S: u32 = 60;
const MAX_ADDRESSES: usize = 8;
const MAX_DATAGRAM: usize = 4096;
const ATTEMPTS: usize = 3;
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Resolver {
    servers: Vec<SocketAddr>,
    internal_zones: Vec<Name>,
    answers: Mutex<LruCache<Name, Answer>>,
}

pub enum Resolved {
    /// The list is empty if the name exists but has no address.
    Addresses(Arc<[IpAddr]>),
    NoSuchName,
    /// The worker cannot resolve the name, and may ask the upstream proxy for it.
    LeftToProxy,
}

impl Resolved {
    pub fn into_addresses(self) -> Arc<[IpAddr]> {
        match self {
            Self::Addresses(addresses) => addresses,
            _ => Arc::default(),
        }
    }
}

struct Answer {
    addresses: Arc<[IpAddr]>,
    expires: Instant,
}

impl Resolver {
    pub fn new(server: Option<SocketAddr>, internal_zones: Vec<Name>) -> Self {
        let servers = match server {
            Some(server) => vec![server],
            None => name_servers(&fs::read_to_string("/etc/resolv.conf").unwrap_or_default()),
        };
        Self { servers, internal_zones, answers: Mutex::new(LruCache::new(CACHE_SIZE)) }
    }

    /// Takes a name in lower case, with no final dot.
    pub fn check_not_internal(&self, name: &str) -> Result<(), Refusal> {
        let is_within = |zone: &Name| {
            let rest = name.strip_suffix(zone.as_str());
            rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        if self.internal_zones.iter().any(is_within) { Err(Refusal::InternalZone) } else { Ok(()) }
    }

    /// A name's IPv4 addresses, or if it has none, its IPv6 ones. No search domain is tried.
    pub async fn resolve(&self, name: &Name) -> Result<Resolved, Refusal> {
        if let Some(known) = self.answers.lock().get(name).filter(|it| it.expires > Instant::now())
        {
            return Ok(Resolved::Addresses(known.addresses.clone()));
        }
        for kind in [RecordType::A, RecordType::AAAA] {
            let (records, exists) = self.ask(name, kind).await?;
            if !exists {
                return Ok(Resolved::NoSuchName);
            }
            let addresses = records.iter().filter_map(|record| match &record.data {
                RData::A(address) => Some(IpAddr::V4(address.0)),
                RData::AAAA(address) => Some(IpAddr::V6(address.0)),
                _ => None,
            });
            let addresses: Arc<[_]> = addresses.take(MAX_ADDRESSES).collect();
            if !addresses.is_empty() {
                let ttl_s = records.iter().map(|record| record.ttl).fold(MAX_TTL_S, u32::min);
                let expires = Instant::now() + Duration::from_secs(ttl_s.into());
                self.answers
                    .lock()
                    .put(name.clone(), Answer { addresses: addresses.clone(), expires });
                return Ok(Resolved::Addresses(addresses));
            }
        }
        Ok(Resolved::Addresses(Arc::default()))
    }

    /// Returns the answer's records, and whether the name exists.
    pub async fn ask(&self, name: &Name, kind: RecordType) -> Result<(Vec<Record>, bool), Refusal> {
        self.check_not_internal(name.as_str())?;
        let reply = self.query(name, kind).await.map_err(Refusal::failed("the lookup failed"))?;
        self.check_answers(&reply.answers)?;
        Ok((reply.answers, reply.metadata.response_code != ResponseCode::NXDomain))
    }

    /// Anyone can publish an alias that leads into an internal zone.
    pub fn check_answers(&self, records: &[Record]) -> Result<(), Refusal> {
        names_in(records).try_for_each(|name| {
            self.check_not_internal(name.to_ascii().to_ascii_lowercase().trim_end_matches('.'))
        })
    }

    async fn query(&self, name: &Name, kind: RecordType) -> io::Result<Message> {
        let name = rr::Name::from_labels(name.as_str().split('.').map(str::as_bytes));
        let question = Query::query(name.map_err(io::Error::other)?, kind);
        let mut failure = io::ErrorKind::TimedOut.into();
        for &server in self.servers.iter().cycle().take(ATTEMPTS) {
            match timeout(ATTEMPT_TIMEOUT, exchange(server, &question)).await {
                Ok(Ok(reply)) => match reply.metadata.response_code {
                    ResponseCode::NoError | ResponseCode::NXDomain => return Ok(reply),
                    code => failure = io::Error::other(format!("the resolver said: {code}")),
                },
                Ok(Err(error)) => failure = error,
                Err(_) => {}
            }
        }
        Err(failure)
    }
}

/// The names that own these records, and those that their aliases lead to.
pub fn names_in(records: &[Record]) -> impl Iterator<Item = &rr::Name> {
    let targets = records.iter().filter_map(|record| match &record.data {
        RData::CNAME(target) => Some(&target.0),
        _ => None,
    });
    records.iter().map(|record| &record.name).chain(targets)
}

/// Each query has a random id and a random port, and whatever does not match them is ignored.
async fn exchange(server: SocketAddr, question: &Query) -> io::Result<Message> {
    let mut query = Message::query();
    query.metadata.recursion_desired = true;
    query.add_query(question.clone());
    let bytes = query.to_vec().map_err(io::Error::other)?;
    let read_reply = |bytes: &[u8]| {
        Message::from_vec(bytes).ok().filter(|reply| {
            (reply.metadata.id, reply.metadata.message_type)
                == (query.metadata.id, MessageType::Response)
                && reply.queries == query.queries
        })
    };

    let socket = connect_udp(server)?;
    socket.send(&bytes).await?;
    let mut datagram = vec![0; MAX_DATAGRAM];
    loop {
        let length = socket.recv(&mut datagram).await?;
        match read_reply(&datagram[..length]) {
            Some(reply) if reply.metadata.truncation => break,
            Some(reply) => return Ok(reply),
            None => {}
        }
    }

    let mut stream = TcpStream::connect(server).await?;
    write_message(&mut stream, &bytes).await?;
    let reply = read_reply(&read_message(&mut stream, u16::MAX).await?);
    reply.ok_or_else(|| io::Error::other("the resolver's reply makes no sense"))
}

/// With none listed, the C library asks this host, and so do we.
fn name_servers(resolv_conf: &str) -> Vec<SocketAddr> {
    let listed = resolv_conf.lines().filter_map(|line| {
        let address = line.strip_prefix("nameserver")?.split_whitespace().next()?;
        Some(SocketAddr::new(address.parse().ok()?, DNS_PORT))
    });
    let listed: Vec<_> = listed.collect();
    if listed.is_empty() { vec![(Ipv4Addr::LOCALHOST, DNS_PORT).into()] } else { listed }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn name_servers_are_read_in_order_and_default_to_this_host() {
        let file =
            "#nameserver 192.0.2.9\nsearch a.test\nnameserver\t192.0.2.1 # ours\nnameserver ::1\n";
        let expected: [SocketAddr; 2] = ["192.0.2.1:53", "[::1]:53"].map(|it| it.parse().unwrap());
        assert_eq!(name_servers(file), expected);
        assert_eq!(name_servers(""), ["127.0.0.1:53".parse().unwrap()]);
    }
}
