//! The egress gateway, as a daemon that the worker keeps, and the certificates that go with it.

use std::{convert::Infallible, path::Path, time::Duration};

use anyhow::Result;
use coppice_egress::{Egress, Error};
use coppice_proto::{
    cluster::{EgressAuthority, EgressTrust},
    network::authority,
};
use tokio::sync::{Mutex, watch};

use crate::{
    jail::Process,
    keeper::{Daemon, DaemonCommand, Keeper, Running},
};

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
    /// Absent until the scheduler's first orders.
    trust: watch::Sender<Option<EgressTrust>>,
    /// The process that was last given an intermediate, and which.
    lent: Mutex<Option<(Process, EgressAuthority)>>,
}

impl Gateway {
    pub fn new(command: DaemonCommand, data_dir: &Path) -> Self {
        let keeper = Keeper::new(command, data_dir);
        Self { keeper, trust: watch::Sender::default(), lent: Mutex::default() }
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

    /// A gateway that runs, and has the latest intermediate.
    pub async fn get(&self) -> Result<Running<Egress>> {
        let mut lent = self.lent.lock().await;
        let gateway = self.keeper.get().await?;
        let latest = self.trust.borrow().as_ref().and_then(|trust| trust.intermediate.clone());
        let has = |latest: &EgressAuthority| {
            lent.as_ref().is_some_and(|(process, held)| !process.has_exited() && held == latest)
        };
        if let Some(latest) = latest.filter(|latest| !has(latest)) {
            gateway.vet(gateway.client.set_authority(latest.clone()).await)?;
            *lent = Some((gateway.process.clone(), latest));
        }
        Ok(gateway)
    }

    /// Starts another gateway whenever one ends, and passes each new intermediate on.
    pub async fn tend(&self) -> Infallible {
        let mut trust = self.trust.subscribe();
        loop {
            match self.get().await {
                Ok(gateway) => tokio::select! {
                    _ = trust.changed() => continue,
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
