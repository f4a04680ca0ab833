//! A TCP proxy on loopback that stands for the network between Coppice and its store.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::{mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep_until},
};

const PIECE_BYTES: usize = 64 << 10;
/// Pieces under way in one direction, so that a delay adds latency and hardly limits bandwidth.
const WINDOW: usize = 64;

/// How the proxy treats connections, open ones included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyMode {
    Forward,
    /// Cuts every connection, and drops what it held.
    Refuse,
    /// Keeps connections open, and passes nothing on.
    Stall,
    /// Holds each `PUT`, and lets reads through.
    StallWrites,
    /// Passes each `PUT` on, and holds its answer.
    StallWriteResponses,
    /// Adds this to each round trip.
    Delay(Duration),
}

/// Bytes that have reached the proxy, whether or not it has passed them on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub uploaded: u64,
    pub downloaded: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Up,
    Down,
}

/// Closes its port and its connections when dropped.
pub struct Proxy {
    address: SocketAddr,
    link: Arc<Link>,
    _serving: JoinSet<()>,
}

struct Link {
    upstream: SocketAddr,
    mode: watch::Sender<ProxyMode>,
    traffic: Mutex<Traffic>,
}

impl Proxy {
    pub async fn start(upstream: SocketAddr) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let mode = watch::Sender::new(ProxyMode::Forward);
        let link = Arc::new(Link { upstream, mode, traffic: Mutex::default() });
        let mut serving = JoinSet::new();
        serving.spawn(link.clone().serve(listener));
        Ok(Self { address, link, _serving: serving })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn set(&self, mode: ProxyMode) {
        self.link.mode.send_replace(mode);
    }

    pub fn traffic(&self) -> Traffic {
        *self.link.traffic.lock()
    }
}

impl Link {
    async fn serve(self: Arc<Self>, listener: TcpListener) {
        let mut connections = JoinSet::new();
        while let Ok((client, _)) = listener.accept().await {
            while connections.try_join_next().is_some() {}
            connections.spawn(self.clone().carry(client));
        }
    }

    async fn carry(self: Arc<Self>, mut client: TcpStream) -> io::Result<()> {
        let mut server = TcpStream::connect(self.upstream).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        let writing = AtomicBool::new(false);
        let up = self.pump(Direction::Up, &writing, from_client, to_server);
        let down = self.pump(Direction::Down, &writing, from_server, to_client);
        tokio::select! {
            biased;
            () = self.wait_for_mode(|mode| mode == ProxyMode::Refuse) => Ok(()),
            done = futures::future::try_join(up, down) => done.map(drop),
        }
    }

    /// `writing` says whether the connection's latest request is a `PUT`.
    async fn pump(
        &self,
        direction: Direction,
        writing: &AtomicBool,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
    ) -> io::Result<()> {
        let (queue, mut queued) = mpsc::channel(WINDOW);
        let read = async move {
            loop {
                let mut piece = Vec::with_capacity(PIECE_BYTES);
                if from.read_buf(&mut piece).await? == 0 {
                    return Ok(());
                }
                if direction == Direction::Up
                    && [&b"PUT /"[..], b"GET /"].iter().any(|start| piece.starts_with(start))
                {
                    writing.store(piece.starts_with(b"PUT"), Relaxed);
                }
                let due = self.arrived(direction, piece.len() as u64);
                queue.send((due, piece)).await.map_err(io::Error::other)?;
            }
        };
        let write = async {
            while let Some((due, piece)) = queued.recv().await {
                if let Some(due) = due {
                    sleep_until(due).await;
                }
                self.wait_for_mode(|mode| match mode {
                    ProxyMode::Forward | ProxyMode::Delay(_) => true,
                    ProxyMode::StallWrites => !writing.load(Relaxed),
                    ProxyMode::StallWriteResponses => {
                        !writing.load(Relaxed) || direction == Direction::Up
                    }
                    ProxyMode::Refuse | ProxyMode::Stall => false,
                })
                .await;
                to.write_all(&piece).await?;
            }
            to.shutdown().await
        };
        futures::future::try_join(read, write).await.map(drop)
    }

    /// Counts a piece, and says until when it is delayed.
    fn arrived(&self, direction: Direction, bytes: u64) -> Option<Instant> {
        match direction {
            Direction::Up => self.traffic.lock().uploaded += bytes,
            Direction::Down => self.traffic.lock().downloaded += bytes,
        }
        match (direction, *self.mode.borrow()) {
            (Direction::Down, ProxyMode::Delay(delay)) => Some(Instant::now() + delay),
            _ => None,
        }
    }

    async fn wait_for_mode(&self, wanted: impl Fn(ProxyMode) -> bool) {
        // The sender is in `self`, so the channel cannot close.
        _ = self.mode.subscribe().wait_for(|&mode| wanted(mode)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A proxy, and the two ends of one connection through it.
    async fn connected() -> io::Result<(Proxy, TcpStream, TcpStream)> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let proxy = Proxy::start(listener.local_addr()?).await?;
        let client = TcpStream::connect(proxy.address()).await?;
        Ok((proxy, client, listener.accept().await?.0))
    }

    #[tokio::test]
    async fn a_stall_holds_bytes_and_loses_none() -> io::Result<()> {
        let (proxy, mut client, mut server) = connected().await?;
        proxy.set(ProxyMode::StallWriteResponses);
        client.write_all(b"PUT /").await?;
        server.read_exact(&mut [0; 5]).await?;
        server.write_u8(7).await?;
        assert!(client.try_read(&mut [0]).is_err());
        proxy.set(ProxyMode::Forward);
        assert_eq!(client.read_u8().await?, 7);
        assert_eq!(proxy.traffic(), Traffic { uploaded: 5, downloaded: 1 });
        Ok(())
    }

    #[tokio::test]
    async fn a_refusal_cuts_open_connections() -> io::Result<()> {
        let (proxy, mut client, _server) = connected().await?;
        proxy.set(ProxyMode::Refuse);
        assert!(client.read_u8().await.is_err());
        Ok(())
    }

    #[tokio::test]
    async fn a_delay_holds_each_answer() -> io::Result<()> {
        let (proxy, mut client, mut server) = connected().await?;
        let (delay, start) = (Duration::from_millis(20), Instant::now());
        proxy.set(ProxyMode::Delay(delay));
        server.write_u8(7).await?;
        client.read_u8().await?;
        assert!(start.elapsed() >= delay);
        Ok(())
    }
}
