//! A client for pulling from an OCI registry.

mod transport;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::IpAddr,
    path::Path,
    sync::Arc,
    time::Duration,
};

use backon::{ExponentialBuilder, Retryable};
use oci_spec::distribution::Reference;
use parking_lot::Mutex;
use reqwest::{Response, StatusCode, Url, header::WWW_AUTHENTICATE};
use serde::Deserialize;
use tokio::io::AsyncWriteExt;

use self::transport::{Auth, connection_error, get, origin_of, read_document};
use super::documents::{Descriptor, parse};
use crate::{Digest, Error, Result, archive::Slice, error::invalid};

/// After a transient failure, a request is retried in 200 ms, and once more a second later.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(200))
    .with_factor(5.0)
    .with_max_times(2);

/// The address rules of a pull. It is asked before every connection: to a registry, to its token
/// service, and to wherever either redirects.
#[async_trait::async_trait]
pub trait AddressPolicy: Send + Sync {
    /// The addresses of a name, or of an address in text, that may be dialled; or why none may.
    async fn admit(&self, host: &str, port: u16) -> Result<Vec<IpAddr>, String>;
}

/// How registries are reached. Each is named as in an image's name: `docker.io`, `host:5000`.
#[derive(Clone)]
pub struct RegistryAccess {
    pub address_policy: Arc<dyn AddressPolicy>,
    pub credentials: BTreeMap<String, Credentials>,
    /// The servers that are reached without TLS.
    pub plain_http: BTreeSet<String>,
    /// Certificates in PEM, trusted beside the system's.
    pub extra_roots: String,
}

impl RegistryAccess {
    pub fn new(address_policy: Arc<dyn AddressPolicy>) -> Self {
        let (credentials, plain_http, extra_roots) = Default::default();
        Self { address_policy, credentials, plain_http, extra_roots }
    }

    fn allows_plain_http(&self, url: &Url) -> bool {
        let origin = |server| Some(Url::parse(&format!("http://{server}")).ok()?.origin());
        self.plain_http.iter().any(|server| origin(server) == Some(url.origin()))
    }
}

#[derive(Clone)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

pub fn parse_reference(name: &str) -> Result<Reference> {
    name.parse().map_err(|error| invalid!("`{name:.200}` is not an image's name: {error}"))
}

/// One repository of a registry.
pub struct Registry {
    access: RegistryAccess,
    reference: Reference,
    /// The credentials that the registry last accepted. An expired token is replaced when it is
    /// refused.
    auth: Mutex<Auth>,
}

impl Registry {
    pub fn new(name: &str, access: &RegistryAccess) -> Result<Self> {
        let reference = parse_reference(name)?;
        Ok(Self { access: access.clone(), reference, auth: Mutex::new(Auth::None) })
    }

    pub async fn top_manifest(&self) -> Result<Vec<u8>> {
        let Some(digest) = self.reference.digest() else {
            return self.document("manifests", self.reference.tag().unwrap_or("latest")).await;
        };
        let digest: Digest = digest.parse()?;
        let manifest = self.document("manifests", digest.as_str()).await?;
        digest.verify_bytes(&manifest).map(|()| manifest)
    }

    pub async fn document(&self, route: &str, name: &str) -> Result<Vec<u8>> {
        with_retry(|| async { read_document(self.get(route, name).await?).await }).await
    }

    pub async fn download(&self, blob: &Descriptor, scratch: &Path) -> Result<Slice> {
        with_retry(|| async {
            let mut response = self.get("blobs", blob.digest.as_str()).await?;
            let mut file = tokio::fs::File::from_std(tempfile::tempfile_in(scratch)?);
            let (url, mut hasher, mut size) = (response.url().clone(), blob.digest.hasher(), 0);
            while size <= blob.size
                && let Some(piece) =
                    response.chunk().await.map_err(|error| connection_error(&url, error))?
            {
                size += piece.len() as u64;
                hasher.update(&piece);
                file.write_all(&piece).await?;
            }
            blob.verify_size(size)?;
            blob.digest.verify(hasher)?;
            file.flush().await?;
            Ok(Slice::whole(file.into_std().await)?)
        })
        .await
    }

    async fn get(&self, route: &str, name: &str) -> Result<Response> {
        let (server, repository) = (self.reference.resolve_registry(), self.reference.repository());
        let scheme = if self.access.plain_http.contains(server) { "http" } else { "https" };
        let url = Url::parse(&format!("{scheme}://{server}/v2/{repository}/{route}/{name}"))
            .map_err(|error| invalid!("`{server:.200}` is not a registry's name: {error}"))?;
        let auth = self.auth.lock().clone();
        let mut response = get(&self.access, &url, &auth).await?;
        // Credentials are never sent to a server that the registry redirects to.
        if response.status() == StatusCode::UNAUTHORIZED
            && response.url().origin() == url.origin()
            && let Some(auth) = self.authenticate(&response).await?
        {
            response = get(&self.access, &url, &auth).await?;
            *self.auth.lock() = auth;
        }
        self.check_status(response).await
    }

    fn login(&self) -> Option<Auth> {
        self.access.credentials.get(self.reference.registry()).cloned().map(Auth::Basic)
    }

    /// Answers a `WWW-Authenticate` challenge, if that is possible.
    async fn authenticate(&self, refusal: &Response) -> Result<Option<Auth>> {
        let headers = refusal.headers().get_all(WWW_AUTHENTICATE).iter();
        let bearer = headers
            .filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok())
            .flatten()
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        let Some(bearer) = bearer else { return Ok(self.login()) };
        let parameter = |name: &str| {
            let found = bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let mut realm = parameter("realm")
            .and_then(|realm| Url::parse(&realm).ok())
            .ok_or_else(|| invalid!("the registry names no token service"))?;
        let scope = format!("repository:{}:pull", self.reference.repository());
        realm
            .query_pairs_mut()
            .extend_pairs(parameter("service").map(|service| ("service", service)))
            .append_pair("scope", &scope);

        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        let response = get(&self.access, &realm, &self.login().unwrap_or(Auth::None)).await?;
        let grant: Grant =
            parse(&read_document(self.check_status(response).await?).await?, "token")?;
        Ok(grant.token.filter(|it| !it.is_empty()).or(grant.access_token).map(Auth::Bearer))
    }

    async fn check_status(&self, response: Response) -> Result<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let server = origin_of(response.url());
        let body = read_document(response).await.unwrap_or_default();
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let detail = body["errors"][0]["message"].as_str().map(|it| format!(" ({it:.200})"));
        let said = format!("{server} answered {status}{}", detail.unwrap_or_default());
        Err(match status.as_u16() {
            401 | 403 if self.login().is_some() => {
                Error::Refused(format!("{said}; check the name and the credentials"))
            }
            401 | 403 => Error::Refused(format!("{said}; check the name, or give credentials")),
            404 => Error::NotFound(said),
            408 | 429 | 500.. => Error::Unreachable(said),
            _ => Error::Invalid(said),
        })
    }
}

async fn with_retry<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    attempt.retry(BACKOFF).when(|error| matches!(error, Error::Unreachable(_))).await
}
