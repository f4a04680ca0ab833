//! The connection, and what every request has in common.

use std::{fmt, time::Duration};

use reqwest::{
    Method, RequestBuilder, Response,
    header::{AUTHORIZATION, HeaderMap, HeaderValue},
    redirect,
};
use serde::de::DeserializeOwned;
use url::{Host, Url};

use crate::{ApiError, Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Shorter than the server's wait for a next request, so that the two never race to close.
const POOL_IDLE_TIMEOUT: Duration = Duration::from_secs(20);

/// A way to one cluster. Clones share their connections.
#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    url: Url,
    pub(crate) idempotency_key: Option<String>,
}

impl Client {
    /// Connects only when first used. Proxy variables apply, except to loopback addresses.
    pub fn new(url: impl AsRef<str>, key: impl AsRef<str>) -> Result<Self> {
        let url = parse_url(url.as_ref())?;
        let mut bearer = HeaderValue::try_from(format!("Bearer {}", key.as_ref().trim()))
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
            .tcp_nodelay(true);
        if is_loopback(&url) {
            http = http.no_proxy();
            if url.scheme() == "http" {
                // Spares loading the system's roots, which a small machine may not have.
                http = http.tls_certs_only([]);
            }
        }
        Ok(Self { http: http.build()?, url, idempotency_key: None })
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
        self.http.get(self.locate(&["readyz"])).done().await
    }

    /// A request to the route under `/v1` with these segments.
    pub(crate) fn request(&self, method: Method, route: &[&str]) -> Result<RequestBuilder> {
        // A URL cannot hold these, and without them the request would reach another route.
        if let Some(segment) = route.iter().find(|segment| matches!(**segment, "" | "." | "..")) {
            return Err(Error::Invalid(format!("{segment:?} is neither an id nor a name")));
        }
        let key = self.idempotency_key.as_ref().filter(|_| method == Method::POST);
        let request = self.http.request(method, self.locate(&[&["v1"], route].concat()));
        Ok(match key {
            Some(key) => request.header("idempotency-key", key),
            None => request,
        })
    }

    pub(crate) fn get(&self, route: &[&str]) -> Result<RequestBuilder> {
        self.request(Method::GET, route)
    }

    pub(crate) fn post(&self, route: &[&str]) -> Result<RequestBuilder> {
        self.request(Method::POST, route)
    }

    fn locate(&self, segments: &[&str]) -> Url {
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

/// Sends a request, and turns a refusal into an [`Error`].
pub(crate) trait Exchange: Sized {
    async fn response(self) -> Result<Response>;

    async fn answer<T: DeserializeOwned>(self) -> Result<T> {
        Ok(serde_json::from_slice(&self.response().await?.bytes().await?)?)
    }

    async fn done(self) -> Result<()> {
        self.response().await.map(drop)
    }
}

impl Exchange for RequestBuilder {
    async fn response(self) -> Result<Response> {
        let response = self.send().await?;
        if response.status().is_success() {
            return Ok(response);
        }
        Err(Error::Api(ApiError::read(response).await))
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
