//! The keys that requests are signed with, which can change while the store is open.

use std::sync::Arc;

use object_store::{CredentialProvider, aws::AwsCredential};
use parking_lot::Mutex;

use crate::{Credentials, Store};

#[derive(Debug)]
pub struct Access(Mutex<Credentials>);

impl Access {
    pub fn new(keys: Credentials) -> Arc<Self> {
        Arc::new(Self(keys.into()))
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Access {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        match self.0.lock().clone() {
            Credentials::Keys { access_key_id, secret_access_key, session_token: token } => {
                Ok(AwsCredential { key_id: access_key_id, secret_key: secret_access_key, token }
                    .into())
            }
            Credentials::Instance => Err(object_store::Error::NotSupported {
                source: "a store that was opened with keys cannot change to an instance's".into(),
            }),
        }
    }
}

impl Store {
    /// Its keys, if it was opened with some.
    pub fn credentials(&self) -> Option<Credentials> {
        Some(self.bucket().access.as_ref()?.0.lock().clone())
    }

    /// Replaces its keys, if it was opened with some.
    pub fn set_credentials(&self, keys: Credentials) {
        if let Some(access) = &self.bucket().access {
            *access.0.lock() = keys;
        }
    }
}
