//! API keys: those that operators make for any tenant, and those that a tenant makes for itself.
//!
//! A secret is generated here and returned only to the caller. The scheduler gets its digest.

use std::sync::Arc;

use coppice_proto::{
    ApiKey, Result,
    api::{CreateChildKey, Key, NewKey, Page},
    cluster::{self, KeyRequest, ListChildKeysRequest, ListKeysRequest},
};

use super::{
    auth::Auth,
    caller::Caller,
    check,
    ids::SandboxRef,
    leader::{Leader, RetryPolicy, call},
    paging::Paging,
    sign_in::is_secret,
};

pub struct Keys {
    pub(super) leader: Leader,
    pub(super) auth: Arc<Auth>,
}

impl Keys {
    pub async fn create(&self, caller: &Caller, key: cluster::ApiKey) -> Result<NewKey> {
        caller.require_admin()?;
        let secret = ApiKey::random();
        let record = cluster::ApiKey { digest: secret.digest().to_vec().into(), ..key };
        let key = call!(self.leader.admin().add_key, caller, RetryPolicy::Always, record).await?;
        Ok(NewKey::new(key, &secret))
    }

    pub async fn list(&self, caller: &Caller, tenant: Option<String>) -> Result<Page<Key>> {
        caller.require_admin()?;
        let request = ListKeysRequest { tenant, digest: None, enforces_grants: true };
        let keys =
            call!(self.leader.admin().list_keys, caller, RetryPolicy::Always, request).await?;
        Ok(Page::new(keys.items, None))
    }

    pub async fn revoke(&self, caller: &Caller, id: &str) -> Result<()> {
        caller.require_admin()?;
        let request = key_request(id)?;
        call!(self.leader.admin().revoke_key, caller, RetryPolicy::IfKeyed, request).await?;
        // The watch may lag, and the caller's next request must find the key gone.
        self.auth.revoke(id);
        Ok(())
    }

    pub async fn create_child(&self, caller: &Caller, body: CreateChildKey) -> Result<NewKey> {
        let secret = ApiKey::random();
        let request = body.into_request(&secret)?;
        let key =
            call!(self.leader.scheduler().create_child_key, caller, RetryPolicy::Always, request);
        Ok(NewKey::new(key.await?, &secret))
    }

    /// With `shared`, lists only the keys of that sandbox's share links.
    pub async fn list_children(
        &self,
        caller: &Caller,
        shared: Option<&SandboxRef>,
        paging: Paging,
    ) -> Result<Page<Key>> {
        let request = ListChildKeysRequest {
            limit: paging.checked_limit()?,
            cursor: paging.cursor,
            shared_sandbox: shared.map(ToString::to_string),
        };
        let page =
            call!(self.leader.scheduler().list_child_keys, caller, RetryPolicy::Always, request)
                .await?;
        Ok(Page::new(page.items, page.next_cursor))
    }

    pub async fn revoke_child(&self, caller: &Caller, id: &str) -> Result<()> {
        let request = key_request(id)?;
        call!(self.leader.scheduler().revoke_child_key, caller, RetryPolicy::IfKeyed, request)
            .await?;
        self.auth.revoke(id);
        Ok(())
    }
}

fn key_request(id: &str) -> Result<KeyRequest> {
    if is_secret(id) {
        return Err(check::invalid(
            "give the key's id, as the list of keys or of share links has it, not its secret",
        ));
    }
    Ok(KeyRequest { id: id.to_owned() })
}
