//! The guest's resolver. It forwards no query, so a lookup cannot exfiltrate data.

use std::{io, net::Ipv4Addr, sync::Arc, time::Duration};

use coppice_proto::network::{Host, Name};
use hickory_proto::{
    op::{Header, Message, MessageType, OpCode, Query, ResponseCode},
    rr::{DNSClass, RData, Record, RecordType},
    serialize::binary::{BinDecodable, BinDecoder},
};
use tokio::{
    net::{TcpStream, UdpSocket},
    time::timeout,
};

use crate::{
    dns_framing::{read_message, write_message},
    sandbox::{Protocol, Sandbox},
};

/// This is more than a header and the longest question. Nothing after that is read.
const MAX_QUERY: usize = 512;
/// Over TCP a query is read whole, with any padding.
const MAX_TCP_QUERY: u16 = 4096;
/// The TTL is short, since a lookup is also how a restarted gateway learns a name again.
const TTL_S: u32 = 5;
const IDLE: Duration = Duration::from_secs(10);

pub async fn serve_udp(sandbox: &Sandbox, socket: UdpSocket) {
    let mut query = [0; MAX_QUERY];
    loop {
        sandbox.lookup_rate.acquire(1).await;
        let Ok((length, guest)) = socket.recv_from(&mut query).await else { continue };
        if let Some(reply) = answer(&query[..length], |name| look_up(sandbox, name)) {
            // As with any lost datagram, the guest will ask again.
            _ = socket.send_to(&reply, guest).await;
        }
    }
}

pub async fn serve_tcp(sandbox: Arc<Sandbox>, mut stream: TcpStream) {
    while let Ok(Ok(())) = timeout(IDLE, exchange(&sandbox, &mut stream)).await {}
}

async fn exchange(sandbox: &Sandbox, stream: &mut TcpStream) -> io::Result<()> {
    let query = read_message(stream, MAX_TCP_QUERY).await?;
    sandbox.lookup_rate.acquire(1).await;
    let reply = answer(&query, |name| look_up(sandbox, name)).ok_or(io::ErrorKind::InvalidData)?;
    write_message(stream, &reply).await
}

fn look_up(sandbox: &Sandbox, name: Name) -> Option<Ipv4Addr> {
    let host = Host::Name(name.clone());
    match sandbox.rules().policy.decide_lookup(&name) {
        Ok(rule) => {
            sandbox.log.allowed(Protocol::Dns, &host, 0, rule);
            Some(sandbox.names.assign(name))
        }
        Err(denied) => {
            sandbox.log.refused(Protocol::Dns, &host, 0, &denied.into());
            None
        }
    }
}

/// The reply to `query`, or `None` if it should be ignored. A name that `look_up` refuses does not
/// exist, and one that it allows has an IPv4 address and no other record.
pub fn answer(query: &[u8], look_up: impl FnOnce(Name) -> Option<Ipv4Addr>) -> Option<Vec<u8>> {
    let mut decoder = BinDecoder::new(query);
    let Header { metadata: asked, counts } = Header::read(&mut decoder).ok()?;
    if asked.message_type != MessageType::Query {
        return None;
    }
    let mut reply = Message::response(asked.id, asked.op_code);
    reply.metadata.recursion_desired = asked.recursion_desired;
    reply.metadata.recursion_available = true;
    reply.metadata.response_code = match Query::read(&mut decoder) {
        _ if asked.op_code != OpCode::Query => ResponseCode::NotImp,
        Ok(question) if counts.queries == 1 => {
            let address = Name::parse(&question.name.to_ascii()).and_then(look_up);
            let wanted =
                (question.query_type, question.query_class) == (RecordType::A, DNSClass::IN);
            let record = |address: Ipv4Addr| {
                Record::from_rdata(question.name.clone(), TTL_S, RData::A(address.into()))
            };
            reply.add_answers(address.filter(|_| wanted).map(record));
            reply.add_query(question);
            if address.is_some() { ResponseCode::NoError } else { ResponseCode::NXDomain }
        }
        _ => ResponseCode::FormErr,
    };
    reply.to_vec().ok()
}
