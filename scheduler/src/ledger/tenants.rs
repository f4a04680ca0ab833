//! Tenants: their usage and quotas.

use bytes::Bytes;
use coppice_proto::{
    Code, Result,
    cluster::{Size, State, snapshot::Kind},
};

use super::{Ledger, Transaction};
use crate::stored::{Placement, Sandbox, SetTenant, Snapshot, Tenant};

/// What counts against a quota.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub sandboxes: u64,
    pub vcpus: u64,
    pub memory_mib: u64,
    pub snapshots: u64,
}

impl Usage {
    pub const SNAPSHOT: Self = Self { sandboxes: 0, vcpus: 0, memory_mib: 0, snapshots: 1 };

    pub fn running(size: Size, count: u64) -> Self {
        let (vcpus, memory_mib) = (u64::from(size.vcpus), u64::from(size.memory_mib));
        Self {
            sandboxes: count,
            vcpus: vcpus * count,
            memory_mib: memory_mib * count,
            snapshots: 0,
        }
    }

    fn replace(self, old: Self, new: Self) -> Self {
        Self {
            sandboxes: self.sandboxes + new.sandboxes - old.sandboxes,
            vcpus: self.vcpus + new.vcpus - old.vcpus,
            memory_mib: self.memory_mib + new.memory_mib - old.memory_mib,
            snapshots: self.snapshots + new.snapshots - old.snapshots,
        }
    }
}

impl Sandbox {
    /// A sandbox that is waiting to be rescheduled keeps its usage, so that no quota can block its
    /// return.
    pub(super) fn usage(&self) -> Usage {
        let reschedule = self.reschedule.as_ref().map(|_| self.size);
        let size = self.placement().map(Placement::footprint).or(reschedule).unwrap_or_default();
        Usage::running(size, (self.state() != State::Deleted).into())
    }
}

impl Snapshot {
    pub(super) fn usage(&self) -> Usage {
        if self.info.kind() == Kind::User { Usage::SNAPSHOT } else { Usage::default() }
    }
}

impl Ledger {
    pub fn usage_of(&self, tenant: &str) -> Usage {
        self.usage.get(tenant).copied().unwrap_or_default()
    }

    /// Checks that a tenant may trade `old` for `new`. One that is over its quota may still shrink.
    pub fn check_quota(&self, tenant: &str, old: Usage, new: Usage) -> Result<()> {
        let Some(quota) = self.tenants.get(tenant).and_then(|it| it.quota) else { return Ok(()) };
        let now = self.usage_of(tenant);
        let then = now.replace(old, new);
        let limits = [
            ("sandboxes", quota.sandboxes, now.sandboxes, then.sandboxes, "delete"),
            ("vcpus", quota.vcpus, now.vcpus, then.vcpus, "suspend or delete"),
            ("memory_mib", quota.memory_mib, now.memory_mib, then.memory_mib, "suspend or delete"),
            ("snapshots", quota.snapshots, now.snapshots, then.snapshots, "delete"),
        ];
        for (what, max, now, then, remedy) in limits {
            if let Some(max) = max.filter(|max| then > now && then > *max) {
                return Err(Code::QuotaExceeded.because(format!(
                    "this would take tenant {tenant} from {now} to {then} {what}, and its quota \
                     is {max}; {remedy} something first, or ask for more"
                )));
            }
        }
        Ok(())
    }

    /// Checks that a sandbox's tenant may have it run at this size.
    pub fn check_growth(&self, sandbox: &Sandbox, size: Size) -> Result<()> {
        self.check_size(&sandbox.tenant, sandbox.size, size)?;
        self.check_quota(&sandbox.tenant, sandbox.usage(), Usage::running(size, 1))
    }

    pub(super) fn move_usage(&mut self, tenant: &str, old: Usage, new: Usage) {
        if old != new {
            match self.usage_of(tenant).replace(old, new) {
                usage if usage == Usage::default() => self.usage.remove(tenant),
                usage => self.usage.insert(tenant.to_owned(), usage),
            };
        }
    }
}

impl Transaction<'_> {
    pub(super) fn set_tenant(&mut self, set: SetTenant) {
        let SetTenant { quota, data_key, checkpoint_s } = set;
        let tenant = Tenant { quota: Some(quota), checkpoint_s, ..self.tenant_or_new(data_key) };
        self.ledger.tenants.put(&tenant);
        self.mark_keys_changed();
    }

    pub(super) fn tenant_or_new(&self, data_key: Bytes) -> Tenant {
        let new = || Tenant { id: self.tenant.clone(), data_key, ..Tenant::default() };
        self.ledger.tenants.get(&self.tenant).unwrap_or_else(new)
    }

    pub(super) fn mark_keys_changed(&mut self) {
        self.ledger.header.keys_revision = self.ledger.header.revision;
        self.effects.keys_changed = true;
    }
}
