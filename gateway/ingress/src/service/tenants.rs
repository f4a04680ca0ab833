//! Tenants and their quotas.

use coppice_proto::{
    Code, Result,
    api::{Page, Tenant},
    cluster::{self, Empty},
};

use super::{
    caller::Caller,
    leader::{Leader, RetryPolicy, call},
};

pub struct Tenants {
    pub(super) leader: Leader,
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
}
