//! Issues the server certificates that the gateway presents to guests.

use std::{
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, SystemTime},
};

use coppice_proto::network::{EgressAuthority, Host, authority::Signer};
use lru::LruCache;
use parking_lot::Mutex;
use rustls::{
    ServerConfig,
    crypto::ring,
    pki_types::{CertificateDer, PrivatePkcs8KeyDer},
    server::{NoServerSessionStorage, ResolvesServerCertUsingSni},
    sign::{CertifiedKey, SigningKey, SingleCertAndKey},
};

use super::trust;

const CACHE_SIZE: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

type Failure = Box<dyn std::error::Error + Send + Sync>;

#[derive(Default)]
pub struct Certificates(Mutex<Option<Arc<Issuer>>>);

struct Issuer {
    signer: Signer,
    certificate: CertificateDer<'static>,
    /// The start date of every site's certificate. Sandboxes share certificates, so the true date
    /// would tell a guest when a neighbour first visited a site.
    since: SystemTime,
    expires_at_s: u64,
    site_key: Arc<dyn SigningKey>,
    /// The TLS settings that all sites share.
    settings: ServerConfig,
    sites: Mutex<LruCache<Host, Arc<ServerConfig>>>,
}

impl Certificates {
    pub fn set_authority(&self, authority: &EgressAuthority) -> Result<(), Failure> {
        let signer = Signer::new(authority)?;
        let site_key = PrivatePkcs8KeyDer::from(signer.site_key());
        let mut settings = ServerConfig::builder_with_provider(trust::crypto_provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(ResolvesServerCertUsingSni::new()));
        settings.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec(), b"http/1.0".to_vec()];
        // Session resumption would save one signature, at the price of state that all sandboxes
        // share.
        settings.session_storage = Arc::new(NoServerSessionStorage {});
        settings.send_tls13_tickets = 0;
        *self.0.lock() = Some(Arc::new(Issuer {
            signer,
            certificate: authority.certificate.to_vec().into(),
            since: SystemTime::now(),
            expires_at_s: authority.expires_at_s,
            site_key: ring::sign::any_supported_type(&site_key.into())?,
            settings,
            sites: Mutex::new(LruCache::new(CACHE_SIZE)),
        }));
        Ok(())
    }

    /// The TLS settings and certificate with which to accept a guest's connection to `host`.
    pub fn server_config(&self, host: &Host) -> Result<Arc<ServerConfig>, Failure> {
        let issuer = self.0.lock().clone().ok_or("it has not been given an authority yet")?;
        let now = SystemTime::now();
        if now.duration_since(SystemTime::UNIX_EPOCH)? >= Duration::from_secs(issuer.expires_at_s) {
            return Err("its authority has expired, and the worker has not renewed it".into());
        }
        if let Some(site) = issuer.sites.lock().get(host) {
            return Ok(site.clone());
        }
        let certificate = issuer.signer.certify(host, issuer.since)?;
        let chain = vec![certificate.into(), issuer.certificate.clone()];
        let mut site = issuer.settings.clone();
        let certified = CertifiedKey::new(chain, issuer.site_key.clone());
        site.cert_resolver = Arc::new(SingleCertAndKey::from(certified));
        let site = Arc::new(site);
        issuer.sites.lock().put(host.clone(), site.clone());
        Ok(site)
    }
}
