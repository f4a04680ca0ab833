//! The cluster's certificate authority.
//!
//! The CA's key is derived from the cluster key, so every scheduler can issue certificates from its
//! first start, before there is a quorum. The key derivations and the root's subject must never
//! change, or certificates and tokens already issued would stop working.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use coppice_proto::{
    Code, Error, Result,
    cluster::{
        self, JoinRequest, NodeCertificate, RenewRequest,
        enrolment_server::{Enrolment, EnrolmentServer},
        join_token::Grant,
    },
};
use prost::Message;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyPair, KeyUsagePurpose, PublicKeyData, SanType,
    SubjectPublicKeyInfo,
};
use tonic::{Request, Response, Status};

use crate::{
    Identity, JoinToken, Node, Peer, RevocationList, Role, check_name,
    identity::{host_name, uri},
};

/// The PKCS #8 prefix of an Ed25519 seed (RFC 8410).
const PKCS8_HEADER: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
/// How far a node's clock may lag behind a scheduler's.
pub(crate) const BACKDATING: Duration = Duration::from_hours(1);
const REQUEST_BYTES: usize = 4096;

/// Issues node certificates and join tokens. Clones share the root and the revocation list.
#[derive(Clone)]
pub struct Authority {
    root: Arc<CertifiedIssuer<'static, KeyPair>>,
    token_key: [u8; 32],
    life: Duration,
    /// Shared with the identities that this CA issues to its own process.
    revoked: RevocationList,
}

impl Authority {
    /// How long a certificate lasts, unless the operator says otherwise.
    pub const LIFE: Duration = Duration::from_hours(30 * 24);

    pub fn new(cluster_key: &[u8; 32], life: Duration) -> Result<Self> {
        let seed = blake3::derive_key("coppice cluster authority v1", cluster_key);
        let key = KeyPair::try_from([PKCS8_HEADER, &seed].concat()).map_err(failed)?;
        let mut root = subject("Coppice cluster authority");
        root.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        root.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let root = Arc::new(CertifiedIssuer::self_signed(root, key).map_err(failed)?);
        let token_key = blake3::derive_key("coppice join token v1", cluster_key);
        Ok(Self { root, token_key, life, revoked: RevocationList::default() })
    }

    pub fn token(&self, role: Role, name: &str, ttl: Duration) -> Result<JoinToken> {
        check_name(name)?;
        if role == Role::Scheduler {
            let why = "a scheduler joins with the cluster key, not with a token";
            return Err(Code::InvalidRequest.because(why));
        }
        let minted_unix_ms = now_ms();
        let expires_unix_ms = minted_unix_ms.saturating_add(millis(ttl));
        let grant =
            Grant { role: role.name().into(), name: name.into(), minted_unix_ms, expires_unix_ms };
        let grant = grant.encode_to_vec();
        let seal = blake3::keyed_hash(&self.token_key, &grant).as_bytes().to_vec().into();
        let wire =
            cluster::JoinToken { grant: grant.into(), seal, root: self.root.der().to_vec().into() };
        JoinToken::open(wire).ok_or_else(|| failed("its own token does not open"))
    }

    /// Issues an identity directly, for a process that holds the cluster key and so needs no token.
    pub fn identity(&self, role: Role, name: &str) -> Result<Identity> {
        Ok(Identity::from_pem(&self.credentials(role, name)?)?.sharing(&self.revoked))
    }

    /// Like [`Self::identity`], but returns the PEM text that a node stores.
    pub fn credentials(&self, role: Role, name: &str) -> Result<String> {
        check_name(name)?;
        let (key, node) =
            (new_key()?, Node { role, name: name.into(), admitted_unix_ms: now_ms() });
        Ok(key.serialize_pem() + &self.certify(&node, &key)?)
    }

    pub fn service(&self) -> EnrolmentServer<Self> {
        EnrolmentServer::new(self.clone()).max_decoding_message_size(REQUEST_BYTES)
    }

    /// Returns the node's certificate followed by the CA's, in PEM.
    fn certify(&self, node: &Node, key: &impl PublicKeyData) -> Result<String> {
        let mut params = subject(&node.name);
        let host = |name| host_name(node.role, name).try_into().map(SanType::DnsName);
        let names = [host(None), host(Some(&node.name)), uri(node).try_into().map(SanType::URI)];
        params.subject_alt_names = names.into_iter().collect::<Result<_, _>>().map_err(failed)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        let now = SystemTime::now();
        (params.not_before, params.not_after) =
            ((now - BACKDATING).into(), (now + self.life).into());
        Ok(params.signed_by(key, &self.root).map_err(failed)?.pem() + &self.root.pem())
    }

    fn answer(&self, node: &Node, public_key: &[u8]) -> Result<Response<NodeCertificate>> {
        let key = SubjectPublicKeyInfo::from_der(public_key)
            .map_err(|error| Code::InvalidRequest.because(format!("the public key: {error}")))?;
        Ok(Response::new(NodeCertificate { pem: self.certify(node, &key)? }))
    }

    fn check(&self, token: &JoinToken) -> Result<()> {
        // This comparison takes constant time.
        let why = if blake3::keyed_hash(&self.token_key, &token.wire.grant) != token.wire.seal[..] {
            "the join token is not of this cluster"
        } else if token.expires_unix_ms <= now_ms() {
            "the join token has expired; `coppice scheduler token` makes another"
        } else {
            return self.revoked.check(token.node());
        };
        Err(Code::Unauthorized.because(why))
    }
}

#[tonic::async_trait]
impl Enrolment for Authority {
    async fn join(
        &self,
        request: Request<JoinRequest>,
    ) -> Result<Response<NodeCertificate>, Status> {
        let JoinRequest { token, public_key } = request.into_inner();
        let token: JoinToken = token.parse()?;
        self.check(&token)?;
        tracing::info!("{} has joined", token.node());
        Ok(self.answer(token.node(), &public_key)?)
    }

    async fn renew(
        &self,
        request: Request<RenewRequest>,
    ) -> Result<Response<NodeCertificate>, Status> {
        let Peer::Node(node) = Peer::of(&request) else {
            return Err(Code::Forbidden.because("only a certificate can be renewed").into());
        };
        Ok(self.answer(node, &request.get_ref().public_key)?)
    }
}

pub(crate) fn new_key() -> Result<KeyPair> {
    KeyPair::generate_for(&rcgen::PKCS_ED25519).map_err(failed)
}

fn subject(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn now_ms() -> u64 {
    millis(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
}

fn millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

fn failed(why: impl std::fmt::Display) -> Error {
    Code::Internal.because(format!("the cluster's authority failed: {why}"))
}
