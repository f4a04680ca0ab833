//! The client: HTTP/1.1 on connections that are kept open, one request at a time on each.

use std::{ops::Range, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use coppice_tests::within;
use rustls::{ClientConfig, RootCertStore};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    task::JoinSet,
};
use tokio_rustls::TlsConnector;

use super::{
    client_slot::ClientSlot,
    origin::{NAME, Origin, PLAIN_PORT, TLS_PORT, crypto_provider},
};
use crate::sampling::timed;

/// The most that either end reads or writes at once.
pub const PIECE: usize = 256 << 10;
const SAMPLE_LIMIT_S: u32 = 120;

#[derive(Clone, Copy)]
pub enum Mode {
    /// The proxy passes bytes on unread.
    Relay,
    /// It terminates TLS, checks each request's host, sets a header and encrypts again.
    Inspect,
}

/// One sample's work.
#[derive(Clone, Copy)]
pub struct Load {
    pub connections: usize,
    pub requests_each: usize,
    pub body_bytes: usize,
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

impl Load {
    /// How long it takes, once each connection has had a first answer.
    pub async fn time(self, slot: &ClientSlot, origin: &Origin, mode: Mode) -> Result<Duration> {
        let sample = async {
            let mut clients = Vec::new();
            for _ in 0..self.connections {
                let mut client = Client::connect(slot, origin, mode).await?;
                client.fetch(0, 1).await?;
                clients.push(client);
            }
            let work = |mut client: Client| async move {
                client.fetch(self.body_bytes, self.requests_each).await
            };
            timed(async {
                let running: JoinSet<_> = clients.into_iter().map(work).collect();
                running.join_all().await.into_iter().collect::<Result<()>>()
            })
            .await
        };
        within(SAMPLE_LIMIT_S, "a sample", sample).await?
    }
}

struct Client {
    stream: Box<dyn Stream>,
    port: u16,
    reader: Reader,
}

impl Client {
    async fn connect(slot: &ClientSlot, origin: &Origin, mode: Mode) -> Result<Self> {
        let port = mode.port();
        let tcp = slot.connect(Origin::address(port)).await?;
        let stream: Box<dyn Stream> = match mode {
            Mode::Relay => Box::new(tcp),
            Mode::Inspect => {
                let mut roots = RootCertStore::empty();
                roots.add(origin.root.certificate.to_vec().into())?;
                let mut config = ClientConfig::builder_with_provider(crypto_provider())
                    .with_safe_default_protocol_versions()?
                    .with_root_certificates(roots)
                    .with_no_client_auth();
                config.alpn_protocols = vec![b"http/1.1".into()];
                let (tls, tcp) =
                    (TlsConnector::from(Arc::new(config)), BufReader::with_capacity(PIECE, tcp));
                Box::new(tls.connect(NAME.try_into()?, tcp).await?)
            }
        };
        Ok(Self { stream, port, reader: Reader::default() })
    }

    async fn fetch(&mut self, bytes: usize, times: usize) -> Result<()> {
        let Self { stream, port, reader } = self;
        let request = format!(
            "GET /{bytes} HTTP/1.1\r\nHost: {NAME}:{port}\r\nUser-Agent: bench\r\nAccept: */*\r\n\r\n"
        );
        for _ in 0..times {
            stream.write_all(request.as_bytes()).await?;
            stream.flush().await?;
            let head = reader.head(stream).await?;
            ensure!(head.starts_with("HTTP/1.1 200"), "the answer was {head:?}");
            reader.skip(stream, bytes).await?;
        }
        Ok(())
    }
}

impl Mode {
    pub fn port(self) -> u16 {
        match self {
            Self::Relay => PLAIN_PORT,
            Self::Inspect => TLS_PORT,
        }
    }
}

/// Reads messages from a peer that sends one and then waits.
pub struct Reader {
    buffer: Vec<u8>,
    /// What came after the last head.
    body: Range<usize>,
}

impl Default for Reader {
    fn default() -> Self {
        Self { buffer: vec![0; PIECE], body: 0..0 }
    }
}

impl Reader {
    pub async fn head(&mut self, from: &mut (impl AsyncRead + Unpin)) -> Result<&str> {
        let mut filled = 0;
        loop {
            filled += self.read(from, filled).await?;
            if let Some(end) = self.buffer[..filled].windows(4).position(|it| it == b"\r\n\r\n") {
                self.body = end + 4..filled;
                return Ok(str::from_utf8(&self.buffer[..end])?);
            }
        }
    }

    async fn skip(&mut self, from: &mut (impl AsyncRead + Unpin), bytes: usize) -> Result<()> {
        let mut received = self.body.len();
        while received < bytes {
            received += self.read(from, 0).await?;
        }
        ensure!(received == bytes, "a body of {bytes} bytes came as {received}");
        Ok(())
    }

    async fn read(&mut self, from: &mut (impl AsyncRead + Unpin), at: usize) -> Result<usize> {
        let count = from.read(&mut self.buffer[at..]).await?;
        Some(count).filter(|&count| count > 0).context("the connection ended")
    }
}
