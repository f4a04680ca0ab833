//! `pool` and its subcommands.

use anyhow::Result;
use clap::Subcommand;
use coppice_client::{
    Client,
    api::{Pool, SetPool},
};

use super::options::Size;
use crate::{output::Format, units::show_mebibytes};

#[derive(Subcommand)]
pub enum Command {
    /// List warm pools
    Ls(Format),
    /// Keep this many VMs of a template and size ready, across the fleet
    Set {
        template: String,
        target: u32,
        #[command(flatten)]
        size: Size,
    },
    /// Remove a template's pool of one size
    Rm {
        template: String,
        #[command(flatten)]
        size: Size,
    },
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        let (template, target, size) = match self {
            Self::Ls(format) => return format.table(&client.pools().await?, HEADER, row),
            Self::Set { template, target, size } => (template, target, size),
            Self::Rm { template, size } => (template, 0, size),
        };
        let mut pool = SetPool::target(target);
        (pool.vcpus, pool.memory_mib, pool.disk_mib) = (size.vcpus, size.memory, size.disk);
        client.set_pool(&template, &pool).await?;
        Ok(())
    }
}

pub const HEADER: [&str; 5] = ["POOL", "VCPUS", "MEMORY", "DISK", "READY"];

pub fn row(pool: &Pool) -> [String; 5] {
    [
        pool.template.clone(),
        pool.vcpus.to_string(),
        show_mebibytes(pool.memory_mib),
        show_mebibytes(pool.disk_mib),
        format!("{}/{}", pool.ready, pool.target),
    ]
}
