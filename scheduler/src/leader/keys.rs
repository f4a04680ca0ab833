//! API keys, and the data keys that the ledger holds wrapped.

use coppice_proto::{ApiKey, Call, Code, Result, TenantId, cluster::Key};
use coppice_storage::{DataKey, Keyring};

use super::Leader;
use crate::{
    ledger::Ledger,
    stored::{AddKey, Command},
};

impl Leader {
    pub async fn add_api_key(&self, tenant: &TenantId, key: &ApiKey, admin: bool) -> Result<()> {
        let digest = key.digest();
        let known = self.replica.read(|ledger| ledger.keys.get(&hex::encode(digest))).await?;
        if known.is_some_and(|known| known.tenant == tenant.as_str() && known.admin == admin) {
            return Ok(());
        }
        let data_key = self.config.cluster_key.wrap(&DataKey::generate()).into();
        let add = AddKey { digest: digest.to_vec().into(), admin, data_key };
        let call = Call { tenant: tenant.to_string(), ..Call::default() };
        self.replica.propose(&call, Command::AddKey(add)).await.map(drop)
    }

    /// A tenant's key, or with no tenant the platform's.
    pub(super) fn data_key(&self, ledger: &Ledger, tenant: Option<&str>) -> Result<DataKey> {
        let wrapped = match tenant {
            Some(tenant) => ledger.tenants.get(tenant).map(|tenant| tenant.data_key),
            None => ledger.header.cluster.as_ref().map(|cluster| cluster.platform_key.clone()),
        };
        self.config.cluster_key.unwrap(&wrapped.unwrap_or_default()).map_err(|error| {
            Code::Internal.because(format!("the key of {}: {error}", tenant.unwrap_or("templates")))
        })
    }

    /// The key that the owner writes with, then any other that its images need.
    fn keys_of(&self, ledger: &Ledger, tenant: Option<&str>) -> Result<Vec<DataKey>> {
        let owners = tenant.map(Some).into_iter().chain([None]);
        owners.map(|owner| self.data_key(ledger, owner)).collect()
    }

    pub(super) fn keys_to_send(&self, ledger: &Ledger, tenant: Option<&str>) -> Result<Vec<Key>> {
        let send = |key: &DataKey| Key {
            id: key.id().as_bytes().to_vec().into(),
            secret: key.secret().to_vec().into(),
        };
        Ok(self.keys_of(ledger, tenant)?.iter().map(send).collect())
    }

    pub(super) fn keyring(&self, ledger: &Ledger, tenant: &str) -> Result<Keyring> {
        Ok(self.keys_of(ledger, Some(tenant))?.into_iter().collect())
    }

    pub(super) fn every_key(&self, ledger: &Ledger) -> Result<Keyring> {
        let tenants = ledger.tenants.all().map(|tenant| self.data_key(ledger, Some(&tenant.id)));
        tenants.chain([self.data_key(ledger, None)]).collect()
    }
}
