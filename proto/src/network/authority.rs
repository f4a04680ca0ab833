//! The certificates that guests trust: a root for the cluster's life, kept by the scheduler; a
//! short-lived intermediate for each gateway; and under that, one for each site.
//!
//! An issuer is rebuilt from its key and its tier, so no certificate is ever parsed. Stored roots
//! therefore rely on the root's subject and key identifier being made the same way forever.

use std::{
    fmt,
    time::{Duration, SystemTime},
};

use base64::{Engine, engine::general_purpose::STANDARD};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, SanType,
};

use super::{EgressAuthority, Host};
use crate::{Code, Error, Result};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// A snapshot holds the root in its trust store, and must work whenever it is restored.
const ROOT_LIFE: Duration = Duration::from_secs(100 * 365 * DAY.as_secs());

/// Makes a cluster's root. Its key signs intermediates, and never leaves the scheduler.
pub fn new_root(now: SystemTime) -> Result<EgressAuthority> {
    let key = KeyPair::generate().map_err(failed)?;
    let expires_at_s = seconds(now + ROOT_LIFE);
    let certificate = valid(root(), now, expires_at_s).self_signed(&key).map_err(failed)?;
    let certificate = certificate.der().to_vec().into();
    Ok(EgressAuthority { certificate, key: key.serialize_der().into(), expires_at_s })
}

/// Issues an intermediate for one gateway, with a key of its own.
pub fn issue(by: &EgressAuthority, now: SystemTime, life: Duration) -> Result<EgressAuthority> {
    let issuer = Issuer::new(root(), KeyPair::try_from(&by.key[..]).map_err(failed)?);
    let key = KeyPair::generate().map_err(failed)?;
    let expires_at_s = seconds(now + life).min(by.expires_at_s);
    let certificate = valid(intermediate(), now, expires_at_s).signed_by(&key, &issuer);
    let certificate = certificate.map_err(failed)?.der().to_vec().into();
    Ok(EgressAuthority { certificate, key: key.serialize_der().into(), expires_at_s })
}

/// A certificate as a trust store holds it.
pub fn pem(certificate: &[u8]) -> String {
    let lines: String = certificate.chunks(48).map(|line| STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

/// Certifies sites under an intermediate. They all share one key.
pub struct Signer {
    issuer: Issuer<'static, KeyPair>,
    site_key: KeyPair,
    expires_at_s: u64,
}

impl Signer {
    pub fn new(authority: &EgressAuthority) -> Result<Self> {
        let key = KeyPair::try_from(&authority.key[..]).map_err(failed)?;
        Ok(Self {
            issuer: Issuer::new(intermediate(), key),
            site_key: KeyPair::generate().map_err(failed)?,
            expires_at_s: authority.expires_at_s,
        })
    }

    /// The key that all site certificates share, in PKCS #8.
    pub fn site_key(&self) -> Vec<u8> {
        self.site_key.serialize_der()
    }

    /// A certificate for `host`, in DER, that lasts as long as the intermediate.
    pub fn certify(&self, host: &Host, now: SystemTime) -> Result<Vec<u8>> {
        let mut site = subject("Coppice egress");
        site.subject_alt_names = vec![match host {
            Host::Name(name) => SanType::DnsName(name.as_str().try_into().map_err(failed)?),
            Host::Address(address) => SanType::IpAddress(*address),
        }];
        // The default comes from the key, and browsers refuse two certificates with one serial.
        site.serial_number = Some(rand::random::<u64>().into());
        site.is_ca = IsCa::ExplicitNoCa;
        site.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        site.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate =
            valid(site, now, self.expires_at_s).signed_by(&self.site_key, &self.issuer);
        Ok(certificate.map_err(failed)?.der().to_vec())
    }
}

fn root() -> CertificateParams {
    authority("Coppice egress root", 1)
}

fn intermediate() -> CertificateParams {
    authority("Coppice egress gateway", 0)
}

fn authority(name: &str, tiers_below: u8) -> CertificateParams {
    let mut params = subject(name);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(tiers_below));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn subject(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    // Python's strict verification demands it.
    params.use_authority_key_identifier_extension = true;
    params
}

/// Validity starts a day early, to allow for slow clocks.
fn valid(mut params: CertificateParams, now: SystemTime, until_s: u64) -> CertificateParams {
    let epoch = rcgen::date_time_ymd(1970, 1, 1);
    params.not_before = epoch + Duration::from_secs(seconds(now)) - DAY;
    params.not_after = epoch + Duration::from_secs(until_s.min(seconds(now + ROOT_LIFE)));
    params
}

fn seconds(time: SystemTime) -> u64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs()
}

fn failed(error: rcgen::Error) -> Error {
    Code::Internal.because(format!("making an egress certificate: {error}"))
}

impl fmt::Debug for EgressAuthority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("EgressAuthority");
        fields.field("expires_at_s", &self.expires_at_s).finish_non_exhaustive()
    }
}
