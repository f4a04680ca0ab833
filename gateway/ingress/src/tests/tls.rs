//! The public listener under TLS.

use std::{fs, net::SocketAddr, sync::Arc};

use bytes::Bytes;
use coppice_client::{Client, Error};
use coppice_proto::cluster::Pools;
use http::{Request, Version};
use http_body_util::Empty;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tempfile::TempDir;
use tokio::{io::AsyncReadExt, join, net::TcpStream, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{harness::*, mock_server::TEST_TIMEOUT};
use crate::{Tls, limits::Limits, tls::provider};

struct Files(TempDir);

impl Files {
    /// Writes a new pair, and returns its certificate.
    fn renew(&self) -> String {
        let pair = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        self.write("key", &pair.signing_key.serialize_pem());
        self.write("certificate", &pair.cert.pem());
        pair.cert.pem()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn load(&self) -> coppice_proto::Result<Tls> {
        Tls::load(&self.0.path().join("certificate"), &self.0.path().join("key"))
    }
}

async fn secure(limits: Limits) -> (Harness, Files, String) {
    let files = Files(TempDir::new().unwrap());
    let certificate = files.renew();
    let harness = Harness::start_with(limits, Some(files.load().unwrap())).await;
    harness.watch.send(full_state(Vec::new())).await;
    (harness, files, certificate)
}

fn trusting(harness: &Harness, certificate: &str) -> Client {
    Client::trusting(format!("https://{}", harness.address), KEY, certificate.as_bytes()).unwrap()
}

async fn connect_h2(address: SocketAddr, certificate: &str) -> TlsStream<TcpStream> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()).unwrap();
    let mut config = ClientConfig::builder_with_provider(Arc::new(provider()))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    config.alpn_protocols = vec![b"h2".into()];
    let socket = TcpStream::connect(address).await.unwrap();
    TlsConnector::from(Arc::new(config)).connect(address.ip().into(), socket).await.unwrap()
}

#[tokio::test]
async fn only_a_client_that_trusts_the_ca_connects() {
    let (harness, _files, certificate) = secure(Limits::DEFAULT).await;
    let client = trusting(&harness, &certificate);
    eventually(async || client.ready().await.is_ok()).await;
    let (pools, _) = join!(client.pools(), async {
        harness.scheduler.expect::<()>("ListPools").await.reply(Pools::default())
    });
    pools.unwrap();

    let other = Files(TempDir::new().unwrap()).renew();
    assert!(matches!(trusting(&harness, &other).ready().await, Err(Error::Connect(_))));
    assert!(matches!(Client::trusting("https://a.test", KEY, b"junk"), Err(Error::Invalid(_))));
}

#[tokio::test]
async fn http_2_is_served_to_a_client_that_offers_it() {
    let (harness, _files, certificate) = secure(Limits::DEFAULT).await;
    let stream = TokioIo::new(connect_h2(harness.address, &certificate).await);
    let (mut sender, connection) = http2::handshake(TokioExecutor::new(), stream).await.unwrap();
    tokio::spawn(connection);
    for (path, status) in [("v1/sandboxes", 401), ("healthz", 200)] {
        let request = Request::get(format!("https://{}/{path}", harness.address));
        let response = sender.send_request(request.body(Empty::<Bytes>::new()).unwrap()).await;
        let response = response.unwrap();
        assert_eq!((response.version(), response.status().as_u16()), (Version::HTTP_2, status));
    }
}

#[tokio::test]
async fn a_connection_that_says_nothing_is_closed_before_the_handshake_and_after_it() {
    let (harness, ..) = secure(Limits { handshake_timeout: SHORT, ..Limits::DEFAULT }).await;
    assert_eq!(until_closed(harness.raw("").await).await, "");

    let (harness, _files, certificate) =
        secure(Limits { header_timeout: SHORT, ..Limits::DEFAULT }).await;
    let mut stream = connect_h2(harness.address, &certificate).await;
    assert!(timeout(TEST_TIMEOUT, stream.read_to_end(&mut Vec::new())).await.is_ok());
}

#[tokio::test]
async fn a_renewed_certificate_is_picked_up() {
    let (harness, files, _) =
        secure(Limits { certificate_poll_interval: SHORT, ..Limits::DEFAULT }).await;
    let client = trusting(&harness, &files.renew());
    eventually(async || client.ready().await.is_ok()).await;
}

#[test]
fn unusable_certificate_files_are_refused_by_name() {
    let files = Files(TempDir::new().unwrap());
    let fault = || files.load().unwrap_err().message;
    assert_contains(&fault(), "cannot use", "certificate: No such file");
    let old = files.renew();
    files.write("certificate", &format!("\u{feff}{}", old.replace('\n', "\r\n")));
    files.load().unwrap();
    files.renew();
    files.write("certificate", &old);
    assert_contains(&fault(), "cannot use", "key: it does not go with");
    files.write("key", "junk");
    assert_contains(&fault(), "cannot use", "key: it holds no private key");
}
