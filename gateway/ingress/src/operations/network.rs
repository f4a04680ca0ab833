//! Outbound policies, the secrets that they use, and the log of what came of them.

use coppice_proto::{
    Code, Result,
    api::{Network, NetworkRecord, Page, Sandbox, Secret, SetSecret},
    cluster::{
        Empty, SandboxRequest, SecretRequest, SecretValue, State, traffic_client::TrafficClient,
    },
};
use tokio::time::timeout;

use super::{Caller, Operations, Repeat, call, distrust, reach::refusal};

impl Operations {
    pub async fn set_network(
        &self,
        caller: &Caller,
        sandbox: String,
        network: Network,
    ) -> Result<Sandbox> {
        Ok(self.set_policy(caller, sandbox, network.try_into()?).await?.into())
    }

    /// This is not activity, and wakes nothing.
    pub async fn network_log(
        &self,
        caller: &Caller,
        sandbox: String,
    ) -> Result<Page<NetworkRecord>> {
        let request = SandboxRequest { sandbox };
        let placement =
            self.learn(call!(self.scheduler().get_sandbox, caller, Repeat::Safe, request).await?);
        let record = &placement.sandbox;
        if let Some(error) = refusal(record).filter(|_| record.state() != State::Paused) {
            return Err(error);
        }
        let busy = format!("sandbox {} is changing state, or its worker is busy", record.id);
        let again = || Code::Unavailable.because(format!("{busy}; try again"));
        let worker = self.workspace(caller, placement)?;
        let mut traffic = TrafficClient::new(worker.channel.clone());
        let log =
            timeout(self.limits.answer_time, traffic.get_network_log(worker.request(Empty {})));
        match distrust::answer(log.await.map_err(|_| again())?) {
            Err(error) if error.code == Code::StaleEpoch => Err(again()),
            Err(error) if error.code == distrust::UNSENT => Err(distrust::unreachable()),
            log => Ok(Page::new(log?.records, None)),
        }
    }

    pub async fn secrets(&self, caller: &Caller) -> Result<Page<Secret>> {
        Ok(Page::new(self.secret_records(caller).await?, None))
    }

    pub async fn set_secret(&self, caller: &Caller, name: String, secret: SetSecret) -> Result<()> {
        let request = SecretValue { name, value: secret.value, hosts: secret.hosts };
        call!(self.scheduler().set_secret, caller, Repeat::Safe, request).await.map(drop)
    }

    pub async fn delete_secret(&self, caller: &Caller, name: String) -> Result<()> {
        let request = SecretRequest { name };
        call!(self.scheduler().delete_secret, caller, Repeat::IfKeyed, request).await.map(drop)
    }
}
