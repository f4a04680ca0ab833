//! Calls that take access back.

use std::time::Duration;

use coppice_mesh::{Role, check_name};
use coppice_proto::{
    Call, Code, Result,
    cluster::{Revocation, Route},
};
use tokio::time::{sleep, timeout};

use super::Leader;
use crate::{
    backup::{Archive, RevocationLog},
    ledger::Ledger,
    raft::now_ms,
    stored::{
        Command, RevokedAccess,
        revoked_access::{Subject, Tokens},
    },
};

/// How long a revocation's answer waits for the store. The revocation is in force already.
const STORE_WAIT: Duration = Duration::from_secs(1);
const STORE_RETRY: Duration = Duration::from_secs(5);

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
        self.log_revocation(Subject::Node(revocation.clone())).await;
        Ok(revocation)
    }

    pub async fn revoke_tokens(&self, call: &Call, handle: &str) -> Result<Route> {
        let plan = |ledger: &Ledger| {
            Ok(Command::RevokeTokens(ledger.live_sandbox(&call.tenant, handle)?.id))
        };
        let route = self.at_once(call, plan).await?.into_route()?;
        if let Some(sandbox) = &route.sandbox {
            let tokens =
                Tokens { sandbox: sandbox.id.clone(), generation: sandbox.token_generation };
            self.log_revocation(Subject::Tokens(tokens)).await;
        }
        Ok(route)
    }

    /// Writes a committed revocation to the store, where a restore finds it. While the store is
    /// away, this leader keeps trying in the background.
    pub(super) async fn log_revocation(&self, subject: Subject) {
        let (config, entry) = (self.config.clone(), RevokedAccess { subject: Some(subject) });
        let written = self.detach(async move {
            while let Err(error) = RevocationLog(Archive::of(&config)).append(&entry).await {
                tracing::warn!(%error, "a revocation is not in the store yet");
                sleep(STORE_RETRY).await;
            }
            Ok(())
        });
        _ = timeout(STORE_WAIT, written).await;
    }
}
