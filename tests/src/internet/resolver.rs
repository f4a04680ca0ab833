//! The fake internet's DNS server. Its answers have a TTL of zero, so every lookup by the gateway
//! is recorded.

use std::sync::Arc;

use anyhow::Result;
use hickory_proto::{
    op::Message,
    rr::{RData, Record, RecordType},
};
use tokio::net::UdpSocket;

use super::{NetEvent, PUBLIC, ServerState};

pub async fn serve(state: Arc<ServerState>, socket: UdpSocket) -> Result<()> {
    let mut datagram = [0; 1500];
    loop {
        let (length, asker) = socket.recv_from(&mut datagram).await?;
        let query = Message::from_vec(&datagram[..length])?;
        let mut reply = Message::response(query.metadata.id, query.metadata.op_code);
        for question in query.queries {
            let name = question.name.to_ascii().trim_end_matches('.').to_ascii_lowercase();
            if question.query_type == RecordType::A {
                let address = state.zone.lock().get(&name).copied().unwrap_or(PUBLIC);
                reply.add_answer(Record::from_rdata(
                    question.name.clone(),
                    0,
                    RData::A(address.into()),
                ));
            }
            state.record(NetEvent::Lookup(name));
            reply.add_query(question);
        }
        socket.send_to(&reply.to_vec()?, asker).await?;
    }
}
