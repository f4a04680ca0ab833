//! HTTP that goes only where the caller's address policy allows.
//!
//! Registry client libraries resolve names and follow redirects with no hook to stop them, so
//! requests are made here. The policy checks each hop, and only the addresses that it returns are
//! dialled.

use std::{
    error::Error as _,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use reqwest::{
    Certificate, Client, RequestBuilder, Response, Url,
    header::{ACCEPT, LOCATION},
    redirect,
};

use super::RegistryAccess;
use crate::{Error, Result, error::invalid, limits::DOCUMENT_BYTES};

const MAX_REDIRECTS: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a server may send nothing.
const READ_TIMEOUT: Duration = Duration::from_secs(60);

const ACCEPTED: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json, */*";

#[derive(Clone)]
pub enum Auth {
    None,
    Basic(super::Credentials),
    Bearer(String),
}

impl Auth {
    fn attach(&self, request: RequestBuilder) -> RequestBuilder {
        match self {
            Self::None => request,
            Self::Basic(login) => request.basic_auth(&login.username, Some(&login.password)),
            Self::Bearer(token) => request.bearer_auth(token),
        }
    }
}

/// Follows redirects, and sends the credentials only to the origin of `first`.
pub async fn get(access: &RegistryAccess, first: &Url, auth: &Auth) -> Result<Response> {
    let mut url = first.clone();
    for _ in 0..=MAX_REDIRECTS {
        let request = client(access, &url).await?.get(url.clone()).header(ACCEPT, ACCEPTED);
        let request = if url.origin() == first.origin() { auth.attach(request) } else { request };
        let response = request.send().await.map_err(|error| connection_error(&url, error))?;
        let location = response.headers().get(LOCATION).and_then(|it| it.to_str().ok());
        let Some(location) = location.filter(|_| response.status().is_redirection()) else {
            return Ok(response);
        };
        url =
            url.join(location).map_err(|_| invalid!("{} redirects to no URL", origin_of(&url)))?;
    }
    Err(invalid!("{} redirects more than {MAX_REDIRECTS} times", origin_of(first)))
}

/// A client that can reach only the URL's host, at the addresses that the policy returned.
async fn client(access: &RegistryAccess, url: &Url) -> Result<Client> {
    let refused =
        |why: &str| Error::Refused(format!("{} may not be reached: {why}", origin_of(url)));
    let (Some(host), Some(port)) = (url.host_str(), url.port_or_known_default()) else {
        return Err(refused("it is not an HTTP address"));
    };
    match url.scheme() {
        "https" => {}
        "http" if access.allows_plain_http(url) => {}
        _ => return Err(refused("it does not use HTTPS")),
    }
    let bare = host.trim_matches(['[', ']']);
    let addresses = access.address_policy.admit(bare, port).await.map_err(|why| refused(&why))?;
    if addresses.is_empty() {
        return Err(Error::Unreachable(format!(
            "the lookup of {host:.200} failed: the worker's resolver has no address for it"
        )));
    }
    // An address in a URL is dialled as it is.
    if bare.parse().is_ok_and(|it: IpAddr| !addresses.contains(&it)) {
        return Err(refused("it has no address that is allowed"));
    }
    let addresses: Vec<_> = addresses.into_iter().map(|it| SocketAddr::new(it, port)).collect();
    #[expect(deprecated, reason = "ring is the only provider that builds without cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = Client::builder()
        .no_proxy()
        .redirect(redirect::Policy::none())
        .resolve_to_addrs(host, &addresses)
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(READ_TIMEOUT)
        .user_agent(concat!("coppice/", env!("CARGO_PKG_VERSION")));
    let built = if url.scheme() == "http" {
        builder.tls_certs_only([]).build()
    } else {
        Certificate::from_pem_bundle(access.extra_roots.as_bytes())
            .and_then(|roots| builder.tls_certs_merge(roots).build())
    };
    built.map_err(|error| connection_error(url, error))
}

pub async fn read_document(mut response: Response) -> Result<Vec<u8>> {
    let (url, mut body) = (response.url().clone(), Vec::new());
    while let Some(piece) = response.chunk().await.map_err(|error| connection_error(&url, error))? {
        body.extend_from_slice(&piece);
        if body.len() as u64 > DOCUMENT_BYTES {
            let (server, limit) = (origin_of(&url), DOCUMENT_BYTES >> 20);
            return Err(Error::TooLarge(format!("{server} sent a document above {limit} MiB")));
        }
    }
    Ok(body)
}

/// The origin alone, since the rest of a URL may hold a signature.
pub fn origin_of(url: &Url) -> String {
    format!("{:.200}", url.origin().ascii_serialization())
}

pub fn connection_error(url: &Url, error: reqwest::Error) -> Error {
    let error = error.without_url();
    let cause = std::iter::successors(error.source(), |&cause| cause.source()).last();
    let cause = cause.map_or_else(|| error.to_string(), ToString::to_string);
    Error::Unreachable(format!("the connection to {} failed: {cause:.200}", origin_of(url)))
}
