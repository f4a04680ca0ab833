//! A tenant's defaults and maxima.
//!
//! The leader refuses a request that names a time past a maximum. That alone would miss what a
//! sandbox inherits, and a maximum that is lowered while a request is under way. So the ledger also
//! caps the settings wherever they are written: in a new sandbox, in an update, and in a record that a
//! worker offers after a restore. The sandboxes that exist when the maxima change are checked in
//! batches, the first by that entry and the rest by the ticks that follow, under whichever leader.
//!
//! A new maximum never takes data away sooner than it says. A sandbox whose `ttl_s` it shortens is
//! then suspended and not deleted, and the shorter times count from the moment that it was set.
//!
//! The maxima on size work as a quota does: a sandbox keeps what it has, and cannot grow past them.

use coppice_proto::{
    Code, Result,
    cluster::{Defaults, LifetimeChange, Maxima, Size, lifetime_change::Seconds},
};

use super::{Index, Ledger, Row, Transaction, rows::after};
use crate::stored::{Sandbox, Settings, Tenant, sandbox::Phase};

/// One entry checks this many sandboxes against new maxima, so that it holds up no other for long.
pub(super) const BATCH_SANDBOXES: usize = 512;

impl Ledger {
    pub fn tenant(&self, name: &str) -> Result<Tenant> {
        let missing = || Code::NotFound.because(format!("there is no tenant {name:.80?}"));
        self.tenants.get(name).ok_or_else(missing)
    }

    pub(super) fn maxima(&self, tenant: &str) -> Maxima {
        self.tenants.get(tenant).and_then(|tenant| tenant.maxima).unwrap_or_default()
    }

    /// Checks the times that a request names against its tenant's maxima.
    pub fn check_lifetime(&self, tenant: &str, change: Option<LifetimeChange>) -> Result<()> {
        let (change, maxima) = (change.unwrap_or_default(), self.maxima(tenant));
        let times = [
            ("ttl_s", change.ttl_s.filter(|_| !change.ttl_is_implied), maxima.ttl_s),
            ("retain_s", change.retain_s, maxima.retain_s),
            // Here null means that nothing is kept.
            ("history_s", change.history_s.filter(|it| it.value.is_some()), maxima.history_s),
        ];
        for (field, wanted, max) in times {
            let (Some(Seconds { value }), Some(max)) = (wanted, max) else { continue };
            match value {
                Some(value) if value <= max => {}
                Some(value) => return refuse(tenant, field, &value.to_string(), max),
                None => return refuse(tenant, field, "null (never)", max),
            }
        }
        Ok(())
    }

    /// Checks that a sandbox may go from the size `old`, which is zero for a new one, to `new`.
    pub fn check_size(&self, tenant: &str, old: Size, new: Size) -> Result<()> {
        let maxima = self.maxima(tenant);
        let sizes = [
            ("vcpus", old.vcpus, new.vcpus, maxima.vcpus),
            ("memory_mib", old.memory_mib, new.memory_mib, maxima.memory_mib),
            ("disk_mib", old.disk_mib, new.disk_mib, maxima.disk_mib),
        ];
        for (field, old, new, max) in sizes {
            if let Some(max) = max.filter(|max| new > old && new > *max) {
                return refuse(tenant, field, &new.to_string(), max);
            }
        }
        Ok(())
    }
}

fn refuse(tenant: &str, field: &str, value: &str, max: u32) -> Result<()> {
    Err(Code::InvalidRequest
        .because(format!("{field} would be {value}, and the maximum of tenant {tenant} is {max}")))
}

impl Settings {
    /// Lowers each time that exceeds its maximum. "Never" exceeds every maximum.
    pub(super) fn cap(&mut self, maxima: Maxima) {
        let lower = |time: Option<u32>, max: Option<u32>| time.into_iter().chain(max).min();
        let lifetime = &mut self.lifetime;
        lifetime.ttl_s = lower(lifetime.ttl_s, maxima.ttl_s);
        lifetime.retain_s = lower(lifetime.retain_s, maxima.retain_s);
        lifetime.history_s = lifetime.history_s.and(lower(lifetime.history_s, maxima.history_s));
    }
}

impl Sandbox {
    /// Brings a live sandbox within maxima that it was not made under, and returns whether that
    /// changed it. Each timer then ends when it would have, or one maximum from now if that is sooner.
    pub(super) fn shorten_timers(&mut self, maxima: Maxima, now_ms: u64) -> bool {
        let old = self.settings.lifetime;
        self.settings.cap(maxima);
        let is_counting_down = self.placement().is_some() || self.reschedule.is_some();
        let lifetime = &mut self.settings.lifetime;
        if let Some(ttl_s) = lifetime.ttl_s.filter(|_| lifetime.ttl_s != old.ttl_s) {
            lifetime.drop_memory_on_ttl &= old.suspend_on_ttl;
            lifetime.suspend_on_ttl = true;
            let latest_ms = is_counting_down.then(|| after(now_ms, ttl_s));
            self.expires_ms = self.expires_ms.into_iter().chain(latest_ms).min();
        }
        if let (Some(Phase::SuspendedMs(since_ms)), Some(retain_s)) =
            (&mut self.phase, lifetime.retain_s.filter(|_| lifetime.retain_s != old.retain_s))
        {
            let with_same_end = old.retain_s.map(|old_s| after(*since_ms, old_s - retain_s));
            *since_ms = with_same_end.map_or(now_ms, |moved_ms| moved_ms.min(now_ms));
        }
        *lifetime != old
    }
}

impl Transaction<'_> {
    pub(super) fn set_defaults(&mut self, defaults: Defaults) -> Result<()> {
        let tenant = Tenant { defaults: Some(defaults), ..self.ledger.tenant(&self.tenant)? };
        self.ledger.tenants.put(&tenant);
        Ok(())
    }

    pub(super) fn set_maxima(&mut self, maxima: Maxima) -> Result<()> {
        let tenant = Tenant { maxima: Some(maxima), ..self.ledger.tenant(&self.tenant)? };
        self.check_batch(Tenant { unchecked_from: Some(0), ..tenant });
        Ok(())
    }

    /// Goes on with the sandboxes of a tenant whose maxima have changed, if there is one.
    pub(super) fn continue_with_new_maxima(&mut self) {
        for name in self.ledger.tenants.due(self.now_ms, 1) {
            self.check_batch(self.ledger.tenants.get(&name).unwrap_or_default());
        }
    }

    /// Shortens the timers of the tenant's next unchecked sandboxes, and stores the tenant.
    fn check_batch(&mut self, tenant: Tenant) {
        let (index, maxima) = (Index::Tenant(&tenant.id), tenant.maxima.unwrap_or_default());
        let unchecked = self.ledger.sandboxes.find_from(index, tenant.unchecked_from());
        let mut batch = Vec::from_iter(unchecked.take(BATCH_SANDBOXES + 1));
        let unchecked_from = batch.get(BATCH_SANDBOXES).map(|next| next.serial);
        batch.truncate(BATCH_SANDBOXES);
        for mut sandbox in batch {
            if sandbox.shorten_timers(maxima, self.now_ms) {
                self.save(&mut sandbox);
            }
        }
        self.ledger.tenants.put(&Tenant { unchecked_from, ..tenant });
    }
}

impl Row for Tenant {
    fn key(&self) -> String {
        self.id.clone()
    }

    fn indexes(&self) -> Vec<(Index<'_>, u64)> {
        Vec::from_iter(self.unchecked_from.map(|_| (Index::Due, 0)))
    }
}
