//! The S3 credentials, which can be replaced while the store is open.

use std::sync::Arc;

use object_store::aws::{AmazonS3Builder, AwsCredential, AwsCredentialProvider};
use object_store::{CredentialProvider, StaticCredentialProvider};
use parking_lot::Mutex;

use super::{connect::no_retries, renewal::Renewing};
use crate::{Credentials, Error, Result, Store};

#[derive(Debug)]
pub struct SharedCredentials(Mutex<(Credentials, AwsCredentialProvider)>);

impl SharedCredentials {
    pub fn new(credentials: Credentials) -> Result<Arc<Self>, String> {
        let provider = provider(credentials.clone())?;
        Ok(Arc::new(Self(Mutex::new((credentials, provider)))))
    }
}

fn provider(credentials: Credentials) -> Result<AwsCredentialProvider, String> {
    match credentials {
        Credentials::Keys { access_key_id, secret_access_key, session_token: token } => {
            let keys =
                AwsCredential { key_id: access_key_id, secret_key: secret_access_key, token };
            Ok(Arc::new(StaticCredentialProvider::new(keys)))
        }
        Credentials::Temporary(issuer) => Ok(Arc::new(Renewing::new(issuer)?)),
        // `object_store` gives its provider for instances only to a client that has no other.
        Credentials::Instance => {
            let builder = AmazonS3Builder::new().with_bucket_name("none").with_retry(no_retries());
            Ok(builder.build().map_err(|error| error.to_string())?.credentials().clone())
        }
    }
}

#[async_trait::async_trait]
impl CredentialProvider for SharedCredentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let provider = self.0.lock().1.clone();
        provider.get_credential().await
    }
}

impl Store {
    /// The store's credentials, if it is on S3.
    pub fn credentials(&self) -> Option<Credentials> {
        Some(self.bucket().credentials.as_ref()?.0.lock().0.clone())
    }

    /// Replaces the store's credentials, if it is on S3. They may be of another kind.
    pub fn set_credentials(&self, credentials: Credentials) -> Result<()> {
        let bucket = self.bucket();
        // The same issuer keeps the keys that it has, which still work while it is down.
        if let Some(shared) = &bucket.credentials
            && self.credentials().as_ref() != Some(&credentials)
        {
            let provider = provider(credentials.clone())
                .map_err(|reason| Error::Config { store: bucket.url.clone(), reason })?;
            *shared.0.lock() = (credentials, provider);
        }
        Ok(())
    }
}
