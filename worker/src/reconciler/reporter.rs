//! Tells the scheduler what has become of a sandbox.

use coppice_mesh::Schedulers;
use coppice_proto::{
    Call, Code, Error, Result,
    cluster::{Assignment, SandboxReport, fleet_client::FleetClient, sandbox_report::News},
};

use super::backoff::Jitter;

pub struct Reporter {
    fleet: FleetClient<Schedulers>,
    jitter: Jitter,
}

impl Reporter {
    pub fn new(schedulers: Schedulers, jitter: Jitter) -> Self {
        Self { fleet: FleetClient::new(schedulers), jitter }
    }

    /// Returns once a leader has committed the news, or refused it.
    pub async fn report(&self, about: &Assignment, news: News) -> Result<()> {
        self.report_in(Call::default(), about, news).await
    }

    /// The same, as part of the request that `call` names.
    pub async fn report_in(&self, call: Call, about: &Assignment, news: News) -> Result<()> {
        let Assignment { sandbox, tenant, epoch, .. } = about;
        let call = Call { tenant: tenant.clone(), ..call };
        let report = SandboxReport { sandbox: sandbox.clone(), epoch: *epoch, news: Some(news) };
        let (mut fleet, mut backoff) = (self.fleet.clone(), self.jitter.backoff());
        while let Err(error) = fleet.report(call.request(report.clone())).await.map_err(Error::from)
        {
            if is_refusal(error.code) {
                tracing::debug!("the scheduler refused a report: {error}");
                return Err(error);
            }
            backoff.wait().await;
        }
        Ok(())
    }
}

/// A stale epoch is worth another try for a caller who can look the sandbox up again. A report is
/// about that very epoch.
fn is_refusal(code: Code) -> bool {
    code == Code::StaleEpoch || !(code.retryable() || code == Code::Internal)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_verdict_ends_a_report() {
        assert!(![Code::NoLeader, Code::Unavailable, Code::Internal].into_iter().any(is_refusal));
        assert!([Code::StaleEpoch, Code::NotFound, Code::Unauthorized].into_iter().all(is_refusal));
    }
}
