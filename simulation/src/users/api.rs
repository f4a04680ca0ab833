//! Calls to the cluster, routed as a gateway routes them and retried as a client retries them.

use std::{sync::Arc, time::Duration};

use coppice_mesh::{Callee, Dialer, Schedulers};
use coppice_proto::{Call, Code, Error, Idempotency, Result, cluster::Route};
use http::{HeaderMap, HeaderValue};
use tokio::time::timeout;
use tonic::{Request, Response, Status, body::Body};
use tower::ServiceExt;

use crate::{
    history::{CoveragePoint, cover},
    host::{CONTENTS, LINE, Lines},
    random::sleep_random,
    roles::Environment,
};

pub const TENANT: &str = "tenant";
/// A write with this header is a command of a sandbox that has a timeline.
pub const STEP: &str = "step";
const LIFECYCLE_TIMEOUT: Duration = Duration::from_secs(15);
const GUEST_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Api {
    pub schedulers: Schedulers,
    pub dialer: Dialer,
    pub env: Arc<Environment>,
}

/// Makes a call until it has an answer: `ask!(api, Client::method, request[, key])`.
macro_rules! rpc {
    ($api:expr, $client:ident::$method:ident, $request:expr $(, $key:expr)?) => {
        $api.call_with_retry(None$(.or(Some($key)))?, $request, |schedulers, request| async move {
            $client::new(schedulers).$method(request).await
        })
    };
}
pub(super) use rpc;

impl Api {
    /// An error means that the cluster refused, which does not mean that no copy of the call has
    /// had an effect, or will.
    pub async fn call_with_retry<Q: Clone, A, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        key: Option<&str>,
        message: Q,
        send: impl Fn(Schedulers, Request<Q>) -> F,
    ) -> Result<A> {
        let idempotency = key.map(|key| Idempotency { key: key.into(), digest: key.into() });
        let call = Call { tenant: TENANT.into(), idempotency, ..Call::default() };
        loop {
            let attempt = send(self.schedulers.clone(), call.request(message.clone()));
            match timeout(LIFECYCLE_TIMEOUT, attempt).await.map(|it| it.map_err(Error::from)) {
                Ok(Ok(answer)) => return Ok(answer.into_inner()),
                Ok(Err(error)) if !matches!(error.code, Code::Unavailable | Code::NoLeader) => {
                    return Err(error);
                }
                _ => cover(CoveragePoint::CallRetried),
            }
            sleep_random(50..=400).await;
        }
    }

    /// Has the guest write `line`, if there is one, and returns all its lines.
    pub async fn call_guest(&self, route: &Route, line: Option<&str>) -> Result<Lines> {
        let lifetime = route.sandbox.as_ref().and_then(|it| it.lifetime);
        let step = line.filter(|_| lifetime.is_some_and(|it| it.timeline.is_some()));
        let headers = [(STEP, step), (LINE, line)].map(|(name, value)| Some((name, value?)));
        let headers = Vec::from_iter(headers.into_iter().flatten());
        let answer = self.call_worker(route, &headers, GUEST_TIMEOUT).await?;
        let contents = answer[CONTENTS].to_str().expect("lines are plain text");
        Ok(contents.split(' ').map(String::from).collect())
    }

    /// Calls a sandbox on its worker. The request and the answer are only headers.
    pub async fn call_worker(
        &self,
        route: &Route,
        headers: &[(&'static str, &str)],
        limit: Duration,
    ) -> Result<HeaderMap> {
        let about = route.sandbox.clone().unwrap_or_default();
        let link = self.dialer.link(&route.endpoint, Callee::Worker(about.worker()))?;
        let (tenant, sandbox) = (about.tenant, about.id);
        let call = Call { tenant, sandbox, epoch: route.epoch, ..Call::default() };
        let mut request = http::Request::new(Body::empty());
        *request.uri_mut() = http::Uri::from_static("/coppice.agent.v1.Workspace/Visit");
        *request.headers_mut() = call.request(()).into_parts().0.into_headers();
        for &(name, value) in headers {
            let value = HeaderValue::from_str(value).expect("headers are plain text");
            request.headers_mut().insert(name, value);
        }
        let answer = timeout(limit, link.oneshot(request)).await;
        let answer = answer.map_err(|_| Code::RequestTimeout.because("no answer came"))??;
        Ok(answer.into_parts().0.headers)
    }
}
