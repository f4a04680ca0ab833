//! The operator's settings for pulling images.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use coppice_image::{DockerConfig, ImagePrefix, Mirror};
use coppice_worker::RegistrySettings;

#[derive(clap::Args)]
pub struct RegistryOptions {
    /// A mirror to pull images from before their registry, which is Docker Hub by default; may be
    /// repeated
    #[arg(long, value_name = "[REGISTRY=]URL", env = "COPPICE_REGISTRY_MIRROR")]
    #[arg(value_delimiter = ',')]
    registry_mirror: Vec<Mirror>,
    /// A Docker config.json with this worker's logins to registries and mirrors. They are used only
    /// for public images, and for those of --registry-share
    #[arg(long, value_name = "FILE", env = "COPPICE_REGISTRY_AUTH")]
    registry_auth: Option<PathBuf>,
    /// A registry, a mirror or a path in one, such as ghcr.io/acme, whose private images every
    /// tenant may pull with this worker's logins; may be repeated
    #[arg(long, value_name = "PREFIX", env = "COPPICE_REGISTRY_SHARE", value_delimiter = ',')]
    registry_share: Vec<ImagePrefix>,
}

impl RegistryOptions {
    /// Reads the logins once, so that a mistake stops the worker rather than a tenant's build.
    pub fn check(self) -> Result<RegistrySettings> {
        let Self { registry_mirror: mirrors, registry_auth, registry_share: shared_images } = self;
        ensure!(
            registry_auth.is_some() || shared_images.is_empty(),
            "--registry-share needs the logins of --registry-auth"
        );
        let auth_file = registry_auth.map(std::path::absolute).transpose()?;
        auth_file.as_deref().map(DockerConfig::read).transpose().context("--registry-auth")?;
        Ok(RegistrySettings { mirrors, auth_file, shared_images })
    }
}
