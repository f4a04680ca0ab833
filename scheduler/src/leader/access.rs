//! Plans for the calls that change what sandboxes may reach, and the wait for them to take hold.

use std::time::Duration;

use coppice_proto::{
    Call, Code, Result,
    cluster::{self, Network, PutSecretRequest, Route, SecretValue, SetNetworkRequest},
    network::{Policy, check_secret},
};
use tokio::time::{Instant, timeout};

use super::{Leader, validate};
use crate::{
    feed::Topic,
    ledger::{Index, Ledger},
    stored::{Command, Outbound, Sandbox, SetNetwork, SetSecret},
};

const SECRETS_PER_TENANT: usize = 1000;
/// Long enough for a worker to give up on a stuck gateway and start another.
const ENFORCING: Duration = Duration::from_secs(60);
/// Nothing announces that a worker has become unreachable.
const ROLL_CALL: Duration = Duration::from_millis(500);

/// Checks a policy, and that each secret in it exists and may go where it is sent.
pub fn outbound(ledger: &Ledger, tenant: &str, network: Network) -> Result<Outbound> {
    let policy = Policy::parse(&network)?;
    for name in policy.secrets() {
        let secret = ledger.secret(tenant, name).map_err(|missing| {
            let why = missing.message;
            Code::InvalidRequest.because(format!("network.credentials: {why}; set it first"))
        })?;
        policy.check_use_of_secret(name, &secret.about.hosts)?;
    }
    Ok(Outbound { secrets: policy.secrets().into_iter().map(Into::into).collect(), network })
}

impl Leader {
    pub async fn set_network(&self, call: &Call, request: &SetNetworkRequest) -> Result<Route> {
        let plan = |ledger: &Ledger| {
            let sandbox = ledger.live_sandbox(&call.tenant, &request.sandbox)?.id;
            let network = request.network.clone().unwrap_or_default();
            let outbound = outbound(ledger, &call.tenant, network)?;
            Ok(Command::SetNetwork(SetNetwork { sandbox, outbound }))
        };
        let route = self.at_once(call, plan).await?.into_route()?;
        let id = route.sandbox.as_ref().map_or("", |sandbox| &sandbox.id);
        self.enforced(self.replica.peek(|ledger| ledger.sandboxes.get(id))).await?;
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
        let value = self.config.cluster_key.seal(&label(tenant, &name), value.as_bytes()).into();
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
        self.at_once(call, plan).await?;
        let stored = self.replica.peek(|ledger| ledger.secret(tenant, &name));
        self.enforced(self.replica.peek(|ledger| ledger.users_of_secret(tenant, &name))).await?;
        // It has been set, even if another call has deleted it since.
        Ok(stored.map_or(cluster::Secret { name, ..Default::default() }, |secret| secret.about))
    }

    pub async fn delete_secret(&self, call: &Call, name: &str) -> Result<()> {
        let tenant = &call.tenant;
        let plan =
            |ledger: &Ledger| Ok(Command::DeleteSecret(ledger.secret(tenant, name)?.about.name));
        self.at_once(call, plan).await?;
        self.end_builds_using(tenant, name).await;
        self.enforced(self.replica.peek(|ledger| ledger.users_of_secret(tenant, name))).await
    }

    pub async fn list_secrets(&self, call: &Call) -> Result<Vec<cluster::Secret>> {
        let read = |ledger: &Ledger| {
            ledger.secrets.find(Index::Tenant(&call.tenant)).map(|secret| secret.about).collect()
        };
        self.replica.read(read).await
    }

    /// The secrets that a policy uses, in the clear. Any that was deleted is left out.
    pub(super) fn secrets_to_send(
        &self,
        ledger: &Ledger,
        tenant: &str,
        policy: Option<&Outbound>,
    ) -> Result<Vec<SecretValue>> {
        let names = policy.into_iter().flat_map(|policy| &policy.secrets);
        let secrets = names.filter_map(|name| ledger.secret(tenant, name).ok());
        let opened = secrets.map(|secret| {
            let cluster::Secret { name, hosts, .. } = secret.about;
            let value = self.config.cluster_key.open(&label(&secret.tenant, &name), &secret.value);
            match value.ok().and_then(|value| String::from_utf8(value).ok()) {
                Some(value) => Ok(SecretValue { name, value, hosts }),
                None => Err(Code::Internal.because(format!("the secret `{name}` does not open"))),
            }
        });
        opened.collect()
    }

    /// Waits until each of these placements has ended, or is held to the access shown here.
    async fn enforced(&self, sandboxes: impl IntoIterator<Item = Sandbox>) -> Result<()> {
        let (feed, deadline) = (&self.replica.feed, Instant::now() + ENFORCING);
        let mut outcome = Ok(());
        for sandbox in sandboxes {
            let Some(placement) = sandbox.placement() else { continue };
            let changes = feed.subscribe(Topic::Sandbox(sandbox.id.clone()));
            let stands = |ledger: &Ledger| {
                let now = ledger.sandboxes.get(&sandbox.id);
                now.is_some_and(|now| now.epoch == sandbox.epoch && now.placement().is_some())
            };
            while feed.enforced(&sandbox.id) < placement.access_revision()
                && self.replica.peek(stands)
            {
                if self.presence.check_reachable(&sandbox).is_err() || Instant::now() > deadline {
                    outcome = Err(Code::WorkerUnreachable.because(format!(
                        "the change is recorded, but may not be in force for sandbox {} until \
                         worker {} answers again",
                        sandbox.id, placement.worker
                    )));
                    break;
                }
                _ = timeout(ROLL_CALL, changes.next()).await;
            }
        }
        outcome
    }
}

/// Binds a sealed value to its place, so that it cannot be passed off as another secret.
pub fn label(tenant: &str, name: &str) -> String {
    format!("secret\0{tenant}\0{name}")
}
