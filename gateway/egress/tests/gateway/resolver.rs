//! The resolver that the gateway asks. Its answers have no time to live.

use std::{collections::HashMap, mem, net::IpAddr, sync::Arc};

use hickory_proto::{
    op::{Message, ResponseCode},
    rr::{RData, Record, RecordType},
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, UdpSocket},
};

use crate::harness::SHARED;

pub const ADDRESS: &str = "127.0.0.53:53";
/// No query for this name is answered.
pub const SILENT: &str = "silent.test";
/// The first query for this name is lost.
pub const LOSSY: &str = "lossy.test";

/// A name's records, or the error that it gets.
type Entry = Result<Vec<RData>, ResponseCode>;

#[derive(Clone, Default)]
pub struct Resolver {
    names: Arc<Mutex<HashMap<String, Entry>>>,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Resolver {
    pub async fn start() -> Self {
        let resolver = Self::default();
        let (udp, tcp) =
            (UdpSocket::bind(ADDRESS).await.unwrap(), TcpListener::bind(ADDRESS).await.unwrap());
        tokio::spawn(resolver.clone().serve_udp(udp));
        tokio::spawn(resolver.clone().serve_tcp(tcp));
        resolver
    }

    pub fn set(&self, name: &str, addresses: &[&str]) {
        let record = |address: &&str| RData::from(address.parse::<IpAddr>().unwrap());
        self.set_records(name, addresses.iter().map(record).collect());
    }

    pub fn set_records(&self, name: &str, records: Vec<RData>) {
        self.names.lock().insert(format!("{name}."), Ok(records));
    }

    pub fn fail(&self, name: &str, code: ResponseCode) {
        self.names.lock().insert(format!("{name}."), Err(code));
    }

    pub fn asked(&self) -> Vec<String> {
        self.asked.lock().clone()
    }

    /// An answer with several records is given only over TCP.
    async fn serve_udp(self, socket: UdpSocket) {
        let (mut query, mut has_lost_one) = ([0; 512], false);
        while let Ok((length, peer)) = socket.recv_from(&mut query).await {
            let reply = self.answer(&query[..length]);
            let name = reply.queries[0].name.to_ascii();
            let is_lost = name.starts_with(LOSSY) && !mem::replace(&mut has_lost_one, true);
            if is_lost || name.starts_with(SILENT) {
                continue;
            }
            let reply = if reply.answers.len() > 1 { reply.truncate() } else { reply };
            socket.send_to(&reply.to_vec().unwrap(), peer).await.unwrap();
        }
    }

    async fn serve_tcp(self, listener: TcpListener) {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut query = vec![0; stream.read_u16().await.unwrap().into()];
            stream.read_exact(&mut query).await.unwrap();
            let reply = self.answer(&query).to_vec().unwrap();
            stream.write_u16(reply.len().try_into().unwrap()).await.unwrap();
            stream.write_all(&reply).await.unwrap();
        }
    }

    fn answer(&self, query: &[u8]) -> Message {
        let mut reply = Message::from_vec(query).unwrap().into_response();
        let question = reply.queries[0].clone();
        let name = question.name.to_ascii();
        let entry = self.names.lock().get(&name).cloned();
        self.asked.lock().push(name);
        let entry = entry.unwrap_or_else(|| Ok(vec![SHARED.parse::<IpAddr>().unwrap().into()]));
        reply.metadata.response_code = entry.as_ref().err().copied().unwrap_or_default();
        for data in entry.unwrap_or_default() {
            let record = Record::from_rdata(question.name.clone(), 0, data);
            if [question.query_type, RecordType::CNAME].contains(&record.record_type()) {
                reply.add_answer(record);
            }
        }
        reply
    }
}
