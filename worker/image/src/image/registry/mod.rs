//! A client for pulling from an OCI registry.
//!
//! A pull begins with a `HEAD` of the manifest, which Docker Hub does not count as a pull. The
//! answer shows that the caller may read the repository, and which digest a tag has now. Manifests
//! and configs then come from the [`ManifestCache`] if it has them.

mod access;
mod connect;
mod docker_config;
mod download;
mod endpoint;
mod names;
mod retry;
mod transport;

use http::{HeaderMap, Method, StatusCode, header::WWW_AUTHENTICATE};
use oci_spec::distribution::Reference;
use parking_lot::Mutex;
use serde::Deserialize;
use url::{Url, form_urlencoded};

pub use self::{
    access::{AddressPolicy, Credentials, ManifestCache, Mirror, NoCache, RegistryAccess},
    docker_config::DockerConfig,
    download::download,
    endpoint::Endpoint,
    names::{ImagePrefix, parse_reference, registry_name, registry_of},
};
use self::{
    retry::{Failure, retry_after, with_retry},
    transport::{Auth, Request, Response, Transport, origin_of},
};
use super::documents::parse;
use crate::{Digest, Error, Result, digest::Hasher, error::invalid};

/// One repository of a registry or of a mirror.
pub struct Registry {
    endpoint: Endpoint,
    transport: Transport,
    /// The tenant's login if the endpoint has one, and otherwise the operator's or none.
    login: Mutex<Option<Credentials>>,
    /// The credentials that the registry last accepted. An expired token is replaced when it is
    /// refused.
    auth: Mutex<Auth>,
}

impl Registry {
    /// Returns the repository, and the manifest or the index that `image` names in it.
    pub async fn open(
        endpoint: Endpoint,
        image: &Reference,
        access: &RegistryAccess,
        cache: &mut dyn ManifestCache,
    ) -> Result<(Self, Vec<u8>)> {
        let pinned = image.digest().map(str::parse::<Digest>).transpose()?;
        let version = image.digest().or(image.tag()).unwrap_or("latest");
        let is_shared = endpoint.is_shared(access);
        let takes_operator_login = endpoint.takes_operator_login(access);
        let mut access = access.clone();
        if takes_operator_login {
            // A tenant's settings must not expose the operator's login to the network.
            access.plain_http.clear();
        }
        let registry = Self {
            transport: Transport::new(access, endpoint.is_mirror.then(|| endpoint.server.origin())),
            login: Mutex::new(endpoint.tenant_login.clone()),
            auth: Mutex::new(Auth::None),
            endpoint,
        };

        if takes_operator_login && is_shared {
            registry.use_operator_login().await;
        }
        let current = registry.current_digest(version).await?;
        if takes_operator_login && !is_shared && current.is_some() {
            // Anyone can read this repository, so the login only raises the rate limit.
            registry.use_operator_login().await;
        }

        // Without a digest from the registry, nothing shows that the caller may read the cache.
        let cacheable = current.map(|current| pinned.clone().unwrap_or(current));
        let manifest = match &cacheable {
            Some(digest) => registry.cached("manifests", version, digest, cache).await?,
            None => registry.fetch("manifests", version).await?,
        };
        pinned.map(|digest| digest.verify_bytes(&manifest)).transpose()?;
        Ok((registry, manifest))
    }

    fn access(&self) -> &RegistryAccess {
        &self.transport.access
    }

    fn login(&self) -> Option<Credentials> {
        self.login.lock().clone()
    }

    fn set_login(&self, login: Option<Credentials>) {
        *self.login.lock() = login;
        *self.auth.lock() = Auth::None;
    }

    async fn use_operator_login(&self) {
        match self.access().operator_logins.login(&self.endpoint.name()).await {
            Ok(login) => self.set_login(login),
            Err(error) => self.give_up_operator_login(&error.to_string()),
        }
    }

    /// A fault in the operator's login must not keep public images from every tenant. The reason
    /// goes only to the worker's log, since it may quote a credential helper.
    fn give_up_operator_login(&self, why: &str) {
        let name = self.endpoint.name();
        tracing::warn!("a pull goes on without the worker's login for {name}: {why}");
        self.access().note(format!("the worker's login for {name} failed; going on without it"));
        self.set_login(None);
    }

    /// The digest that a `HEAD` of the manifest gives. A lasting refusal gives none, since a `GET`
    /// may still work, and otherwise its error has a body that says why.
    async fn current_digest(&self, version: &str) -> Result<Option<Digest>> {
        with_retry(self.access(), || self.head(version)).await
    }

    async fn head(&self, version: &str) -> Result<Option<Digest>, Failure> {
        let response = self.send(Method::HEAD, "manifests", version, 0).await?;
        if !response.status.is_success() && !is_transient(response.status) {
            return Ok(None);
        }
        let headers = self.check_status(response).await?.headers;
        Ok(headers.get("docker-content-digest").and_then(|it| it.to_str().ok()?.parse().ok()))
    }

    /// The document with this digest from the cache, or else whatever the registry has under
    /// `name`, which the caller must verify.
    pub async fn cached(
        &self,
        route: &str,
        name: &str,
        digest: &Digest,
        cache: &mut dyn ManifestCache,
    ) -> Result<Vec<u8>> {
        // The key names the server and the repository, since any registry can claim any digest.
        let mut key = Hasher::default();
        key.field("registry document").field(self.endpoint.url(route, digest.as_str()).as_str());
        let key = key.finish();
        if let Some(document) = cache.get(&key).await
            && digest.verify_bytes(&document).is_ok()
        {
            return Ok(document);
        }
        let document = self.fetch(route, name).await?;
        if digest.verify_bytes(&document).is_ok() {
            cache.put(&key, &document).await;
        }
        Ok(document)
    }

    async fn fetch(&self, route: &str, name: &str) -> Result<Vec<u8>> {
        with_retry(self.access(), || self.get(route, name)).await
    }

    async fn get(&self, route: &str, name: &str) -> Result<Vec<u8>, Failure> {
        let response = self.send(Method::GET, route, name, 0).await?;
        Ok(self.check_status(response).await?.document().await?)
    }

    /// Sends a request for the bytes from `offset` on. If it is refused with the operator's login,
    /// it is sent again with none.
    async fn send(
        &self,
        method: Method,
        route: &str,
        name: &str,
        offset: u64,
    ) -> Result<Response, Failure> {
        let sent = self.send_with_login(method.clone(), route, name, offset).await;
        if self.endpoint.tenant_login.is_some() || self.login().is_none() {
            return sent;
        }
        let why = match &sent {
            Err(Failure { error: Error::Refused(why), .. }) => why.clone(),
            // Some servers refuse every `HEAD`, whoever sends it.
            Ok(answer) if method == Method::GET && matches!(answer.status.as_u16(), 401 | 403) => {
                format!("it answered {} for {}", answer.status, self.endpoint.repository)
            }
            _ => return sent,
        };
        self.give_up_operator_login(&why);
        self.send_with_login(method, route, name, offset).await
    }

    /// Logs in if the registry asks.
    async fn send_with_login(
        &self,
        method: Method,
        route: &str,
        name: &str,
        offset: u64,
    ) -> Result<Response, Failure> {
        let (url, auth) = (self.endpoint.url(route, name), self.auth.lock().clone());
        let mut request = Request { method, url, auth, offset };
        let mut response = self.transport.send(&request).await?;
        // Credentials are never sent to a server that the registry redirects to.
        if response.status == StatusCode::UNAUTHORIZED
            && response.url.origin() == request.url.origin()
            && let Some(auth) = self.authenticate(&response.headers).await?
        {
            request.auth = auth;
            response = self.transport.send(&request).await?;
            *self.auth.lock() = request.auth;
        }
        Ok(response)
    }

    /// Answers a `WWW-Authenticate` challenge, if that is possible.
    async fn authenticate(&self, refusal: &HeaderMap) -> Result<Option<Auth>, Failure> {
        let Some(request) = self.token_request(refusal)? else {
            return Ok(self.login().map(Auth::Basic));
        };

        #[derive(Deserialize)]
        struct Grant {
            token: Option<String>,
            access_token: Option<String>,
        }
        let response = self.transport.send(&request).await?;
        let grant = self.check_status(response).await?.document().await?;
        // The parser's error is left out, since it may quote a token.
        let grant = parse::<Grant>(&grant, "token")
            .map_err(|_| invalid!("{} sent a malformed token", origin_of(&request.url)))?;
        Ok(grant.token.filter(|it| !it.is_empty()).or(grant.access_token).map(Auth::Bearer))
    }

    /// The request to the token service, if the challenge names one.
    fn token_request(&self, refusal: &HeaderMap) -> Result<Option<Request>> {
        let bearer = refusal
            .get_all(WWW_AUTHENTICATE)
            .iter()
            .filter_map(|header| http_auth::parse_challenges(header.to_str().ok()?).ok())
            .flatten()
            .find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        let Some(bearer) = bearer else { return Ok(None) };
        let parameter = |name: &str| {
            let found = bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name));
            found.map(|(_, value)| value.to_unescaped())
        };
        let mut url = parameter("realm")
            .and_then(|realm| Url::parse(&realm).ok())
            .ok_or_else(|| invalid!("the registry names no token service"))?;
        let service = parameter("service").map(|service| ("service", service));
        let scope = ("scope", format!("repository:{}:pull", self.endpoint.repository));
        let fields = service.into_iter().chain([scope]);
        let (method, auth) = match self.login() {
            Some(login) if login.username == Credentials::IDENTITY_TOKEN => {
                let form = form_urlencoded::Serializer::new(String::new())
                    .extend_pairs(fields)
                    .append_pair("client_id", "coppice")
                    .append_pair("grant_type", "refresh_token")
                    .append_pair("refresh_token", &login.password)
                    .finish();
                (Method::POST, Auth::Form(form))
            }
            login => {
                url.query_pairs_mut().extend_pairs(fields);
                (Method::GET, login.map_or(Auth::None, Auth::Basic))
            }
        };
        Ok(Some(Request { method, url, auth, offset: 0 }))
    }

    async fn check_status(&self, response: Response) -> Result<Response, Failure> {
        let status = response.status;
        if status.is_success() {
            return Ok(response);
        }
        let (server, retry_after) = (origin_of(&response.url), retry_after(&response.headers));
        let body = response.document().await.unwrap_or_default();
        let body: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        let detail = body["errors"][0]["message"].as_str().map(|it| format!(" ({it:.200})"));
        let said = format!("{server} answered {status}{}", detail.unwrap_or_default());
        let advice = match self.endpoint.tenant_login {
            Some(_) => "check the name and the credentials",
            None if self.endpoint.is_mirror => "the worker has no login that opens this image",
            None => "check the name, or give credentials",
        };
        let error = match status.as_u16() {
            401 | 403 => Error::Refused(format!("{said}; {advice}")),
            // OAuth 2 refuses a refresh token with this status.
            400 if body["error"] == "invalid_grant" => Error::Refused(format!("{said}; {advice}")),
            404 => Error::NotFound(said),
            _ if is_transient(status) => Error::Unreachable(said),
            _ => Error::Invalid(said),
        };
        Err(Failure { error, retry_after })
    }
}

fn is_transient(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502..)
}
