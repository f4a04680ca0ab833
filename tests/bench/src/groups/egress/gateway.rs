//! A real `coppice egress`, with the benchmark in the place of its worker.

use anyhow::{Context, Result, bail};
use coppice_egress::{Access, Attach, Egress, Sockets};
use coppice_proto::network::{Credential, Network, SecretValue};
use coppice_tests::{Settings, eventually, host::Process};
use tokio::process::{Child, Command};

use super::origin::{NAME, Origin, PLAIN_PORT, TLS_PORT, TOKEN, intermediate};

pub struct Gateway {
    egress: Egress,
    child: Child,
}

impl Gateway {
    /// Every setting but the limit on bandwidth is as it comes.
    pub async fn start(origin: &Origin) -> Result<Self> {
        let (socket, mut command) =
            (origin.path("egress.sock"), Command::new(&Settings::get().binary));
        command.args(["egress", "--egress-mbit", "0", "--resolver", "127.0.0.1"]);
        command.arg("--socket").arg(&socket).arg("--upstream-ca").arg(origin.root_file());
        let mut child = origin.spawn(command.env_clear().env("COPPICE_LOG", "warn"))?;
        let egress = eventually("the gateway to start", async || match child.try_wait()? {
            Some(status) => bail!("it ended, {status}"),
            None => Ok(Egress::connect(&socket).await.ok()),
        });
        let egress = egress.await?;
        egress.set_authority(intermediate(&origin.root)?).await?;
        Ok(Self { egress, child })
    }

    /// Its policy relays the origin's plain port, and sets a credential on its other.
    pub async fn attach(&self, name: String, sockets: Sockets) -> Result<()> {
        let allow = [Origin::address(PLAIN_PORT).to_string(), format!("{NAME}:{TLS_PORT}")];
        let credential = Credential {
            host: NAME.into(),
            header: "Authorization".into(),
            value: "${secret.TOKEN}".into(),
            ..Credential::default()
        };
        let network = Network {
            allow: allow.iter().map(|rule| rule.as_str().into()).collect(),
            credentials: vec![credential],
            ..Network::default()
        };
        let secret =
            SecretValue { name: "TOKEN".into(), value: TOKEN.into(), hosts: vec![NAME.into()] };
        let access = Access { network, secrets: vec![secret] };
        Ok(self.egress.attach(Attach { name, sockets, access, lookups: Vec::new() }).await?)
    }

    pub fn process(&self) -> Result<Process> {
        self.child.id().and_then(Process::find).context("the gateway has ended")
    }
}
