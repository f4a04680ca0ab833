//! How a build reaches registries: the operator's settings, joined with those of the build.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, sync::Arc};

use anyhow::{Context, Result};
use coppice_image::{
    AddressPolicy, Credentials, DockerConfig, ImagePrefix, Mirror, RegistryAccess,
};
use coppice_proto::cluster::Registry;

use super::{Builds, Progress};
use crate::host::Host;

#[derive(Clone, Debug, Default)]
pub struct RegistrySettings {
    pub mirrors: Vec<Mirror>,
    /// A Docker `config.json` with the operator's logins. Each pull reads it again, so that a
    /// login can be renewed without a restart.
    pub auth_file: Option<PathBuf>,
    /// The private images that every tenant may pull with those logins.
    pub shared_images: Vec<ImagePrefix>,
}

/// `progress` is told of waits and skipped mirrors, for as long as an image is in use.
pub(super) async fn access(
    builds: &Builds,
    registries: &BTreeMap<String, Registry>,
    progress: Progress,
) -> Result<RegistryAccess> {
    let RegistrySettings { mirrors, auth_file, shared_images } = builds.registries.clone();
    let mut access = RegistryAccess {
        proxy: builds.upstream_proxy.clone(),
        mirrors,
        shared_images,
        on_note: Arc::new(move |text: String| progress.note(text)),
        ..RegistryAccess::new(Arc::new(EgressGate(builds.host.clone())))
    };
    if let Some(file) = &builds.upstream_ca {
        let roots = tokio::fs::read_to_string(file).await;
        access.extra_roots = roots.with_context(|| format!("reading {}", file.display()))?;
    }
    if let Some(file) = auth_file {
        let logins = tokio::task::spawn_blocking(move || DockerConfig::read(&file)).await?;
        // The error loses its code here, since the request is not at fault.
        access.operator_logins =
            logins.map_err(|error| anyhow::anyhow!("the worker's --registry-auth: {error}"))?;
    }
    for (server, Registry { username, password, plain_http }) in registries.clone() {
        access.plain_http.extend(plain_http.then(|| server.clone()));
        if username.is_some() || password.is_some() {
            let (username, password) = (username.unwrap_or_default(), password.unwrap_or_default());
            access.credentials.insert(server, Credentials { username, password });
        }
    }
    Ok(access)
}

/// Has the egress gateway resolve and check a registry's name, so that a pull reaches nothing that
/// a guest cannot.
struct EgressGate(Arc<Host>);

#[async_trait::async_trait]
impl AddressPolicy for EgressGate {
    async fn admit(&self, host: &str, _: u16) -> Result<Vec<IpAddr>, String> {
        let gateway = self.0.gateway.get().await.map_err(|error| error.to_string())?;
        gateway.client.addresses(host).await.map_err(|error| match error {
            coppice_egress::Error::Refused(why) => why,
            error => error.to_string(),
        })
    }
}
