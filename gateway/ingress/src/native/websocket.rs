//! A tunnel as a WebSocket, the only two-way stream that every load balancer passes. Load balancers
//! do not reliably pass a half-close, so each side signals its end with a message.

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
    service::{Caller, Inbound, Outbound, Tunnel, TunnelEvent, invalid},
};

/// The most that fits in a close frame.
const REASON_BYTES: usize = 123;

pub struct Handshake {
    response: Response,
    upgrade: OnUpgrade,
}

impl Handshake {
    pub fn of(request: &mut Request) -> Result<Self> {
        let response = create_response_with_body(request, Body::empty).map_err(|error| {
            invalid(format!("this route takes only a WebSocket over HTTP/1.1 ({error})"))
        })?;
        Ok(Self { response, upgrade: hyper::upgrade::on(request) })
    }

    /// Returns the 101 response. The connection then carries `tunnel` for as long as the key is
    /// valid.
    pub fn upgrade(self, tunnel: Tunnel, caller: Caller, limits: Limits) -> Response {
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
            let close_frame = tokio::select! {
                biased;
                why = caller.ended() => Some(close_with(CloseCode::Policy, &why.message)),
                close_frame = client_to_guest(&mut from_client, outbound) => close_frame,
                close_frame = guest_to_client(inbound, &mut to_client, limits) => close_frame.ok(),
            };
            // Closing a socket that the client still writes to would reset it, and the client would
            // lose its unread data.
            let close_handshake = async {
                if to_client.send(Message::Close(close_frame)).await.is_ok() {
                    while let Some(Ok(_)) = from_client.next().await {}
                }
            };
            let _ = timeout(limits.body_idle_timeout, close_handshake).await;
        });
        self.response
    }
}

/// Runs until the client disconnects or violates the protocol.
async fn client_to_guest(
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
                return Some(close_with(CloseCode::Policy, "send binary messages, then one `end`"));
            }
            Err(error) => return Some(close_with(CloseCode::Protocol, &error.to_string())),
        }
    }
}

async fn guest_to_client(
    mut guest: Inbound,
    mut client: impl Sink<Message, Error = tungstenite::Error> + Unpin,
    limits: Limits,
) -> tungstenite::Result<CloseFrame> {
    loop {
        let message = match timeout(limits.keep_alive, guest.next()).await {
            Ok(Some(Ok(TunnelEvent::Data(bytes)))) => Message::Binary(bytes),
            Ok(Some(Ok(TunnelEvent::End))) => Message::text(TUNNEL_END),
            Ok(Some(Err(error))) => return Ok(close_with(CloseCode::Error, &error.message)),
            Ok(None) => return Ok(close_with(CloseCode::Normal, "")),
            // A ping keeps a load balancer from closing an idle connection, and detects a dead
            // client.
            Err(_) => Message::Ping(Bytes::new()),
        };
        client.send(message).await?;
    }
}

fn close_with(code: CloseCode, reason: &str) -> CloseFrame {
    CloseFrame { code, reason: reason[..reason.floor_char_boundary(REASON_BYTES)].into() }
}
