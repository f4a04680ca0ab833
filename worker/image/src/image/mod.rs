//! An image for Linux on x86-64, wherever it is kept.

mod documents;
mod layer;
mod local;
mod registry;

use std::{io::Read, path::Path};

use oci_spec::distribution::Reference;

pub use self::{
    documents::Settings,
    layer::Layer,
    registry::{
        AddressPolicy, Credentials, DockerConfig, ImagePrefix, ManifestCache, Mirror,
        RegistryAccess, parse_reference, registry_name, registry_of,
    },
};
use self::{
    documents::{Config, Descriptor, Manifest, parse},
    local::Local,
    registry::{Endpoint, NoCache, Registry, download},
};
use crate::{
    Base, Budget, Digest, Error, Result,
    archive::Archive,
    error::invalid,
    limits::{INDEX_DEPTH, LAYERS},
};

/// An image. Opening one reads its manifest and config, and a layer is fetched only on demand.
pub struct Image {
    store: Store,
    id: Digest,
    settings: Settings,
    /// Where each layer is stored, and the digest of its uncompressed tar.
    layers: Vec<(Blob, Digest)>,
}

enum Store {
    Registry(Box<Registry>),
    Local(Local),
}

enum Blob {
    Described(Descriptor),
    /// As `docker save` lists it: by path alone.
    Saved(String),
}

impl Image {
    /// Opens an image in a registry, by a name such as `debian:13` or
    /// `example.com/team/app@sha256:…`.
    pub async fn pull(name: &str, access: &RegistryAccess) -> Result<Self> {
        Self::pull_with_cache(name, access, &mut NoCache).await
    }

    /// Like [`Self::pull`], but fetches no manifest or config that `cache` has.
    pub async fn pull_with_cache(
        name: &str,
        access: &RegistryAccess,
        cache: &mut dyn ManifestCache,
    ) -> Result<Self> {
        Self::pull_from_any(name, access, cache).await.map_err(|error| {
            // Only a bare name can be a template's, mistaken for an image on Docker Hub.
            if name.contains(['/', '@']) {
                return error.with_context(format_args!("cannot pull {name:.200}"));
            }
            error.with_context(format_args!(
                "cannot pull {name:.200} from Docker Hub (for a template, write \
                 `FROM template://{name:.200}`)"
            ))
        })
    }

    /// Tries each mirror, and then the registry.
    async fn pull_from_any(
        name: &str,
        access: &RegistryAccess,
        cache: &mut dyn ManifestCache,
    ) -> Result<Self> {
        let reference = parse_reference(name)?;
        for mirror in Endpoint::mirrors(&reference, access) {
            let host = mirror.name();
            match Self::pull_from(mirror, &reference, access, cache).await {
                Ok(image) => return Ok(image),
                Err(error) => access.note(format!("the mirror {host} is skipped: {error}")),
            }
        }
        let registry = Endpoint::registry(&reference, access)?;
        let pulled = Self::pull_from(registry.clone(), &reference, access, cache).await;
        let refusal = match pulled {
            Err(refusal @ Error::Refused(_)) if registry.tenant_login.is_some() => refusal,
            pulled => return pulled,
        };
        // A login that has expired in the user's Docker config must not keep a public image away.
        let anonymous = Endpoint { tenant_login: None, ..registry };
        let Ok(image) = Self::pull_from(anonymous, &reference, access, cache).await else {
            return Err(refusal);
        };
        access.note(format!("it is pulled without your login, since {refusal}"));
        Ok(image)
    }

    async fn pull_from(
        endpoint: Endpoint,
        reference: &Reference,
        access: &RegistryAccess,
        cache: &mut dyn ManifestCache,
    ) -> Result<Self> {
        let (registry, top) = Registry::open(endpoint, reference, access, cache).await?;
        let store = Store::Registry(Box::new(registry));
        Self::from_manifest(store, parse(&top, "manifest")?, cache).await
    }

    /// Opens an OCI layout or an unpacked `docker save`. `name` chooses among several images.
    pub async fn from_folder(dir: &Path, name: Option<&str>) -> Result<Self> {
        let image = Self::from_local(Local::Dir(dir.into()), name).await;
        image.map_err(|error| error.with_context(format_args!("the image in {}", dir.display())))
    }

    /// Opens a tar of an OCI layout or of `docker save`, which is kept in `scratch` until the image
    /// is dropped.
    pub async fn from_archive(
        tar: impl Read + Send + 'static,
        name: Option<&str>,
        scratch: &Path,
        budget: &Budget,
    ) -> Result<Self> {
        let (scratch, budget) = (scratch.to_owned(), budget.clone());
        let open = async {
            let archive =
                blocking(move || Archive::read([("".into(), tar)], &scratch, &budget)).await?;
            Self::from_local(Local::Archive(archive), name).await
        };
        open.await.map_err(|error| error.with_context("the image archive"))
    }

    async fn from_local(local: Local, name: Option<&str>) -> Result<Self> {
        if let Some(index) = local.index(name)? {
            return Self::from_manifest(Store::Local(local), index, &mut NoCache).await;
        }
        let (config, layers) = local.saved(name)?;
        Self::new(Store::Local(local), &config, layers.into_iter().map(Blob::Saved).collect())
    }

    async fn from_manifest(
        store: Store,
        mut manifest: Manifest,
        cache: &mut dyn ManifestCache,
    ) -> Result<Self> {
        for _ in 0..=INDEX_DEPTH {
            if let Some(config) = &manifest.config {
                let config = store.document(config, "blobs", cache).await?;
                let layers = manifest.layers.into_iter().flatten().map(Descriptor::bare);
                return Self::new(store, &config, layers.map(Blob::Described).collect());
            }
            let document =
                store.document(manifest.for_this_platform()?, "manifests", cache).await?;
            manifest = parse(&document, "manifest")?;
        }
        Err(invalid!("its indexes nest more than {INDEX_DEPTH} deep"))
    }

    fn new(store: Store, config: &[u8], blobs: Vec<Blob>) -> Result<Self> {
        let (settings, digests) = parse::<Config>(config, "config")?.check()?;
        if blobs.len() > LAYERS {
            return Err(Error::TooLarge(format!("it has more than {LAYERS} layers")));
        } else if blobs.len() != digests.len() {
            let (listed, described) = (blobs.len(), digests.len());
            return Err(invalid!("its manifest has {listed} layers, and its config {described}"));
        }
        let layers = blobs.into_iter().zip(digests).collect();
        Ok(Self { store, id: Digest::of(config), settings, layers })
    }

    /// The digest of its config, which is the same wherever the image is kept.
    pub fn id(&self) -> &Digest {
        &self.id
    }

    /// What a plan needs to know of it.
    pub fn base(&self) -> Base {
        let layers = self.layers.iter().map(|(_, digest)| digest.clone()).collect();
        Base::Image { layers, settings: self.settings.clone() }
    }

    /// Fetches a layer, into `scratch` if it is remote, and verifies it as it is stored.
    pub async fn layer(&self, index: usize, scratch: &Path, budget: &Budget) -> Result<Layer> {
        let name = format!("layer {} of {}", index + 1, self.layers.len());
        let fetch = async {
            let (blob, digest) = self.layers.get(index).ok_or_else(|| invalid!("there is none"))?;
            let content = match (&self.store, blob) {
                (Store::Registry(registry), Blob::Described(blob)) => {
                    budget.admit(blob.size)?;
                    download(registry, blob, scratch).await?
                }
                (Store::Local(local), Blob::Described(blob)) => {
                    budget.admit(blob.size)?;
                    let (content, blob) = (local.blob(blob)?, blob.clone());
                    blocking(move || blob.verify(content.clone()).map(|()| content)).await?
                }
                (Store::Local(local), Blob::Saved(path)) => local.require(path)?,
                (Store::Registry(_), Blob::Saved(_)) => return Err(invalid!("it has no digest")),
            };
            Ok(Layer {
                name: name.clone(),
                content,
                digest: digest.clone(),
                budget: budget.clone(),
            })
        };
        fetch.await.map_err(|error: Error| error.with_context(&name))
    }
}

impl Store {
    /// A manifest or a config, verified. A registry keeps them under different `route`s.
    async fn document(
        &self,
        wanted: &Descriptor,
        route: &str,
        cache: &mut dyn ManifestCache,
    ) -> Result<Vec<u8>> {
        let digest = &wanted.digest;
        let bytes = match self {
            Self::Registry(registry) => {
                registry.cached(route, digest.as_str(), digest, cache).await?
            }
            Self::Local(local) => local::document(local.blob(wanted)?)?,
        };
        wanted.verify(&bytes[..]).map_err(|error| error.with_context("a manifest or config"))?;
        Ok(bytes)
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(std::io::Error::other)?
}
