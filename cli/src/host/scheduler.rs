//! `coppice scheduler`: one member of a fleet's Raft group, and what only the cluster key can do.

use std::{
    collections::BTreeMap,
    net::{Ipv4Addr, SocketAddr},
    num::NonZero,
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use coppice_mesh::{Authority, Dialer, Listener, Role, Schedulers};
use coppice_proto::{
    ApiKey, Error,
    cluster::{self, admin_client::AdminClient},
};
use coppice_scheduler::{Config, Scheduler};
use coppice_storage::{ClusterKey, Store, StoreConfig};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::{
    backups,
    config_file::ConfigFile,
    data_dir::{DataDir, SCHEDULER_DIR, read_cluster_key},
    egress::OutboundSettings,
    monitoring::{Monitoring, Node, TelemetryConfig},
    signals::Signals,
    values,
};
use crate::output;

/// How long `admin-key` waits for a group that is still starting.
const LEADER_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    file: ConfigFile,
    /// This scheduler's name
    #[arg(long, env = "COPPICE_NAME", value_parser = values::name)]
    name: String,
    /// The cluster's initial schedulers. A scheduler that is not listed waits to be added
    #[arg(long, value_name = "NAME=HOST:PORT", env = "COPPICE_FOUNDERS", required = true)]
    #[arg(value_delimiter = ',', value_parser = founder)]
    founders: Vec<(String, String)>,
    /// The address to listen on for other nodes
    #[arg(long, value_name = "ADDR", env = "COPPICE_LISTEN", default_value = "0.0.0.0:7870")]
    listen: SocketAddr,
    /// The data directory, which holds the Raft log
    #[arg(long, value_name = "DIR", env = "COPPICE_DATA_DIR")]
    #[arg(default_value = "/var/lib/coppice-scheduler")]
    data_dir: PathBuf,
    /// A file with the cluster key: 64 random hex digits, the same on every scheduler. No snapshot
    /// can be decrypted without it
    #[arg(long, value_name = "FILE", env = "COPPICE_CLUSTER_KEY_FILE")]
    cluster_key_file: PathBuf,
    /// The object store: s3://BUCKET/PREFIX, with the AWS_* environment variables
    #[arg(long, value_name = "URL", env = "COPPICE_STORE")]
    store: String,
    /// The interval between the leader's Raft heartbeats [default: 100]
    #[arg(long, value_name = "MS", env = "COPPICE_HEARTBEAT_MS")]
    #[arg(value_parser = value_parser!(u64).range(10..=10_000))]
    heartbeat_ms: Option<u64>,
    /// The minimum time that a follower waits for a heartbeat before it starts an election
    /// [default: 1000]
    #[arg(long, value_name = "MS", env = "COPPICE_ELECTION_TIMEOUT_MS")]
    #[arg(value_parser = value_parser!(u64).range(50..=60_000))]
    election_timeout_ms: Option<u64>,
    /// How long a `failover` sandbox keeps running after its worker last heard from a leader
    /// [default: 15]
    #[arg(long, value_name = "SECONDS", env = "COPPICE_LEASE_S")]
    #[arg(value_parser = value_parser!(u64).range(3..=3600))]
    lease_s: Option<u64>,
    /// How long a worker may miss heartbeats before its sandboxes show as unreachable [default: 10]
    #[arg(long, value_name = "SECONDS", env = "COPPICE_UNREACHABLE_AFTER_S")]
    #[arg(value_parser = value_parser!(u64).range(1..=3600))]
    unreachable_after_s: Option<u64>,
    /// How long an unreferenced object stays in the store before garbage collection deletes it
    #[arg(long, value_name = "SECONDS", env = "COPPICE_COLLECT_GRACE_S", default_value_t = 600)]
    collect_grace_s: u32,
    /// The default `checkpoint_s` for sandboxes whose tenant sets none; 0 means never
    /// [default: 300]
    #[arg(long, value_name = "SECONDS", env = "COPPICE_CHECKPOINT_S")]
    checkpoint_s: Option<u32>,
    /// How long a node's certificate is valid. It is renewed after a third of that time
    #[arg(long, value_name = "SECONDS", env = "COPPICE_CERTIFICATE_LIFE_S")]
    #[arg(value_parser = value_parser!(u64).range(6..=315_360_000))]
    #[arg(default_value_t = Authority::LIFE.as_secs())]
    certificate_life_s: u64,
    #[command(flatten)]
    backups: backups::Schedule,
    #[command(flatten)]
    outbound: OutboundSettings,
    #[command(flatten)]
    monitoring: Monitoring,
    #[command(subcommand)]
    command: Option<AdminCommand>,
}

#[derive(clap::Subcommand)]
enum AdminCommand {
    /// Print a join token for one worker or gateway. This works with no scheduler running
    Token {
        /// `worker` or `gateway`
        role: Role,
        /// The node's name
        #[arg(value_name = "NAME", value_parser = values::name)]
        node: String,
        /// How long the token is valid
        #[arg(long, value_name = "TIME", default_value = "1d")]
        ttl: humantime::Duration,
    },
    /// Create and print an admin API key, for a new cluster or to replace a lost key
    AdminKey {
        #[arg(long, default_value = "default")]
        tenant: String,
    },
    #[command(flatten)]
    Backups(backups::BackupCommand),
}

fn founder(text: &str) -> Result<(String, String)> {
    let (name, address) = values::pair(text)?;
    Ok((values::name(&name)?, values::address(&address)?))
}

pub async fn run(args: Args) -> Result<()> {
    let key = read_cluster_key(&args.cluster_key_file);
    let key = key.with_context(|| args.file.setting("cluster_key_file"))?;
    let authority = Authority::new(key.secret(), Duration::from_secs(args.certificate_life_s))?;
    let secret = match &args.command {
        None => return args.serve(key, &authority).await,
        Some(AdminCommand::Backups(command)) => {
            let _lock = command.needs_data_dir().then(|| args.lock_data_dir()).transpose()?;
            return command.run(&args.config(key)?).await;
        }
        Some(AdminCommand::Token { role, node, ttl }) => {
            authority.token(*role, node, **ttl)?.expose()
        }
        Some(AdminCommand::AdminKey { tenant }) => args.admin_key(&authority, tenant).await?,
    };
    output::write(format!("{secret}\n").as_bytes())
}

impl Args {
    /// A subcommand reads the running scheduler's config file, but a person reads its output, so it
    /// ignores the file's log and trace settings.
    pub fn telemetry(&self) -> TelemetryConfig {
        match self.command {
            None => self.monitoring.telemetry("scheduler", &self.name),
            Some(_) => TelemetryConfig::default(),
        }
    }

    async fn serve(&self, key: ClusterKey, authority: &Authority) -> Result<()> {
        let file = &self.file;
        let _lock = self.lock_data_dir()?;
        let identity = authority.identity(Role::Scheduler, &self.name)?;
        let probes = self.monitoring.listen(&["scheduler"], file.setting("metrics_listen")).await?;
        probes.add(
            "node",
            Node { data_dir: self.data_dir.clone(), identity: Some(identity.clone()) },
        );
        let (dialer, http_client) = (Dialer::secure(&identity), self.outbound.http_client()?);
        let config = Config { dialer, http_client, ..self.config(key)? };
        let others = self.founders.iter().filter(|(name, _)| *name != self.name);
        let others: Vec<_> = others.map(|(_, address)| address.clone()).collect();
        identity.check_cluster(&others).await.with_context(|| file.setting("cluster_key_file"))?;
        let listener = values::bind(self.listen, file)?;
        info!("scheduler {} listens on {}", self.name, listener.local_addr()?);

        let scheduler = Scheduler::start(config).await?;
        probes.add("scheduler", scheduler.clone());
        let mut signals = Signals::catch()?;
        let (routes, stop) = (scheduler.routes(), CancellationToken::new());
        let routes = routes.add_service(authority.service());
        let server =
            tokio::spawn(Listener::secure(listener, &identity).serve(routes, stop.clone()));
        let outcome = tokio::select! {
            () = signals.next() => Ok(()),
            failure = scheduler.failed() => Err(failure.into()),
            never = identity.renew_by(authority) => match never {},
        };
        // The next leader needs this node's vote, so the server keeps running during the handover.
        scheduler.shutdown().await;
        stop.cancel();
        server.await?;
        outcome
    }

    fn lock_data_dir(&self) -> Result<DataDir> {
        DataDir::open(&self.data_dir).with_context(|| self.file.setting("data_dir"))
    }

    fn config(&self, key: ClusterKey) -> Result<Config> {
        let store = StoreConfig::from_env(&self.store).and_then(Store::open);
        let store = store.with_context(|| self.file.setting("store"))?;
        let defaults =
            self.backups.apply(Config::new(self.data_dir.join(SCHEDULER_DIR), store, key));
        let config = Config {
            name: self.name.clone(),
            founders: BTreeMap::from_iter(self.founders.clone()),
            heartbeat: self.heartbeat_ms.map_or(defaults.heartbeat, Duration::from_millis),
            election_timeout: (self.election_timeout_ms)
                .map_or(defaults.election_timeout, Duration::from_millis),
            lease: self.lease_s.map_or(defaults.lease, Duration::from_secs),
            unreachable_after: (self.unreachable_after_s)
                .map_or(defaults.unreachable_after, Duration::from_secs),
            collect_grace: Duration::from_secs(self.collect_grace_s.into()),
            checkpoint_s: self.checkpoint_s.map_or(defaults.checkpoint_s, NonZero::new),
            ..defaults
        };
        let mut addresses = Vec::from_iter(config.founders.values());
        addresses.sort();
        addresses.dedup();
        ensure!(
            addresses.len() == self.founders.len(),
            "{}: each needs a name and an address of its own",
            self.file.setting("founders")
        );
        ensure!(
            config.election_timeout >= config.heartbeat * 5,
            "{}: it must be at least five heartbeats",
            self.file.setting("election_timeout_ms")
        );
        Ok(config)
    }

    async fn admin_key(&self, authority: &Authority, tenant: &str) -> Result<String> {
        let mut own = self.listen;
        if own.ip().is_unspecified() {
            own.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let founders = self.founders.iter().map(|(_, address)| address.clone());
        let endpoints = Vec::from_iter([own.to_string()].into_iter().chain(founders));
        let dialer = Dialer::secure(&authority.identity(Role::Scheduler, &self.name)?);
        let mut admin = AdminClient::new(Schedulers::new(&dialer, &endpoints)?);
        let key = ApiKey::random();
        let record = cluster::ApiKey {
            digest: key.digest().to_vec().into(),
            tenant: tenant.into(),
            admin: true,
            description: format!("made on {}", self.name),
            ..Default::default()
        };
        let deadline = Instant::now() + LEADER_TIMEOUT;
        loop {
            match admin.add_key(record.clone()).await.map_err(Error::from) {
                Ok(_) => return Ok(key.expose().to_owned()),
                Err(error) if error.code.retryable() && Instant::now() < deadline => {
                    sleep(Duration::from_millis(100)).await;
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
}
