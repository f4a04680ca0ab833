//! `url` and `forward`.

use std::{
    fs::File,
    io,
    net::IpAddr,
    num::NonZeroU16,
    pin::Pin,
    task::{Context as Task, Poll},
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use coppice_client::{Client, api::CreatePortUrl};
use tokio::{
    io::{AsyncWrite, Stdout},
    net::{TcpListener, TcpStream},
};

use crate::{
    output::{self, Format},
    units,
};

const ACCEPT_RETRY: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Url {
    sandbox: String,
    port: NonZeroU16,
    /// How long the URL is valid, such as 10m or 2d [default: 1h]
    #[arg(long, value_parser = units::seconds)]
    ttl: Option<u32>,
    #[command(flatten)]
    format: Format,
}

impl Url {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut request = CreatePortUrl::default();
        request.ttl_s = self.ttl;
        let made = client.port_url(&self.sandbox, self.port.get(), &request).await?;
        if self.format.json { output::json(&made) } else { output::line(made.url) }
    }
}

#[derive(Args)]
pub struct Forward {
    sandbox: String,
    /// The sandbox's port, preceded by the local port if that differs. Local port 0 picks a free
    /// port
    #[arg(value_name = "[LOCAL:]PORT", value_parser = ports)]
    ports: (u16, u16),
    /// Listen on this address. Anyone who can reach it can connect without an API key
    #[arg(long, default_value = "127.0.0.1")]
    address: IpAddr,
    /// Forward one connection over stdin and stdout, as for SSH's ProxyCommand
    #[arg(long, conflicts_with = "address")]
    stdio: bool,
}

impl Forward {
    pub async fn run(self, client: &Client) -> Result<()> {
        let Self { sandbox, ports: (local, port), address, stdio } = self;
        if stdio {
            let tunnel = client.tunnel(&sandbox, port).await?;
            return Ok(tunnel
                .carry(tokio::io::stdin(), ClosingStdout(tokio::io::stdout()))
                .await?);
        }
        // By id, so that a name which passes to another sandbox does not take the port with it.
        let id = client.sandbox(&sandbox).await?.id;
        let listener = TcpListener::bind((address, local)).await.with_context(|| {
            format!("cannot listen on port {local} of {address}; choose another, as in 0:{port}")
        })?;
        output::line(listener.local_addr()?)?;
        loop {
            match listener.accept().await {
                Ok((socket, _)) => {
                    drop(tokio::spawn(carry(client.clone(), id.clone(), port, socket)))
                }
                Err(error) => {
                    output::note(format_args!("cannot accept a connection: {error}"));
                    tokio::time::sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }
}

/// A failure ends this connection alone, and as a reset, which no program takes for a clean end.
async fn carry(client: Client, sandbox: String, port: u16, mut socket: TcpStream) {
    let carried = async {
        socket.set_nodelay(true)?;
        let (input, output) = socket.split();
        anyhow::Ok(client.tunnel(&sandbox, port).await?.carry(input, output).await?)
    };
    if let Err(error) = carried.await {
        let _ = socket.set_zero_linger();
        output::note(format_args!("{error:#}"));
    }
}

fn ports(text: &str) -> Result<(u16, u16), &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    match (local.parse(), remote.parse()) {
        (Ok(local), Ok(remote @ 1..)) => Ok((local, remote)),
        _ => Err("expected a port from 1 to 65535, such as 8000, or two, such as 9000:8000"),
    }
}

/// Shutting plain stdout down leaves it open, and its reader would never see the end.
struct ClosingStdout(Stdout);

impl AsyncWrite for ClosingStdout {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Task<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Task<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Task<'_>) -> Poll<io::Result<()>> {
        std::task::ready!(self.poll_flush(cx))?;
        // It may be a socket that is stdin too, which closing alone would not end.
        let _ = nix::sys::socket::shutdown(1, nix::sys::socket::Shutdown::Write);
        Poll::Ready(Ok(nix::unistd::dup2_stdout(File::create("/dev/null")?)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_local_port_is_the_sandboxs_unless_it_is_given() {
        assert_eq!(["80", "0:80", "9:80"].map(ports), [(80, 80), (0, 80), (9, 80)].map(Ok));
        for bad in ["", "0", "80:0", ":80", "65536", "a:1:2"] {
            assert!(ports(bad).is_err(), "{bad}");
        }
    }
}
