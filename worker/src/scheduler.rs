//! The worker's side of its conversation with the scheduler: orders in, reports out.

use std::{
    convert::Infallible,
    fs::{self, File},
    io::{ErrorKind, Write},
    path::Path,
    time::Duration,
};

use anyhow::{Result, ensure};
use coppice_proto::{
    Call, Code, Error,
    cluster::{Assignment, Hello, SandboxReport, fleet_client::FleetClient, sandbox_report::News},
};
use tonic::transport::Channel;

use crate::roster::Roster;

const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// The first orders hold every assignment of the worker.
const MAX_ORDERS_BYTES: usize = 64 << 20;

/// Follows the scheduler's orders, through any outage. Returns only if it must not follow them.
pub async fn attend(
    scheduler: Channel,
    hello: Hello,
    data_dir: &Path,
    roster: &Roster,
) -> Result<Infallible> {
    let mut fleet = FleetClient::new(scheduler).max_decoding_message_size(MAX_ORDERS_BYTES);
    loop {
        match fleet.attend(hello.clone()).await {
            Ok(mut stream) => {
                while let Ok(Some(orders)) = stream.get_mut().message().await {
                    if orders.complete {
                        belong_to(&orders.cluster_id, data_dir)?;
                    }
                    roster.obey(orders)?;
                }
            }
            Err(status) => tracing::warn!("reaching the scheduler: {}", status.message()),
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

/// Another cluster would know none of this worker's sandboxes, and have their disks swept away.
fn belong_to(cluster: &str, data_dir: &Path) -> Result<()> {
    let path = data_dir.join("cluster");
    match fs::read_to_string(&path) {
        Ok(own) => ensure!(
            own == cluster,
            "{} belongs to cluster {own}, but the scheduler is of cluster {cluster}; \
             bring back that scheduler's data, or give the worker an empty folder",
            data_dir.display()
        ),
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let mut file = tempfile::NamedTempFile::new_in(data_dir)?;
            file.write_all(cluster.as_bytes())?;
            file.as_file().sync_all()?;
            file.persist(path)?;
            File::open(data_dir)?.sync_all()?;
        }
        Err(error) => return Err(error.into()),
    }
    Ok(())
}

#[derive(Clone)]
pub struct Reporter(pub Channel);

impl Reporter {
    /// Returns once the scheduler has committed the news, or refused it.
    pub async fn report(&self, about: &Assignment, news: News) {
        let Assignment { sandbox, tenant, epoch, operation, .. } = about;
        let traceparent = operation.as_ref().map(|it| it.traceparent.clone()).unwrap_or_default();
        let call = Call { tenant: tenant.clone(), traceparent, ..Call::default() };
        let report = SandboxReport { sandbox: sandbox.clone(), epoch: *epoch, news: Some(news) };
        let mut fleet = FleetClient::new(self.0.clone());
        while let Err(error) = fleet.report(call.request(report.clone())).await.map_err(Error::from)
        {
            if !matches!(error.code, Code::Unavailable | Code::Internal) {
                return tracing::debug!("the scheduler refused a report: {error}");
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_serves_one_cluster_for_ever() {
        let dir = tempfile::tempdir().unwrap();
        belong_to("cla", dir.path()).unwrap();
        belong_to("cla", dir.path()).unwrap();
        let error = belong_to("clb", dir.path()).unwrap_err().to_string();
        assert!(error.contains("belongs to cluster cla"), "{error}");
    }
}
