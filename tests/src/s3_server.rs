//! A SeaweedFS server of our own on loopback, reached through a [`Proxy`].

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpSocket, TcpStream},
};

use crate::{DevOptions, Proxy, Server, Settings, until};

const BUCKET: &str = "coppice";
const USER: &str = "coppice-tests";

/// Ends its server and removes its data when dropped. Unlike a fleet's, it does not sync writes.
pub struct S3Server {
    address: SocketAddr,
    password: String,
    proxy: Proxy,
    /// SeaweedFS puts these in `/tmp`, and has no setting for that.
    grpc_sockets: Vec<PathBuf>,
    // These two drop in this order.
    server: Server,
    _dir: TempDir,
}

impl S3Server {
    /// The server also takes virtual-hosted requests, for `BUCKET.s3.test`.
    pub const DOMAIN: &str = "s3.test";

    pub async fn start() -> Result<Self> {
        Self::start_at(Ipv4Addr::LOCALHOST).await
    }

    pub async fn start_at(host: Ipv4Addr) -> Result<Self> {
        let dir = TempDir::with_prefix("coppice-s3-")?;
        let password = format!("{:032x}", rand::random::<u128>());
        let mut command = Command::new(&Settings::get().seaweedfs);
        command
            .args(["-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-master.peers=none"])
            .args(["-master.telemetry=false", "-volume.max=100", "-volume.minFreeSpace=0"])
            .args(["-s3", "-s3.iam=false", "-s3.port.iceberg=0"])
            .args(["-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"])
            .args([format!("-s3.ip.bind={host}"), format!("-s3.domainName={}", Self::DOMAIN)])
            .current_dir(dir.path())
            .env("HOME", dir.path())
            .env("WEED_MASTER_VOLUME_GROWTH_COPY_1", "1")
            .envs([("AWS_ACCESS_KEY_ID", USER), ("AWS_SECRET_ACCESS_KEY", &password)])
            .stdin(Stdio::null());
        let (mut reserved, mut http_ports, mut grpc_sockets) = (Vec::new(), Vec::new(), Vec::new());
        for service in ["s3", "filer", "master", "volume"] {
            let (http, grpc) = (reserve_port(&mut reserved)?, reserve_port(&mut reserved)?);
            command.arg(format!("-{service}.port={http}"));
            command.arg(format!("-{service}.port.grpc={grpc}"));
            http_ports.push(http);
            grpc_sockets.push(PathBuf::from(format!("/tmp/seaweedfs-{service}-grpc-{grpc}.sock")));
        }
        let address = SocketAddr::from((host, http_ports[0]));
        let filer = SocketAddr::from((Ipv4Addr::LOCALHOST, http_ports[1]));
        let master = SocketAddr::from((Ipv4Addr::LOCALHOST, http_ports[2]));
        let proxy = Proxy::start(address).await?;
        let server = Server::new("SeaweedFS", dir.path().join("log"));
        server.start(&mut command).context("is COPPICE_TEST_SEAWEEDFS set?")?;

        let s3 = Self { address, password, proxy, grpc_sockets, server, _dir: dir };
        // A bucket is a directory of the filer, which asks for no key.
        s3.wait_for(filer, &format!("POST /buckets/{BUCKET}/")).await?;
        s3.wait_for(address, "GET /healthz").await?;
        // Once a volume exists, the master refuses writes until 15 s after its start. The first
        // request makes a volume, and the second outlasts that period.
        for _ in 0..2 {
            s3.wait_for(master, &format!("GET /dir/assign?collection={BUCKET}")).await?;
        }
        Ok(s3)
    }

    /// Repeats a request until it succeeds.
    async fn wait_for(&self, address: SocketAddr, request: &str) -> Result<()> {
        let ready = until("SeaweedFS to be ready", async || {
            self.server.check()?;
            Ok(succeeds(address, request).await.unwrap_or(false))
        });
        ready.await.with_context(|| self.server.log_tail())
    }

    /// The server's own address, for traffic that is neither counted nor delayed.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn bucket(&self) -> &str {
        BUCKET
    }

    /// The access key's id, and its secret.
    pub fn credentials(&self) -> (&str, &str) {
        (USER, &self.password)
    }

    pub fn proxy(&self) -> &Proxy {
        &self.proxy
    }

    /// Options for a `coppice dev` that keeps its chunks here, under `prefix`.
    pub fn dev_options(&self, prefix: &str) -> DevOptions {
        let env = self.variables(self.proxy.address());
        let options = DevOptions::default().flag("--store", format!("s3://{BUCKET}/{prefix}"));
        env.into_iter().fold(options, |options, (name, value)| options.env(name, value))
    }

    /// The environment variables that point Coppice at this server, through `address`.
    pub fn variables(&self, address: SocketAddr) -> [(&'static str, String); 5] {
        [
            ("AWS_ENDPOINT_URL", format!("http://{address}")),
            ("AWS_ALLOW_HTTP", "true".into()),
            ("AWS_REGION", "us-east-1".into()),
            ("AWS_ACCESS_KEY_ID", USER.into()),
            ("AWS_SECRET_ACCESS_KEY", self.password.clone()),
        ]
    }
}

impl Drop for S3Server {
    fn drop(&mut self) {
        for socket in &self.grpc_sockets {
            _ = fs::remove_file(socket);
        }
    }
}

/// While its socket is in `reserved`, the kernel gives the port to nobody else, but a server can
/// still listen on it.
fn reserve_port(reserved: &mut Vec<TcpSocket>) -> Result<u16> {
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind((Ipv4Addr::UNSPECIFIED, 0).into())?;
    let port = socket.local_addr()?.port();
    reserved.push(socket);
    Ok(port)
}

async fn succeeds(address: SocketAddr, request: &str) -> Result<bool> {
    let mut stream = TcpStream::connect(address).await?;
    let head = format!("{request} HTTP/1.0\r\nHost: {address}\r\nContent-Length: 0\r\n\r\n");
    stream.write_all(head.as_bytes()).await?;
    let mut status = [0; 10];
    stream.read_exact(&mut status).await?;
    Ok(status.ends_with(b" 2"))
}
