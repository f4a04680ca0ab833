//! The secrets that outbound policies add to requests.

use coppice_proto::{
    Result,
    cluster::{Empty, PutSecretRequest, Secret, SecretRequest, SecretValue},
};

use super::{
    caller::Caller,
    leader::{Leader, RetryPolicy, call},
};

pub struct Secrets {
    pub(super) leader: Leader,
}

impl Secrets {
    /// Sorted by name.
    pub async fn list(&self, caller: &Caller) -> Result<Vec<Secret>> {
        Ok(call!(self.leader.scheduler().list_secrets, caller, RetryPolicy::Always, Empty {})
            .await?
            .items)
    }

    /// Creates or replaces a secret.
    pub async fn set(&self, caller: &Caller, secret: SecretValue) -> Result<()> {
        call!(self.leader.scheduler().set_secret, caller, RetryPolicy::Always, secret)
            .await
            .map(drop)
    }

    /// Like [`Self::set`], but it can also set labels or refuse to replace, and returns the record.
    pub async fn put(&self, caller: &Caller, request: PutSecretRequest) -> Result<Secret> {
        call!(self.leader.scheduler().put_secret, caller, RetryPolicy::WithGeneratedKey, request)
            .await
    }

    pub async fn delete(&self, caller: &Caller, name: String) -> Result<()> {
        let request = SecretRequest { name };
        call!(self.leader.scheduler().delete_secret, caller, RetryPolicy::IfKeyed, request)
            .await
            .map(drop)
    }
}
