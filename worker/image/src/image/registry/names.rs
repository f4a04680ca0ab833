//! The names of registries and images, normalised so that each has one spelling.

use std::str::FromStr;

use oci_spec::distribution::Reference;

use crate::{Error, Result, error::invalid};

pub const DOCKER_HUB: &str = "docker.io";
/// The server that Docker pulls from, and so the one that companies' proxies allow.
pub const DOCKER_HUB_SERVER: &str = "registry-1.docker.io";
const DOCKER_HUB_ALIASES: [&str; 3] =
    ["index.docker.io", DOCKER_HUB_SERVER, "registry.hub.docker.com"];

/// The registry that a host or a URL names. For example, `https://index.docker.io/v1/` is
/// `docker.io`.
pub fn registry_name(text: &str) -> String {
    let text = text.split_once("://").map_or(text, |(_, rest)| rest);
    let host = text.split_once('/').map_or(text, |(host, _)| host).to_ascii_lowercase();
    if DOCKER_HUB_ALIASES.contains(&host.as_str()) { DOCKER_HUB.into() } else { host }
}

/// The registry that holds an image.
pub fn registry_of(image: &str) -> Result<String> {
    Ok(parse_reference(image)?.registry().into())
}

pub fn parse_reference(name: &str) -> Result<Reference> {
    let parse = |text: &str| {
        Reference::from_str(text)
            .map_err(|error| invalid!("`{name:.200}` is not an image's name: {error}"))
    };
    let reference = parse(name)?;
    let registry = registry_name(reference.registry());
    match name.split_once('/') {
        // It is parsed again because Docker Hub's official images gain `library/`.
        Some((_, path)) if registry != reference.registry() => parse(&format!("{registry}/{path}")),
        _ => Ok(reference),
    }
}

/// A registry, or one of its namespaces or repositories: `ghcr.io`, `docker.io/acme`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImagePrefix {
    /// It ends with a slash, so that it matches only whole parts of a name.
    text: String,
}

impl ImagePrefix {
    pub(super) fn contains(&self, registry: &str, repository: &str) -> bool {
        format!("{registry}/{repository}/").starts_with(&self.text)
    }

    /// The registry's name, if the prefix is a whole registry.
    pub(super) fn as_registry(&self) -> Option<&str> {
        self.text.strip_suffix('/').filter(|name| !name.contains('/'))
    }
}

impl FromStr for ImagePrefix {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (host, path) = text.split_once('/').unwrap_or((text, ""));
        let (registry, path) = (registry_name(host), path.trim_end_matches('/'));
        let prefix =
            if path.is_empty() { format!("{registry}/") } else { format!("{registry}/{path}/") };
        // An image below the prefix must have a valid name, in the registry that was written.
        match parse_reference(&format!("{prefix}image")) {
            Ok(image) if image.registry() == registry => Ok(Self { text: prefix }),
            _ => Err(invalid!("write a registry with an optional path, as in docker.io/acme")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn docker_hub_is_known_by_all_its_names() {
        for host in ["docker.io", "Docker.IO"].into_iter().chain(DOCKER_HUB_ALIASES) {
            let image = parse_reference(&format!("{host}/debian:13")).unwrap();
            assert_eq!(image.whole(), "docker.io/library/debian:13");
            assert_eq!(registry_name(&format!("https://{host}/v1/")), DOCKER_HUB);
        }
        assert_eq!(registry_of("acme/app").unwrap(), DOCKER_HUB);
        assert_eq!(registry_of("docker.io.test:5000/app").unwrap(), "docker.io.test:5000");
    }

    #[test]
    fn a_prefix_matches_whole_parts_of_a_name() {
        for (prefix, image, matches) in [
            ("docker.io", "debian", true),
            ("index.docker.io/acme/", "acme/app:1", true),
            ("docker.io/acme/app", "acme/app:1", true),
            ("docker.io/acme", "acme-private/app", false),
            ("docker.io/acme", "ghcr.io/acme/app", false),
            ("r.test", "r.test:5000/app", false),
        ] {
            let parsed: ImagePrefix = prefix.parse().unwrap();
            let image = parse_reference(image).unwrap();
            assert_eq!(parsed.contains(image.registry(), image.repository()), matches, "{prefix}");
        }
        for text in ["", "acme", "acme/app", "https://r.test", "r.test/app:1", "r.test/*"] {
            assert!(text.parse::<ImagePrefix>().is_err(), "{text}");
        }
    }
}
