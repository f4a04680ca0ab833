//! OCI layouts, and what `docker save` writes.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{ErrorKind, Read},
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::{
    documents::{Descriptor, Manifest, parse},
    parse_reference,
};
use crate::{
    Digest, Error, Result,
    archive::{Archive, Member, Slice, normalize},
    error::invalid,
    limits::DOCUMENT_BYTES,
};

const NAME_ANNOTATIONS: [&str; 2] =
    ["io.containerd.image.name", "org.opencontainers.image.ref.name"];

pub enum Local {
    Dir(PathBuf),
    Archive(Archive),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerSaveEntry {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<String>>,
}

impl Local {
    fn open(&self, path: &str) -> Result<Option<Slice>> {
        let path = normalize(path.as_ref());
        match self {
            Self::Archive(archive) => Ok(match archive.find(&path) {
                Some((_, Member::File { content, .. })) => Some(content.clone()),
                _ => None,
            }),
            Self::Dir(dir) => match dir.join(path).canonicalize() {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
                Err(error) => Err(error.into()),
                Ok(path) if path.is_file() && path.starts_with(dir.canonicalize()?) => {
                    Ok(Some(Slice::whole(File::open(path)?)?))
                }
                Ok(_) => Ok(None),
            },
        }
    }

    pub fn require(&self, path: &str) -> Result<Slice> {
        self.open(path)?.ok_or_else(|| invalid!("it lacks the file `{path:.200}`"))
    }

    pub fn blob(&self, blob: &Descriptor) -> Result<Slice> {
        let content = self.require(&format!("blobs/{}", blob.digest.as_str().replace(':', "/")))?;
        blob.verify_size(content.left).map(|()| content)
    }

    /// A layout's index, cut down to one image. `None` if this is no layout.
    pub fn index(&self, name: Option<&str>) -> Result<Option<Manifest>> {
        let Some(index) = self.open("index.json")? else { return Ok(None) };
        let mut index: Manifest = parse(&document(index)?, "index")?;
        let entries = index.manifests.take().unwrap_or_default().into_iter().map(|entry| {
            let named = |key: &&str| entry.annotations.as_ref()?.get(*key).cloned();
            let names = NAME_ANNOTATIONS.iter().filter_map(named).collect();
            Listed { id: entry.digest.to_string(), names, item: entry }
        });
        index.manifests = Some(choose(entries.collect(), name)?);
        Ok(Some(index))
    }

    /// The config and the layers' paths of one image, in the format of Docker before version 25.
    pub fn saved(&self, name: Option<&str>) -> Result<(Vec<u8>, Vec<String>)> {
        let list = self.open("manifest.json")?.ok_or_else(|| {
            invalid!("it has no index.json or manifest.json; use `docker save`, not `export`")
        })?;
        let images: Vec<DockerSaveEntry> = parse(&document(list)?, "manifest.json")?;
        let images = images.into_iter().map(|mut image| {
            let names = image.repo_tags.take().unwrap_or_default();
            Listed { id: image.config.clone(), names, item: image }
        });
        let Ok([image]) = <[_; 1]>::try_from(choose(images.collect(), name)?) else {
            return Err(invalid!("it holds several images; save just one"));
        };
        let config = document(self.require(&image.config)?)?;
        // The file's name is its digest, and nothing else authenticates it.
        let stem = Path::new(&image.config).file_stem().unwrap_or_default().to_string_lossy();
        if let Ok(digest) =
            format!("sha256:{}", stem.trim_start_matches("sha256:")).parse::<Digest>()
        {
            digest.verify_bytes(&config).map_err(|error| error.with_context("its config"))?;
        }
        Ok((config, image.layers.unwrap_or_default()))
    }
}

pub fn document(mut content: Slice) -> Result<Vec<u8>> {
    if content.left > DOCUMENT_BYTES {
        let why = format!("a manifest or config exceeds {} MiB", DOCUMENT_BYTES >> 20);
        return Err(Error::TooLarge(why));
    }
    let mut bytes = Vec::new();
    content.read_to_end(&mut bytes)?;
    Ok(bytes)
}

struct Listed<T> {
    id: String,
    names: Vec<String>,
    item: T,
}

/// Selects the images with `name`, which may differ in platform. The name is optional if there is
/// only one image.
fn choose<T>(mut images: Vec<Listed<T>>, name: Option<&str>) -> Result<Vec<T>> {
    let names: BTreeSet<_> = images.iter().filter_map(|it| it.names.first().cloned()).collect();
    let known = names.iter().take(16).map(|name| format!("{name:.200}")).collect::<Vec<_>>();
    let known = known.join(", ");
    if let Some(name) = name {
        let full = parse_reference(name).ok();
        let fits = |it: &String| it == name || full.is_some() && parse_reference(it).ok() == full;
        images.retain(|image| image.names.iter().any(fits));
        if images.is_empty() {
            return Err(Error::NotFound(format!("it holds no {name:.200}, only [{known}]")));
        }
    } else if images.is_empty() {
        return Err(invalid!("it holds no image"));
    } else if names.len() > 1 && images.iter().any(|image| image.id != images[0].id) {
        return Err(invalid!("it holds several images; name one of [{known}]"));
    }
    Ok(images.into_iter().map(|image| image.item).collect())
}
