//! A test's private network: a namespace with no route out, holding a gateway, a resolver and
//! servers.

use std::{
    env, fs,
    num::NonZeroU64,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    sync::Arc,
    time::{Duration, SystemTime},
};

use coppice_egress::{Access, Config, Egress, HttpClient};
use coppice_proto::network::{EgressAuthority, Name, Network, UpstreamProxy, authority};
use nix::sched::{CloneFlags, unshare};
use rustls::crypto::{CryptoProvider, ring};
use tempfile::TempDir;
use tokio::process::Child;

use crate::{guest::Guest, resolver::Resolver, servers::Servers};

/// Where every name leads unless a test says otherwise. It passes for a public address.
pub const SHARED: &str = "203.0.113.10";
/// An address of the gateway's host, in the same range.
pub const HOST: &str = "203.0.113.1";
pub const DAY: Duration = Duration::from_secs(86_400);

pub struct Harness {
    pub egress: Egress,
    pub process: Child,
    pub resolver: Resolver,
    pub servers: Servers,
    pub root: EgressAuthority,
    dir: TempDir,
}

impl Harness {
    pub async fn new() -> Self {
        Self::with(&[]).await
    }

    /// Moves the calling thread into it. `settings` are those of [`config`].
    pub async fn with(settings: &[&str]) -> Self {
        isolate();
        run("ip", &["route", "add", "local", "203.0.113.0/24", "dev", "lo"]);
        run("ip", &["route", "add", "local", "10.9.0.0/24", "dev", "lo"]);
        run("ip", &["address", "add", HOST, "dev", "lo"]);
        let (dir, servers) = (TempDir::new().unwrap(), Servers::start().await);
        fs::write(dir.path().join("ca.pem"), authority::pem(&servers.root.certificate)).unwrap();
        let root = authority::new_root(SystemTime::now()).unwrap();
        let (process, egress) = start(dir.path(), settings, &root).await;
        Self { egress, process, resolver: Resolver::start().await, servers, root, dir }
    }

    /// A client in this namespace. `settings` are those of [`config`].
    pub fn client(&self, settings: &[&str]) -> HttpClient {
        HttpClient::new(&config(self.dir.path(), settings).outbound).unwrap()
    }

    pub fn socket(&self) -> PathBuf {
        self.dir.path().join("egress.sock")
    }

    /// Kills the gateway and starts another, which knows nothing.
    pub async fn restart(&mut self) {
        self.process.kill().await.unwrap();
        (self.process, self.egress) = start(self.dir.path(), &[], &self.root).await;
    }

    pub async fn guest(&self, access: Access) -> Guest {
        let guest = Guest::new(&self.root, &self.servers.root);
        guest.attach(&self.egress, access, Vec::new()).await;
        guest
    }

    pub async fn update(&self, guest: &Guest, access: Access) {
        self.egress.update(&guest.name, access).await.unwrap();
    }

    /// Each record as `outcome protocol host:port detail`.
    pub async fn log(&self, guest: &Guest) -> Vec<String> {
        let records = self.egress.log(&guest.name).await.unwrap();
        let line = |it: &coppice_proto::network::NetworkRecord| {
            format!("{} {} {}:{} {}", it.outcome().name(), it.protocol, it.host, it.port, it.detail)
        };
        records.iter().map(line).collect()
    }
}

pub fn allow(rules: &[&str]) -> Access {
    allow_but(rules, &[])
}

pub fn allow_but(allow: &[&str], deny: &[&str]) -> Access {
    let [allow, deny] = [allow, deny].map(|rules| rules.iter().map(|&rule| rule.into()).collect());
    Access { network: Network { allow, deny, ..Network::default() }, secrets: Vec::new() }
}

/// Moves the calling thread into a new namespace that has only a loopback link.
pub fn isolate() {
    unshare(CloneFlags::CLONE_NEWNET)
        .expect("these tests make network namespaces: run them as root");
    run("ip", &["link", "set", "lo", "up"]);
}

pub fn run(program: &str, arguments: &[&str]) {
    let status = Command::new(program).args(arguments).status();
    assert!(
        status.expect("these tests need iproute2 and nftables").success(),
        "{program} {arguments:?}"
    );
}

#[allow(deprecated, reason = "ring is the only provider that is built")]
pub fn crypto_provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

/// Waits for a condition. The test's own time limit ends the wait.
pub async fn until(mut condition: impl AsyncFnMut() -> bool) {
    while !condition().await {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

pub fn gateway_command(dir: &Path, settings: &[&str]) -> tokio::process::Command {
    let mut command = tokio::process::Command::new(env::current_exe().unwrap());
    command.arg("--as-gateway").arg(dir).args(settings).kill_on_drop(true);
    command
}

async fn start(dir: &Path, settings: &[&str], root: &EgressAuthority) -> (Child, Egress) {
    let process = gateway_command(dir, settings).spawn().unwrap();
    let socket = dir.join("egress.sock");
    until(async || Egress::connect(&socket).await.is_ok()).await;
    let egress = Egress::connect(&socket).await.unwrap();
    egress.set_authority(authority::issue(root, SystemTime::now(), DAY).unwrap()).await.unwrap();
    (process, egress)
}

fn config(dir: &Path, settings: &[impl AsRef<str>]) -> Config {
    let mut config = Config::new(dir.join("egress.sock"));
    config.outbound.resolver = Some(crate::resolver::ADDRESS.parse().unwrap());
    config.outbound.upstream_ca = Some(dir.join("ca.pem"));
    for setting in settings.iter().map(AsRef::as_ref) {
        match setting.split_once('=').unwrap() {
            ("open", range) => config.outbound.open_ranges.push(range.parse().unwrap()),
            ("internal", zone) => config.outbound.internal_zones.push(Name::parse(zone).unwrap()),
            ("proxy", url) => {
                let (url, bypass) = (url.parse().unwrap(), Vec::new());
                config.outbound.upstream_proxy =
                    Some(UpstreamProxy { url, bypass, blocks_private: false });
            }
            ("bypass", entry) => {
                config.outbound.upstream_proxy.as_mut().unwrap().bypass.push(entry.parse().unwrap())
            }
            ("blocks_private", _) => {
                config.outbound.upstream_proxy.as_mut().unwrap().blocks_private = true
            }
            ("connections", count) => config.limits.connections = count.parse().unwrap(),
            ("memory_mib", mib) => config.limits.memory_mib = mib.parse().unwrap(),
            ("bandwidth", rate) => {
                config.limits.bytes_per_second = NonZeroU64::new(rate.parse().unwrap())
            }
            ("handshake_ms", ms) => {
                config.handshake_time = Duration::from_millis(ms.parse().unwrap())
            }
            _ => panic!("no such setting: {setting}"),
        }
    }
    config
}

pub fn run_gateway(dir: &Path, settings: &[String]) -> ExitCode {
    coppice_egress::serve(config(dir, settings)).map_or_else(
        |error| {
            eprintln!("{error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
