//! `coppice gateway`: one of a fleet's API servers.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result};
use coppice_ingress::{Config, Origin, PortDomain, Tls};
use coppice_mesh::Role;
use tracing::info;

use super::{
    apps,
    config_file::ConfigFile,
    data_dir::DataDir,
    mcp::McpOptions,
    membership::{Member, Membership},
    monitoring::{Monitoring, Node, TelemetryConfig},
    signals::Signals,
    values,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: ConfigFile,
    #[command(flatten)]
    membership: Membership,
    /// The address to serve the API on
    #[arg(long, value_name = "ADDR", env = "COPPICE_LISTEN", default_value = "0.0.0.0:7878")]
    listen: SocketAddr,
    /// The data directory, which holds the gateway's node certificate
    #[arg(long, value_name = "DIR", env = "COPPICE_DATA_DIR")]
    #[arg(default_value = "/var/lib/coppice-gateway")]
    data_dir: PathBuf,
    /// Serve the API over TLS with this PEM certificate chain
    #[arg(long, value_name = "FILE", env = "COPPICE_TLS_CERTIFICATE")]
    tls_certificate: Option<PathBuf>,
    /// The private key for --tls-certificate [default: read from the certificate's file]
    #[arg(long, value_name = "FILE", env = "COPPICE_TLS_KEY", requires = "tls_certificate")]
    tls_key: Option<PathBuf>,
    /// The file to append audit records to [default: the gateway's log]
    #[arg(long, value_name = "FILE", env = "COPPICE_AUDIT_LOG")]
    audit_log: Option<PathBuf>,
    /// Serve sandboxes' ports at <port>-<id> subdomains of this URL's host
    /// [default: localhost, at the API's port]
    #[arg(long, value_name = "URL", env = "COPPICE_PORT_DOMAIN")]
    port_domain: Option<PortDomain>,
    /// Let this origin's pages call the API from a browser; may be repeated
    #[arg(long, value_name = "URL", env = "COPPICE_ALLOWED_ORIGIN", value_delimiter = ',')]
    allowed_origin: Vec<Origin>,
    #[command(flatten)]
    mcp: McpOptions,
    #[command(flatten)]
    monitoring: Monitoring,
}

impl Args {
    pub fn telemetry(&self) -> TelemetryConfig {
        self.monitoring.telemetry("gateway", &self.membership.name)
    }
}

pub async fn run(args: Args) -> Result<()> {
    let Args {
        file,
        membership,
        listen,
        data_dir,
        tls_certificate,
        tls_key,
        audit_log,
        port_domain,
        allowed_origin: allowed_origins,
        mcp,
        monitoring,
    } = args;
    let tls = tls_certificate.map(|chain| Tls::load(&chain, tls_key.as_ref().unwrap_or(&chain)));
    let tls = tls.transpose().with_context(|| file.setting("tls_certificate"))?;
    let dir = DataDir::open(&data_dir).with_context(|| file.setting("data_dir"))?;
    let probes = monitoring.listen(&["gateway"], file.setting("metrics_listen")).await?;
    let Member { identity, dialer, schedulers } =
        membership.join_cluster(Role::Gateway, &dir, &file).await?;
    probes.add("node", Node { data_dir, identity: Some(identity) });
    let listener = values::bind(listen, &file)?;
    let stop = Signals::catch()?.into_token();
    info!("gateway {} listens on {}", membership.name, listener.local_addr()?);
    let config = Config {
        schedulers,
        dialer,
        tls,
        audit_log,
        port_domain,
        extra_routes: apps::routes(mcp, allowed_origins.clone()),
        allowed_origins,
        probes,
    };
    Ok(coppice_ingress::serve(config, listener, stop).await?)
}
