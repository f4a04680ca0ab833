//! Calls that take access back.

use coppice_mesh::{Role, check_name};
use coppice_proto::{
    Call, Code, Result,
    cluster::{Revocation, Route},
};

use super::Leader;
use crate::{ledger::Ledger, raft::now_ms, stored::Command};

impl Leader {
    /// The node need not be on record, since a token can be revoked before it is ever used.
    pub async fn revoke_node(
        &self,
        Revocation { role, name, .. }: Revocation,
    ) -> Result<Revocation> {
        check_name(&name)?;
        if role.parse::<Role>()? == Role::Scheduler {
            return Err(Code::InvalidRequest.because(
                "a scheduler holds the cluster key, so only a new cluster key shuts one out",
            ));
        }
        let revocation = Revocation { role, name, until_unix_ms: now_ms() };
        self.replica.commit(Command::RevokeNode(revocation.clone())).await?;
        Ok(revocation)
    }

    pub async fn revoke_tokens(&self, call: &Call, handle: &str) -> Result<Route> {
        let plan = |ledger: &Ledger| {
            Ok(Command::RevokeTokens(ledger.live_sandbox(&call.tenant, handle)?.id))
        };
        self.at_once(call, plan).await?.into_route()
    }
}
