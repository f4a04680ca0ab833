//! What a caller decides about a pull: where it may connect, and which logins and mirrors it has.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::IpAddr,
    str::FromStr,
    sync::Arc,
};

use coppice_proto::network::UpstreamProxy;
use url::Url;

use super::{
    DockerConfig,
    names::{DOCKER_HUB, ImagePrefix},
};
use crate::{Digest, Error, Result, error::invalid};

/// The address rules of a pull. It is asked before every connection: to a registry, to its token
/// service, and to wherever either redirects. Only a [`Mirror`] itself is exempt.
#[async_trait::async_trait]
pub trait AddressPolicy: Send + Sync {
    /// The addresses of a name, or of an address in text, that may be dialled; or why none may.
    /// The list is empty if the name cannot be resolved.
    async fn admit(&self, host: &str, port: u16) -> Result<Vec<IpAddr>, String>;
}

/// Keeps one tenant's manifests and configs between pulls. A pull reads it only after the registry
/// has authorised that pull, and verifies what it reads. So a cache may lose or refuse anything.
#[async_trait::async_trait]
pub trait ManifestCache: Send {
    async fn get(&mut self, key: &Digest) -> Option<Vec<u8>>;
    async fn put(&mut self, key: &Digest, document: &[u8]);
}

pub struct NoCache;

#[async_trait::async_trait]
impl ManifestCache for NoCache {
    async fn get(&mut self, _: &Digest) -> Option<Vec<u8>> {
        None
    }

    async fn put(&mut self, _: &Digest, _: &[u8]) {}
}

/// How registries are reached. Each is named as in an image's name: `docker.io`, `host:5000`.
#[derive(Clone)]
pub struct RegistryAccess {
    pub address_policy: Arc<dyn AddressPolicy>,
    /// The tenant's logins.
    pub credentials: BTreeMap<String, Credentials>,
    /// The servers that the tenant wants reached without TLS.
    pub plain_http: BTreeSet<String>,
    /// Certificates in PEM, trusted beside the system's.
    pub extra_roots: String,
    pub proxy: Option<UpstreamProxy>,
    /// They are tried in order, before the registry itself.
    pub mirrors: Vec<Mirror>,
    /// The operator's logins. They are used for public images and for `shared_images`.
    pub operator_logins: DockerConfig,
    /// The private images that every tenant may pull with the operator's logins.
    pub shared_images: Vec<ImagePrefix>,
    /// Is told what the user should know about a pull that continues, such as a long wait.
    pub on_note: Arc<dyn Fn(String) + Send + Sync>,
}

impl RegistryAccess {
    pub fn new(address_policy: Arc<dyn AddressPolicy>) -> Self {
        Self {
            address_policy,
            credentials: BTreeMap::new(),
            plain_http: BTreeSet::new(),
            extra_roots: String::new(),
            proxy: None,
            mirrors: Vec::new(),
            operator_logins: DockerConfig::default(),
            shared_images: Vec::new(),
            on_note: Arc::new(drop::<String>),
        }
    }

    pub(crate) fn note(&self, text: String) {
        (self.on_note)(text);
    }

    pub(super) fn allows_plain_http(&self, url: &Url) -> bool {
        let origin = |server| Some(Url::parse(&format!("http://{server}")).ok()?.origin());
        self.plain_http.iter().any(|server| origin(server) == Some(url.origin()))
    }
}

#[derive(Clone, PartialEq, Eq)]
pub struct Credentials {
    pub username: String,
    pub password: String,
}

impl Credentials {
    /// With this user name, as in Docker's credential helpers, the password is an OAuth 2 refresh
    /// token.
    pub(super) const IDENTITY_TOKEN: &str = "<token>";
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").field("username", &self.username).finish_non_exhaustive()
    }
}

/// A server that holds copies of a registry's images, written `[REGISTRY=]URL`. The registry is
/// Docker Hub by default. The URL's path, if it has one, goes before each repository's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mirror {
    pub(super) registry: String,
    pub(super) url: Url,
}

impl FromStr for Mirror {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (registry, url) = text.split_once('=').unwrap_or((DOCKER_HUB, text));
        let prefix = registry.parse::<ImagePrefix>().ok();
        let url = Url::parse(url).ok().filter(|url| {
            matches!(url.scheme(), "http" | "https")
                && url.query().is_none()
                && url.fragment().is_none()
        });
        let (Some(registry), Some(url)) = (prefix.as_ref().and_then(ImagePrefix::as_registry), url)
        else {
            return Err(invalid!("write [REGISTRY=]URL, as in ghcr.io=https://mirror.example"));
        };
        if !url.username().is_empty() || url.password().is_some() {
            return Err(invalid!("a mirror's login belongs in the file of --registry-auth"));
        }
        Ok(Self { registry: registry.into(), url })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_is_for_docker_hub_unless_it_names_a_registry() {
        for (text, registry) in [
            ("https://m.test", "docker.io"),
            ("index.docker.io=http://m.test:5000/hub/", "docker.io"),
            ("GHCR.io=https://m.test", "ghcr.io"),
        ] {
            assert_eq!(text.parse::<Mirror>().unwrap().registry, registry);
        }
        for text in [
            "m.test",
            "m.test:5000",
            "ftp://m.test",
            "https://me:secret@m.test",
            "https://m.test/?a",
            "ghcr.io/acme=https://m.test",
            "=https://m.test",
        ] {
            assert!(text.parse::<Mirror>().is_err(), "{text}");
        }
    }
}
