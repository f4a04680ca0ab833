//! `pool` and its subcommands.

use anyhow::{Result, ensure};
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
        /// Let the pool grow with demand, up to this many VMs
        #[arg(long, value_name = "N")]
        max: Option<u32>,
        #[command(flatten)]
        size: Size,
        /// The tenant that owns the template, if it is not yours
        #[arg(long)]
        tenant: Option<String>,
    },
    /// Remove a template's pool of one size
    Rm {
        template: String,
        #[command(flatten)]
        size: Size,
        /// The tenant that owns the template, if it is not yours
        #[arg(long)]
        tenant: Option<String>,
    },
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Ls(format) => format.table(&client.pools().await?, HEADER, row),
            Self::Set { template, target, max, size, tenant } => {
                set(client, &template, target, max, size, tenant).await.map(drop)
            }
            Self::Rm { template, size, tenant } => {
                // The API accepts a target of 0 for a pool that does not exist, which would hide a
                // mistyped size.
                let before = client.cluster().await?.pools;
                let removed = set(client, &template, 0, None, size, tenant).await?;
                let kind = |it: &Pool| {
                    (it.template.clone(), it.tenant.clone(), it.vcpus, it.memory_mib, it.disk_mib)
                };
                ensure!(
                    before.iter().any(|pool| kind(pool) == kind(&removed)),
                    "{template} has no pool of that size; `coppice pool ls` shows those it has"
                );
                Ok(())
            }
        }
    }
}

async fn set(
    client: &Client,
    template: &str,
    target: u32,
    max_target: Option<u32>,
    size: Size,
    tenant: Option<String>,
) -> Result<Pool> {
    let mut pool = SetPool::target(target);
    (pool.vcpus, pool.memory_mib, pool.disk_mib) = (size.vcpus, size.memory, size.disk);
    (pool.max_target, pool.tenant) = (max_target, tenant);
    Ok(client.set_pool(template, &pool).await?)
}

pub const HEADER: [&str; 5] = ["POOL", "VCPUS", "MEMORY", "DISK", "READY"];

pub fn row(pool: &Pool) -> [String; 5] {
    let bounds = pool.max_target.map(|max| format!(" ({} to {max})", pool.target));
    let wanted = pool.wanted.unwrap_or(pool.target);
    [
        pool.tenant.iter().chain([&pool.template]).cloned().collect::<Vec<_>>().join("/"),
        pool.vcpus.to_string(),
        show_mebibytes(pool.memory_mib),
        show_mebibytes(pool.disk_mib),
        format!("{}/{wanted}{}", pool.ready, bounds.unwrap_or_default()),
    ]
}
