//! The data keys that the ledger holds wrapped, and the key that gateways sign with.

use bytes::Bytes;
use coppice_proto::{Code, Result, cluster::Key};
use coppice_storage::{ClusterKey, DataKey, Keyring};

use super::{Leader, access, authority, store_error};
use crate::ledger::{Ledger, Sealed};

/// Moves a ledger to another cluster key. The data keys stay, so no chunk is written again.
pub fn change_key(ledger: &mut Ledger, from: &ClusterKey, to: &ClusterKey) -> Result<()> {
    ledger.reseal(|what, sealed| {
        let under = |label: &str| from.open(label, sealed).map(|value| to.seal(label, &value));
        let resealed = match what {
            Sealed::DataKey => from.unwrap(sealed).map(|key| to.wrap(&key)),
            Sealed::EgressRoot => under(authority::KEY_LABEL),
            Sealed::Secret(secret) => under(&access::label(&secret.tenant, &secret.about.name)),
        };
        resealed.map(Bytes::from).map_err(store_error)
    })
}

impl Leader {
    /// Tokens outlast any leader, so this comes from the cluster key.
    pub(super) fn port_key(&self) -> Bytes {
        blake3::derive_key("coppice port key v1", self.config.cluster_key.secret()).to_vec().into()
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
        let keys = ledger.wrapped_keys().map(|wrapped| self.config.cluster_key.unwrap(&wrapped));
        keys.collect::<Result<_, _>>().map_err(store_error)
    }
}
