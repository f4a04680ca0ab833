//! The guest's DNS server. Only under `public` does a lookup leave the host. Under any other
//! policy the gateway makes up every answer, so a lookup cannot exfiltrate data.

pub mod lookup;
pub mod message;

use std::{io, sync::Arc, time::Duration};

use tokio::{
    net::{TcpStream, UdpSocket},
    time::timeout,
};

use self::message::{Answer, MAX_DATAGRAM, Request};
use crate::{
    dns_framing::{read_message, write_message},
    sandbox::Sandbox,
};

/// Over TCP a query is read whole, with any padding.
const MAX_TCP_QUERY: u16 = 4096;
const IDLE: Duration = Duration::from_secs(10);

pub async fn serve_udp(sandbox: &Arc<Sandbox>, socket: UdpSocket) {
    let socket = Arc::new(socket);
    // This holds a header and the longest question. Nothing after that is read.
    let mut query = [0; MAX_DATAGRAM];
    loop {
        let Ok((length, guest)) = socket.recv_from(&mut query).await else { continue };
        let permit = sandbox.lookup_permit().await;
        let Some(request) = Request::parse(&query[..length]) else { continue };
        let (asker, socket) = (sandbox.clone(), socket.clone());
        // Each lookup has a task, so that a slow name holds up no other.
        sandbox.tasks.spawn(async move {
            if let Some(reply) = reply_to(&asker, request, MAX_DATAGRAM).await {
                // As with any lost datagram, the guest will ask again.
                _ = socket.send_to(&reply, guest).await;
            }
            drop(permit);
        });
    }
}

pub async fn serve_tcp(sandbox: Arc<Sandbox>, mut stream: TcpStream) {
    while exchange(&sandbox, &mut stream).await.is_ok() {}
}

async fn exchange(sandbox: &Sandbox, stream: &mut TcpStream) -> io::Result<()> {
    let query = timeout(IDLE, read_message(stream, MAX_TCP_QUERY)).await??;
    let _permit = sandbox.lookup_permit().await;
    let request = Request::parse(&query).ok_or(io::ErrorKind::InvalidData)?;
    let reply = reply_to(sandbox, request, u16::MAX.into()).await;
    let reply = reply.ok_or(io::ErrorKind::InvalidData)?;
    // Large answers would otherwise be a way to download beyond the limit.
    if reply.len() > MAX_DATAGRAM {
        sandbox.bandwidth.acquire(reply.len()).await;
    }
    timeout(IDLE, write_message(stream, &reply)).await?
}

async fn reply_to(sandbox: &Sandbox, request: Request, most: usize) -> Option<Vec<u8>> {
    let answer = match request.question() {
        Some(question) => lookup::answer(sandbox, question).await,
        None => Answer::Failed,
    };
    request.reply(answer, most)
}
