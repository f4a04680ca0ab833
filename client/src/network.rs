//! Outbound policies and secrets.

use coppice_proto::api::{Network, NetworkRecord, Page, Sandbox, Secret, SetSecret};
use reqwest::Method;

use crate::{Client, Result};

impl Client {
    /// Replaces a sandbox's policy, and returns once the new one is in force.
    pub async fn set_network(&self, sandbox: &str, network: &Network) -> Result<Sandbox> {
        self.request(Method::PUT, &["sandboxes", sandbox, "network"])?
            .json(network)
            .send_json()
            .await
    }

    /// What a sandbox's present VM reached and was refused, the latest last.
    pub async fn network_log(&self, sandbox: &str) -> Result<Vec<NetworkRecord>> {
        Ok(self.get(&["sandboxes", sandbox, "network", "log"])?.send_json::<Page<_>>().await?.items)
    }

    /// Makes or replaces a secret, and returns once every sandbox that uses it has the new value.
    pub async fn set_secret(&self, name: &str, secret: &SetSecret) -> Result<()> {
        self.request(Method::PUT, &["secrets", name])?.json(secret).send().await
    }

    pub async fn secrets(&self) -> Result<Vec<Secret>> {
        Ok(self.get(&["secrets"])?.send_json::<Page<_>>().await?.items)
    }

    pub async fn delete_secret(&self, name: &str) -> Result<()> {
        self.request(Method::DELETE, &["secrets", name])?.send().await
    }
}
