//! Reports a sandbox's events to the scheduler.

use coppice_mesh::Schedulers;
use coppice_proto::{
    Call, Code, Error, Result,
    cluster::{
        Assignment, ReclaimRequest, SandboxReport, fleet_client::FleetClient,
        sandbox_report::Payload,
    },
};
use tonic::Status;

use super::backoff::Jitter;

pub struct Reporter {
    fleet: FleetClient<Schedulers>,
    jitter: Jitter,
}

impl Reporter {
    pub fn new(schedulers: Schedulers, jitter: Jitter) -> Self {
        Self { fleet: FleetClient::new(schedulers), jitter }
    }

    /// Retries until a leader has committed the report, or refused it.
    pub async fn report(&self, about: &Assignment, payload: Payload) -> Result<()> {
        self.report_in(Call::default(), about, payload).await
    }

    /// As [`Self::report`], with the trace context and request id of `call`.
    pub async fn report_in(&self, call: Call, about: &Assignment, payload: Payload) -> Result<()> {
        let Assignment { sandbox, tenant, epoch, .. } = about;
        let call = Call { tenant: tenant.clone(), ..call };
        let report =
            SandboxReport { sandbox: sandbox.clone(), epoch: *epoch, payload: Some(payload) };
        let send = || {
            let (mut fleet, request) = (self.fleet.clone(), call.request(report.clone()));
            async move { fleet.report(request).await }
        };
        self.call_with_retry(send).await
    }

    /// Offers a restored cluster the record in this assignment, until a leader takes or refuses it.
    pub async fn reclaim(&self, assignment: &Assignment) -> Result<()> {
        let send = || {
            let (mut fleet, record) = (self.fleet.clone(), assignment.record.clone());
            async move { fleet.reclaim(ReclaimRequest { record }).await }
        };
        self.call_with_retry(send).await
    }

    async fn call_with_retry<T, F: Future<Output = Result<T, Status>>>(
        &self,
        send: impl Fn() -> F,
    ) -> Result<()> {
        let mut backoff = self.jitter.backoff();
        while let Some(error) = send().await.err().map(Error::from) {
            if is_refusal(error.code) {
                tracing::debug!("the scheduler refused a report: {error}");
                return Err(error);
            }
            backoff.wait().await;
        }
        Ok(())
    }
}

/// Other callers retry a stale epoch after looking the sandbox up again. A report is about one
/// epoch, so for it the refusal is final.
pub fn is_refusal(code: Code) -> bool {
    code == Code::StaleEpoch || !(code.retryable() || code == Code::Internal)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_final_refusal_ends_the_retries_of_a_report() {
        assert!(![Code::NoLeader, Code::Unavailable, Code::Internal].into_iter().any(is_refusal));
        assert!([Code::StaleEpoch, Code::NotFound, Code::Unauthorized].into_iter().all(is_refusal));
    }
}
