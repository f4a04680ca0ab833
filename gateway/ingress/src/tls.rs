//! The public listener's certificate, which is reloaded when its files change.

use std::{
    convert::Infallible,
    fmt, fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use coppice_proto::{Code, Error, Result};
use parking_lot::RwLock;
use rustls::{
    ServerConfig,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio::{task::spawn_blocking, time::sleep};
use tokio_rustls::TlsAcceptor;

/// A certificate chain and its key, from two PEM files that may be replaced while they serve.
#[derive(Clone)]
pub struct Tls {
    files: Arc<Files>,
    pub(crate) acceptor: TlsAcceptor,
}

#[derive(Debug)]
struct Files {
    certificate: PathBuf,
    key: PathBuf,
    current: RwLock<Arc<CertifiedKey>>,
}

impl Tls {
    pub fn load(certificate: &Path, key: &Path) -> Result<Self> {
        let current = RwLock::new(Arc::new(read(certificate, key)?));
        let files = Arc::new(Files { certificate: certificate.into(), key: key.into(), current });
        let mut config = ServerConfig::builder_with_provider(Arc::new(provider()))
            .with_safe_default_protocol_versions()
            .map_err(|error| Code::Internal.because(format!("cannot set TLS up: {error}")))?
            .with_no_client_auth()
            .with_cert_resolver(files.clone());
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self { files, acceptor: Arc::new(config).into() })
    }

    /// When the certificate in use expires.
    pub(crate) fn expiry(&self) -> Option<SystemTime> {
        let current = Arc::clone(&self.files.current.read());
        let (_, own) = x509_parser::parse_x509_certificate(current.cert.first()?).ok()?;
        let seconds = own.validity().not_after.timestamp().try_into().ok()?;
        SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
    }

    /// The two files cannot be replaced atomically, so the old pair stays in use until the new pair
    /// matches.
    pub(crate) async fn reload_loop(&self, period: Duration) -> Infallible {
        let mut last_error = None;
        loop {
            sleep(period).await;
            let files = Arc::clone(&self.files);
            let failure = spawn_blocking(move || files.reload()).await.ok().and_then(Result::err);
            if let Some(error) = failure.as_ref().filter(|_| failure != last_error) {
                tracing::warn!("keeping the certificate that is in use: {error}");
            }
            last_error = failure;
        }
    }
}

impl Files {
    fn reload(&self) -> Result<()> {
        let new = read(&self.certificate, &self.key)?;
        if new.cert != self.current.read().cert {
            *self.current.write() = Arc::new(new);
            tracing::info!("serving the new certificate in {}", self.certificate.display());
        }
        Ok(())
    }
}

impl ResolvesServerCert for Files {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(Arc::clone(&self.current.read()))
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").field("certificate", &self.files.certificate).finish_non_exhaustive()
    }
}

fn read(certificate: &Path, key: &Path) -> Result<CertifiedKey> {
    let chain: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(&read_pem(certificate)?).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    let chain = chain.ok_or_else(|| unusable(certificate, "it holds no certificate in PEM"))?;
    let secret = PrivateKeyDer::from_pem_slice(&read_pem(key)?)
        .map_err(|_| unusable(key, "it holds no private key in PEM"))?;
    CertifiedKey::from_der(chain, secret, &provider()).map_err(|error| {
        unusable(key, format!("it does not go with {}: {error}", certificate.display()))
    })
}

fn read_pem(path: &Path) -> Result<Vec<u8>> {
    let bytes = fs::read(path).map_err(|error| unusable(path, error))?;
    Ok(coppice_proto::text::strip_bom_bytes(&bytes).to_vec())
}

fn unusable(path: &Path, why: impl fmt::Display) -> Error {
    Code::InvalidRequest.because(format!("cannot use {}: {why}", path.display()))
}

#[expect(deprecated, reason = "ring is the only provider that builds without cmake")]
pub fn provider() -> CryptoProvider {
    ring::default_provider()
}
