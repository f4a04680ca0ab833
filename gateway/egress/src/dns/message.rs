//! Reads a guest's query, and writes the reply.

use std::net::Ipv4Addr;

use hickory_proto::{
    op::{Header, Message, MessageType, OpCode, Query, ResponseCode},
    rr::{RData, Record},
    serialize::binary::{BinDecodable, BinDecoder},
};

/// The size that every client accepts over UDP. A guest asks for a longer reply again over TCP.
pub const MAX_DATAGRAM: usize = 512;
/// The TTL is short, so that a guest soon asks again after a change of policy. A lookup is also how
/// a restarted gateway learns a name again.
const TTL_S: u32 = 5;

pub enum Answer {
    Addresses(Vec<Ipv4Addr>),
    Records(Vec<Record>),
    /// The name exists, but has no record of this type that the guest may see.
    Empty,
    NoSuchName,
    Failed,
}

pub struct Request {
    /// It holds the question, or else the code that says what is wrong with the query.
    reply: Message,
}

impl Request {
    /// Returns `None` if the bytes should be ignored.
    pub fn parse(query: &[u8]) -> Option<Self> {
        let mut decoder = BinDecoder::new(query);
        let Header { metadata: asked, counts } = Header::read(&mut decoder).ok()?;
        if asked.message_type != MessageType::Query {
            return None;
        }
        let mut reply = Message::response(asked.id, asked.op_code);
        reply.metadata.recursion_desired = asked.recursion_desired;
        reply.metadata.recursion_available = true;
        match Query::read(&mut decoder) {
            _ if asked.op_code != OpCode::Query => {
                reply.metadata.response_code = ResponseCode::NotImp;
            }
            Ok(question) if counts.queries == 1 => reply.queries.push(question),
            _ => reply.metadata.response_code = ResponseCode::FormErr,
        }
        Some(Self { reply })
    }

    /// Returns `None` for a malformed query, whose reply says so whatever the answer is.
    pub fn question(&self) -> Option<&Query> {
        self.reply.queries.first()
    }

    /// A reply of more than `most` bytes loses its records, and is marked as truncated.
    pub fn reply(self, answer: Answer, most: usize) -> Option<Vec<u8>> {
        let mut reply = self.reply;
        if let Some(name) = reply.queries.first().map(|question| question.name.clone()) {
            match answer {
                Answer::Addresses(addresses) => {
                    let record =
                        |it: Ipv4Addr| Record::from_rdata(name.clone(), TTL_S, RData::A(it.into()));
                    reply.answers.extend(addresses.into_iter().map(record));
                }
                Answer::Records(records) => reply.answers = records,
                Answer::Empty => {}
                Answer::NoSuchName => reply.metadata.response_code = ResponseCode::NXDomain,
                Answer::Failed => reply.metadata.response_code = ResponseCode::ServFail,
            }
        }
        for record in &mut reply.answers {
            record.ttl = record.ttl.min(TTL_S);
        }
        let whole = reply.to_vec().ok()?;
        if whole.len() <= most { Some(whole) } else { reply.truncate().to_vec().ok() }
    }
}
