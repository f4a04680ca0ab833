//! A tenant's defaults, which the tenant may set, and its maxima, which only an admin may.

use coppice_proto::{
    Result,
    api::{SetDefaults, SetMaxima, Tenant},
    cluster::{GetTenantRequest, SetDefaultsRequest, SetMaximaRequest},
};

use super::{
    caller::Caller,
    leader::{Leader, RetryPolicy, call},
};

pub struct TenantSettings {
    pub(super) leader: Leader,
}

impl TenantSettings {
    pub async fn own(&self, caller: &Caller) -> Result<Tenant> {
        let request = GetTenantRequest { tenant: caller.tenant().into() };
        let status =
            call!(self.leader.tenant_settings().get_tenant, caller, RetryPolicy::Always, request);
        Ok(status.await?.into())
    }

    pub async fn set_defaults(
        &self,
        caller: &Caller,
        tenant: &str,
        defaults: SetDefaults,
    ) -> Result<Tenant> {
        if tenant != caller.tenant() {
            caller.require_admin()?;
        }
        let request =
            SetDefaultsRequest { tenant: tenant.into(), defaults: Some(defaults.try_into()?) };
        let status =
            call!(self.leader.tenant_settings().set_defaults, caller, RetryPolicy::Always, request);
        Ok(status.await?.into())
    }

    pub async fn set_maxima(
        &self,
        caller: &Caller,
        tenant: String,
        maxima: SetMaxima,
    ) -> Result<Tenant> {
        caller.require_admin()?;
        let request = SetMaximaRequest { tenant, maxima: Some(maxima.into()) };
        let status =
            call!(self.leader.tenant_settings().set_maxima, caller, RetryPolicy::Always, request);
        Ok(status.await?.into())
    }
}
