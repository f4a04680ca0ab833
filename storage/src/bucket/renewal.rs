//! Keeps temporary keys fresh.
//!
//! The providers in `object_store` make requests wait for each renewal, and fail them if it fails
//! while the old keys still work. A request here may be a guest's page fault, so keys are renewed
//! in the background, from halfway through their life.

use std::fmt;
use std::sync::{Arc, Once, Weak};
use std::time::{Duration, SystemTime};

use object_store::{CredentialProvider, aws::AwsCredential};
use parking_lot::Mutex;

use super::issuer::{IssueError, IssuerClient};
use crate::Issuer;

const RETRY_AFTER: Duration = Duration::from_secs(5);
/// How often the wall clock is compared with the time of the next renewal.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

pub(super) struct Renewing(Arc<State>);

struct State {
    issuer: IssuerClient,
    lease: Mutex<Option<Lease>>,
    /// Held by the one request that fetches keys when there are none to use.
    fetching: tokio::sync::Mutex<()>,
    renewals: Once,
}

/// Its times are the wall clock's, which also advances while the host is suspended.
struct Lease {
    keys: Arc<AwsCredential>,
    renew_at: SystemTime,
    use_until: SystemTime,
}

impl Renewing {
    pub fn new(issuer: Issuer) -> Result<Self, String> {
        let issuer = IssuerClient::new(issuer)?;
        let (lease, fetching) = Default::default();
        Ok(Self(Arc::new(State { issuer, lease, fetching, renewals: Once::new() })))
    }

    /// Starts the task that renews the keys, unless it runs already.
    fn start_renewals(&self) {
        self.0.renewals.call_once(|| drop(tokio::spawn(renew_when_due(Arc::downgrade(&self.0)))));
    }
}

/// It runs whether or not there are requests, since a pager may be idle for hours.
async fn renew_when_due(state: Weak<State>) {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        let Some(state) = state.upgrade() else { return };
        let is_due = state.lease.lock().as_ref().is_some_and(|it| it.renew_at <= SystemTime::now());
        if is_due && let Err(error) = state.renew().await {
            tracing::warn!(%error, "cannot renew the store's credentials");
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }
}

impl State {
    /// The current keys, if they are still good.
    fn current(&self) -> Option<Arc<AwsCredential>> {
        let lease = self.lease.lock();
        lease.as_ref().filter(|it| SystemTime::now() < it.use_until).map(|it| it.keys.clone())
    }

    async fn renew(&self) -> Result<Arc<AwsCredential>, IssueError> {
        let (keys, life) = self.issuer.issue().await?;
        let (keys, now) = (Arc::new(keys), SystemTime::now());
        // The last tenth is left for requests in flight, and for a difference between the clocks.
        let (renew_at, use_until) = (now + life / 2, now + (life - life / 10));
        *self.lease.lock() = Some(Lease { keys: keys.clone(), renew_at, use_until });
        Ok(keys)
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Renewing {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        if let Some(keys) = self.0.current() {
            return Ok(keys);
        }
        let _turn = self.0.fetching.lock().await;
        if let Some(keys) = self.0.current() {
            return Ok(keys);
        }
        self.start_renewals();
        let renewed = self.0.renew().await;
        renewed.map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })
    }
}

impl fmt::Debug for Renewing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Renewing")
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn keys_serve_while_their_renewal_hangs_or_fails_but_not_once_expired() {
        crate::bucket::connect::install_tls_provider();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
        let issuer = Issuer::Container { url, token: None, token_file: None };
        let (renewing, now) = (Renewing::new(issuer).unwrap(), SystemTime::now());
        let keys = AwsCredential { key_id: "old".into(), secret_key: "hush".into(), token: None };
        let use_until = now + Duration::from_secs(3600);
        *renewing.0.lease.lock() = Some(Lease { keys: keys.into(), renew_at: now, use_until });

        renewing.start_renewals();
        let renewal = listener.accept().await.unwrap();
        assert_eq!(renewing.get_credential().await.unwrap().key_id, "old");
        drop((renewal, listener));
        renewing.0.renew().await.unwrap_err();
        assert_eq!(renewing.get_credential().await.unwrap().key_id, "old");

        renewing.0.lease.lock().as_mut().unwrap().use_until = now;
        renewing.get_credential().await.unwrap_err();
    }
}
