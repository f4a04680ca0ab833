//! Tenants, their quotas, and the API keys that operators make for them.

use std::sync::Arc;

use coppice_proto::{
    Call, Code, Idempotency, Result, TenantId,
    cluster::{self, ApiKey, ListKeysRequest, TenantStatus},
};

use super::{
    child_keys::{check_limits, finish_revocation, secret_was_shown},
    context::Context,
    proposer::Proposer,
    revocations::RevocationLogger,
    validate,
};
use crate::{
    ledger::{Index, Ledger, Usage, key_id, with_id},
    raft::now_ms,
    stored::{AddKey, Command, SetTenant, Tenant},
};

pub struct Tenants {
    cx: Arc<Context>,
    proposer: Arc<Proposer>,
    revocations: Arc<RevocationLogger>,
}

impl Tenants {
    pub fn new(
        cx: &Arc<Context>,
        proposer: &Arc<Proposer>,
        revocations: &Arc<RevocationLogger>,
    ) -> Self {
        Self { cx: cx.clone(), proposer: proposer.clone(), revocations: revocations.clone() }
    }

    pub async fn set_tenant(&self, tenant: cluster::Tenant) -> Result<TenantStatus> {
        let (call, quota) = (acting_for(&tenant.name)?, tenant.quota.unwrap_or_default());
        if quota.requests_per_second == Some(0) {
            let message = "requests_per_second must be at least 1, or null for no limit";
            return Err(Code::InvalidRequest.because(message));
        }
        let set = SetTenant {
            quota,
            data_key: self.cx.keys.new_data_key(),
            checkpoint_s: tenant.checkpoint_s,
        };
        self.cx.replica.propose(&call, Command::SetTenant(set)).await?;
        Ok(self.cx.replica.read_local(|ledger| status(ledger, tenant)))
    }

    pub async fn list_tenants(&self) -> Result<Vec<TenantStatus>> {
        let read =
            |ledger: &Ledger| ledger.tenants.all().map(|it| status(ledger, it.into())).collect();
        self.cx.replica.read(read).await
    }

    /// Adds an API key whose secret this process holds. Does nothing if the key is already there.
    pub async fn add_api_key(
        &self,
        tenant: &TenantId,
        key: &coppice_proto::ApiKey,
        admin: bool,
    ) -> Result<()> {
        let digest = key.digest().to_vec().into();
        let key = ApiKey { digest, tenant: tenant.to_string(), admin, ..ApiKey::default() };
        let known = self.cx.replica.read(|ledger| ledger.key(&key_id(&key.digest))).await?;
        if known.is_ok_and(|known| known.tenant == key.tenant && known.admin == admin) {
            return Ok(());
        }
        self.store_key(key, None).await
    }

    /// Repeating this changes nothing.
    pub async fn add_key(&self, call: &Call, key: ApiKey) -> Result<ApiKey> {
        let id = key_id(&key.digest);
        let is_known = |ledger: &Ledger| match ledger.key(&id) {
            Ok(known)
                if (&known.digest, &known.tenant, known.admin)
                    == (&key.digest, &key.tenant, key.admin) =>
            {
                Ok(true)
            }
            Ok(_) => Err(Code::Conflict.because(format!("key {id} is already in other use"))),
            Err(_) => validate::key(&key, now_ms()).and(check_limits(ledger, &key)).map(|()| false),
        };
        if !self.cx.replica.read(is_known).await?? {
            // The receipt is stored under the new key's tenant. A NUL prefix keeps it apart from
            // that tenant's own idempotency keys, since clients cannot send one.
            let apart = |it: Idempotency| Idempotency { key: format!("\0{}", it.key), ..it };
            self.store_key(key, call.idempotency.clone().map(apart)).await?;
        }
        self.cx.replica.read_local(|ledger| ledger.key(&id)).map_err(|_| secret_was_shown())
    }

    async fn store_key(&self, key: ApiKey, idempotency: Option<Idempotency>) -> Result<()> {
        let add = AddKey {
            digest: key.digest,
            admin: key.admin,
            data_key: self.cx.keys.new_data_key(),
            description: Some(key.description),
            created_ms: Some(now_ms()),
            expires_ms: key.expires_unix_ms,
        };
        let call = Call { idempotency, ..acting_for(&key.tenant)? };
        self.cx.replica.propose(&call, Command::AddKey(add)).await.map(drop)
    }

    /// Oldest first.
    pub async fn list_keys(&self, request: &ListKeysRequest) -> Result<Vec<ApiKey>> {
        let read = |ledger: &Ledger| match (&request.digest, &request.tenant) {
            (Some(digest), _) => {
                Vec::from_iter(ledger.key(&key_id(digest)).ok().filter(|it| it.digest == digest))
            }
            (None, Some(tenant)) => ledger.keys.find(Index::Tenant(tenant)).collect(),
            (None, None) => ledger.long_lived_keys(),
        };
        let mut keys = self.cx.replica.read(read).await?;
        keys.retain(|key| request.enforces_grants || key.grant.is_none());
        keys.sort_by_key(|key| key.created_unix_ms);
        Ok(keys.into_iter().map(with_id).collect())
    }

    pub async fn revoke_key(&self, id: &str) -> Result<()> {
        let plan = |ledger: &Ledger| ledger.key(id).map(|_| Command::RevokeKey(id.to_owned()));
        self.proposer.propose_now(&Call::default(), plan).await?;
        finish_revocation(&self.cx, &self.revocations, id).await
    }
}

fn acting_for(tenant: &str) -> Result<Call> {
    Ok(Call { tenant: tenant.parse::<TenantId>()?.into(), ..Call::default() })
}

pub fn status(ledger: &Ledger, tenant: cluster::Tenant) -> TenantStatus {
    let Usage { sandboxes, vcpus, memory_mib, snapshots } = ledger.usage_of(&tenant.name);
    let Tenant { defaults, maxima, .. } = ledger.tenants.get(&tenant.name).unwrap_or_default();
    let volume_bytes = ledger.volumes.usage_of(&tenant.name).bytes();
    TenantStatus {
        tenant: Some(tenant),
        sandboxes,
        vcpus,
        memory_mib,
        snapshots,
        volume_bytes,
        defaults,
        maxima,
    }
}

impl From<Tenant> for cluster::Tenant {
    fn from(tenant: Tenant) -> Self {
        Self {
            name: tenant.id,
            quota: Some(tenant.quota.unwrap_or_default()),
            checkpoint_s: tenant.checkpoint_s,
        }
    }
}
