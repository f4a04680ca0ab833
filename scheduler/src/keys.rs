//! The key material that the ledger holds sealed: data keys, secrets and the egress root CA's key.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use coppice_proto::{
    Code, Result,
    cluster::{self, EgressAuthority, EgressTrust, Key, SecretValue},
    network::authority,
};
use coppice_storage::{ClusterKey, DataKey, Keyring};

use crate::{
    ledger::{Ledger, Sealed},
    storage::store_error,
    stored::{EgressRoot, OutboundPolicy, Webhook},
};

const EGRESS_ROOT_LABEL: &str = "egress root";

/// Moves a ledger to another cluster key. The data keys stay, so no chunk is written again.
pub fn change_key(ledger: &mut Ledger, from: &ClusterKey, to: &ClusterKey) -> Result<()> {
    ledger.reseal(|what, sealed| {
        let under = |label: &str| from.open(label, sealed).map(|value| to.seal(label, &value));
        let resealed = match what {
            Sealed::DataKey => from.unwrap(sealed).map(|key| to.wrap(&key)),
            Sealed::EgressRoot => under(EGRESS_ROOT_LABEL),
            Sealed::Secret(secret) => under(&secret_label(&secret.tenant, &secret.info.name)),
            Sealed::Webhook(webhook) => under(&webhook_label(&webhook.tenant, &webhook.info.id)),
        };
        resealed.map(Bytes::from).map_err(store_error)
    })
}

/// Seals and opens the key material in the ledger, with the cluster key.
pub struct Keys {
    cluster_key: ClusterKey,
}

impl Keys {
    pub fn new(cluster_key: ClusterKey) -> Self {
        Self { cluster_key }
    }

    pub fn new_data_key(&self) -> Bytes {
        self.cluster_key.wrap(&DataKey::generate()).into()
    }

    /// The key that signs port tokens. It is derived from the cluster key, so tokens survive a
    /// change of leader.
    pub fn port_key(&self) -> Bytes {
        blake3::derive_key("coppice port key v1", self.cluster_key.secret()).to_vec().into()
    }

    /// The key that seals events and usage in the bucket. It is derived from the egress root's key,
    /// which no worker holds, every backup has, and a change of the cluster key keeps.
    pub fn bucket_key(&self, ledger: &Ledger) -> Result<ClusterKey> {
        let sealed = ledger.header.egress_root.as_ref().map_or(&[][..], |root| &root.key);
        let key = self.cluster_key.open(EGRESS_ROOT_LABEL, sealed).map_err(store_error)?;
        Ok(ClusterKey::from_bytes(blake3::derive_key("coppice bucket key v1", &key)))
    }

    /// Returns a tenant's data key, or the platform's if `tenant` is `None`.
    pub fn data_key(&self, ledger: &Ledger, tenant: Option<&str>) -> Result<DataKey> {
        let wrapped = match tenant {
            Some(tenant) => ledger.tenants.get(tenant).map(|tenant| tenant.data_key),
            None => ledger.header.cluster.as_ref().map(|cluster| cluster.platform_key.clone()),
        };
        self.cluster_key.unwrap(&wrapped.unwrap_or_default()).map_err(|error| {
            Code::Internal.because(format!("the key of {}: {error}", tenant.unwrap_or("templates")))
        })
    }

    /// Returns the key that the owner writes with, followed by any other that its images need.
    fn keys_of(&self, ledger: &Ledger, tenant: Option<&str>) -> Result<Vec<DataKey>> {
        let owners = tenant.map(Some).into_iter().chain([None]);
        owners.map(|owner| self.data_key(ledger, owner)).collect()
    }

    pub fn keys_to_send(&self, ledger: &Ledger, tenant: Option<&str>) -> Result<Vec<Key>> {
        let send = |key: &DataKey| Key {
            id: key.id().as_bytes().to_vec().into(),
            secret: key.secret().to_vec().into(),
        };
        Ok(self.keys_of(ledger, tenant)?.iter().map(send).collect())
    }

    pub fn keyring(&self, ledger: &Ledger, tenant: &str) -> Result<Keyring> {
        Ok(self.keys_of(ledger, Some(tenant))?.into_iter().collect())
    }

    pub fn every_key(&self, ledger: &Ledger) -> Result<Keyring> {
        let keys = ledger.wrapped_keys().map(|wrapped| self.cluster_key.unwrap(&wrapped));
        keys.collect::<Result<_, _>>().map_err(store_error)
    }

    pub fn seal_secret(&self, tenant: &str, name: &str, value: &str) -> Bytes {
        self.cluster_key.seal(&secret_label(tenant, name), value.as_bytes()).into()
    }

    pub fn seal_webhook_secret(&self, tenant: &str, id: &str, secret: &str) -> Bytes {
        self.cluster_key.seal(&webhook_label(tenant, id), secret.as_bytes()).into()
    }

    pub fn open_webhook_secret(
        &self,
        Webhook { tenant, info, secret, .. }: &Webhook,
    ) -> Result<String> {
        let opened = self.cluster_key.open(&webhook_label(tenant, &info.id), secret);
        opened.ok().and_then(|secret| String::from_utf8(secret).ok()).ok_or_else(|| {
            Code::Internal.because(format!("the secret of webhook {} does not open", info.id))
        })
    }

    /// Decrypts the secrets that a policy uses. Deleted secrets are left out.
    pub fn secrets_to_send(
        &self,
        ledger: &Ledger,
        tenant: &str,
        policy: Option<&OutboundPolicy>,
    ) -> Result<Vec<SecretValue>> {
        let names = policy.into_iter().flat_map(|policy| &policy.secrets);
        names.filter_map(|name| self.open_secret(ledger, tenant, name).transpose()).collect()
    }

    /// Returns `None` if there is no such secret.
    pub fn open_secret(
        &self,
        ledger: &Ledger,
        tenant: &str,
        name: &str,
    ) -> Result<Option<SecretValue>> {
        let Ok(secret) = ledger.secret(tenant, name) else { return Ok(None) };
        let cluster::Secret { name, hosts, .. } = secret.info;
        let value = self.cluster_key.open(&secret_label(tenant, &name), &secret.value);
        match value.ok().and_then(|value| String::from_utf8(value).ok()) {
            Some(value) => Ok(Some(SecretValue { name, value, hosts })),
            None => Err(Code::Internal.because(format!("the secret `{name}` does not open"))),
        }
    }

    /// Generates the root CA that guests trust, with its key sealed.
    pub fn new_egress_root(&self) -> Result<EgressRoot> {
        let EgressAuthority { certificate, key, expires_at_s } =
            authority::new_root(SystemTime::now())?;
        let key = self.cluster_key.seal(EGRESS_ROOT_LABEL, &key).into();
        Ok(EgressRoot { certificate, key, expires_at_s })
    }

    /// Issues an intermediate CA for one worker. Also returns the time at which to renew it.
    pub fn issue_intermediate(
        &self,
        root: EgressRoot,
        life: Duration,
    ) -> Result<(EgressTrust, SystemTime)> {
        let EgressRoot { certificate, key, expires_at_s } = root;
        let key = self.cluster_key.open(EGRESS_ROOT_LABEL, &key);
        let key = key.map_err(|why| Code::Internal.because(format!("the egress root: {why}")))?;
        let root = EgressAuthority { certificate, key: key.into(), expires_at_s };
        let now = SystemTime::now();
        let intermediate = Some(authority::issue(&root, now, life)?);
        Ok((EgressTrust { root: root.certificate, intermediate }, now + life / 4))
    }
}

/// Binds a sealed value to its tenant and name, so that it cannot be passed off as another secret.
fn secret_label(tenant: &str, name: &str) -> String {
    format!("secret\0{tenant}\0{name}")
}

fn webhook_label(tenant: &str, id: &str) -> String {
    format!("webhook\0{tenant}\0{id}")
}
