//! The servers that the benchmarks of a group share. Each starts when it is first asked for.

use std::{net::SocketAddr, sync::Arc};

use anyhow::Result;
use coppice_client::api::SandboxFilter;
use coppice_storage::{Credentials, S3Config, StoreConfig};
use coppice_tests::{Dev, DevOptions, S3Server};
use tokio::sync::OnceCell;

/// Where [`Servers::dev_on_s3`] keeps its chunks.
pub const DEV_PREFIX: &str = "dev";

#[derive(Default)]
pub struct Servers {
    dev: OnceCell<Arc<Dev>>,
    dev_on_s3: OnceCell<Arc<Dev>>,
    s3: OnceCell<S3Server>,
}

impl Servers {
    /// A `coppice dev` with a directory for its store, and no standby VMs.
    pub async fn dev(&self) -> Result<&Arc<Dev>> {
        self.dev.get_or_try_init(|| start_empty(DevOptions::default().seeded())).await
    }

    pub async fn dev_on_s3(&self) -> Result<&Arc<Dev>> {
        let options = self.s3().await?.dev_options(DEV_PREFIX);
        self.dev_on_s3.get_or_try_init(|| Dev::start(options)).await
    }

    pub async fn s3(&self) -> Result<&S3Server> {
        self.s3.get_or_try_init(S3Server::start).await
    }

    /// Deletes the sandboxes that a benchmark left.
    pub async fn clear(&self) -> Result<()> {
        for dev in self.devs() {
            dev.delete_all(&SandboxFilter::default()).await?;
        }
        Ok(())
    }

    pub async fn close(self) -> Result<()> {
        for dev in self.devs() {
            dev.close().await?;
        }
        Ok(())
    }

    pub fn log_tail(&self) -> String {
        self.devs().map(|dev| dev.log_tail()).collect()
    }

    fn devs(&self) -> impl Iterator<Item = &Arc<Dev>> {
        [&self.dev, &self.dev_on_s3].into_iter().filter_map(OnceCell::get)
    }
}

/// Starts a `coppice dev`, and deletes any sandbox that its seed directory brought.
pub async fn start_empty(options: DevOptions) -> Result<Arc<Dev>> {
    let dev = Dev::start(options).await?;
    dev.delete_all(&SandboxFilter::default()).await?;
    Ok(dev)
}

/// A prefix of `server`'s bucket, reached at its own address or at its proxy's.
pub fn store_config(server: &S3Server, address: SocketAddr, prefix: &str) -> StoreConfig {
    let (user, password) = server.credentials();
    let s3 = S3Config {
        credentials: Some(Credentials::Keys {
            access_key_id: user.into(),
            secret_access_key: password.into(),
            session_token: None,
        }),
        region: Some("us-east-1".into()),
        endpoint: Some(format!("http://{address}")),
        allow_http: true,
        virtual_hosted: false,
    };
    StoreConfig { s3, ..StoreConfig::new(format!("s3://{}/{prefix}", server.bucket())) }
}
