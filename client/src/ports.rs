//! Ports in a sandbox.

use std::{fmt, io};

use coppice_proto::api::{CreatePortUrl, PortUrl, TUNNEL_END, TUNNEL_MESSAGE_BYTES};
use futures::{SinkExt, StreamExt, TryStreamExt};
use reqwest::Upgraded;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{
        Message,
        handshake::client::generate_key,
        protocol::{Role, WebSocketConfig, frame::coding::CloseCode},
    },
};
use tokio_util::io::ReaderStream;

use crate::{Client, Result};

const READ_BYTES: usize = 64 << 10;

impl Client {
    /// A URL and a token that open this one port to whoever has them.
    pub async fn port_url(
        &self,
        sandbox: &str,
        port: u16,
        request: &CreatePortUrl,
    ) -> Result<PortUrl> {
        let route = ["sandboxes", sandbox, "ports", &port.to_string(), "url"];
        self.post(&route)?.json(request).send_json().await
    }

    /// Returns once something in the sandbox has accepted a TCP connection on the port.
    pub async fn tunnel(&self, sandbox: &str, port: u16) -> Result<Tunnel> {
        let request = self
            .get(&["sandboxes", sandbox, "ports", &port.to_string(), "tunnel"])?
            .header("connection", "upgrade")
            .header("upgrade", "websocket")
            .header("sec-websocket-version", "13")
            .header("sec-websocket-key", &generate_key());
        let connection = request.send_raw().await?.upgrade().await?;
        let size = Some(TUNNEL_MESSAGE_BYTES);
        let config = WebSocketConfig::default().max_message_size(size).max_frame_size(size);
        Ok(Tunnel(WebSocketStream::from_raw_socket(connection, Role::Client, Some(config)).await))
    }
}

/// A TCP connection to a port in a sandbox, which stays awake for it. Dropping it is a reset.
pub struct Tunnel(WebSocketStream<Upgraded>);

impl Tunnel {
    /// Sends all of `input`, and writes what the port sends to `output`. The two directions end
    /// apart, as in TCP, and this returns once both have.
    pub async fn carry(
        self,
        input: impl AsyncRead + Unpin,
        mut output: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        let (mut to_port, mut from_port) = self.0.split();
        let sending = async {
            let mut chunks = ReaderStream::with_capacity(input, READ_BYTES);
            // If a send fails, the other direction finds out why.
            while let Some(chunk) = chunks.try_next().await?
                && to_port.send(Message::Binary(chunk)).await.is_ok()
            {}
            let _ = to_port.send(Message::text(TUNNEL_END)).await;
            std::future::pending().await
        };
        let receiving = async {
            loop {
                match from_port.try_next().await.map_err(broken)? {
                    Some(Message::Binary(bytes)) => {
                        output.write_all(&bytes).await?;
                        output.flush().await?;
                    }
                    Some(Message::Text(text)) if text == TUNNEL_END => output.shutdown().await?,
                    Some(Message::Close(Some(end))) if end.code == CloseCode::Normal => {
                        return Ok(());
                    }
                    Some(Message::Close(Some(end))) => return Err(broken(end.reason)),
                    Some(Message::Close(None)) | None => return Err(broken("the gateway left")),
                    Some(_) => {}
                }
            }
        };
        tokio::select! {
            failure = sending => failure,
            outcome = receiving => outcome,
        }
    }
}

impl fmt::Debug for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tunnel").finish_non_exhaustive()
    }
}

fn broken(why: impl fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, format!("the tunnel broke: {why}"))
}
