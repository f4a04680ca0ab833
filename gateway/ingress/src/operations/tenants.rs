//! Tenants and their keys.

use coppice_proto::{
    ApiKey, Code, Result,
    api::{CreateKey, Key, NewKey, Page, SetQuota, Tenant, Timestamp},
    cluster::{self, Empty, KeyRequest, ListKeysRequest},
};

use super::{Caller, Operations, Repeat, call, check};

impl Operations {
    pub async fn tenants(&self, caller: &Caller) -> Result<Page<Tenant>> {
        caller.must_be_admin()?;
        let all = call!(self.admin().list_tenants, caller, Repeat::Safe, Empty {}).await?;
        Ok(Page::new(all.items, None))
    }

    pub async fn tenant(&self, caller: &Caller, name: &str) -> Result<Tenant> {
        let mut all = self.tenants(caller).await?.items.into_iter();
        all.find(|tenant| tenant.name == name)
            .ok_or_else(|| Code::NotFound.because(format!("there is no tenant {name:?}")))
    }

    pub async fn set_tenant(
        &self,
        caller: &Caller,
        name: String,
        quota: SetQuota,
    ) -> Result<Tenant> {
        caller.must_be_admin()?;
        // On the wire, zero means never.
        let checkpoint_s = quota.checkpoint_s.map(|seconds| {
            seconds.map_or(Ok(0), |seconds| check::within("checkpoint_s", seconds, 1..=u32::MAX))
        });
        let (quota, checkpoint_s) = (Some(quota.into()), checkpoint_s.transpose()?);
        let tenant = cluster::Tenant { name, quota, checkpoint_s };
        Ok(call!(self.admin().set_tenant, caller, Repeat::Safe, tenant).await?.into())
    }

    /// The secret is minted here, and goes to the caller alone.
    pub async fn create_key(&self, caller: &Caller, asked: CreateKey) -> Result<NewKey> {
        caller.must_be_admin()?;
        let ttl_s = asked.ttl_s.map(|s| check::within("ttl_s", s, 1..=u32::MAX)).transpose()?;
        let secret = ApiKey::random();
        let record = cluster::ApiKey {
            digest: secret.digest().to_vec().into(),
            tenant: asked.tenant.unwrap_or_else(|| caller.call.tenant.clone()),
            admin: asked.admin.unwrap_or(false),
            description: asked.description.unwrap_or_default(),
            expires_unix_ms: ttl_s.map(|s| Timestamp::now().unix_ms() + u64::from(s) * 1000),
            ..cluster::ApiKey::default()
        };
        let key = call!(self.admin().add_key, caller, Repeat::Safe, record).await?;
        Ok(NewKey::new(key, &secret))
    }

    pub async fn keys(&self, caller: &Caller, tenant: Option<String>) -> Result<Page<Key>> {
        caller.must_be_admin()?;
        let request = ListKeysRequest { tenant, digest: None };
        let keys = call!(self.admin().list_keys, caller, Repeat::Safe, request).await?;
        Ok(Page::new(keys.items, None))
    }

    pub async fn revoke_key(&self, caller: &Caller, id: String) -> Result<()> {
        caller.must_be_admin()?;
        if ApiKey::new(&id).is_well_formed() {
            return Err(check::invalid(
                "give the key's id, as the list of keys has it, not its secret",
            ));
        }
        let request = KeyRequest { id: id.clone() };
        call!(self.admin().revoke_key, caller, Repeat::IfKeyed, request).await?;
        // Ahead of the watch, so that the caller's next request finds it gone.
        self.keyring.send_modify(|keyring| keyring.revoke(&id));
        Ok(())
    }
}
