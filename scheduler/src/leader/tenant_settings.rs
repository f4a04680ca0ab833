//! The calls that read and set a tenant's defaults and maxima. `settings` gives a new sandbox the
//! defaults, and `ledger::tenant_settings` enforces the maxima.

use std::sync::Arc;

use coppice_proto::{
    Call, Result,
    cluster::{Defaults, LifetimeChange, Maxima, Network, TenantStatus},
    limits,
};

use super::{
    context::Context,
    proposer::Proposer,
    settings::with_defaults,
    tenants::status,
    validate::{self, Map, invalid, within},
};
use crate::{
    ledger::Ledger,
    stored::{Command, Settings},
};

pub struct TenantSettings {
    cx: Arc<Context>,
    proposer: Arc<Proposer>,
}

impl TenantSettings {
    pub fn new(cx: &Arc<Context>, proposer: &Arc<Proposer>) -> Self {
        Self { cx: cx.clone(), proposer: proposer.clone() }
    }

    pub async fn get(&self, tenant: &str) -> Result<TenantStatus> {
        self.cx.replica.read(|ledger| Ok(status(ledger, ledger.tenant(tenant)?.into()))).await?
    }

    /// The defaults are checked as a create that named them would be.
    pub async fn set_defaults(
        &self,
        call: &Call,
        tenant: &str,
        defaults: Defaults,
    ) -> Result<TenantStatus> {
        let lifetime = Some(with_defaults(LifetimeChange::default(), &defaults));
        Settings::default().extend(&Map::new(), &Map::new(), lifetime)?;
        self.commit(call, tenant, |ledger| {
            ledger.check_lifetime(tenant, lifetime)?;
            if let Some(network) = defaults.network.clone() {
                check_names_secrets(&network)?;
                validate::outbound(ledger, tenant, network)?;
            }
            Ok(Command::SetDefaults(defaults.clone()))
        })
        .await
    }

    pub async fn set_maxima(
        &self,
        call: &Call,
        tenant: &str,
        maxima: Maxima,
    ) -> Result<TenantStatus> {
        let fields = [
            ("ttl_s", maxima.ttl_s, 1..=u32::MAX),
            ("retain_s", maxima.retain_s, 1..=u32::MAX),
            ("history_s", maxima.history_s, limits::HISTORY_S),
            ("vcpus", maxima.vcpus, limits::VCPUS),
            ("memory_mib", maxima.memory_mib, limits::MEMORY_MIB),
            ("disk_mib", maxima.disk_mib, limits::DISK_MIB),
        ];
        for (field, max, range) in fields {
            max.map(|max| within(field, max, range)).transpose()?;
        }
        self.commit(call, tenant, |_| Ok(Command::SetMaxima(maxima))).await
    }

    async fn commit(
        &self,
        call: &Call,
        tenant: &str,
        plan: impl Fn(&Ledger) -> Result<Command>,
    ) -> Result<TenantStatus> {
        // The ledger checks a key against its own tenant, and only an admin acts for another.
        let key = if call.tenant == tenant { call.key.clone() } else { String::new() };
        let call = Call { tenant: tenant.to_owned(), key, ..Call::default() };
        let plan = |ledger: &Ledger| ledger.tenant(tenant).and_then(|_| plan(ledger));
        self.proposer.propose_now(&call, plan).await?;
        self.get(tenant).await
    }
}

/// Every key that reads the tenant or creates a sandbox sees the default policy, so none of its
/// credentials may be written out.
fn check_names_secrets(network: &Network) -> Result<()> {
    for (index, credential) in network.credentials.iter().enumerate() {
        let basic = credential.basic.iter().flat_map(|basic| [&basic.username, &basic.password]);
        if !basic.chain([&credential.value]).any(|text| text.contains("${secret.")) {
            return Err(invalid(format!(
                "network.credentials[{index}] must name a secret, as in `${{secret.KEY}}`, since \
                 all of the tenant's keys can see its default policy"
            )));
        }
    }
    Ok(())
}
