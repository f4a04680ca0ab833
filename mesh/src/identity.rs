//! A node's key and certificate, which can be replaced while it serves.

use std::{
    fmt,
    ops::Range,
    sync::Arc,
    time::{Duration, SystemTime},
};

use coppice_proto::{Code, Error, Result};
use parking_lot::RwLock;
use rustls::{
    ClientConfig, CommonState, ConfigBuilder, RootCertStore, ServerConfig, SignatureScheme,
    client::{ResolvesClientCert, WantsClientCert},
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, UnixTime, pem::PemObject},
    server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier, danger::ClientCertVerifier},
    sign::CertifiedKey,
    version::TLS13,
};
use x509_parser::{extensions::GeneralName, parse_x509_certificate, time::ASN1Time};

use crate::{Node, RevocationList, Role, authority::BACKDATING};

const URI_SCHEME: &str = "coppice://";

/// The TLS server name that a caller asks for: any node of a role, or one node by name.
pub(crate) fn host_name(role: Role, name: Option<&str>) -> String {
    let prefix = name.map(|name| format!("{name}.")).unwrap_or_default();
    format!("{prefix}{role}.coppice.internal")
}

/// The URI SAN that identifies a node in its certificate.
pub(crate) fn uri(Node { role, name, admitted_unix_ms }: &Node) -> String {
    format!("{URI_SCHEME}{role}/{name}/{admitted_unix_ms}")
}

#[derive(Clone)]
pub(crate) struct Certificate {
    pub node: Node,
    pub since: SystemTime,
    pub until: SystemTime,
}

impl Certificate {
    /// The certificate that the peer presented.
    pub fn of_peer(connection: &CommonState) -> Option<Self> {
        Self::read(connection.peer_certificates()?.first()?)
    }

    pub fn read(der: &[u8]) -> Option<Self> {
        let (_, certificate) = parse_x509_certificate(der).ok()?;
        let names = &certificate.subject_alternative_name().ok()??.value.general_names;
        let uri = names.iter().find_map(|name| match name {
            GeneralName::URI(uri) => uri.strip_prefix(URI_SCHEME),
            _ => None,
        })?;
        let mut parts = uri.split('/');
        let (role, name) = (parts.next()?.parse().ok()?, parts.next()?.to_owned());
        let node = Node { role, name, admitted_unix_ms: parts.next()?.parse().ok()? };
        let time = |time: ASN1Time| {
            Some(SystemTime::UNIX_EPOCH + Duration::from_secs(time.timestamp().try_into().ok()?))
        };
        let validity = certificate.validity();
        Some(Self { node, since: time(validity.not_before)?, until: time(validity.not_after)? })
    }
}

/// A node's TLS credentials. Clones share them, and see renewals.
#[derive(Clone, Debug)]
pub struct Identity {
    root: CertificateDer<'static>,
    verifier: Arc<dyn ClientCertVerifier>,
    client: Arc<ClientConfig>,
    resolver: Arc<CertResolver>,
    /// Shared with this node's listeners and dialers.
    pub(crate) revoked: RevocationList,
}

struct CertResolver(RwLock<(Arc<CertifiedKey>, Certificate)>);

impl Identity {
    /// Reads a private key, the node's certificate and the CA's, and checks that they match.
    pub fn from_pem(pem: &str) -> Result<Self> {
        let pem = coppice_proto::text::strip_bom(pem).as_bytes();
        let key = PrivateKeyDer::from_pem_slice(pem).map_err(|_| bad("it holds no private key"))?;
        let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem).collect();
        let Some([own, root]) = chain.ok().and_then(|chain| <[_; 2]>::try_from(chain).ok()) else {
            return Err(bad("it must hold the node's certificate and then the authority's"));
        };
        let certificate = Certificate::read(&own).ok_or_else(|| bad("it names no Coppice node"))?;
        if certificate.until < SystemTime::now() {
            return Err(bad("the certificate has expired"));
        }
        let verifier = WebPkiClientVerifier::builder_with_provider(roots(&root)?, provider());
        let verifier = verifier.allow_unauthenticated().build().map_err(bad)?;
        verifier.verify_client_cert(&own, &[], UnixTime::now()).map_err(bad)?;
        let key = CertifiedKey::from_der(vec![own], key, &provider()).map_err(bad)?;
        let resolver = Arc::new(CertResolver(RwLock::new((Arc::new(key), certificate))));
        let client = Arc::new(client_builder(&root)?.with_client_cert_resolver(resolver.clone()));
        Ok(Self { root, verifier, client, resolver, revoked: RevocationList::default() })
    }

    pub(crate) fn sharing(self, revoked: &RevocationList) -> Self {
        Self { revoked: revoked.clone(), ..self }
    }

    pub fn node(&self) -> Node {
        self.certificate().node
    }

    /// The period from the current certificate's issue to its expiry.
    pub fn validity(&self) -> Range<SystemTime> {
        let Certificate { since, until, .. } = self.certificate();
        since + BACKDATING..until
    }

    pub(crate) fn certificate(&self) -> Certificate {
        self.resolver.0.read().1.clone()
    }

    pub(crate) fn root(&self) -> &CertificateDer<'static> {
        &self.root
    }

    /// Makes new connections present `newer`'s certificate.
    pub(crate) fn replace_with(&self, newer: &Self) {
        let newer = newer.resolver.0.read().clone();
        *self.resolver.0.write() = newer;
    }

    pub(crate) fn client_config(&self) -> Arc<ClientConfig> {
        self.client.clone()
    }

    pub(crate) fn server_config(&self) -> Arc<ServerConfig> {
        let builder = ServerConfig::builder_with_provider(provider());
        let builder = builder.with_protocol_versions(&[&TLS13]).expect("ring has TLS 1.3");
        let builder = builder.with_client_cert_verifier(self.verifier.clone());
        let mut config = builder.with_cert_resolver(self.resolver.clone());
        // A resumed session would let in a certificate that has since expired.
        config.send_tls13_tickets = 0;
        Arc::new(config)
    }
}

/// A client config that trusts only this cluster's CA.
pub(crate) fn client_builder(
    root: &CertificateDer,
) -> Result<ConfigBuilder<ClientConfig, WantsClientCert>> {
    let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&TLS13]);
    Ok(builder.map_err(bad)?.with_root_certificates(roots(root)?))
}

fn roots(root: &CertificateDer) -> Result<Arc<RootCertStore>> {
    let mut roots = RootCertStore::empty();
    roots.add(root.clone()).map_err(bad)?;
    Ok(Arc::new(roots))
}

#[expect(deprecated, reason = "ring is the only provider that builds without cmake")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn bad(why: impl ToString) -> Error {
    Code::InvalidRequest.because(why.to_string())
}

impl ResolvesServerCert for CertResolver {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().0.clone())
    }
}

impl ResolvesClientCert for CertResolver {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().0.clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}

impl fmt::Debug for CertResolver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0.read().1.node)
    }
}
