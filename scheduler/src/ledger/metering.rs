//! Accounts for what sandboxes use, in the usage journal.
//!
//! # Reserved time
//!
//! A sandbox reserves its size from the entry that records its VM's start until the one that ends
//! that VM. Its row holds `reserved_since_ms`, before which all of that time is in the journal, and
//! after which none is. Only an entry moves that mark, and the same entry appends the span that the
//! mark passes. Every write of a sandbox goes through [`Transaction::put_and_meter`], so no way of
//! ending a VM can miss it. An election or a restart replays the same entries, and changes nothing.
//!
//! A span also ends when the sandbox's labels change, so that the past keeps the labels that it
//! had, and when the leader *cuts* the spans that have been open for long.
//!
//! # Measured figures
//!
//! Workers report cumulative counters for each placement. The row notes how much of each has been
//! counted, so a report that is repeated or late adds nothing. While a sandbox runs, an hour's
//! figures are summed in its row, and become one record.
//!
//! # Restores
//!
//! The bucket may hold records that are newer than the backup, so the marks are first moved past
//! those. A placement reserves nothing while it is unconfirmed, but keeps its mark. If its VM is
//! found, the time since then counts after all, and otherwise it never does.

use std::collections::BTreeMap;

use coppice_proto::cluster::{Measurement, Measurements, Size, State};

use super::{EncodedRow, Index, Ledger, Transaction};
use crate::stored::{
    CountedPlacement, MeasuredUsage, Placement, RestoredUsage, Sandbox, UsageRecord,
};

pub const HOUR_MS: u64 = 3_600_000;
pub const DAY_MS: u64 = 24 * HOUR_MS;
/// The most spans that one entry cuts, since it holds the ledger's lock meanwhile.
const CUTS_PER_ENTRY: usize = 256;
/// How many of a sandbox's placements may have a last measurement on its way.
const COUNTED_PLACEMENTS: usize = 4;
/// How many sandboxes a restore remembers the latest span of, for their workers to reclaim.
const REMEMBERED_SANDBOXES: usize = 20_000;

impl Sandbox {
    pub(super) fn is_reserving(&self) -> bool {
        let has_vm = |it: &Placement| matches!(it.settled(), State::Running | State::Paused);
        self.placement().is_some_and(has_vm)
            && !self.is_saving_last_disk()
            && !self.is_unconfirmed()
    }

    /// Whether one span can cover both of these states of a sandbox.
    fn has_same_span(&self, other: &Self) -> bool {
        self.epoch == other.epoch && self.settings.labels == other.settings.labels
    }

    fn blank_record(&self) -> UsageRecord {
        UsageRecord {
            sandbox: self.id.clone(),
            key: self.settings.created_by.clone().unwrap_or_default(),
            template: self.template.clone(),
            labels: UsageRecord::join_labels(&self.settings.labels),
            ..UsageRecord::default()
        }
    }

    fn measured_record(&self, measured: MeasuredUsage) -> (u64, UsageRecord) {
        let nonzero = |amount: u64| (amount > 0).then_some(amount);
        let record = UsageRecord {
            cpu_us: nonzero(measured.cpu_us),
            egress_bytes: nonzero(measured.egress_bytes),
            uploaded_bytes: nonzero(measured.uploaded_bytes),
            ..self.blank_record()
        };
        (measured.at_ms, record)
    }

    /// The records, each with its time, of what the sandbox has used that the journal lacks.
    fn unrecorded(&self, until_ms: u64, continues: bool) -> Vec<(u64, UsageRecord)> {
        let mut records = Vec::from_iter(self.measured.map(|it| self.measured_record(it)));
        if let Some(from_ms) = self.reserved_since_ms {
            let size = self.placement().map_or(self.size, |placement| placement.size);
            records.extend(self.blank_record().spans(size, from_ms, until_ms, continues));
        }
        records
    }

    fn begin_counting(&mut self, worker: String) {
        if self.counted.len() == COUNTED_PLACEMENTS {
            self.counted.remove(0);
        }
        self.counted.push(CountedPlacement { epoch: self.epoch, worker, ..Default::default() });
    }
}

impl UsageRecord {
    /// Copies of this record, each with its time, that reserve `size` a day at a time. An
    /// `until_ms` before `from_ms` reserves nothing.
    pub fn spans(
        &self,
        Size { vcpus, memory_mib, .. }: Size,
        mut from_ms: u64,
        until_ms: u64,
        continues: bool,
    ) -> Vec<(u64, Self)> {
        let mut records = Vec::new();
        // An empty span is recorded only to tell a restore that the reservation has ended.
        let mut is_complete = continues && until_ms <= from_ms;
        while !is_complete {
            let to_ms = until_ms.clamp(from_ms, (from_ms / DAY_MS + 1) * DAY_MS);
            is_complete = to_ms >= until_ms;
            let record = Self {
                reserved_ms: Some(to_ms - from_ms),
                vcpus: Some(vcpus),
                memory_mib: Some(memory_mib),
                continues: (continues || !is_complete).then_some(true),
                ..self.clone()
            };
            records.push((from_ms, record));
            from_ms = to_ms;
        }
        records
    }

    pub fn join_labels(labels: &BTreeMap<String, String>) -> String {
        labels.iter().flat_map(|(name, value)| [name.as_str(), "=", value, "\0"]).collect()
    }
}

/// What the usage journal holds beyond a backup, as far as that backup's ledger needs to know.
#[derive(Default)]
pub struct UsageSinceBackup {
    /// As in [`RestoredUsage`].
    recorded_until_ms: BTreeMap<String, u64>,
    others_until_ms: u64,
    /// For each of the backup's sandboxes that has later records: where its latest span ends, and
    /// whether its reservation ended there.
    sandboxes: BTreeMap<String, (u64, bool)>,
}

impl UsageSinceBackup {
    /// The order of the records does not matter, and a repeated one changes nothing.
    pub fn add(&mut self, backup: &Ledger, at_ms: u64, record: &UsageRecord) {
        let until_ms = at_ms + record.reserved_ms();
        let remembered = &mut self.recorded_until_ms;
        let latest_ms = if remembered.len() < REMEMBERED_SANDBOXES {
            remembered.entry(record.sandbox.clone()).or_default()
        } else {
            remembered.get_mut(&record.sandbox).unwrap_or(&mut self.others_until_ms)
        };
        *latest_ms = until_ms.max(*latest_ms);
        if backup.sandboxes.contains(&record.sandbox) {
            let latest = self.sandboxes.entry(record.sandbox.clone()).or_default();
            if record.reserved_ms.is_some() {
                *latest = (*latest).max((until_ms, !record.continues()));
            }
        }
    }
}

impl Ledger {
    /// The sandboxes that reserve anything, of one tenant or of all, each tenant's oldest span
    /// first. The scan ends at the spans that began at `before_ms`.
    fn reserving(&self, tenant: Option<&str>, before_ms: u64) -> impl Iterator<Item = &str> {
        let tenants = self.usage.keys().filter(move |it| tenant.is_none_or(|only| only == *it));
        tenants.flat_map(move |tenant| {
            let spans = self.sandboxes.keys_from(Index::Reserving(tenant), 0);
            spans.take_while(move |(since_ms, _)| *since_ms < before_ms).map(|(_, id)| id)
        })
    }

    pub fn has_span_from_before(&self, time_ms: u64) -> bool {
        self.reserving(None, time_ms).next().is_some()
    }

    /// The records that ending every span at `now_ms` would append, each with its tenant and its
    /// time. Iterating needs no lock.
    pub fn open_usage(
        &self,
        tenant: Option<&str>,
        now_ms: u64,
    ) -> impl Iterator<Item = (String, u64, UsageRecord)> + Send + use<> {
        let ids = Vec::from_iter(self.reserving(tenant, u64::MAX).map(Into::into));
        let rows = self.sandboxes.freeze();
        let decode = |row: &EncodedRow| row.decode::<Sandbox>().expect("a table's rows decode");
        ids.into_iter().filter_map(move |id| rows.get(&id).map(decode)).flat_map(move |sandbox| {
            let records = sandbox.unrecorded(now_ms, true).into_iter();
            records.map(move |(at_ms, record)| (sandbox.tenant.clone(), at_ms, record))
        })
    }

    /// Makes a backup's ledger forget the usage that has reached the bucket since `backup_ms`. Call
    /// it before [`Self::start_incarnation`].
    pub fn skip_recorded_usage(&mut self, backup_ms: u64, later: UsageSinceBackup) {
        let UsageSinceBackup { recorded_until_ms, others_until_ms, sandboxes } = later;
        self.header.restored_usage =
            Some(RestoredUsage { backup_ms, recorded_until_ms, others_until_ms });
        for mut sandbox in self.sandboxes.iter_frozen() {
            let latest = sandboxes.get(&sandbox.id);
            if latest.is_none() && sandbox.counted.is_empty() {
                continue;
            }
            sandbox.counted.clear();
            if let Some(&(until_ms, has_ended)) = latest {
                sandbox.measured = None;
                let since_ms = sandbox.reserved_since_ms.filter(|_| !has_ended);
                sandbox.reserved_since_ms = since_ms.map(|since_ms| since_ms.max(until_ms));
            }
            self.put_sandbox(&sandbox);
        }
    }
}

impl Transaction<'_> {
    /// Writes a sandbox's row, and begins or ends its span as the change requires. Returns the row
    /// that was replaced.
    pub(super) fn put_and_meter(&mut self, sandbox: &mut Sandbox) -> Sandbox {
        if !self.ledger.has_format_4() {
            return self.ledger.put_sandbox(sandbox);
        }
        if !sandbox.is_reserving() && !sandbox.is_unconfirmed() {
            (sandbox.reserved_since_ms, sandbox.measured) = (None, None);
        } else if sandbox.is_reserving() && sandbox.reserved_since_ms.is_none() {
            self.begin_reserving(sandbox);
        }
        let old = self.ledger.put_sandbox(sandbox);
        if !old.is_reserving() || (sandbox.is_reserving() && sandbox.has_same_span(&old)) {
            return old;
        }

        // Only a restore itself changes a reserving row that was last written before it.
        let backup_ms = self.ledger.header.restored_usage.as_ref().map_or(0, |it| it.backup_ms);
        let is_restoring = self.ledger.predates_restore(old.version);
        let until_ms = if is_restoring { backup_ms } else { self.now_ms };
        let continues = sandbox.is_reserving() || sandbox.is_unconfirmed();
        self.record(&old, old.unrecorded(until_ms, continues));
        if continues {
            // A clock that is behind must not have any time counted again.
            let since_ms = old.reserved_since_ms.map(|since_ms| since_ms.max(until_ms));
            sandbox.reserved_since_ms = since_ms.or(sandbox.reserved_since_ms);
            sandbox.measured = None;
            self.ledger.put_sandbox(sandbox);
        }
        old
    }

    fn begin_reserving(&self, sandbox: &mut Sandbox) {
        sandbox.reserved_since_ms = Some(self.now_ms);
        // Its only measurement may come after the placement has ended.
        let host = sandbox.worker().and_then(|worker| self.ledger.hosts.get(worker));
        if let Some(info) = host.map(|host| &host.worker.info).filter(|info| info.measures_usage)
            && !self.ledger.predates_restore(sandbox.epoch)
            && sandbox.counted.iter().all(|counted| counted.epoch != sandbox.epoch)
        {
            sandbox.begin_counting(info.name.clone());
        }
    }

    /// Keeps a row that comes from a worker's record from counting anything twice. `known` is the
    /// row that it replaces.
    pub(super) fn reclaim_usage(&self, sandbox: &mut Sandbox, known: &Sandbox) {
        let recorded_until_ms =
            self.ledger.header.restored_usage.as_ref().map_or(self.now_ms, |it| {
                let until_ms = it.recorded_until_ms.get(&sandbox.id).copied();
                until_ms.unwrap_or(it.others_until_ms).max(it.backup_ms)
            });
        let floor_ms = known.reserved_since_ms.unwrap_or(recorded_until_ms);
        // A later placement counts only from its own mark, which is its start or later.
        let is_known = known.reserved_since_ms.is_some() && sandbox.epoch == known.epoch;
        let own_ms = if is_known { floor_ms } else { sandbox.reserved_since_ms() };
        sandbox.reserved_since_ms = Some(own_ms.max(floor_ms));
        (sandbox.measured, sandbox.counted) = (known.measured, known.counted.clone());
    }

    /// Records the spans that began before `at_ms`, up to that time. It takes several entries to cut
    /// many.
    pub(super) fn cut_usage(&mut self, at_ms: u64) {
        let ids = self.ledger.reserving(None, at_ms).take(CUTS_PER_ENTRY);
        for mut sandbox in Vec::from_iter(ids.filter_map(|id| self.ledger.sandboxes.get(id))) {
            self.record(&sandbox, sandbox.unrecorded(at_ms, true));
            // A VM from before format 4 has no mark yet.
            let since_ms = sandbox.reserved_since_ms.map_or(self.now_ms.max(at_ms), |_| at_ms);
            (sandbox.reserved_since_ms, sandbox.measured) = (Some(since_ms), None);
            // Its version stays, since no gateway or worker needs to hear of this.
            self.ledger.put_sandbox(&sandbox);
        }
    }

    pub(super) fn count_measurements(&mut self, Measurements { worker, items }: Measurements) {
        items.iter().for_each(|measurement| self.count_measurement(&worker, measurement));
    }

    /// Ignores a measurement of a placement that was not this worker's, or whose last was counted.
    fn count_measurement(&mut self, worker: &str, total: &Measurement) {
        let Some(mut sandbox) = self.ledger.sandboxes.get(&total.sandbox) else { return };
        let is_current = sandbox.epoch == total.epoch && sandbox.worker() == Some(worker);
        let is_this = |it: &CountedPlacement| it.epoch == total.epoch && it.worker == worker;
        let is_first = is_current && !sandbox.counted.iter().any(is_this);
        if is_first {
            sandbox.begin_counting(worker.to_owned());
        }
        let Some(at) = sandbox.counted.iter().position(is_this) else { return };
        let counted = &mut sandbox.counted[at];
        let growth = MeasuredUsage {
            cpu_us: total.cpu_us.saturating_sub(counted.cpu_us),
            egress_bytes: total.egress_bytes.saturating_sub(counted.egress_bytes),
            ..MeasuredUsage::default()
        };
        counted.cpu_us += growth.cpu_us;
        counted.egress_bytes += growth.egress_bytes;
        if total.last && !is_current {
            sandbox.counted.remove(at);
        }
        // After a restore, any part of the first total may be in the bucket already.
        if !(is_first && self.ledger.predates_restore(total.epoch)) {
            self.add_measured(&mut sandbox, growth);
        }
        self.ledger.put_sandbox(&sandbox);
    }

    pub(super) fn count_upload(&mut self, sandbox: &str, uploaded_bytes: u64) {
        if uploaded_bytes > 0
            && self.ledger.has_format_4()
            && let Some(mut sandbox) = self.ledger.sandboxes.get(sandbox)
        {
            self.add_measured(&mut sandbox, MeasuredUsage { uploaded_bytes, ..Default::default() });
            self.ledger.put_sandbox(&sandbox);
        }
    }

    /// Counts an upload that no sandbox made, such as a write to a volume through the API.
    pub(super) fn count_tenant_upload(&mut self, tenant: &str, uploaded_bytes: u64) {
        if uploaded_bytes > 0 {
            let record = UsageRecord { uploaded_bytes: Some(uploaded_bytes), ..Default::default() };
            self.append_usage(self.now_ms, tenant, &record);
        }
    }

    fn add_measured(&mut self, sandbox: &mut Sandbox, mut new: MeasuredUsage) {
        if new == MeasuredUsage::default() {
            return;
        }
        new.at_ms = (self.now_ms - self.now_ms % HOUR_MS).max(sandbox.created_ms);
        match sandbox.measured.take() {
            Some(earlier) if earlier.at_ms == new.at_ms => {
                new.cpu_us = new.cpu_us.saturating_add(earlier.cpu_us);
                new.egress_bytes = new.egress_bytes.saturating_add(earlier.egress_bytes);
                new.uploaded_bytes = new.uploaded_bytes.saturating_add(earlier.uploaded_bytes);
            }
            earlier => self.record(sandbox, earlier.map(|it| sandbox.measured_record(it))),
        }
        // A query looks for unrecorded usage only in the rows that are reserving.
        if sandbox.is_reserving() {
            sandbox.measured = Some(new);
        } else {
            self.record(sandbox, [sandbox.measured_record(new)]);
        }
    }

    fn record(&mut self, of: &Sandbox, records: impl IntoIterator<Item = (u64, UsageRecord)>) {
        for (at_ms, record) in records {
            self.append_usage(at_ms, &of.tenant, &record);
        }
    }
}
