//! A tunnel as a WebSocket, which is the one two-way stream that every load balancer passes. None
//! can be trusted with a half-closed connection, so each side's end is a message.

use axum::{body::Body, extract::Request, response::Response};
use bytes::Bytes;
use coppice_proto::{
    Result,
    api::{TUNNEL_END, TUNNEL_MESSAGE_BYTES},
};
use futures::{Sink, SinkExt, Stream, StreamExt};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::{io::AsyncWriteExt, time::timeout};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        self, Message,
        handshake::server::create_response_with_body,
        protocol::{CloseFrame, Role, WebSocketConfig, frame::coding::CloseCode},
    },
};

use crate::{
    limits::Limits,
    service::{Arrival, Caller, Inbound, Outbound, Tunnel, invalid},
};

/// All that a closing frame has room for.
const REASON_BYTES: usize = 123;

pub struct Handshake {
    acceptance: Response,
    upgrade: OnUpgrade,
}

impl Handshake {
    pub fn of(request: &mut Request) -> Result<Self> {
        let acceptance = create_response_with_body(request, Body::empty).map_err(|error| {
            invalid(format!("this route takes only a WebSocket over HTTP/1.1 ({error})"))
        })?;
        Ok(Self { acceptance, upgrade: hyper::upgrade::on(request) })
    }

    /// The answer, after which the connection carries `tunnel` for as long as the key is valid.
    pub fn carry(self, tunnel: Tunnel, caller: Caller, limits: Limits) -> Response {
        let size = Some(TUNNEL_MESSAGE_BYTES);
        let config = WebSocketConfig::default()
            .max_message_size(size)
            .max_frame_size(size)
            .read_buffer_size(16 << 10);
        tokio::spawn(async move {
            let Ok(connection) = self.upgrade.await else { return };
            let socket = WebSocketStream::from_raw_socket(
                TokioIo::new(connection),
                Role::Server,
                Some(config),
            );
            let (mut to_client, mut from_client) = socket.await.split();
            let (outbound, inbound) = tunnel.split();
            let last_word = tokio::select! {
                biased;
                why = caller.ended() => Some(closing(CloseCode::Policy, &why.message)),
                last_word = pass_in(&mut from_client, outbound) => last_word,
                last_word = pass_out(inbound, &mut to_client, limits) => last_word.ok(),
            };
            // Closing a socket that the client still writes to would cost it what is yet unread.
            let farewell = async {
                if to_client.send(Message::Close(last_word)).await.is_ok() {
                    while let Some(Ok(_)) = from_client.next().await {}
                }
            };
            let _ = timeout(limits.body_stall, farewell).await;
        });
        self.acceptance
    }
}

/// Runs until the client leaves, or breaks the rules.
async fn pass_in(
    mut client: impl Stream<Item = tungstenite::Result<Message>> + Unpin,
    mut guest: Outbound,
) -> Option<CloseFrame> {
    let mut ended = false;
    loop {
        match client.next().await? {
            Ok(Message::Binary(bytes)) if !ended => guest.write_all(&bytes).await.ok()?,
            Ok(Message::Text(text)) if !ended && text == TUNNEL_END => {
                ended = true;
                guest.shutdown().await.ok()?;
            }
            Ok(Message::Ping(_) | Message::Pong(_)) => {}
            Ok(Message::Close(_)) => return None,
            Ok(_) => {
                return Some(closing(CloseCode::Policy, "send binary messages, then one `end`"));
            }
            Err(error) => return Some(closing(CloseCode::Protocol, &error.to_string())),
        }
    }
}

async fn pass_out(
    mut guest: Inbound,
    mut client: impl Sink<Message, Error = tungstenite::Error> + Unpin,
    limits: Limits,
) -> tungstenite::Result<CloseFrame> {
    loop {
        let message = match timeout(limits.keep_alive, guest.next()).await {
            Ok(Some(Ok(Arrival::Data(bytes)))) => Message::Binary(bytes),
            Ok(Some(Ok(Arrival::End))) => Message::text(TUNNEL_END),
            Ok(Some(Err(error))) => return Ok(closing(CloseCode::Error, &error.message)),
            Ok(None) => return Ok(closing(CloseCode::Normal, "")),
            // Keeps a load balancer from cutting a quiet connection, and finds out a dead client.
            Err(_) => Message::Ping(Bytes::new()),
        };
        client.send(message).await?;
    }
}

fn closing(code: CloseCode, reason: &str) -> CloseFrame {
    CloseFrame { code, reason: reason[..reason.floor_char_boundary(REASON_BYTES)].into() }
}
