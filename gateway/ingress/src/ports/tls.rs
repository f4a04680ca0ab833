//! TLS to a server in a sandbox that speaks nothing else.
//!
//! Any certificate is accepted. A tunnel can lead only to its own sandbox, so nobody can
//! impersonate the server, and its certificate is nearly always self-signed.

use std::{sync::Arc, time::Duration};

use coppice_proto::{Code, Result};
use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use tokio::time::timeout;
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::{service::Tunnel, tls::provider};

pub async fn connect(tunnel: Tunnel, limit: Duration) -> Result<TlsStream<Tunnel>> {
    let failed = |why: String| Code::PortFailed.because(format!("TLS with the port failed: {why}"));
    // Each connection gets its own config, so that no sandbox is offered another's TLS session.
    let config = ClientConfig::builder_with_provider(Arc::new(provider()))
        .with_safe_default_protocol_versions()
        .map_err(|error| failed(error.to_string()))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AcceptAnyCertificate))
        .with_no_client_auth();
    let name = ServerName::try_from("localhost").expect("it is a name");
    let handshake = timeout(limit, TlsConnector::from(Arc::new(config)).connect(name, tunnel));
    let stream = handshake.await.map_err(|_| failed(format!("it took over {limit:?}")))?;
    stream.map_err(|error| failed(error.to_string()))
}

#[derive(Debug)]
struct AcceptAnyCertificate;

impl ServerCertVerifier for AcceptAnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        provider().signature_verification_algorithms.supported_schemes()
    }
}
