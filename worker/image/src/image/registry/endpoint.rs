//! The places from which an image can be pulled: its registry's mirrors, and the registry.

use oci_spec::distribution::Reference;
use url::{Position, Url};

use super::{
    Credentials, RegistryAccess,
    names::{DOCKER_HUB, DOCKER_HUB_SERVER, registry_name},
};
use crate::{Result, error::invalid};

/// One repository on one server.
#[derive(Clone)]
pub struct Endpoint {
    /// Only its origin is used.
    pub server: Url,
    pub repository: String,
    pub is_mirror: bool,
    /// A mirror is never given a tenant's login.
    pub tenant_login: Option<Credentials>,
}

impl Endpoint {
    pub fn mirrors(image: &Reference, access: &RegistryAccess) -> Vec<Self> {
        let mirrors = access.mirrors.iter().filter(|mirror| mirror.registry == image.registry());
        let endpoints = mirrors.map(|mirror| {
            let path = format!("{}/{}", mirror.url.path().trim_matches('/'), image.repository());
            let repository = path.trim_start_matches('/').into();
            Self { server: mirror.url.clone(), repository, is_mirror: true, tenant_login: None }
        });
        endpoints.collect()
    }

    pub fn registry(image: &Reference, access: &RegistryAccess) -> Result<Self> {
        let registry = image.registry();
        let host = if registry == DOCKER_HUB { DOCKER_HUB_SERVER } else { registry };
        let url = |scheme: &str| {
            Url::parse(&format!("{scheme}://{host}"))
                .map_err(|error| invalid!("`{host:.200}` is not a registry's name: {error}"))
        };
        let plain = url("http")?;
        let server = if access.allows_plain_http(&plain) { plain } else { url("https")? };
        let login = access.credentials.iter().find(|(name, _)| registry_name(name) == registry);
        Ok(Self {
            server,
            repository: image.repository().into(),
            is_mirror: false,
            tenant_login: login.map(|(_, login)| login.clone()),
        })
    }

    /// The server's name, as a Docker config lists it.
    pub fn name(&self) -> String {
        registry_name(&self.server[Position::BeforeHost..Position::AfterPort])
    }

    /// Whether the operator has a login for this server that may be sent to it. A tenant cannot
    /// have that login sent without TLS, and cannot name a host for a credential helper to answer
    /// for.
    pub fn takes_operator_login(&self, access: &RegistryAccess) -> bool {
        self.tenant_login.is_none()
            && (self.is_mirror || self.server.scheme() == "https")
            && access.operator_logins.lists(&self.name())
    }

    /// Whether the operator shares this repository with every tenant. A mirror is shared by its own
    /// name, so that sharing it opens nothing in the registry behind it.
    pub fn is_shared(&self, access: &RegistryAccess) -> bool {
        access.shared_images.iter().any(|prefix| prefix.contains(&self.name(), &self.repository))
    }

    pub fn url(&self, route: &str, name: &str) -> Url {
        let mut url = self.server.clone();
        url.set_path(&format!("/v2/{}/{route}/{name}", self.repository));
        url
    }
}
