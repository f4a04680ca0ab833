//! `coppice prepare`.

use anyhow::Result;
use coppice_proto::cluster::BASE_TEMPLATE;

use super::{CacheDir, egress::ProxySettings};

#[derive(clap::Args)]
pub struct Args {
    /// The built-in templates to build
    #[arg(default_value = BASE_TEMPLATE)]
    templates: Vec<String>,
    #[command(flatten)]
    cache: CacheDir,
    #[command(flatten)]
    proxy: ProxySettings,
}

pub async fn run(Args { templates, cache, proxy }: Args) -> Result<()> {
    coppice_worker::fill_cache(cache.absolute()?, &templates, proxy.parse()?.as_ref()).await
}
