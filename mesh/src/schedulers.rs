//! Finding the scheduler that leads.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use coppice_proto::{Code, Result, cluster::Revocations};
use futures::future::BoxFuture;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tonic::{Status, body::Body, metadata::MetadataValue};
use tower::{Service, ServiceExt};

use crate::{Callee, Dialer, Link, link::was_unsent};

const LEADER: &str = "coppice-leader";
/// How long a call looks for a leader: long enough for an election or two.
const LEADER_TIMEOUT: Duration = Duration::from_secs(5);
const ROUND_DELAY: Duration = Duration::from_millis(20);

/// The error with which a follower redirects a call that it has not acted on. It must be the
/// handler's own error, not an item in a stream.
pub fn not_leader(leader_endpoint: Option<&str>) -> Status {
    let mut status = Status::from(Code::NoLeader.because("this scheduler does not lead"));
    let hint = leader_endpoint.and_then(|endpoint| endpoint.parse().ok());
    status.metadata_mut().insert(LEADER, hint.unwrap_or(MetadataValue::from_static("")));
    status
}

/// Routes each call to the leader. A call is retried only if it is known to have had no effect.
/// Requests are buffered for the retry, so they cannot be streams. Clones share connections.
#[derive(Clone, Debug)]
pub struct Schedulers {
    dialer: Dialer,
    /// The schedulers, in the order in which to try them.
    known: Arc<Mutex<Vec<Known>>>,
}

/// An endpoint, and the link to it.
type Known = (Arc<str>, Link);

impl Schedulers {
    pub fn new(dialer: &Dialer, endpoints: &[impl AsRef<str>]) -> Result<Self> {
        if endpoints.is_empty() {
            return Err(Code::InvalidRequest.because("no scheduler is named"));
        }
        let schedulers = Self { dialer: dialer.clone(), known: Arc::default() };
        endpoints.iter().try_for_each(|endpoint| schedulers.add(endpoint.as_ref()))?;
        Ok(schedulers)
    }

    /// Replaces this node's revocation list with the leader's.
    pub fn revoke(&self, all: &Revocations) {
        self.dialer.revoked().replace(all);
    }

    /// Adds the group's current members to the known schedulers.
    pub fn learn(&self, endpoints: &[String]) {
        for error in endpoints.iter().filter_map(|endpoint| self.add(endpoint).err()) {
            tracing::debug!("ignoring a scheduler: {error}");
        }
    }

    /// A direct link for a streaming request. Use it just after another call has found the leader.
    pub fn likely_leader(&self) -> Link {
        self.next(&[]).expect("at least one scheduler is known").1
    }

    fn add(&self, endpoint: &str) -> Result<()> {
        let mut known = self.known.lock();
        if !known.iter().any(|(it, _)| **it == *endpoint) {
            known.push((endpoint.into(), self.dialer.link(endpoint, Callee::AnyScheduler)?));
        }
        Ok(())
    }

    fn prefer(&self, endpoint: &str) {
        if self.add(endpoint).is_ok() {
            self.known.lock().sort_by_key(|(it, _)| **it != *endpoint);
        }
    }

    fn avoid(&self, endpoint: &str) {
        self.known.lock().sort_by_key(|(it, _)| **it == *endpoint);
    }

    fn next(&self, asked: &[Arc<str>]) -> Option<Known> {
        self.known.lock().iter().find(|(endpoint, _)| !asked.contains(endpoint)).cloned()
    }

    async fn send(self, request: Request<Body>) -> Result<Response<Body>, Status> {
        let (head, body) = request.into_parts();
        let body = Full::new(body.collect().await?.to_bytes());
        let deadline = Instant::now() + LEADER_TIMEOUT;
        loop {
            let (mut asked, mut any_reachable, mut failure) = (Vec::new(), false, None);
            while let Some((endpoint, link)) = self.next(&asked) {
                let request = Request::from_parts(head.clone(), Body::new(body.clone()));
                match link.oneshot(request).await {
                    Ok(response) => {
                        let Some(hint) = response.headers().get(LEADER) else {
                            return Ok(response);
                        };
                        any_reachable = true;
                        self.avoid(&endpoint);
                        self.prefer(hint.to_str().unwrap_or_default());
                    }
                    Err(status) => {
                        self.avoid(&endpoint);
                        if !was_unsent(&status) {
                            return Err(status);
                        }
                        failure = Some(status);
                    }
                }
                asked.push(endpoint);
            }
            if let Some(failure) = failure.filter(|_| !any_reachable) {
                return Err(failure);
            }
            if Instant::now() >= deadline {
                let why = "the schedulers have no leader; most of them must be up and in touch";
                return Err(Code::NoLeader.because(why).into());
            }
            sleep(ROUND_DELAY).await;
        }
    }
}

impl Service<Request<Body>> for Schedulers {
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        Box::pin(self.clone().send(request))
    }
}
