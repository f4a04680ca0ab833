//! A MinIO server of our own on loopback, reached through a [`Proxy`].

use std::{
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{DevOptions, Proxy, Settings, host, until};

const BUCKET: &str = "coppice";
const USER: &str = "coppice-tests";

/// Ends its server and removes its data when dropped.
pub struct Minio {
    server: Child,
    address: SocketAddr,
    password: String,
    proxy: Proxy,
    dir: TempDir,
}

impl Minio {
    pub async fn start() -> Result<Self> {
        Self::start_at(Ipv4Addr::LOCALHOST).await
    }

    pub(crate) async fn start_at(host: Ipv4Addr) -> Result<Self> {
        let dir = TempDir::with_prefix("coppice-minio-")?;
        let data = dir.path().join("data");
        // MinIO takes each directory that it finds for a bucket.
        fs::create_dir_all(data.join(BUCKET))?;
        let log = File::create(dir.path().join("log"))?;
        let address = TcpListener::bind((host, 0))?.local_addr()?;
        let proxy = Proxy::start(address).await?;
        let password = format!("{:032x}", rand::random::<u128>());
        let program = &Settings::get().minio;
        let server = Command::new(program)
            .args(["server", "--quiet", "--address", &address.to_string()])
            .arg(data)
            .env("HOME", dir.path())
            .envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", &password)])
            .envs([("MINIO_BROWSER", "off"), ("MINIO_UPDATE", "off")])
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            .process_group(0)
            .spawn()
            .with_context(|| format!("starting {}; set COPPICE_TEST_MINIO", program.display()))?;

        let mut minio = Self { server, address, password, proxy, dir };
        until("MinIO to be ready", async || {
            if let Some(status) = minio.server.try_wait()? {
                bail!("it ended, {status}:\n{}", host::tail(&minio.dir.path().join("log"), 20));
            }
            Ok(is_healthy(address).await.unwrap_or(false))
        })
        .await?;
        Ok(minio)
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

impl Drop for Minio {
    fn drop(&mut self) {
        _ = self.server.kill();
        _ = self.server.wait();
    }
}

async fn is_healthy(address: SocketAddr) -> Result<bool> {
    let mut stream = TcpStream::connect(address).await?;
    stream.write_all(b"GET /minio/health/cluster HTTP/1.0\r\nHost: localhost\r\n\r\n").await?;
    let mut status = [0; 12];
    stream.read_exact(&mut status).await?;
    Ok(status.ends_with(b" 200"))
}
