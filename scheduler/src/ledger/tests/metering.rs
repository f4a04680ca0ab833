//! Usage: what is reserved when, and that nothing counts twice.

use coppice_proto::cluster::{Measurement, Measurements, UsageItem, UsageRequest};

use super::*;
use crate::{
    stored::{JournalKind, JournalRecord, Update, UsageRecord},
    usage::{Query, Sum},
};

impl Harness {
    fn journal(&self) -> Vec<JournalRecord> {
        self.ledger.outbox(JournalKind::Usage).iter().cloned().collect()
    }

    /// Sums the ledger's usage, and that of the records which only the bucket has.
    fn usage_with(&self, by: &str, bucket: &[JournalRecord]) -> Vec<UsageItem> {
        let (from_unix_ms, to_unix_ms) = (Some(0), Some(400 * DAY_MS));
        let request =
            UsageRequest { from_unix_ms, to_unix_ms, by: by.into(), ..Default::default() };
        let records = self.journal().into_iter().chain(bucket.iter().cloned());
        let mut sum = Sum::of(Query::new(request, 0).unwrap(), records.map(Ok)).unwrap();
        for (tenant, at_ms, record) in self.ledger.open_usage(None, self.now_ms) {
            sum.add(tenant.as_bytes(), at_ms, &(&record).into());
        }
        sum.into_page().items
    }

    pub(super) fn usage(&self, by: &str) -> Vec<UsageItem> {
        self.usage_with(by, &[])
    }

    fn relabel(&mut self, id: &str, team: &str) {
        let Sandbox { version, mut settings, .. } = self.get(id);
        settings.labels.insert("team".into(), team.into());
        let update = Update { sandbox: id.into(), version, settings, restart_ttl: false };
        self.apply(Command::Update(update)).unwrap();
    }

    fn measure(&mut self, worker: &str, epoch: u64, egress_bytes: u64, last: bool) {
        let item = Measurement { sandbox: "a".into(), epoch, cpu_us: 0, egress_bytes, last };
        let measurements = Measurements { worker: worker.into(), items: vec![item] };
        self.apply(Command::CountMeasurements(measurements)).unwrap();
    }

    /// Its first worker is of this release.
    fn with_new_worker() -> Self {
        let mut harness = Self::new();
        let mut info = harness.ledger.hosts[WORKERS[0]].worker.info.clone();
        (info.measures_usage, info.confirms_placements) = (true, true);
        harness.apply(Command::Register(info)).unwrap();
        harness
    }

    /// Goes back to a backup, and returns the records that had reached the bucket since.
    fn restore(&mut self, backup: Sections, backup_ms: u64) -> Vec<JournalRecord> {
        let mut bucket = self.journal();
        self.ledger = Ledger::load(backup).unwrap();
        bucket.retain(|record| record.position > self.ledger.journal_end());
        let mut later = UsageSinceBackup::default();
        for record in &bucket {
            later.add(&self.ledger, record.at_ms, &UsageRecord::decode(&record.body[..]).unwrap());
        }
        self.ledger.skip_recorded_usage(backup_ms, later);
        self.ledger.start_incarnation(1, self.now_ms);
        bucket
    }
}

/// Each group and its reserved seconds, as `GROUP=SECONDS`.
fn seconds(items: Vec<UsageItem>) -> Vec<String> {
    let show = |it: UsageItem| format!("{}={}", it.group(), it.vcpu_s / f64::from(SIZE.vcpus));
    items.into_iter().map(show).collect()
}

#[test]
fn time_is_reserved_from_the_end_of_a_start_to_the_end_of_the_vm() {
    let mut harness = Harness::new();
    let mut after = |seconds, change: &dyn Fn(&mut Harness)| {
        harness.advance(seconds);
        change(&mut harness);
    };
    after(0, &|it| _ = it.create("a", Settings::default()));
    after(1000, &|it| it.succeed("a"));
    after(1, &|it| _ = it.apply(Command::Pause("a".into())));
    after(2, &|it| it.succeed("a"));
    after(4, &|it| _ = it.suspend("a"));
    after(8, &|it| it.succeed("a"));
    after(1000, &|it| _ = it.resume("a", None));
    after(1000, &|it| it.succeed("a"));
    after(16, &|it| it.kill("a"));
    after(1000, &|it| _ = it.delete("a"));
    assert_eq!(seconds(harness.usage("sandbox")), ["a=31"]);
    assert_eq!(harness.usage("tenant")[0].memory_mib_s, f64::from(31 * SIZE.memory_mib));
}

#[test]
fn the_past_keeps_its_labels_and_a_clock_that_is_behind_counts_nothing_again() {
    let mut harness = Harness::new();
    harness.running("a", Lifetime::default());
    harness.advance(10);
    harness.relabel("a", "red");
    harness.now_ms -= 5000;
    harness.relabel("a", "blue");
    harness.advance(7);
    assert_eq!(seconds(harness.usage("label:team")), ["=10", "blue=2"]);
}

#[test]
fn a_cut_changes_no_sum_and_no_record_crosses_a_day() {
    let mut harness = Harness::new();
    harness.advance(86_399);
    harness.running("a", Lifetime::default());
    harness.advance(86_403);
    let (version, days) = (harness.get("a").version, harness.usage("day"));
    assert_eq!(seconds(days.clone()), ["1970-01-01=1", "1970-01-02=86400", "1970-01-03=2"]);

    let at_ms = 2 * DAY_MS + 500;
    assert!(harness.ledger.has_span_from_before(at_ms));
    for _ in 0..2 {
        harness.apply(Command::CutUsage(at_ms)).unwrap();
    }
    assert!(!harness.ledger.has_span_from_before(at_ms));
    assert_eq!((harness.journal().len(), harness.get("a").version), (3, version));
    assert_eq!(harness.usage("day"), days);
}

#[test]
fn a_vm_from_before_format_4_counts_from_the_first_cut() {
    let mut harness = Harness::at_format(3);
    harness.running("a", Lifetime::default());
    harness.advance(100);
    harness.apply(Command::RaiseFormat(4)).unwrap();
    harness.apply(Command::CutUsage(1)).unwrap();
    harness.advance(5);
    assert_eq!(seconds(harness.usage("sandbox")), ["a=5"]);
}

#[test]
fn a_measurement_counts_once_even_after_its_placement_and_only_from_its_worker() {
    let [home, other] = WORKERS;
    let mut harness = Harness::with_new_worker();
    harness.running("a", Lifetime::default());
    let first = harness.get("a").epoch;
    for total in [10, 10, 30, 20] {
        harness.measure(home, first, total, false);
    }
    harness.measure(other, first, 9000, false);
    harness.advance(3600);
    harness.measure(home, first, 35, false);
    harness.suspend("a").unwrap();
    harness.succeed("a");
    harness.resume("a", None).unwrap();
    harness.succeed("a");
    harness.delete("a").unwrap();
    for (epoch, total) in [(first + 1, 100), (first, 40), (first, 40), (first + 1, 9000)] {
        harness.measure(home, epoch, total, true);
    }
    let hours = Vec::from_iter(harness.usage("hour").iter().map(|it| it.egress_bytes));
    assert_eq!(hours, [30, 110]);
    assert_eq!(harness.get("a").counted, []);
}

#[test]
fn a_restore_counts_nothing_twice_and_counts_the_outage_only_for_a_vm_that_lived() {
    let mut harness = Harness::with_new_worker();
    for id in ["a", "changed", "deleted", "lost"] {
        harness.running(id, Lifetime::default());
    }
    let epoch = harness.get("a").epoch;
    harness.measure(WORKERS[0], epoch, 5, false);
    harness.advance(10);
    let (backup, backup_ms) = (harness.ledger.dump(), harness.now_ms);
    harness.advance(20);
    harness.delete("deleted").unwrap();
    harness.measure(WORKERS[0], epoch, 8, false);
    harness.relabel("a", "red");
    harness.relabel("changed", "red");
    harness.running("new", Lifetime::default());
    let record = harness.get("new");
    harness.advance(15);
    harness.relabel("changed", "blue");
    harness.advance(25);

    let bucket = harness.restore(backup, backup_ms);
    harness.advance(80);
    for (id, lives) in [("a", true), ("changed", false), ("deleted", false), ("lost", false)] {
        harness.report(id, Payload::Confirmed(lives)).unwrap();
    }
    let tenant = crate::stored::Tenant { id: TENANT.into(), ..Default::default() };
    let record = crate::stored::PlacementRecord { sandbox: record, tenant };
    harness.apply(Command::Reclaim(record)).unwrap();
    harness.measure(WORKERS[0], epoch, 9, false);
    harness.measure(WORKERS[0], epoch, 11, false);

    let items = harness.usage_with("sandbox", &bucket);
    assert_eq!(items[0].egress_bytes, 8 + 2);
    assert_eq!(seconds(items), ["a=150", "changed=45", "deleted=30", "lost=10", "new=120"]);
}
