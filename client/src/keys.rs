//! API keys.

use coppice_proto::api::{CreateChildKey, CreateKey, Key, NewKey, Page};
use reqwest::Method;

use crate::{Client, Paging, Result, paging};

/// The keys that a tenant makes for itself. Any key may make these calls.
impl Client {
    /// This client's own key, which says what it may do.
    pub async fn own_key(&self) -> Result<Key> {
        self.get(&["key"])?.send_json().await
    }

    /// Makes a key that is no wider than this client's, and ends with it. The answer is the only
    /// place that the secret is ever shown.
    pub async fn create_child_key(&self, request: &CreateChildKey) -> Result<NewKey> {
        self.post(&["keys"])?.json(request).send_json().await
    }

    /// This client's key and every other that it may revoke, oldest first.
    pub async fn child_keys(&self) -> Result<Vec<Key>> {
        paging::all(|paging| self.child_key_page(paging)).await
    }

    pub async fn child_key_page(&self, paging: Paging) -> Result<Page<Key>> {
        self.get(&["keys"])?.query(&paging).send_json().await
    }

    /// Like [`Self::revoke_key`], for one of [`Self::child_keys`].
    pub async fn revoke_child_key(&self, id: &str) -> Result<()> {
        self.request(Method::DELETE, &["keys", id])?.send().await
    }
}

/// The keys of any tenant. These calls need an admin key.
impl Client {
    /// Makes a key that may do everything in its tenant, and depends on no other. The answer is the
    /// only place that the secret is ever shown.
    pub async fn create_key(&self, request: &CreateKey) -> Result<NewKey> {
        self.post(&["cluster", "keys"])?.json(request).send_json().await
    }

    /// One tenant's keys, or everyone's. Short-lived keys are left out.
    pub async fn keys(&self, tenant: Option<&str>) -> Result<Vec<Key>> {
        let request = self.get(&["cluster", "keys"])?.query(&[("tenant", tenant)]);
        Ok(request.send_json::<Page<_>>().await?.items)
    }

    /// Also ends the keys that descend from it, the tokens and URLs that any of them obtained, and
    /// all that is open under those.
    pub async fn revoke_key(&self, id: &str) -> Result<()> {
        self.request(Method::DELETE, &["cluster", "keys", id])?.send().await
    }
}
