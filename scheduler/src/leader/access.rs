//! The calls that grant and revoke access: network policies, secrets, sandboxes' tokens and nodes'
//! certificates. A change to a policy or a secret answers only once the workers enforce it.

use std::{sync::Arc, time::Duration};

use coppice_mesh::{Role, check_name};
use coppice_proto::{
    Call, Code, Result,
    cluster::{self, PutSecretRequest, Revocation, Route, SecretValue, SetNetworkRequest},
    network::check_secret,
};
use tokio::time::{Instant, timeout};

use super::{
    context::Context, fleet::Fleet, proposer::Proposer, revocations::RevocationLogger,
    templates::builds::BuildCoordinator, validate,
};
use crate::{
    feed::Topic,
    ledger::{Index, Ledger},
    raft::now_ms,
    stored::{Command, Sandbox, SetNetwork, SetSecret},
};

const SECRETS_PER_TENANT: usize = 1000;
/// Long enough for a worker to give up on a stuck gateway and start another.
const ENFORCE_TIMEOUT: Duration = Duration::from_secs(60);
/// The wait polls, because there is no notification when a worker becomes unreachable.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub struct AccessControl {
    cx: Arc<Context>,
    fleet: Arc<Fleet>,
    proposer: Arc<Proposer>,
    builds: Arc<BuildCoordinator>,
    revocations: Arc<RevocationLogger>,
}

impl AccessControl {
    pub fn new(
        cx: &Arc<Context>,
        fleet: &Arc<Fleet>,
        proposer: &Arc<Proposer>,
        builds: &Arc<BuildCoordinator>,
        revocations: &Arc<RevocationLogger>,
    ) -> Self {
        Self {
            cx: cx.clone(),
            fleet: fleet.clone(),
            proposer: proposer.clone(),
            builds: builds.clone(),
            revocations: revocations.clone(),
        }
    }

    pub async fn set_network(&self, call: &Call, request: &SetNetworkRequest) -> Result<Route> {
        let plan = |ledger: &Ledger| {
            let view = ledger.view(call)?;
            let sandbox = view.live_sandbox(&request.sandbox)?;
            let network = request.network.clone().unwrap_or_default();
            view.check_policy(&network, Some(&sandbox))?;
            let outbound = validate::outbound(ledger, &call.tenant, network)?;
            Ok(Command::SetNetwork(SetNetwork { sandbox: sandbox.id, outbound }))
        };
        let route = self.proposer.propose_now(call, plan).await?.into_route()?;
        let id = route.sandbox.as_ref().map_or("", |sandbox| &sandbox.id);
        self.wait_until_enforced(self.cx.replica.read_local(|ledger| ledger.sandboxes.get(id)))
            .await?;
        Ok(route)
    }

    pub async fn set_secret(
        &self,
        call: &Call,
        request: PutSecretRequest,
    ) -> Result<cluster::Secret> {
        let PutSecretRequest { secret, labels, only_new } = request;
        let secret = secret.unwrap_or_default();
        check_secret(&secret)?;
        labels.iter().try_for_each(|labels| validate::labels("labels", &labels.value))?;
        let (tenant, SecretValue { name, value, hosts }) = (&call.tenant, secret);
        let value = self.cx.keys.seal_secret(tenant, &name, &value);
        let set = SetSecret {
            name: name.clone(),
            hosts,
            value,
            labels,
            only_new: only_new.then_some(true),
        };
        let plan = |ledger: &Ledger| {
            let count = || ledger.secrets.keys_from(Index::Tenant(tenant), 0).count();
            if ledger.secret(tenant, &name).is_err() && count() >= SECRETS_PER_TENANT {
                return Err(Code::LimitExceeded.because(format!(
                    "a tenant may have {SECRETS_PER_TENANT} secrets; delete some first"
                )));
            }
            Ok(Command::SetSecret(set.clone()))
        };
        self.proposer.propose_now(call, plan).await?;
        let stored = self.cx.replica.read_local(|ledger| ledger.secret(tenant, &name));
        self.wait_until_enforced(
            self.cx.replica.read_local(|ledger| ledger.users_of_secret(tenant, &name)),
        )
        .await?;
        // The call succeeded even if another call has deleted the secret since.
        Ok(stored.map_or(cluster::Secret { name, ..Default::default() }, |secret| secret.info))
    }

    pub async fn delete_secret(&self, call: &Call, name: &str) -> Result<()> {
        let tenant = &call.tenant;
        let plan =
            |ledger: &Ledger| Ok(Command::DeleteSecret(ledger.secret(tenant, name)?.info.name));
        self.proposer.propose_now(call, plan).await?;
        tokio::join!(self.builds.end_builds_using(tenant, name), self.revocations.flush());
        self.wait_until_enforced(
            self.cx.replica.read_local(|ledger| ledger.users_of_secret(tenant, name)),
        )
        .await
    }

    pub async fn list_secrets(&self, call: &Call) -> Result<Vec<cluster::Secret>> {
        let read = |ledger: &Ledger| {
            ledger.grant(&call.key)?.require_whole_tenant("list secrets")?;
            Ok(ledger.secrets.find(Index::Tenant(&call.tenant)).map(|it| it.info).collect())
        };
        self.cx.replica.read(read).await?
    }

    /// Waits until each of these placements has ended, or its worker enforces its current access
    /// revision.
    async fn wait_until_enforced(
        &self,
        sandboxes: impl IntoIterator<Item = Sandbox>,
    ) -> Result<()> {
        let (feed, deadline) = (&self.cx.replica.feed, Instant::now() + ENFORCE_TIMEOUT);
        let mut outcome = Ok(());
        for sandbox in sandboxes {
            let Some(placement) = sandbox.placement() else { continue };
            let id = sandbox.id();
            let changes = feed.subscribe(Topic::Sandbox(id.clone()));
            let is_still_placed = |ledger: &Ledger| {
                let now = ledger.sandboxes.get(&sandbox.id);
                now.is_some_and(|now| now.epoch == sandbox.epoch && now.placement().is_some())
            };
            while feed.enforced(&id) < placement.access_revision()
                && self.cx.replica.read_local(is_still_placed)
            {
                if self.fleet.presence.check_reachable(&sandbox).is_err()
                    || Instant::now() > deadline
                {
                    outcome = Err(Code::WorkerUnreachable.because(format!(
                        "the change is recorded, but may not be in force for sandbox {} until \
                         worker {} answers again",
                        sandbox.id, placement.worker
                    )));
                    break;
                }
                _ = timeout(POLL_INTERVAL, changes.next()).await;
            }
        }
        outcome
    }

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
        self.cx.replica.commit(Command::RevokeNode(revocation.clone())).await?;
        self.revocations.flush().await;
        Ok(revocation)
    }

    pub async fn revoke_tokens(&self, call: &Call, id_or_name: &str) -> Result<Route> {
        let plan = |ledger: &Ledger| {
            Ok(Command::RevokeTokens(ledger.view(call)?.live_sandbox(id_or_name)?.id))
        };
        let route = self.proposer.propose_now(call, plan).await?.into_route()?;
        self.revocations.flush().await;
        Ok(route)
    }
}
