//! HTTP that goes only where the caller's address policy allows.
//!
//! HTTP client libraries resolve names and follow redirects with no hook to stop them, and give a
//! proxy a name rather than an address. So requests are made here, each on a connection of its own.

use std::{error, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use coppice_telemetry::Counter;
use http::{
    HeaderMap, Method, StatusCode,
    header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HOST, LOCATION, RANGE, USER_AGENT},
};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, ServerName, pem::PemObject},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::OnceCell,
    time::timeout,
};
use tokio_rustls::TlsConnector;
use url::{Origin, Position, Url};

use super::{
    Credentials, RegistryAccess,
    connect::{bare_host, connect},
};
use crate::{Error, Result, error::invalid, image::blocking, limits::DOCUMENT_BYTES};

const MAX_REDIRECTS: usize = 8;
/// How long a server may send nothing.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

const ACCEPTED: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";

static REQUESTS: Counter<1> = Counter::new(
    "coppice_worker_registry_requests",
    "Requests of image pulls to registries, their mirrors and their token services",
    ["outcome"],
);

#[derive(Clone)]
pub enum Auth {
    None,
    Basic(Credentials),
    Bearer(String),
    /// A URL-encoded body that holds the credentials.
    Form(String),
}

pub struct Request {
    pub method: Method,
    pub url: Url,
    pub auth: Auth,
    /// The first byte that is wanted.
    pub offset: u64,
}

pub struct Response {
    /// Where the redirects ended.
    pub url: Url,
    pub status: StatusCode,
    pub headers: HeaderMap,
    body: Incoming,
}

pub struct Transport {
    pub access: RegistryAccess,
    /// The operator chose this server, so it may have a private address, and no TLS.
    mirror: Option<Origin>,
    tls: OnceCell<TlsConnector>,
}

impl Transport {
    pub fn new(access: RegistryAccess, mirror: Option<Origin>) -> Self {
        Self { access, mirror, tls: OnceCell::new() }
    }

    /// Follows redirects, and sends the credentials only to the request's own origin.
    pub async fn send(&self, request: &Request) -> Result<Response> {
        let sent = self.follow_redirects(request).await;
        REQUESTS.add([outcome(sent.as_ref().map(|response| response.status))], 1);
        sent
    }

    async fn follow_redirects(&self, request: &Request) -> Result<Response> {
        let mut url = request.url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send_to(&url, request).await?;
            let location = response.headers.get(LOCATION).and_then(|it| it.to_str().ok());
            let Some(location) = location.filter(|_| response.status.is_redirection()) else {
                return Ok(response);
            };
            let next = url.join(location);
            url = next.map_err(|_| invalid!("{} redirects to no URL", origin_of(&url)))?;
        }
        Err(invalid!("{} redirects more than {MAX_REDIRECTS} times", origin_of(&request.url)))
    }

    async fn send_to(&self, url: &Url, request: &Request) -> Result<Response> {
        let is_mirror = self.mirror == Some(url.origin());
        let uses_tls = match url.scheme() {
            "https" => true,
            "http" if is_mirror || self.access.allows_plain_http(url) => false,
            _ => return Err(refused(url, "it does not use HTTPS")),
        };
        let message = request.message_for(url)?;
        let tcp = connect(&self.access, url, is_mirror).await?;
        let answer = async {
            if !uses_tls {
                return exchange(tcp, message).await.map_err(|it| connection_error(url, &it));
            }
            let name = ServerName::try_from(bare_host(url).to_owned())
                .map_err(|error| connection_error(url, &error))?;
            let tls = self.tls().await?.connect(name, tcp).await;
            let tls = tls.map_err(|error| connection_error(url, &error))?;
            exchange(tls, message).await.map_err(|error| connection_error(url, &error))
        };
        let answer = timeout(READ_TIMEOUT, answer).await.map_err(|_| timed_out(url))??;
        let (head, body) = answer.into_parts();
        Ok(Response { url: url.clone(), status: head.status, headers: head.headers, body })
    }

    async fn tls(&self) -> Result<&TlsConnector> {
        let extra_roots = self.access.extra_roots.clone();
        self.tls.get_or_try_init(|| blocking(move || tls_connector(&extra_roots))).await
    }
}

fn outcome(sent: Result<StatusCode, &Error>) -> &'static str {
    match sent.map(|status| status.as_u16()) {
        Ok(200..300) => "ok",
        Ok(401 | 403) => "unauthorized",
        Ok(404) => "not_found",
        Ok(429) => "rate_limited",
        Err(Error::Refused(_)) => "blocked",
        Ok(_) | Err(_) => "failed",
    }
}

fn tls_connector(extra_roots: &str) -> Result<TlsConnector> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    // The egress gateway reads the same file, and refuses to start with a bad one.
    roots.add_parsable_certificates(
        CertificateDer::pem_slice_iter(extra_roots.as_bytes()).filter_map(Result::ok),
    );
    #[expect(deprecated, reason = "ring is the only provider that builds without cmake")]
    let provider = rustls::crypto::ring::default_provider();
    let config = ClientConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .map_err(std::io::Error::other)?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(std::sync::Arc::new(config).into())
}

/// The connection closes when the response is dropped.
async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    message: http::Request<Full<Bytes>>,
) -> hyper::Result<http::Response<Incoming>> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    sender.send_request(message).await
}

impl Request {
    /// What is sent to `url`, which is the request's own or one that it was redirected to.
    fn message_for(&self, url: &Url) -> Result<http::Request<Full<Bytes>>> {
        let mut message = http::Request::builder()
            .method(self.method.clone())
            .uri(&url[Position::BeforePath..Position::AfterQuery])
            .header(HOST, &url[Position::BeforeHost..Position::AfterPort])
            .header(USER_AGENT, concat!("coppice/", env!("CARGO_PKG_VERSION")))
            .header(ACCEPT, ACCEPTED);
        if self.offset > 0 {
            message = message.header(RANGE, format!("bytes={}-", self.offset));
        }
        let mut body = Bytes::new();
        match &self.auth {
            _ if url.origin() != self.url.origin() => {}
            Auth::None => {}
            Auth::Basic(Credentials { username, password }) => {
                let login = STANDARD.encode(format!("{username}:{password}"));
                message = message.header(AUTHORIZATION, format!("Basic {login}"));
            }
            Auth::Bearer(token) => {
                message = message.header(AUTHORIZATION, format!("Bearer {token}"));
            }
            Auth::Form(form) => {
                message = message.header(CONTENT_TYPE, "application/x-www-form-urlencoded");
                body = form.clone().into();
            }
        }
        let message = message.body(Full::new(body));
        message.map_err(|error| invalid!("a request to {} is malformed: {error}", origin_of(url)))
    }
}

impl Response {
    pub async fn chunk(&mut self) -> Result<Option<Bytes>> {
        let frame = timeout(READ_TIMEOUT, self.body.frame()).await;
        let frame = frame.map_err(|_| timed_out(&self.url))?.transpose();
        let frame = frame.map_err(|error| connection_error(&self.url, &error))?;
        // The only other kind of frame holds the trailers, which come last.
        Ok(frame.and_then(|frame| frame.into_data().ok()))
    }

    pub async fn document(mut self) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        while let Some(piece) = self.chunk().await? {
            body.extend_from_slice(&piece);
            if body.len() as u64 > DOCUMENT_BYTES {
                let (server, limit) = (origin_of(&self.url), DOCUMENT_BYTES >> 20);
                return Err(Error::TooLarge(format!("{server} sent a document above {limit} MiB")));
            }
        }
        Ok(body)
    }
}

/// The origin alone, since the rest of a URL may hold a signature.
pub fn origin_of(url: &Url) -> String {
    format!("{:.200}", url.origin().ascii_serialization())
}

pub fn refused(url: &Url, why: &str) -> Error {
    Error::Refused(format!("{} may not be reached: {why}", origin_of(url)))
}

pub fn connection_error(url: &Url, error: &(dyn error::Error + 'static)) -> Error {
    let cause = std::iter::successors(Some(error), |&cause| cause.source()).last();
    let cause = cause.unwrap_or(error).to_string();
    Error::Unreachable(format!("the connection to {} failed: {cause:.200}", origin_of(url)))
}

fn timed_out(url: &Url) -> Error {
    Error::Unreachable(format!("{} sent nothing for {} s", origin_of(url), READ_TIMEOUT.as_secs()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_is_counted_by_what_became_of_it() {
        let answered = |status| outcome(Ok(StatusCode::from_u16(status).unwrap()));
        let expected = ["ok", "unauthorized", "not_found", "rate_limited", "failed"];
        assert_eq!([206, 401, 404, 429, 503].map(answered), expected);
        assert_eq!(outcome(Err(&Error::Refused(String::new()))), "blocked");
        assert_eq!(outcome(Err(&Error::Unreachable(String::new()))), "failed");
    }
}
