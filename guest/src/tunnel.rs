//! TCP connections from the host to the user's ports.
//!
//! The agent's own listener is in another network namespace, which no thread stays in after the
//! boot. So no port number leads to it from here.

use std::{
    io::{self, ErrorKind::WouldBlock},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::AsRawFd,
    sync::Arc,
    time::Duration,
};

use async_stream::try_stream;
use bytes::{Buf, Bytes};
use coppice_proto::{
    Code, Error, Result,
    agent::{
        Done, Segment, USER_LINK,
        segment::{Connect, Part},
    },
    limits::{CHUNK_BYTES, OPEN_CALLS},
};
use futures::{Stream, StreamExt};
use nix::sys::socket::{Shutdown, setsockopt, shutdown, sockopt::Linger};
use tokio::{net::TcpStream, sync::Semaphore, task::JoinSet, time::timeout};
use tonic::Status;

/// The limit is below that of all calls, so that traffic to a public port leaves room for the
/// owner's commands and files.
const MAX_TUNNELS: usize = OPEN_CALLS - OPEN_CALLS / 4;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Tunnels {
    /// Where a listener may be bound, in the order in which they are tried.
    addresses: Vec<IpAddr>,
    permits: Arc<Semaphore>,
}

impl Tunnels {
    pub fn new() -> Self {
        Self::to(vec![
            Ipv4Addr::LOCALHOST.into(),
            Ipv6Addr::LOCALHOST.into(),
            USER_LINK.guest_ip.into(),
        ])
    }

    fn to(addresses: Vec<IpAddr>) -> Self {
        Self { addresses, permits: Arc::new(Semaphore::new(MAX_TUNNELS)) }
    }

    pub async fn open<S>(
        &self,
        mut from_host: S,
    ) -> Result<impl Stream<Item = Result<Segment>> + use<S>>
    where
        S: Stream<Item = Result<Segment, Status>> + Send + Unpin + 'static,
    {
        let first = from_host.next().await.transpose()?.and_then(|segment| segment.part);
        let Some(Part::Connect(connect)) = first else {
            return Err(Code::InvalidRequest.because("a tunnel must begin with its port"));
        };
        let permit = self.permits.clone().try_acquire_owned().map_err(|_| {
            Code::LimitExceeded.because(format!(
                "the sandbox's ports have {MAX_TUNNELS} connections; close some first"
            ))
        })?;
        let socket = Arc::new(self.connect(connect).await?);

        // This runs in its own task, so that a host which is not reading can still write.
        let mut sender = JoinSet::new();
        sender.spawn(forward_to_port(from_host, socket.clone()));
        let segment = |part| Segment { part: Some(part) };
        Ok(try_stream! {
            let _permit = permit;
            yield segment(Part::Connected(Done {}));
            let mut send_outcome = Ok(());
            loop {
                let received = tokio::select! {
                    received = receive(&socket) => received,
                    Some(Ok(outcome)) = sender.join_next() => match outcome {
                        Err(SendError::HostGone) => return,
                        // A server may answer and close before it has read all that it was sent.
                        outcome => {
                            send_outcome = outcome;
                            continue;
                        }
                    },
                };
                match received.map_err(broken)? {
                    bytes if bytes.is_empty() => break,
                    bytes => yield segment(Part::Data(bytes)),
                }
            }
            yield segment(Part::End(Done {}));
            if let Some(Ok(outcome)) = sender.join_next().await {
                send_outcome = outcome;
            }
            if let Err(SendError::Refused(error)) = send_outcome {
                Err(broken(error))?;
            }
        })
    }

    async fn connect(&self, Connect { port, skip_loopback }: Connect) -> Result<TcpStream> {
        let Ok(port @ 1..) = u16::try_from(port) else {
            return Err(Code::InvalidRequest.because(format!("{port} is not a port")));
        };
        let closed = |why| Code::PortClosed.because(format!("port {port} of the sandbox {why}"));
        for &address in self.addresses.iter().filter(|it| !(skip_loopback && it.is_loopback())) {
            let attempt = timeout(CONNECT_TIMEOUT, TcpStream::connect((address, port))).await;
            let attempt = attempt.map_err(|_| closed("does not accept the connection in time"))?;
            // With no listener, a socket that is given the port as its own connects to itself.
            if let Ok(socket) = attempt
                && socket.local_addr().ok() != socket.peer_addr().ok()
            {
                socket
                    .set_nodelay(true)
                    .and_then(|()| reset_on_close(&socket, true))
                    .map_err(broken)?;
                return Ok(socket);
            }
        }
        Err(closed("is not open; start a server on it"))
    }
}

enum SendError {
    /// The host stopped without saying that it had sent all.
    HostGone,
    Refused(io::Error),
}

async fn forward_to_port(
    mut from_host: impl Stream<Item = Result<Segment, Status>> + Unpin,
    socket: Arc<TcpStream>,
) -> Result<(), SendError> {
    loop {
        match from_host.next().await.and_then(|next| next.ok()?.part) {
            Some(Part::Data(bytes)) => send(&socket, bytes).await.map_err(SendError::Refused)?,
            Some(Part::End(_)) => {
                // Both fail only on a dead connection, which then has nothing left to lose.
                let _ = reset_on_close(&socket, false);
                let _ = shutdown(socket.as_raw_fd(), Shutdown::Write);
                return Ok(());
            }
            _ => return Err(SendError::HostGone),
        }
    }
}

/// Makes a close send a reset. Until the host has sent everything, a server must not mistake a
/// close for the end of the data.
fn reset_on_close(socket: &TcpStream, reset: bool) -> io::Result<()> {
    Ok(setsockopt(socket, Linger, &libc::linger { l_onoff: reset.into(), l_linger: 0 })?)
}

async fn send(socket: &TcpStream, mut bytes: Bytes) -> io::Result<()> {
    while !bytes.is_empty() {
        socket.writable().await?;
        match socket.try_write(&bytes) {
            Err(error) if error.kind() == WouldBlock => {}
            written => bytes.advance(written?),
        }
    }
    Ok(())
}

/// Returns no bytes at the end of the stream. A quiet connection holds no buffer.
async fn receive(socket: &TcpStream) -> io::Result<Bytes> {
    loop {
        socket.readable().await?;
        let mut buffer = Vec::with_capacity(CHUNK_BYTES);
        match socket.try_read_buf(&mut buffer) {
            Err(error) if error.kind() == WouldBlock => {}
            read => return read.map(|_| buffer.into()),
        }
    }
}

fn broken(error: io::Error) -> Error {
    Code::PortFailed.because(format!("the connection to the sandbox's port broke: {error}"))
}

#[cfg(test)]
mod tests {
    use futures::{TryStreamExt, stream::BoxStream};
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
        sync::mpsc,
    };
    use tokio_stream::wrappers::ReceiverStream;

    use super::*;

    struct Host {
        sender: mpsc::Sender<Part>,
        replies: BoxStream<'static, Result<Segment>>,
    }

    impl Host {
        async fn open(tunnels: &Tunnels, port: u16, skip_loopback: bool) -> Result<Self> {
            let (sender, parts) = mpsc::channel(1);
            sender.send(Part::Connect(Connect { port: port.into(), skip_loopback })).await.unwrap();
            let parts = ReceiverStream::new(parts).map(|part| Ok(Segment { part: Some(part) }));
            let mut host = Self { sender, replies: tunnels.open(parts).await?.boxed() };
            assert_eq!(host.next().await, Some(Part::Connected(Done {})));
            Ok(host)
        }

        async fn send(&self, part: Part) {
            self.sender.send(part).await.unwrap();
        }

        async fn next(&mut self) -> Option<Part> {
            self.replies.try_next().await.unwrap()?.part
        }
    }

    fn loopback() -> Tunnels {
        Tunnels::to(vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()])
    }

    async fn listen() -> (TcpListener, u16) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = listener.local_addr().unwrap().port();
        (listener, port)
    }

    async fn pair() -> (Host, TcpStream) {
        let (listener, port) = listen().await;
        let host = Host::open(&loopback(), port, false).await.unwrap();
        (host, listener.accept().await.unwrap().0)
    }

    async fn rest(server: &mut TcpStream) -> io::Result<Vec<u8>> {
        let mut all = Vec::new();
        server.read_to_end(&mut all).await.map(|_| all)
    }

    #[tokio::test]
    async fn a_server_answers_after_the_host_has_ended() {
        let (mut host, mut server) = pair().await;
        host.send(Part::Data("question".into())).await;
        host.send(Part::End(Done {})).await;
        assert_eq!(rest(&mut server).await.unwrap(), b"question");
        server.write_all(b"answer").await.unwrap();
        drop(server);
        assert_eq!(host.next().await, Some(Part::Data("answer".into())));
        assert_eq!(host.next().await, Some(Part::End(Done {})));
        assert_eq!(host.next().await, None);
    }

    #[tokio::test]
    async fn the_host_sends_after_the_server_has_ended() {
        let (mut host, mut server) = pair().await;
        server.shutdown().await.unwrap();
        assert_eq!(host.next().await, Some(Part::End(Done {})));
        host.send(Part::Data("late".into())).await;
        host.send(Part::End(Done {})).await;
        assert_eq!(host.next().await, None);
        assert_eq!(rest(&mut server).await.unwrap(), b"late");
    }

    #[tokio::test]
    async fn a_break_on_one_side_is_no_clean_end_on_the_other() {
        let (host, mut server) = pair().await;
        drop(host);
        assert_eq!(rest(&mut server).await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);

        let (mut host, server) = pair().await;
        reset_on_close(&server, true).unwrap();
        drop(server);
        assert_eq!(host.replies.try_next().await.unwrap_err().code, Code::PortFailed);
    }

    #[tokio::test]
    async fn a_server_that_does_not_read_holds_the_host_back_and_loses_nothing() {
        let (host, mut server) = pair().await;
        let (chunk, mut sent) = (Bytes::from(vec![7; CHUNK_BYTES]), 0);
        let stall = Duration::from_millis(100);
        while timeout(stall, host.send(Part::Data(chunk.clone()))).await.is_ok() {
            sent += CHUNK_BYTES;
            assert!(sent < 256 << 20, "nothing holds the host back");
        }
        let ((), received) = tokio::join!(host.send(Part::End(Done {})), rest(&mut server));
        assert_eq!(received.unwrap().len(), sent);
    }

    #[tokio::test]
    async fn a_port_that_cannot_be_reached_is_refused_by_number() {
        let (_listener, port) = listen().await;
        let error = Host::open(&loopback(), port, true).await.err().unwrap();
        assert!(error.code == Code::PortClosed && error.message.contains(&port.to_string()));
        let error = Host::open(&loopback(), 0, false).await.err().unwrap();
        assert_eq!(error.code, Code::InvalidRequest);
    }

    #[tokio::test]
    async fn tunnels_past_the_limit_are_refused_until_one_ends() {
        let (tunnels, (listener, port)) = (loopback(), listen().await);
        let mut open = Vec::new();
        for _ in 0..MAX_TUNNELS {
            let host = Host::open(&tunnels, port, false).await.unwrap();
            open.push((host, listener.accept().await.unwrap()));
        }
        let error = Host::open(&tunnels, port, false).await.err().unwrap();
        assert_eq!(error.code, Code::LimitExceeded);
        open.pop();
        assert!(Host::open(&tunnels, port, false).await.is_ok());
    }
}
