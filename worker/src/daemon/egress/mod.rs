//! Supervises the egress gateway, and keeps its certificates and blocked addresses up to date.

mod addresses;

use std::{convert::Infallible, path::Path, time::Duration};

use anyhow::Result;
use coppice_egress::{Egress, Error, FlowCounts};
use coppice_proto::{
    cluster::{EgressAuthority, EgressTrust},
    network::{IpNet, ProxyUrl, authority},
};
use tokio::{
    sync::{Mutex, watch},
    time::timeout,
};

pub use self::addresses::FleetAddresses;
use super::supervisor::{Daemon, DaemonCommand, RunningDaemon, Supervisor};
use crate::sys::process::Process;

/// The delay between attempts to reach a gateway, so that one that cannot start does not use up a
/// CPU.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// A stuck gateway must not hold up the worker's other metrics.
const COUNT_TIMEOUT: Duration = Duration::from_secs(1);

impl Daemon for Egress {
    const NAME: &str = "egress";
    /// The gateway parses what guests send, so it must not hold the bucket's credentials.
    const ENVIRONMENT: Option<&[&str]> = Some(&["COPPICE_LOG", "SSL_CERT_FILE", "SSL_CERT_DIR"]);
    const REPLACEABLE: bool = true;

    async fn connect(socket: &Path) -> Result<Self> {
        Ok(Self::connect(socket).await?)
    }

    async fn retire_if_unused(&self) -> Result<bool> {
        let unused = self.attachments().await?.is_empty();
        if unused {
            self.retire().await?;
        }
        Ok(unused)
    }
}

pub struct Gateway {
    pub supervisor: Supervisor<Egress>,
    pub fleet: FleetAddresses,
    /// The gateway has this URL from its command line, but without the login.
    proxy: Option<ProxyUrl>,
    /// Absent until the scheduler's first assignments.
    trust: watch::Sender<Option<EgressTrust>>,
    /// The process that was last configured, and the settings that it was given.
    configured: Mutex<Option<(Process, GatewaySettings)>>,
}

#[derive(PartialEq)]
struct GatewaySettings {
    intermediate: Option<EgressAuthority>,
    fleet: Vec<IpNet>,
}

impl Gateway {
    pub fn new(
        command: DaemonCommand,
        data_dir: &Path,
        fleet: FleetAddresses,
        proxy: Option<ProxyUrl>,
    ) -> Self {
        let supervisor = Supervisor::new(command, data_dir);
        Self {
            supervisor,
            fleet,
            proxy,
            trust: watch::Sender::default(),
            configured: Mutex::default(),
        }
    }

    pub fn set_trust(&self, trust: EgressTrust) {
        self.trust.send_replace(Some(trust));
    }

    /// The egress root CA's certificate, in PEM, for guests to trust.
    pub async fn root(&self) -> Result<String> {
        let mut trust = self.trust.subscribe();
        let trust = trust.wait_for(Option::is_some).await?;
        Ok(trust.iter().map(|trust| authority::pem(&trust.root)).collect())
    }

    /// Returns a running gateway that has the latest intermediate CA, the fleet's addresses and the
    /// proxy's login.
    pub async fn get(&self) -> Result<RunningDaemon<Egress>> {
        let mut configured = self.configured.lock().await;
        let gateway = self.supervisor.get().await?;
        let intermediate = self.trust.borrow().as_ref().and_then(|it| it.intermediate.clone());
        let latest = GatewaySettings { intermediate, fleet: self.fleet.ranges.borrow().clone() };
        if configured
            .as_ref()
            .is_none_or(|(process, applied)| process.has_exited() || *applied != latest)
        {
            if let Some(intermediate) = latest.intermediate.clone() {
                gateway.kill_if_stuck(gateway.client.set_authority(intermediate).await)?;
            }
            if let Some(proxy) = &self.proxy {
                gateway.kill_if_stuck(gateway.client.set_proxy_login(proxy.login.clone()).await)?;
            }
            // An adopted gateway keeps its old list until this process has a new one.
            if !latest.fleet.is_empty() {
                gateway.kill_if_stuck(gateway.client.set_fleet(&latest.fleet).await)?;
            }
            *configured = Some((gateway.process.clone(), latest));
        }
        Ok(gateway)
    }

    /// Restarts the gateway whenever it exits, and sends it each change of intermediate CA or
    /// addresses.
    pub async fn supervise(&self) -> Infallible {
        let (mut trust, mut fleet) = (self.trust.subscribe(), self.fleet.ranges.subscribe());
        loop {
            match self.get().await {
                Ok(gateway) => tokio::select! {
                    _ = trust.changed() => continue,
                    _ = fleet.changed() => continue,
                    () = gateway.process.exited() => {
                        tracing::warn!("the egress gateway ended; starting another");
                    }
                },
                Err(error) => tracing::error!(
                    "guests have no network, as the egress gateway is down: {error:#}"
                ),
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    pub async fn detach(&self, name: &str) -> Result<()> {
        let gateway = self.supervisor.get().await?;
        match gateway.kill_if_stuck(gateway.client.detach(name).await) {
            // A dead gateway has no attachments.
            Err(error) if error.is_gone() => Ok(()),
            result => Ok(result?),
        }
    }

    /// Returns `None` if no gateway answers.
    pub async fn count_flows(&self) -> Option<FlowCounts> {
        let count = async { self.supervisor.current().await?.client.count_flows().await.ok() };
        timeout(COUNT_TIMEOUT, count).await.ok()?
    }

    /// The names that a guest has looked up, to store with its snapshot. A failure gives an empty
    /// list, since the snapshot works without them.
    pub async fn lookups(&self, name: &str) -> Vec<String> {
        let Ok(gateway) = self.supervisor.get().await else { return Vec::new() };
        gateway.kill_if_stuck(gateway.client.lookups(name).await).unwrap_or_default()
    }
}

impl RunningDaemon<Egress> {
    /// Kills a gateway that has stopped answering, as it may still pass traffic by old rules.
    pub fn kill_if_stuck<T>(&self, outcome: Result<T, Error>) -> Result<T, Error> {
        if matches!(outcome, Err(Error::Stuck)) {
            self.process.kill();
        }
        outcome
    }
}
