//! The resolver that the gateway asks. Its answers have no time to live.

use std::{collections::HashMap, net::IpAddr, sync::Arc};

use hickory_proto::{
    op::Message,
    rr::{RData, Record},
};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, UdpSocket},
};

use crate::harness::SHARED;

pub const ADDRESS: &str = "127.0.0.53:53";

#[derive(Clone, Default)]
pub struct Resolver {
    names: Arc<Mutex<HashMap<String, Vec<IpAddr>>>>,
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
        let addresses = addresses.iter().map(|address| address.parse().unwrap()).collect();
        self.names.lock().insert(format!("{name}."), addresses);
    }

    pub fn asked(&self) -> Vec<String> {
        self.asked.lock().clone()
    }

    /// An answer with several addresses is given only over TCP.
    async fn serve_udp(self, socket: UdpSocket) {
        let mut query = [0; 512];
        while let Ok((length, peer)) = socket.recv_from(&mut query).await {
            let reply = self.answer(&query[..length]);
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
        let addresses = self.names.lock().get(&name).cloned();
        self.asked.lock().push(name);
        for address in addresses.unwrap_or_else(|| vec![SHARED.parse().unwrap()]) {
            let record = Record::from_rdata(question.name.clone(), 0, RData::from(address));
            if record.record_type() == question.query_type {
                reply.add_answer(record);
            }
        }
        reply
    }
}
