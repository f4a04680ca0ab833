//! The S3 credentials, which can be replaced while the store is open.

use std::sync::Arc;

use object_store::{CredentialProvider, aws::AwsCredential};
use parking_lot::Mutex;

use crate::{Credentials, Store};

#[derive(Debug)]
pub struct SharedCredentials(Mutex<Credentials>);

impl SharedCredentials {
    pub fn new(keys: Credentials) -> Arc<Self> {
        Arc::new(Self(keys.into()))
    }
}

#[async_trait::async_trait]
impl CredentialProvider for SharedCredentials {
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
    /// The store's S3 credentials, if it was opened with explicit keys.
    pub fn credentials(&self) -> Option<Credentials> {
        Some(self.bucket().credentials.as_ref()?.0.lock().clone())
    }

    /// Replaces the store's S3 credentials, if it was opened with explicit keys.
    pub fn set_credentials(&self, keys: Credentials) {
        if let Some(credentials) = &self.bucket().credentials {
            *credentials.0.lock() = keys;
        }
    }
}
