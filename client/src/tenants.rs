//! Tenants and their keys. All of it needs an admin key.

use coppice_proto::api::{CreateKey, Key, NewKey, Page, SetQuota, Tenant};
use reqwest::Method;

use crate::{Client, Result};

impl Client {
    pub async fn tenants(&self) -> Result<Vec<Tenant>> {
        Ok(self.get(&["cluster", "tenants"])?.send_json::<Page<_>>().await?.items)
    }

    pub async fn tenant(&self, name: &str) -> Result<Tenant> {
        self.get(&["cluster", "tenants", name])?.send_json().await
    }

    /// Makes the tenant, or replaces its quota and defaults. To change only some of them, start
    /// from `SetQuota::from(tenant)`.
    pub async fn set_tenant(&self, name: &str, quota: &SetQuota) -> Result<Tenant> {
        self.request(Method::PUT, &["cluster", "tenants", name])?.json(quota).send_json().await
    }

    /// The answer is the only place that the secret is ever shown.
    pub async fn create_key(&self, request: &CreateKey) -> Result<NewKey> {
        self.post(&["cluster", "keys"])?.json(request).send_json().await
    }

    /// One tenant's keys, or everyone's.
    pub async fn keys(&self, tenant: Option<&str>) -> Result<Vec<Key>> {
        let request = self.get(&["cluster", "keys"])?.query(&[("tenant", tenant)]);
        Ok(request.send_json::<Page<_>>().await?.items)
    }

    /// Also ends the tokens and URLs that the key obtained, and all that is open under any of them.
    pub async fn revoke_key(&self, id: &str) -> Result<()> {
        self.request(Method::DELETE, &["cluster", "keys", id])?.send().await
    }
}
