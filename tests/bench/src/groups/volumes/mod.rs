//! What volumes cost, with 20 ms added to each request to the store.

pub mod files;
mod host_mount;
mod rclone;
pub mod sizes;

use std::time::Duration;

use anyhow::Result;
use coppice_tests::{ProxyMode, S3Server};

use crate::servers::Servers;

const STORE_DELAY: Duration = Duration::from_millis(20);

/// The group's S3 server. Whatever goes through its proxy is delayed.
async fn distant_store(servers: &Servers) -> Result<&S3Server> {
    let s3 = servers.s3().await?;
    s3.proxy().set(ProxyMode::Delay(STORE_DELAY));
    Ok(s3)
}
