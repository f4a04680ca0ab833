//! The egress gateway, as a daemon that the worker keeps, and the certificates that go with it.

mod addresses;

use std::{convert::Infallible, path::Path, time::Duration};

use anyhow::Result;
use coppice_egress::{Egress, Error};
use coppice_proto::{
    cluster::{EgressAuthority, EgressTrust},
    network::{IpNet, authority},
};
use tokio::sync::{Mutex, watch};

pub use self::addresses::Addresses;
use super::supervisor::{Daemon, DaemonCommand, Keeper, Running};
use crate::sys::process::Process;

/// Between attempts to reach a gateway, so that one that cannot start does not take a processor.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(250);

impl Daemon for Egress {
    const NAME: &str = "egress";
    /// It parses what guests send, so it must not hold the bucket's credentials.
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
    pub keeper: Keeper<Egress>,
    pub fleet: Addresses,
    /// Absent until the scheduler's first orders.
    trust: watch::Sender<Option<EgressTrust>>,
    /// The process that was last briefed, and with what.
    briefed: Mutex<Option<(Process, Briefing)>>,
}

#[derive(PartialEq)]
struct Briefing {
    intermediate: Option<EgressAuthority>,
    fleet: Vec<IpNet>,
}

impl Gateway {
    pub fn new(command: DaemonCommand, data_dir: &Path, fleet: Addresses) -> Self {
        let keeper = Keeper::new(command, data_dir);
        Self { keeper, fleet, trust: watch::Sender::default(), briefed: Mutex::default() }
    }

    pub fn set_trust(&self, trust: EgressTrust) {
        self.trust.send_replace(Some(trust));
    }

    /// The certificate for guests to trust, in PEM.
    pub async fn root(&self) -> Result<String> {
        let mut trust = self.trust.subscribe();
        let trust = trust.wait_for(Option::is_some).await?;
        Ok(trust.iter().map(|trust| authority::pem(&trust.root)).collect())
    }

    /// A gateway that runs, and has the latest intermediate and the fleet's addresses.
    pub async fn get(&self) -> Result<Running<Egress>> {
        let mut briefed = self.briefed.lock().await;
        let gateway = self.keeper.get().await?;
        let intermediate = self.trust.borrow().as_ref().and_then(|it| it.intermediate.clone());
        let latest = Briefing { intermediate, fleet: self.fleet.ranges.borrow().clone() };
        if briefed.as_ref().is_none_or(|(process, told)| process.has_exited() || *told != latest) {
            if let Some(intermediate) = latest.intermediate.clone() {
                gateway.vet(gateway.client.set_authority(intermediate).await)?;
            }
            // An adopted gateway keeps what it knows until there is something to replace that.
            if !latest.fleet.is_empty() {
                gateway.vet(gateway.client.set_fleet(&latest.fleet).await)?;
            }
            *briefed = Some((gateway.process.clone(), latest));
        }
        Ok(gateway)
    }

    /// Starts another gateway whenever one ends, and passes each new intermediate and address on.
    pub async fn tend(&self) -> Infallible {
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
                Err(error) => tracing::error!("nothing can leave this host's guests: {error:#}"),
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    pub async fn detach(&self, name: &str) -> Result<()> {
        let gateway = self.keeper.get().await?;
        match gateway.vet(gateway.client.detach(name).await) {
            // Its attachments went with it.
            Err(error) if error.is_gone() => Ok(()),
            result => Ok(result?),
        }
    }

    /// What to keep with a snapshot of a guest's memory. One can be taken without.
    pub async fn lookups(&self, name: &str) -> Vec<String> {
        let Ok(gateway) = self.keeper.get().await else { return Vec::new() };
        gateway.vet(gateway.client.lookups(name).await).unwrap_or_default()
    }
}

impl Running<Egress> {
    /// Kills a gateway that has stopped answering, as it may still pass traffic by old rules.
    pub fn vet<T>(&self, outcome: Result<T, Error>) -> Result<T, Error> {
        if matches!(outcome, Err(Error::Stuck)) {
            self.process.kill();
        }
        outcome
    }
}
