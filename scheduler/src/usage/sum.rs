//! Sums usage records by group, in memory that depends on the page's size alone.
//!
//! A query can have more groups than fit in a page, such as one for each of a million sandboxes. A
//! [`Sum`] then keeps only the first groups in order, and notes the first that it dropped. It takes
//! nothing at or after that one again, so every group that it keeps has had all its records.

use std::{collections::HashMap, ops::Range};

use coppice_proto::{
    Code, Result,
    api::{Timestamp, UsageGrouping},
    cluster::{UsageItem, UsagePage, UsageRequest, template_name},
    limits::USAGE_PAGE_ITEMS,
};
use foldhash::fast::RandomState;

use super::{malformed, view::UsageView};
use crate::{
    ledger::{DAY_MS, HOUR_MS},
    stored::JournalRecord,
};

/// A little over 13 months.
const MAX_RANGE_DAYS: u64 = 400;
const MAX_GROUPS: usize = USAGE_PAGE_ITEMS as usize;
/// The most text that a page's groups have in all. Only long labels reach it.
const MAX_GROUP_BYTES: usize = 1 << 20;

/// A checked [`UsageRequest`].
#[derive(Clone, Debug)]
pub struct Query {
    pub tenant: Option<String>,
    time_ms: Range<u64>,
    by: UsageGrouping,
    limit: usize,
    /// The groups before this one were on earlier pages.
    first: GroupKey,
}

/// A tenant and a NUL. Then, unless the group is null, another NUL and the group's text, or its
/// time in big-endian bytes. These sort as a page's items do.
type GroupKey = Vec<u8>;

impl Query {
    pub fn new(request: UsageRequest, now_ms: u64) -> Result<Self> {
        let invalid = |why: String| Code::InvalidRequest.because(why);
        let UsageRequest { tenant, from_unix_ms, to_unix_ms, by, limit, cursor } = request;
        let to_ms = to_unix_ms.unwrap_or(now_ms);
        let from_ms = from_unix_ms.unwrap_or_else(|| start_of_month(to_ms.saturating_sub(1)));
        let (from, to) = (Timestamp::from_unix_ms(from_ms), Timestamp::from_unix_ms(to_ms));
        if from_ms > to_ms {
            return Err(invalid(format!("`from` is {from}, which is after `to`, {to}")));
        }
        if to_ms - from_ms > MAX_RANGE_DAYS * DAY_MS {
            return Err(invalid(format!(
                "`from` and `to` may be at most {MAX_RANGE_DAYS} days apart, and {from} to {to} is \
                 longer; usage is kept for 13 months"
            )));
        }
        let limit = match limit as usize {
            0 => MAX_GROUPS,
            limit @ ..=MAX_GROUPS => limit,
            _ => return Err(invalid(format!("`limit` may be at most {MAX_GROUPS}"))),
        };
        let first = hex::decode(cursor.unwrap_or_default())
            .map_err(|_| invalid("`cursor` is not the `next_cursor` of a page of usage".into()))?;
        Ok(Self { tenant, time_ms: from_ms..to_ms, by: by.parse()?, limit, first })
    }

    /// When the records that it needs can begin. No record runs past the end of its day.
    pub fn record_times_ms(&self) -> Range<u64> {
        self.time_ms.start - self.time_ms.start % DAY_MS..self.time_ms.end
    }

    pub fn is_first_page(&self) -> bool {
        self.first.is_empty()
    }

    /// The length of a group, if groups are periods of time.
    fn period_ms(&self) -> Option<u64> {
        match self.by {
            UsageGrouping::Day => Some(DAY_MS),
            UsageGrouping::Hour => Some(HOUR_MS),
            _ => None,
        }
    }

    fn describe(&self, key: &[u8], totals: Totals) -> UsageItem {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let mut parts = key.splitn(3, |byte| *byte == 0);
        let (tenant, group) = (text(parts.next().unwrap_or_default()), parts.nth(1));
        let time = |bytes: &[u8]| {
            let unix_ms = u64::from_be_bytes(bytes.try_into().unwrap_or_default());
            Timestamp::from_unix_ms(unix_ms).to_string()
        };
        let group = group.map(|group| match self.by {
            UsageGrouping::Day => format!("{:.10}", time(group)),
            UsageGrouping::Hour => format!("{:.19}Z", time(group)),
            _ => text(group),
        });
        let bytes = |total: u128| total.try_into().unwrap_or(u64::MAX);
        UsageItem {
            tenant,
            group,
            vcpu_s: totals.vcpu_ms as f64 / 1e3,
            memory_mib_s: totals.memory_mib_ms as f64 / 1e3,
            cpu_used_s: totals.cpu_us as f64 / 1e6,
            egress_bytes: bytes(totals.egress_bytes),
            uploaded_bytes: bytes(totals.uploaded_bytes),
        }
    }
}

/// A record's field is empty if it has no such thing.
fn known(field: &[u8]) -> Option<&[u8]> {
    (!field.is_empty()).then_some(field)
}

fn start_of_month(unix_ms: u64) -> u64 {
    let month = format!("{:.7}-01T00:00:00Z", Timestamp::from_unix_ms(unix_ms).to_string());
    month.parse().map_or(0, Timestamp::unix_ms)
}

/// Whole numbers, so that a sum is the same in any order. A year of a large fleet's memory would
/// overflow 64 bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Totals {
    vcpu_ms: u128,
    memory_mib_ms: u128,
    cpu_us: u128,
    egress_bytes: u128,
    uploaded_bytes: u128,
}

impl Totals {
    fn add(&mut self, other: Self) {
        self.vcpu_ms += other.vcpu_ms;
        self.memory_mib_ms += other.memory_mib_ms;
        self.cpu_us += other.cpu_us;
        self.egress_bytes += other.egress_bytes;
        self.uploaded_bytes += other.uploaded_bytes;
    }
}

pub struct Sum {
    query: Query,
    groups: HashMap<GroupKey, Totals, RandomState>,
    /// The length of all the keys in `groups`.
    key_bytes: usize,
    /// The first group that did not fit.
    overflow: Option<GroupKey>,
    /// A buffer for building keys.
    key: GroupKey,
}

impl Sum {
    pub fn new(query: Query) -> Self {
        Self { query, groups: HashMap::default(), key_bytes: 0, overflow: None, key: Vec::new() }
    }

    pub fn of(query: Query, records: impl Iterator<Item = Result<JournalRecord>>) -> Result<Self> {
        let mut sum = Self::new(query);
        for record in records {
            let record = record?;
            let usage = UsageView::decode(&record.body).ok_or_else(|| malformed(&record))?;
            sum.add(&record.tenant, record.at_ms, &usage);
        }
        Ok(sum)
    }

    /// Adds as much of a record as lies within the query's range.
    pub fn add(&mut self, tenant: &[u8], at_ms: u64, record: &UsageView) {
        let Range { start, end } = self.query.time_ms;
        let Some(reserved_ms) = record.reserved_ms else {
            let measured = Totals {
                cpu_us: record.cpu_us.into(),
                egress_bytes: record.egress_bytes.into(),
                uploaded_bytes: record.uploaded_bytes.into(),
                ..Totals::default()
            };
            if (start..end).contains(&at_ms) {
                self.add_at(tenant, at_ms, record, measured);
            }
            return;
        };
        let (mut from_ms, until_ms) = (at_ms.max(start), (at_ms + reserved_ms).min(end));
        while from_ms < until_ms {
            let period_end = self.query.period_ms().map(|period| (from_ms / period + 1) * period);
            let to_ms = period_end.map_or(until_ms, |end| end.min(until_ms));
            let length_ms = u128::from(to_ms - from_ms);
            let reserved = Totals {
                vcpu_ms: length_ms * u128::from(record.vcpus),
                memory_mib_ms: length_ms * u128::from(record.memory_mib),
                ..Totals::default()
            };
            self.add_at(tenant, from_ms, record, reserved);
            from_ms = to_ms;
        }
    }

    fn add_at(&mut self, tenant: &[u8], at_ms: u64, record: &UsageView, totals: Totals) {
        let period = self.query.period_ms().map(|period| (at_ms - at_ms % period).to_be_bytes());
        let group = match &self.query.by {
            UsageGrouping::Key => known(record.key),
            UsageGrouping::Template => {
                known(template_name(str::from_utf8(record.template).unwrap_or_default()).as_bytes())
            }
            UsageGrouping::Sandbox => known(record.sandbox),
            UsageGrouping::Tenant => Some(tenant),
            UsageGrouping::Label(name) => record.label(name),
            _ => period.as_ref().map(<[u8; 8]>::as_slice),
        };
        let mut key = std::mem::take(&mut self.key);
        key.clear();
        key.extend_from_slice(tenant);
        key.push(0);
        if let Some(group) = group {
            key.push(0);
            key.extend_from_slice(group);
        }
        self.add_to(&key, totals);
        self.key = key;
    }

    fn add_to(&mut self, key: &GroupKey, totals: Totals) {
        if let Some(sum) = self.groups.get_mut(key) {
            return sum.add(totals);
        }
        if *key < self.query.first || self.overflow.as_ref().is_some_and(|first| key >= first) {
            return;
        }
        self.groups.insert(key.clone(), totals);
        self.key_bytes += key.len();
        // Waiting for two pages spreads the cost of sorting over a page of new groups.
        if self.groups.len() > 2 * self.query.limit || self.key_bytes > 2 * MAX_GROUP_BYTES {
            self.groups = self.take_page().into_iter().collect();
        }
    }

    /// Adds a sum of other records, for the same query.
    pub fn merge(&mut self, other: Self) {
        self.overflow = self.overflow.take().into_iter().chain(other.overflow).min();
        other.groups.iter().for_each(|(key, totals)| self.add_to(key, *totals));
    }

    /// Empties `groups`, and returns those that fit in a page, in order.
    fn take_page(&mut self) -> Vec<(GroupKey, Totals)> {
        let mut page = Vec::from_iter(self.groups.drain());
        page.retain(|(key, _)| self.overflow.as_ref().is_none_or(|first| key < first));
        page.sort_unstable_by(|(a, _), (b, _)| a.cmp(b));
        self.key_bytes = 0;
        let mut fitting = 0;
        while fitting < page.len().min(self.query.limit) && self.key_bytes < MAX_GROUP_BYTES {
            self.key_bytes += page[fitting].0.len();
            fitting += 1;
        }
        self.overflow = page.drain(fitting..).next().map(|(key, _)| key).or(self.overflow.take());
        page
    }

    pub fn into_page(mut self) -> UsagePage {
        let page = self.take_page();
        // A label can be too long for a URL, so the cursor is cut to what tells it from the last
        // group.
        let cursor = self.overflow.as_deref().zip(page.last()).map(|(next, (last, _))| {
            let shared = next.iter().zip(last).take_while(|(a, b)| a == b).count();
            hex::encode(&next[..=shared])
        });
        UsagePage {
            from_unix_ms: self.query.time_ms.start,
            to_unix_ms: self.query.time_ms.end,
            items: page.iter().map(|(key, totals)| self.query.describe(key, *totals)).collect(),
            next_cursor: cursor,
            stored: Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng, rngs::StdRng};

    use super::*;
    use crate::stored::UsageRecord;

    fn request(by: &str, time_ms: Range<u64>) -> UsageRequest {
        let (from_unix_ms, to_unix_ms) = (Some(time_ms.start), Some(time_ms.end));
        UsageRequest { from_unix_ms, to_unix_ms, by: by.into(), ..UsageRequest::default() }
    }

    fn span(labels: &str, reserved_ms: u64) -> UsageRecord {
        let (reserved_ms, vcpus, memory_mib) = (Some(reserved_ms), Some(2), Some(512));
        UsageRecord { labels: labels.into(), reserved_ms, vcpus, memory_mib, ..Default::default() }
    }

    fn sum(request: UsageRequest, records: &[(u64, UsageRecord)]) -> Sum {
        let mut sum = Sum::new(Query::new(request, 0).unwrap());
        records.iter().for_each(|(at_ms, record)| sum.add(b"acme", *at_ms, &record.into()));
        sum
    }

    fn vcpu_s(page: UsagePage) -> Vec<(Option<String>, f64)> {
        page.items.into_iter().map(|item| (item.group, item.vcpu_s)).collect()
    }

    #[test]
    fn a_span_is_clipped_to_the_range_and_split_between_its_hours() {
        let records = [(HOUR_MS - 3000, span("", HOUR_MS + 10_000))];
        let page = sum(request("hour", HOUR_MS - 1500..2 * HOUR_MS + 1), &records).into_page();
        assert_eq!(page.items[0].memory_mib_s, 768.0);
        let hour = |hour: u8| Some(format!("1970-01-01T0{hour}:00:00Z"));
        assert_eq!(vcpu_s(page), [(hour(0), 3.0), (hour(1), 7200.0), (hour(2), 0.002)]);
        let page = sum(request("day", 0..DAY_MS), &records).into_page();
        assert_eq!(vcpu_s(page), [(Some("1970-01-01".into()), 7220.0)]);
    }

    #[test]
    fn measured_figures_count_in_exactly_one_of_two_adjacent_ranges() {
        let records = [(500, UsageRecord { cpu_us: Some(1_500_000), ..UsageRecord::default() })];
        assert_eq!(sum(request("tenant", 0..500), &records).into_page().items, []);
        assert_eq!(sum(request("tenant", 500..501), &records).into_page().items[0].cpu_used_s, 1.5);
    }

    #[test]
    fn a_missing_label_is_apart_from_an_empty_one_and_from_one_with_a_longer_name() {
        let labels = ["a=\0", "ab=1\0", "a=b=c\0z=a=1\0", "z=a=1\0"];
        let records = labels.map(|labels| (0, span(labels, 1000)));
        let groups = vcpu_s(sum(request("label:a", 0..DAY_MS), &records).into_page());
        assert_eq!(groups, [(None, 4.0), (Some("".into()), 2.0), (Some("b=c".into()), 2.0)]);
    }

    #[test]
    fn pages_hold_every_group_once_and_whole_however_the_records_are_divided() {
        let mut random = StdRng::seed_from_u64(1);
        let (mut records, mut expected) = (Vec::new(), BTreeMap::<_, f64>::new());
        for _ in 0..2000 {
            let (value, seconds) = (random.random_range(0..300), random.random_range(1..9_u32));
            records.push((0, span(&format!("a={value}\0"), u64::from(seconds) * 1000)));
            *expected.entry(Some(format!("{value}"))).or_default() += f64::from(2 * seconds);
        }
        let (mut found, mut cursor) = (Vec::new(), None);
        while found.is_empty() || cursor.is_some() {
            let request = UsageRequest { limit: 7, cursor, ..request("label:a", 0..DAY_MS) };
            let mut whole = sum(request.clone(), &[]);
            for part in records.chunks(random.random_range(1..500)) {
                whole.merge(sum(request.clone(), part));
                assert!(whole.groups.len() <= 14);
            }
            let page = whole.into_page();
            cursor = page.next_cursor.clone();
            found.extend(vcpu_s(page));
        }
        assert_eq!(found, Vec::from_iter(expected));
    }

    #[test]
    fn long_labels_make_a_short_page_with_a_short_cursor() {
        let record = |n| (0, span(&format!("a={n}{}\0", "x".repeat(32_000)), 1000));
        let records = Vec::from_iter((100..300).map(record));
        let page = sum(request("label:a", 0..DAY_MS), &records).into_page();
        assert_eq!(page.items.len(), 33);
        assert_eq!(page.next_cursor, Some(hex::encode("acme\0\x00133")));
    }

    #[test]
    fn the_range_is_this_month_by_default_and_has_a_limit() {
        let request_with = |from_unix_ms, to_unix_ms| UsageRequest {
            from_unix_ms,
            to_unix_ms,
            ..request("day", 0..0)
        };
        let range = |from, to| Query::new(request_with(from, to), 40 * DAY_MS).map(|it| it.time_ms);
        assert_eq!(range(None, None), Ok(31 * DAY_MS..40 * DAY_MS));
        assert_eq!(range(None, Some(31 * DAY_MS)), Ok(0..31 * DAY_MS));
        assert!(range(Some(0), Some(400 * DAY_MS)).is_ok());
        assert!(
            range(Some(0), Some(400 * DAY_MS + 1)).is_err() && range(Some(2), Some(1)).is_err()
        );
    }
}
