//! Tenants, with their quotas, defaults and maxima. A method that names or lists tenants needs an
//! admin key.

use coppice_proto::api::{Page, SetDefaults, SetMaxima, SetQuota, Tenant};
use reqwest::Method;

use crate::{Client, Result};

impl Client {
    pub async fn tenants(&self) -> Result<Vec<Tenant>> {
        Ok(self.get(&["cluster", "tenants"])?.send_json::<Page<_>>().await?.items)
    }

    pub async fn tenant(&self, name: &str) -> Result<Tenant> {
        self.get(&["cluster", "tenants", name])?.send_json().await
    }

    /// Makes the tenant, or replaces its quota and `checkpoint_s`. To change only some of them,
    /// start from `SetQuota::from(tenant)`.
    pub async fn set_tenant(&self, name: &str, quota: &SetQuota) -> Result<Tenant> {
        self.request(Method::PUT, &["cluster", "tenants", name])?.json(quota).send_json().await
    }

    /// The tenant that the client's key belongs to.
    pub async fn own_tenant(&self) -> Result<Tenant> {
        self.get(&["tenant"])?.send_json().await
    }

    /// Replaces the defaults of the key's own tenant. To change only some of them, start from
    /// `SetDefaults::from(tenant.defaults)`.
    pub async fn set_own_defaults(&self, defaults: &SetDefaults) -> Result<Tenant> {
        self.request(Method::PUT, &["tenant", "defaults"])?.json(defaults).send_json().await
    }

    /// As [`Self::set_own_defaults`], for any tenant.
    pub async fn set_defaults(&self, tenant: &str, defaults: &SetDefaults) -> Result<Tenant> {
        let path = ["cluster", "tenants", tenant, "defaults"];
        self.request(Method::PUT, &path)?.json(defaults).send_json().await
    }

    /// Replaces a tenant's maxima. The timers of its sandboxes are shortened to fit.
    pub async fn set_maxima(&self, tenant: &str, maxima: &SetMaxima) -> Result<Tenant> {
        let path = ["cluster", "tenants", tenant, "maxima"];
        self.request(Method::PUT, &path)?.json(maxima).send_json().await
    }
}
