//! The CAs with which the gateway verifies upstream servers.

use std::{io, path::Path, sync::Arc};

use rustls::{
    ClientConfig, RootCertStore,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::error::{Error, Result};

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds without cmake")]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

/// The host's CAs, and those in the file `extra`.
pub fn load(extra: Option<&Path>) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    if let Some(path) = extra {
        add(&mut roots, path).map_err(Error::at("read the authorities in", path))?;
    }
    if roots.is_empty() {
        tracing::warn!("no server can be verified: install this host's CA certificates");
    }
    let builder = ClientConfig::builder_with_provider(crypto_provider());
    let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other);
    Ok(builder
        .map_err(Error::during("set up TLS"))?
        .with_root_certificates(roots)
        .with_no_client_auth())
}

fn add(roots: &mut RootCertStore, path: &Path) -> io::Result<()> {
    let before = roots.len();
    for certificate in CertificateDer::pem_slice_iter(&std::fs::read(path)?) {
        roots.add(certificate.map_err(io::Error::other)?).map_err(io::Error::other)?;
    }
    if roots.len() == before {
        return Err(io::Error::other("it holds no PEM certificate"));
    }
    Ok(())
}
