//! The egress root, whose key stays here, and the intermediates that workers are lent.

use std::time::{Duration, SystemTime};

use coppice_proto::{
    Code, Result,
    cluster::{EgressAuthority, EgressTrust},
    network::authority,
};
use coppice_storage::ClusterKey;

use super::Leader;
use crate::{
    raft::Replica,
    stored::{Command, EgressRoot},
};

pub const KEY_LABEL: &str = "egress root";
/// Certificates follow the wall clock, which can jump while a sleep does not.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);

/// Gives the cluster its root, unless it has one.
pub async fn found(replica: &Replica, cluster_key: &ClusterKey) -> Result<()> {
    if replica.peek(|ledger| ledger.header.egress_root.is_some()) {
        return Ok(());
    }
    let EgressAuthority { certificate, key, expires_at_s } =
        authority::new_root(SystemTime::now())?;
    let key = cluster_key.seal(KEY_LABEL, &key).into();
    replica.commit(Command::FoundEgress(EgressRoot { certificate, key, expires_at_s })).await
}

impl Leader {
    /// The root's certificate with a new intermediate, and the time to renew that.
    pub(super) fn lend_trust(&self) -> Result<(EgressTrust, SystemTime)> {
        let EgressRoot { certificate, key, expires_at_s } =
            self.replica.peek(|ledger| ledger.header.egress_root.clone()).unwrap_or_default();
        let key = self.config.cluster_key.open(KEY_LABEL, &key);
        let key = key.map_err(|why| Code::Internal.because(format!("the egress root: {why}")))?;
        let root = EgressAuthority { certificate, key: key.into(), expires_at_s };
        let (now, life) = (SystemTime::now(), self.config.intermediate_life);
        let intermediate = Some(authority::issue(&root, now, life)?);
        Ok((EgressTrust { root: root.certificate, intermediate }, now + life / 4))
    }
}

pub async fn sleep_until(time: SystemTime) {
    while let Ok(left) = time.duration_since(SystemTime::now()) {
        tokio::time::sleep(left.min(LONGEST_SLEEP)).await;
    }
}
