//! How a node gets its certificate and renews it.

use std::{
    convert::Infallible,
    io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use coppice_proto::{
    Code, Error, Result,
    cluster::{JoinRequest, RenewRequest, enrolment_client::EnrolmentClient},
};
use futures::future::{join_all, ready};
use rcgen::PublicKeyData;
use rustls::{
    CertificateError::{BadSignature, UnknownIssuer},
    ClientConfig,
    pki_types::CertificateDer,
};
use tokio::time::{sleep, timeout};

use crate::{
    Authority, Callee, Dialer, Identity, JoinToken, RevocationList, Schedulers,
    authority::{BACKDATING, new_key},
    dialer::connect,
    identity::client_builder,
};

const RETRY_DELAY: Duration = Duration::from_millis(500);
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// Long sleeps are split up, because timers stop while a host is suspended and clocks can jump.
const MAX_SLEEP: Duration = Duration::from_mins(10);

/// Exchanges a join token for the PEM text that [`Identity::from_pem`] reads. Retries until a
/// scheduler answers.
pub async fn join(token: &JoinToken, schedulers: &[String]) -> Result<String> {
    let tls = Arc::new(
        client_builder(&CertificateDer::from(&token.wire.root[..]))?.with_no_client_auth(),
    );
    let dialer = Dialer::with_tls(Some(tls.clone()), RevocationList::default());
    let mut enrolment = EnrolmentClient::new(Schedulers::new(&dialer, schedulers)?);
    let key = new_key()?;
    let public_key = key.subject_public_key_info().into();
    let request = JoinRequest { token: token.expose(), public_key };
    for attempt in 0_u64.. {
        match enrolment.join(request.clone()).await.map_err(Error::from) {
            Ok(answer) => return Ok(key.serialize_pem() + &answer.get_ref().pem),
            Err(error) if !error.code.retryable() => return Err(error),
            Err(error) if attempt % 60 == 0 => tracing::warn!("waiting to join: {error}"),
            Err(_) => {}
        }
        same_cluster(&tls, schedulers).await?;
        sleep(RETRY_DELAY).await;
    }
    unreachable!("the attempts never run out")
}

impl Identity {
    /// Whether `token` and this certificate belong to the same cluster.
    pub fn shares_cluster_with(&self, token: &JoinToken) -> bool {
        let key = |der: &[u8]| {
            let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
            Some(certificate.public_key().raw.to_vec())
        };
        key(self.root()) == key(&token.wire.root)
    }

    /// Fails if every scheduler that answers belongs to another cluster.
    pub async fn check_cluster(&self, schedulers: &[String]) -> Result<()> {
        same_cluster(&self.client_config(), schedulers).await
    }

    /// Asks a scheduler for a new certificate whenever a third of the current one's lifetime has
    /// passed. `save` receives the PEM text to load at the next start.
    pub async fn renew_from(
        &self,
        schedulers: Schedulers,
        save: impl Fn(&str) -> io::Result<()>,
    ) -> Infallible {
        self.renew_with(|| async {
            let key = new_key()?;
            let request = RenewRequest { public_key: key.subject_public_key_info().into() };
            let answer = EnrolmentClient::new(schedulers.clone()).renew(request).await?;
            let pem = key.serialize_pem() + &answer.get_ref().pem;
            let renewed = Self::from_pem(&pem)?;
            save(&pem).map_err(|error| Code::Internal.because(format!("saving it: {error}")))?;
            Ok(renewed)
        })
        .await
    }

    /// Like [`Self::renew_from`], for a node that holds the CA itself.
    pub async fn renew_by(&self, authority: &Authority) -> Infallible {
        let node = self.node();
        self.renew_with(|| ready(authority.identity(node.role, &node.name))).await
    }

    async fn renew_with<F: Future<Output = Result<Self>>>(
        &self,
        renew: impl Fn() -> F,
    ) -> Infallible {
        loop {
            let certificate = self.certificate();
            let issued = certificate.since + BACKDATING;
            let life = certificate.until.duration_since(issued).unwrap_or_default();
            if let Ok(left) = (issued + life / 3).duration_since(SystemTime::now()) {
                sleep(left.min(MAX_SLEEP)).await;
                continue;
            }
            match renew().await {
                Ok(renewed) => self.replace_with(&renewed),
                Err(error) => tracing::warn!("cannot renew this node's certificate: {error}"),
            }
            sleep((life / 20).min(MAX_SLEEP)).await;
        }
    }
}

async fn same_cluster(tls: &Arc<ClientConfig>, schedulers: &[String]) -> Result<()> {
    let name = Callee::AnyScheduler.server_name()?;
    let probe = |address| timeout(PROBE_TIMEOUT, connect(tls.clone(), address, name.clone()));
    let mut foreign = None;
    for (address, outcome) in
        schedulers.iter().zip(join_all(schedulers.iter().map(|it| probe(it))).await)
    {
        match outcome {
            Ok(Ok(_)) => return Ok(()),
            Ok(Err(error)) if is_foreign(&error) => foreign = Some(address),
            _ => {}
        }
    }
    foreign.map_or(Ok(()), |address| {
        Err(Code::Forbidden
            .because(format!("it is of another cluster than the scheduler at {address}")))
    })
}

fn is_foreign(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref());
    matches!(cause, Some(rustls::Error::InvalidCertificate(BadSignature | UnknownIssuer)))
}
