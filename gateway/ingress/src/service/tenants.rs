//! Tenants and their keys.

use std::sync::Arc;

use coppice_proto::{
    ApiKey, Code, Result,
    api::{Key, NewKey, Page, Tenant},
    cluster::{self, Empty, KeyRequest, ListKeysRequest},
};

use super::{
    auth::Auth,
    caller::Caller,
    check,
    leader::{Leader, RetryPolicy, call},
};

pub struct Tenants {
    pub(super) leader: Leader,
    pub(super) auth: Arc<Auth>,
}

impl Tenants {
    pub async fn list(&self, caller: &Caller) -> Result<Page<Tenant>> {
        caller.require_admin()?;
        let all =
            call!(self.leader.admin().list_tenants, caller, RetryPolicy::Always, Empty {}).await?;
        Ok(Page::new(all.items, None))
    }

    pub async fn get(&self, caller: &Caller, name: &str) -> Result<Tenant> {
        let mut all = self.list(caller).await?.items.into_iter();
        all.find(|tenant| tenant.name == name)
            .ok_or_else(|| Code::NotFound.because(format!("there is no tenant {name:?}")))
    }

    pub async fn set(&self, caller: &Caller, tenant: cluster::Tenant) -> Result<Tenant> {
        caller.require_admin()?;

        Ok(call!(self.leader.admin().set_tenant, caller, RetryPolicy::Always, tenant).await?.into())
    }

    /// The secret is generated here and returned only to the caller. The scheduler gets its digest.
    pub async fn create_key(&self, caller: &Caller, key: cluster::ApiKey) -> Result<NewKey> {
        caller.require_admin()?;

        let secret = ApiKey::random();
        let record = cluster::ApiKey { digest: secret.digest().to_vec().into(), ..key };
        let key = call!(self.leader.admin().add_key, caller, RetryPolicy::Always, record).await?;
        Ok(NewKey::new(key, &secret))
    }

    pub async fn keys(&self, caller: &Caller, tenant: Option<String>) -> Result<Page<Key>> {
        caller.require_admin()?;
        let request = ListKeysRequest { tenant, digest: None };
        let keys =
            call!(self.leader.admin().list_keys, caller, RetryPolicy::Always, request).await?;
        Ok(Page::new(keys.items, None))
    }

    pub async fn revoke_key(&self, caller: &Caller, id: String) -> Result<()> {
        caller.require_admin()?;
        if ApiKey::new(&id).is_well_formed() {
            return Err(check::invalid(
                "give the key's id, as the list of keys has it, not its secret",
            ));
        }
        let request = KeyRequest { id: id.clone() };
        call!(self.leader.admin().revoke_key, caller, RetryPolicy::IfKeyed, request).await?;
        // The watch may lag, and the caller's next request must find the key gone.
        self.auth.revoke(&id);
        Ok(())
    }
}
