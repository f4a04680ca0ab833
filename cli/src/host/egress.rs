//! `coppice egress`: the gateway's process, and the command line by which a worker starts it.

use std::{
    ffi::OsString,
    net::{IpAddr, SocketAddr},
    num::NonZeroU64,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use coppice_egress::{Config, CountingAllocator, DNS_PORT, HttpClient, Limits, OutboundConfig};
use coppice_proto::network::{Bypass, IpNet, Name, UpstreamProxy};
use coppice_worker::DaemonCommand;

/// The egress gateway uses this allocator's counts to limit each sandbox's memory. For the other
/// roles it is plain mimalloc.
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

const BYTES_PER_MBIT: u64 = 125_000;

/// The operator's settings for the egress gateway.
#[derive(clap::Args)]
pub struct Settings {
    #[command(flatten)]
    pub outbound: OutboundSettings,
    /// The maximum number of open connections per sandbox [default: 512]
    #[arg(long, value_name = "N", env = "COPPICE_EGRESS_CONNECTIONS")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    egress_connections: Option<u32>,
    /// Each sandbox's bandwidth in Mbit/s, or 0 for no limit [default: 1000]
    #[arg(long, value_name = "N", env = "COPPICE_EGRESS_MBIT")]
    egress_mbit: Option<u32>,
    /// The maximum host memory that each sandbox's connections may use [default: 256]
    #[arg(long, value_name = "MIB", env = "COPPICE_EGRESS_MEMORY_MIB")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    egress_memory_mib: Option<u32>,
}

/// The operator's rules for connections to the addresses that tenants choose. A worker applies them
/// to sandboxes, and a scheduler to webhooks.
#[derive(clap::Args)]
pub struct OutboundSettings {
    /// A private address range that network policies may allow, and webhooks may reach; may be
    /// repeated
    #[arg(long, value_name = "CIDR", env = "COPPICE_OPEN_RANGE", value_delimiter = ',')]
    #[arg(value_parser = range)]
    open_range: Vec<IpNet>,
    /// One of the fleet's own public address ranges, such as its load balancer's, which no network
    /// policy may allow and no webhook may reach; may be repeated
    #[arg(long, value_name = "CIDR", env = "COPPICE_FLEET_RANGE", value_delimiter = ',')]
    #[arg(value_parser = range)]
    fleet_range: Vec<IpNet>,
    /// The DNS server that resolves allowed names [default: the servers in /etc/resolv.conf]
    #[arg(long, value_name = "ADDR", env = "COPPICE_RESOLVER", value_parser = resolver)]
    resolver: Option<SocketAddr>,
    /// A DNS zone whose names never resolve for a sandbox or a webhook, such as corp.example.com;
    /// may be repeated
    #[arg(long, value_name = "ZONE", env = "COPPICE_INTERNAL_ZONE", value_delimiter = ',')]
    #[arg(value_parser = zone)]
    internal_zone: Vec<Name>,
    /// A PEM file of CAs to trust, in addition to the host's, for the servers that sandboxes,
    /// builds and webhooks connect to
    #[arg(long, value_name = "FILE", env = "COPPICE_UPSTREAM_CA")]
    pub upstream_ca: Option<PathBuf>,
    #[command(flatten)]
    pub proxy: ProxySettings,
}

impl OutboundSettings {
    pub fn config(&self) -> Result<OutboundConfig> {
        Ok(OutboundConfig {
            open_ranges: self.open_range.clone(),
            fleet: self.fleet_range.clone(),
            resolver: self.resolver,
            internal_zones: self.internal_zone.clone(),
            upstream_ca: self.upstream_ca.clone(),
            upstream_proxy: self.proxy.parse()?,
        })
    }

    /// The flags that give a daemon these settings, but not the proxy's login.
    pub fn arguments(&self) -> Result<Vec<OsString>> {
        let (outbound, mut arguments) = (self.config()?, Vec::new());
        let mut pass = |flag: &str, value: OsString| arguments.extend([flag.into(), value]);
        for range in outbound.open_ranges {
            pass("--open-range", range.to_string().into());
        }
        for range in outbound.fleet {
            pass("--fleet-range", range.to_string().into());
        }
        for zone in outbound.internal_zones {
            pass("--internal-zone", zone.as_str().into());
        }
        if let Some(resolver) = outbound.resolver {
            pass("--resolver", resolver.to_string().into());
        }
        if let Some(file) = outbound.upstream_ca {
            pass("--upstream-ca", std::path::absolute(file)?.into());
        }
        if let Some(UpstreamProxy { url, bypass, blocks_private }) = outbound.upstream_proxy {
            // The URL prints without its login, which the worker sends over the socket.
            pass("--upstream-proxy", url.to_string().into());
            for entry in bypass {
                pass("--no-proxy", entry.to_string().into());
            }
            arguments.extend(blocks_private.then(|| OsString::from("--proxy-blocks-private")));
        }
        Ok(arguments)
    }

    pub fn http_client(&self) -> Result<HttpClient> {
        HttpClient::new(&self.config()?).context("--upstream-ca")
    }
}

/// The operator's proxy, for everything that a node fetches or sends.
#[derive(clap::Args)]
pub struct ProxySettings {
    /// The proxy through which sandboxes, webhooks, image pulls and downloads reach other hosts:
    /// http://HOST:PORT or socks5://HOST:PORT. Give a URL with USER:PASSWORD@ in the environment
    /// or the file, since other users can read a command line
    // It is parsed later, because clap would repeat a bad URL with its password.
    #[arg(long, value_name = "URL", env = "COPPICE_UPSTREAM_PROXY", hide_env_values = true)]
    upstream_proxy: Option<String>,
    /// A name with its subdomains, an address or a range to reach without the proxy; may be
    /// repeated
    #[arg(long, value_name = "HOST", env = "COPPICE_NO_PROXY", value_delimiter = ',')]
    no_proxy: Vec<Bypass>,
    /// Declare that the proxy refuses private addresses, so that it may be asked for names that
    /// this host cannot resolve
    #[arg(long, value_name = "BOOL", env = "COPPICE_PROXY_BLOCKS_PRIVATE")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    proxy_blocks_private: Option<bool>,
}

impl ProxySettings {
    pub fn parse(&self) -> Result<Option<UpstreamProxy>> {
        let Some(url) = &self.upstream_proxy else { return Ok(None) };
        Ok(Some(UpstreamProxy {
            url: url.parse().map_err(|why| anyhow!("--upstream-proxy: {why}"))?,
            bypass: self.no_proxy.clone(),
            blocks_private: self.proxy_blocks_private.unwrap_or(false),
        }))
    }
}

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    socket: PathBuf,
    #[command(flatten)]
    settings: Settings,
}

impl Settings {
    pub fn command(self, runtime_dir: &Path) -> Result<DaemonCommand> {
        let socket = runtime_dir.join("egress.sock");
        let mut arguments: Vec<OsString> =
            vec!["egress".into(), "--socket".into(), socket.clone().into()];
        arguments.extend(self.outbound.arguments()?);
        for (flag, limit) in [
            ("--egress-connections", self.egress_connections),
            ("--egress-mbit", self.egress_mbit),
            ("--egress-memory-mib", self.egress_memory_mib),
        ] {
            arguments.extend(limit.into_iter().flat_map(|it| [flag.into(), it.to_string().into()]));
        }
        Ok(DaemonCommand { program: std::env::current_exe()?, arguments, socket })
    }
}

pub fn run(Args { socket, settings }: Args) -> Result<()> {
    let defaults = Limits::default();
    let bandwidth = |mbit| NonZeroU64::new(u64::from(mbit) * BYTES_PER_MBIT);
    Ok(coppice_egress::serve(Config {
        outbound: settings.outbound.config()?,
        limits: Limits {
            connections: settings.egress_connections.unwrap_or(defaults.connections),
            bytes_per_second: settings.egress_mbit.map_or(defaults.bytes_per_second, bandwidth),
            memory_mib: settings.egress_memory_mib.unwrap_or(defaults.memory_mib),
        },
        ..Config::new(socket)
    })?)
}

fn range(text: &str) -> Result<IpNet, &'static str> {
    let one = || text.parse::<IpAddr>().map(IpNet::from);
    text.parse().or_else(|_| one()).map_err(|_| "expected a range, as in 10.1.0.0/16")
}

fn zone(text: &str) -> Result<Name, &'static str> {
    let name = Name::parse(text.strip_prefix('.').unwrap_or(text));
    name.ok_or("expected a zone, as in corp.example.com, which includes its subdomains")
}

fn resolver(text: &str) -> Result<SocketAddr, &'static str> {
    let bare = || text.parse().map(|address| SocketAddr::new(address, DNS_PORT));
    text.parse()
        .or_else(|_| bare())
        .map_err(|_| "expected an address, as in 10.0.0.2 or 10.0.0.2:53")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        args: Args,
    }

    fn settings(flags: &str) -> Settings {
        Line::parse_from(format!("egress --socket s {flags}").split(' ')).args.settings
    }

    #[test]
    fn the_gateway_gets_the_proxys_settings_but_not_its_login() {
        let given = settings(
            "--upstream-proxy http://me:pa55word@proxy.test:3128 --proxy-blocks-private \
             --no-proxy .corp.test,10.0.0.0/8",
        );
        let mut expected = given.outbound.proxy.parse().unwrap().unwrap();
        assert!(expected.blocks_private && expected.url.login.take().is_some());
        let arguments = given.command(Path::new("/run")).unwrap().arguments;
        assert!(!format!("{arguments:?}").contains("pa55word"));
        let passed = Line::parse_from(arguments).args.settings.outbound.proxy;
        assert_eq!(passed.parse().unwrap(), Some(expected));
    }

    #[test]
    fn a_bad_proxy_url_is_not_repeated() {
        let error =
            settings("--upstream-proxy ftp://me:pa55word@a").outbound.proxy.parse().unwrap_err();
        let error = format!("{error:#}");
        assert!(error.starts_with("--upstream-proxy: write") && !error.contains("pa55word"));
    }
}
