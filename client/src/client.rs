//! The connection, and what every request has in common.

use std::{
    fmt,
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures::future::BoxFuture;
use reqwest::{
    Body, Certificate, Method,
    header::{AUTHORIZATION, HeaderMap, HeaderValue},
    redirect,
};
use url::{Host, Url};

use crate::{
    Error, Result,
    request::{Handler, Request},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Shorter than the server's wait for a next request, so that the two never race to close.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(20);
const DEFAULT_RETRY_BUDGET: Duration = Duration::from_secs(10);

/// A client for one cluster. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    /// If set, it gets every request in place of `http`.
    handler: Option<Handler>,
    url: Url,
    patience: Duration,
    pub(crate) idempotency_key: Option<String>,
}

impl Client {
    /// Connects only when first used. Proxy variables apply, except to loopback addresses.
    pub fn new(url: impl AsRef<str>, key: impl AsRef<str>) -> Result<Self> {
        Self::connect(url.as_ref(), key.as_ref(), None)
    }

    /// Like [`Self::new`], for a gateway whose certificate is from a private CA. Only the
    /// certificates in `pem` are trusted.
    pub fn trusting(url: impl AsRef<str>, key: impl AsRef<str>, pem: &[u8]) -> Result<Self> {
        let roots = Certificate::from_pem_bundle(pem).ok().filter(|roots| !roots.is_empty());
        let none = || Error::Invalid("the authority's file holds no certificate in PEM".into());
        Self::connect(url.as_ref(), key.as_ref(), Some(roots.ok_or_else(none)?))
    }

    /// A client for code that runs inside a gateway. It opens no connection: `handler` answers each
    /// request, and supplies the key. It cannot open tunnels.
    pub fn in_process(
        handler: impl Fn(http::Request<Body>) -> BoxFuture<'static, http::Response<Body>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        static UNCONNECTED: LazyLock<Client> =
            LazyLock::new(|| Client::new("http://localhost", "").expect("the URL is valid"));
        Self { handler: Some(Arc::new(handler)), ..UNCONNECTED.clone() }
    }

    fn connect(url: &str, key: &str, roots: Option<Vec<Certificate>>) -> Result<Self> {
        let url = parse_url(url)?;
        let mut bearer = HeaderValue::try_from(format!("Bearer {}", key.trim()))
            .map_err(|_| Error::Invalid("the API key holds a control character".into()))?;
        bearer.set_sensitive(true);

        // This fails only if the program has chosen a provider, and then that one serves.
        #[allow(deprecated, reason = "the other provider brings a C library that is slow to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut http = reqwest::Client::builder()
            .user_agent(concat!("coppice-client/", env!("CARGO_PKG_VERSION")))
            .default_headers(HeaderMap::from_iter([(AUTHORIZATION, bearer)]))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(POOL_IDLE_TIMEOUT)
            // With a connection for each stream, one that is not being read holds up no other.
            .http1_only()
            .tcp_nodelay(true);
        if let Some(roots) = roots {
            http = http.tls_certs_only(roots);
        }
        if is_loopback(&url) {
            http = http.no_proxy();
            if url.scheme() == "http" {
                // Avoids loading the system's root certificates, which a small machine may not
                // have.
                http = http.tls_certs_only([]);
            }
        }
        let (http, patience) = (http.build()?, DEFAULT_RETRY_BUDGET);
        Ok(Self { http, handler: None, url, patience, idempotency_key: None })
    }

    /// A client that waits out `Retry-After` for this long in each request, in place of 10 s.
    ///
    /// It retries when rate limited, when there is no leader, and after other transient errors if
    /// the request is a GET or has an idempotency key. A full fleet or quota is reported at once.
    #[must_use]
    pub fn patience(&self, patience: Duration) -> Self {
        Self { patience, ..self.clone() }
    }

    /// A client whose POSTs carry this key, so that repeating one has no second effect. A key
    /// stands for one request: `client.idempotent("job-7").create_sandbox(&request)`.
    #[must_use]
    pub fn idempotent(&self, key: impl Into<String>) -> Self {
        Self { idempotency_key: Some(key.into()), ..self.clone() }
    }

    pub fn url(&self) -> &Url {
        &self.url
    }

    /// Succeeds once the gateway serves requests.
    pub async fn ready(&self) -> Result<()> {
        let builder = self.http.get(self.url_for(&["readyz"]));
        let handler = self.handler.clone();
        Request { builder, handler, repeatable: true, patience: Duration::ZERO }.send().await
    }

    /// A request to the route under `/v1` with these segments.
    pub(crate) fn request(&self, method: Method, route: &[&str]) -> Result<Request> {
        // A URL cannot hold these, and without them the request would reach another route.
        if let Some(segment) = route.iter().find(|segment| matches!(**segment, "" | "." | "..")) {
            return Err(Error::Invalid(format!("{segment:?} is neither an id nor a name")));
        }
        let key = self.idempotency_key.as_ref().filter(|_| method == Method::POST);
        let repeatable = key.is_some() || method == Method::GET;
        let builder = self.http.request(method, self.url_for(&[&["v1"], route].concat()));
        let handler = self.handler.clone();
        let request = Request { builder, handler, repeatable, patience: self.patience };
        Ok(match key {
            Some(key) => request.header("idempotency-key", key),
            None => request,
        })
    }

    pub(crate) fn get(&self, route: &[&str]) -> Result<Request> {
        self.request(Method::GET, route)
    }

    pub(crate) fn post(&self, route: &[&str]) -> Result<Request> {
        self.request(Method::POST, route)
    }

    pub(crate) fn url_for(&self, segments: &[&str]) -> Url {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("url", &self.url.as_str()).finish_non_exhaustive()
    }
}

fn parse_url(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| Error::Invalid(format!("{text:?} is not an http:// or https:// URL")))
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback(),
        Some(Host::Domain(name)) => name == "localhost" || name.ends_with(".localhost"),
        None => false,
    }
}
