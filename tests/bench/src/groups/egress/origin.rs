//! The server behind both proxies. It does as little as it can, to leave them the CPUs.

use std::{
    fs,
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    process::Stdio,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use coppice_proto::network::{
    EgressAuthority, Host, Name,
    authority::{self, Signer},
};
use coppice_tests::{
    Namespace,
    internet::{Internet, PUBLIC},
};
use rustls::{ServerConfig, crypto::CryptoProvider, pki_types::PrivatePkcs8KeyDer};
use tempfile::TempDir;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    process::{Child, Command},
    runtime::Handle,
    task::JoinSet,
};
use tokio_rustls::TlsAcceptor;

use super::load::{PIECE, Reader};

pub const NAME: &str = "origin.example.test";
pub const PLAIN_PORT: u16 = 8080;
pub const TLS_PORT: u16 = 8443;
/// Over TLS it answers only requests that a proxy has given this `Authorization`.
pub const TOKEN: &str = "Bearer from-the-proxy";

static ZEROS: [u8; PIECE] = [0; PIECE];

pub struct Origin {
    /// The root CA of every certificate in the benchmark.
    pub root: EgressAuthority,
    namespace: Namespace,
    dir: TempDir,
    _resolver: Internet,
    _servers: JoinSet<Result<()>>,
}

/// A certificate for [`NAME`], its issuer's, and its key, in DER.
pub struct Identity {
    pub chain: [Vec<u8>; 2],
    pub key: Vec<u8>,
}

impl Origin {
    pub fn start() -> Result<Self> {
        let (namespace, dir, runtime) = (Namespace::new()?, TempDir::new()?, Handle::current());
        let resolver = namespace.enter(|| runtime.block_on(Internet::start()))?;
        let root = authority::new_root(SystemTime::now())?;
        fs::write(dir.path().join("root.pem"), authority::pem(&root.certificate))?;

        let Identity { chain, key } = Identity::under(&root)?;
        let tls = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain.map(Into::into).into(), PrivatePkcs8KeyDer::from(key).into())?;
        let mut servers = JoinSet::new();
        for (port, tls) in [(PLAIN_PORT, None), (TLS_PORT, Some(Arc::new(tls).into()))] {
            let listener = namespace.enter(|| Ok(TcpListener::bind(("0.0.0.0", port))?))?;
            listener.set_nonblocking(true)?;
            servers.spawn(serve(listener.try_into()?, tls));
        }
        Ok(Self { root, namespace, dir, _resolver: resolver, _servers: servers })
    }

    pub fn address(port: u16) -> SocketAddr {
        (PUBLIC, port).into()
    }

    pub fn root_file(&self) -> PathBuf {
        self.path("root.pem")
    }

    /// A place for a proxy's files.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Starts a proxy on the isolated network. It ends when it is dropped.
    pub fn spawn(&self, proxy: &mut Command) -> Result<Child> {
        let runtime = Handle::current();
        self.namespace.enter(|| {
            let _runtime = runtime.enter();
            Ok(proxy.stdin(Stdio::null()).kill_on_drop(true).spawn()?)
        })
    }
}

impl Identity {
    pub fn under(root: &EgressAuthority) -> Result<Self> {
        let issuer = intermediate(root)?;
        let (signer, name) = (Signer::new(&issuer)?, Name::parse(NAME).context("a bad name")?);
        let site = signer.certify(&Host::Name(name), SystemTime::now())?;
        Ok(Self { chain: [site, issuer.certificate.to_vec()], key: signer.site_key() })
    }
}

pub fn intermediate(root: &EgressAuthority) -> Result<EgressAuthority> {
    Ok(authority::issue(root, SystemTime::now(), Duration::from_secs(86_400))?)
}

#[allow(deprecated, reason = "the other provider brings a C library that is slow to build")]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

async fn serve(listener: tokio::net::TcpListener, tls: Option<TlsAcceptor>) -> Result<()> {
    loop {
        let ((tcp, _), tls) = (listener.accept().await?, tls.clone());
        tcp.set_nodelay(true)?;
        tokio::spawn(async move {
            match tls {
                Some(tls) => answer(tls.accept(tcp).await?, TOKEN).await,
                None => answer(tcp, "").await,
            }
        });
    }
}

/// Answers each `GET /N` that holds `token` with N bytes.
async fn answer(mut stream: impl AsyncRead + AsyncWrite + Unpin, token: &str) -> Result<()> {
    let mut reader = Reader::default();
    loop {
        let head = reader.head(&mut stream).await?;
        ensure!(head.contains(token), "the proxy set no credential");
        let mut left: usize = head.split([' ', '/']).nth(2).context("no path")?.parse()?;
        // A small answer goes in one write.
        let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {left}\r\n\r\n");
        let first = left.min(PIECE);
        stream.write_all(&[head.as_bytes(), &ZEROS[..first]].concat()).await?;
        left -= first;
        while left > 0 {
            left -= stream.write(&ZEROS[..left.min(PIECE)]).await?;
        }
        stream.flush().await?;
    }
}
