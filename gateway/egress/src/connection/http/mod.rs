//! Serves a guest's HTTP requests one by one: check, add credentials, forward.
//!
//! Every request is parsed and written anew, so the server cannot see one that the gateway did not.

pub mod head;
mod upstream;

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use coppice_proto::network::{Host, InspectionMode, Name, NetworkOutcome};
use http::{HeaderName, HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Either, Full, combinators::BoxBody};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
    upgrade::{self, OnUpgrade},
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite, copy_bidirectional},
    sync::Notify,
};

use self::{head::Target, upstream::Upstreams};
use super::flow::Flow;
use crate::{
    refusal::{Refusal, Refused},
    sandbox::{HostCheck, Protocol, Route, Rules},
};

/// How long a connection may wait for its next request.
const IDLE: Duration = Duration::from_secs(300);
const MAX_HEAD: u32 = 64 << 10;
pub const HTTP_BUFFER_BYTES: usize = 128 << 10;
const MAX_STREAMS: u32 = 128;
const STREAM_WINDOW: u32 = 256 << 10;
const CONNECTION_WINDOW: u32 = 1 << 20;
/// A pooled connection to a server may close just as it is reused.
const ATTEMPTS: usize = 3;
/// This header marks a response that the gateway made itself.
const OUTCOME: HeaderName = HeaderName::from_static("coppice-egress");

type Body = Either<BoxBody<Bytes, hyper::Error>, Full<Bytes>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    One,
    Two,
}

/// How a connection's requests are served.
pub enum Mode {
    Plain,
    /// TLS was terminated for this name.
    Secure(Name),
    /// The connection was refused, and is served only to explain why. It is then closed, or a
    /// client that kept it would get the same refusal after the policy has changed.
    ExplainRefusal(Refused),
}

struct Session {
    flow: Flow,
    mode: Mode,
    upstreams: Upstreams,
    explained: Notify,
}

enum Failure {
    Refusal(Refusal),
    /// The server dropped a connection that had served before. The guest's is dropped in turn, so
    /// that it decides about a retry as it would with no gateway.
    Dropped(hyper::Error),
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Refusal(refusal)
    }
}

/// The future is boxed, so that connections that are only relayed do not pay for its size.
pub fn serve(
    flow: Flow,
    guest: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    version: Version,
    mode: Mode,
) -> impl Future<Output = ()> + Send {
    let jobs = flow.jobs.clone();
    let (upstreams, explained) = (Upstreams::new(version), Notify::new());
    let session = Arc::new(Session { flow, mode, upstreams, explained });
    let guest = TokioIo::new(guest);
    Box::pin(async move {
        let service = service_fn(|request| session.clone().answer(request));
        // An error was either caused by the guest or already passed on to it.
        _ = match version {
            Version::One => {
                let mut server = http1::Builder::new();
                server
                    .timer(TokioTimer::new())
                    .header_read_timeout(IDLE)
                    .max_buf_size(HTTP_BUFFER_BYTES);
                server.keep_alive(!matches!(session.mode, Mode::ExplainRefusal(_)));
                server.max_header_size(MAX_HEAD as usize);
                server.preserve_header_case(true).auto_date_header(false);
                server.serve_connection(guest, service).with_upgrades().await
            }
            Version::Two => {
                let mut server = http2::Builder::new(jobs);
                server.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEAD);
                server
                    .initial_stream_window_size(STREAM_WINDOW)
                    .max_send_buf_size(HTTP_BUFFER_BYTES);
                server.initial_connection_window_size(CONNECTION_WINDOW).auto_date_header(false);
                let mut connection = pin!(server.serve_connection(guest, service));
                tokio::select! {
                    _ = &mut connection => return,
                    () = session.explained.notified() => connection.as_mut().graceful_shutdown(),
                }
                connection.await
            }
        };
    })
}

impl Session {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> hyper::Result<Response<Body>> {
        let (protocol, tls_name) = match &self.mode {
            Mode::Plain => (Protocol::Http, None),
            Mode::Secure(name) => (Protocol::Https, Some(name)),
            Mode::ExplainRefusal(refused) => {
                self.explained.notify_one();
                return Ok(explain(refused, self.flow.port));
            }
        };
        let (host, outcome) = match head::target(&request, self.flow.port) {
            Ok(target) => {
                let outcome = self.forward(request, &target).await;
                (target.host, outcome)
            }
            Err(why) => {
                let known =
                    tls_name.cloned().map_or_else(|| self.flow.destination.clone(), Host::Name);
                (known, Err(why.into()))
            }
        };
        match outcome {
            Ok(response) => Ok(response),
            Err(Failure::Dropped(error)) => Err(error),
            Err(Failure::Refusal(why)) => {
                self.flow.sandbox.log.refused(protocol, &host, self.flow.port, &why);
                Ok(explain(&Refused { host, why }, self.flow.port))
            }
        }
    }

    async fn forward(
        &self,
        mut request: Request<Incoming>,
        target: &Target,
    ) -> Result<Response<Body>, Failure> {
        let sandbox = &self.flow.sandbox;
        let route = self.route(target)?;
        let permit = sandbox.request_permit()?;
        let guest_upgrade = head::asks_for_websocket(&request).then(|| upgrade::on(&mut request));
        head::clean_request(&mut request, guest_upgrade.is_some());

        let mut response = self.send(request, target, &route).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let agreed = guest_upgrade.filter(|_| head::names_websocket(response.headers()));
            let unrequested =
                || Refusal::Failed("the server switched to a protocol unasked".into());
            self.flow.jobs.add(tunnel(agreed.ok_or_else(unrequested)?, upgrade::on(&mut response)));
        } else {
            head::clean_response(&mut response);
        }
        // A request counts until its answer's body is dropped.
        let hold_permit = move |error| {
            let _held = &permit;
            error
        };
        Ok(response.map(|body| Either::Left(body.map_err(hold_permit).boxed())))
    }

    fn route(&self, target: &Target) -> Result<Route, Refusal> {
        let (flow, host) = (&self.flow, target.host.clone());
        let policy = &flow.sandbox.rules().policy;
        let route = match &self.mode {
            Mode::Secure(name) if !matches!(&host, Host::Name(it) if it == name) => {
                policy.decide(&host, flow.port)?;
                return Err(Refusal::NotTheTlsName(name.clone()));
            }
            Mode::Secure(_) => flow.route(host, Protocol::Https, HostCheck::PerRequest),
            _ if host != flow.destination
                && matches!(
                    flow.inspection_mode(policy),
                    Ok(InspectionMode::Relay | InspectionMode::DenyListOnly)
                ) =>
            {
                flow.route(flow.destination.clone(), Protocol::Http, HostCheck::Claimed(host))
            }
            _ => flow.route(host, Protocol::Http, HostCheck::PerRequest),
        };
        route.check(policy)?;
        Ok(route)
    }

    async fn send(
        &self,
        mut request: Request<Incoming>,
        target: &Target,
        route: &Route,
    ) -> Result<Response<Incoming>, Failure> {
        let sandbox = &self.flow.sandbox;
        for _ in 0..ATTEMPTS {
            let rules = sandbox.rules();
            let mut credentials = self.credentials(&rules, &request)?;
            let mut upstream = self.upstreams.take(&self.flow, route).await?;
            // A dial takes time, in which a secret may have been replaced.
            let latest = sandbox.rules();
            if !Arc::ptr_eq(&rules, &latest) {
                credentials = self.credentials(&latest, &request)?;
            }
            head::set_target(
                &mut request,
                target,
                upstream.version(),
                route.protocol == Protocol::Https,
            )?;
            for (header, value) in &credentials {
                request.headers_mut().insert(header, value.clone());
            }

            // Such a request asks to close or to upgrade. If the server declines, the two sides may
            // disagree about what follows, so the connection is not reused.
            let reusable = !request.headers().contains_key(header::CONNECTION);
            let mut error = match upstream.send(request).await {
                Ok(response) => {
                    if reusable {
                        self.upstreams.put_back(route, upstream);
                    }
                    return Ok(response);
                }
                Err(error) => error,
            };
            request = match error.take_message() {
                Some(unsent) => unsent,
                None if upstream.is_reused() => return Err(Failure::Dropped(error.into_error())),
                None => {
                    return Err(Refusal::failed("the server did not answer")(error.error()).into());
                }
            };
            for (header, _) in &credentials {
                request.headers_mut().remove(header);
            }
        }
        Err(Refusal::Failed("the server keeps closing its connections".into()).into())
    }

    fn credentials(
        &self,
        rules: &Rules,
        request: &Request<Incoming>,
    ) -> Result<Vec<(HeaderName, HeaderValue)>, Refusal> {
        match &self.mode {
            Mode::Secure(name) if !head::asks_for_echo(request) => rules
                .policy
                .credentials(name, self.flow.port, request.uri().path(), &rules.secrets)
                .map_err(|error| Refusal::Forbidden(error.message)),
            _ => Ok(Vec::new()),
        }
    }
}

async fn tunnel(guest: OnUpgrade, server: OnUpgrade) {
    if let Ok((guest, server)) = tokio::try_join!(guest, server) {
        _ = copy_bidirectional(&mut TokioIo::new(guest), &mut TokioIo::new(server)).await;
    }
}

fn explain(Refused { host, why }: &Refused, port: u16) -> Response<Body> {
    let verb = if why.outcome() == NetworkOutcome::Failed { "could not reach" } else { "refused" };
    let text = format!("Coppice's egress gateway {verb} {host}:{port}: {why}.\n");
    let mut response = Response::new(Either::Right(text.into()));
    *response.status_mut() = why.status();
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
    headers.insert(OUTCOME, HeaderValue::from_static(why.outcome().name()));
    response
}
