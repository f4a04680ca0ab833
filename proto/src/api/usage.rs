//! What tenants have used, to bill from.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;

use super::Timestamp;
use crate::{Code, Error, cluster};

/// What to sum, and how to group it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct UsageQuery {
    /// By default, the start of the month in UTC.
    pub from: Option<Timestamp>,
    /// The first moment that is left out. By default, now.
    pub to: Option<Timestamp>,
    /// By default, the day.
    pub by: Option<UsageGrouping>,
    /// By default, an admin key sees every tenant, and any other key its own.
    pub tenant: Option<String>,
}

impl UsageQuery {
    setters! {
        from: Timestamp;
        to: Timestamp;
        by: UsageGrouping;
        into tenant: String;
    }

    /// Parses a `from` or a `to`, which is a time or a date. A date stands for its start in UTC.
    pub fn parse_time(text: &str) -> Result<Timestamp, Error> {
        text.parse().or_else(|_| format!("{text}T00:00:00Z").parse()).map_err(|_| {
            Code::InvalidRequest.because(format!(
                "{text:.80?} is neither a date such as 2030-01-31, nor a time in UTC such as \
                 2030-01-31T18:30:00Z"
            ))
        })
    }
}

/// What the items of a tenant's usage are told apart by.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum UsageGrouping {
    #[default]
    Day,
    Hour,
    /// The key that made the sandbox.
    Key,
    Template,
    Sandbox,
    /// One item holds all of a tenant's usage.
    Tenant,
    /// The value that this label had at the time.
    Label(String),
}

impl FromStr for UsageGrouping {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_name = |name: &&str| !name.is_empty() && !name.contains(['=', '\0']);
        if let Some(name) = text.strip_prefix("label:").filter(is_name) {
            return Ok(Self::Label(name.into()));
        }
        let plain = [Self::Day, Self::Hour, Self::Key, Self::Template, Self::Sandbox, Self::Tenant];
        plain.into_iter().find(|it| it.to_string() == text).ok_or_else(|| {
            Code::InvalidRequest.because(format!(
                "{text:?} is none of day, hour, key, template, sandbox, tenant and label:NAME"
            ))
        })
    }
}

impl fmt::Display for UsageGrouping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Day => "day",
            Self::Hour => "hour",
            Self::Key => "key",
            Self::Template => "template",
            Self::Sandbox => "sandbox",
            Self::Tenant => "tenant",
            Self::Label(name) => return write!(f, "label:{name}"),
        })
    }
}

impl Serialize for UsageGrouping {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}

/// What was used in a range of time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct UsageReport {
    pub from: Timestamp,
    /// The first moment that is left out.
    pub to: Timestamp,
    /// By tenant, and then by group. A group that used nothing is left out.
    pub items: Vec<UsageItem>,
    /// Send it as `cursor` for the next page, with this page's `from` and `to`. Null on the last.
    pub next_cursor: Option<String>,
    /// What each tenant stores now, whatever the range. It is empty until the first round of
    /// collection, and on every page but the first.
    pub stored: Vec<StoredBytes>,
}

/// What one group of a tenant's sandboxes used.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct UsageItem {
    pub tenant: String,
    /// A day, an hour, a key's id, a template, a sandbox's id, the tenant or a label's value. It is
    /// null for the sandboxes that have no such key or label.
    pub group: Option<String>,
    /// The vCPUs that were reserved, times the seconds for which they were. It is exact to the
    /// millisecond.
    pub vcpu_s: f64,
    /// The same for memory.
    pub memory_mib_s: f64,
    /// The CPU time that the VMs took, as their hosts measured it.
    pub cpu_used_s: f64,
    /// What the guests sent on their network interfaces, with packet headers.
    pub egress_bytes: u64,
    /// What their snapshots, checkpoints and steps wrote to the store.
    pub uploaded_bytes: u64,
}

/// What a tenant has in the store.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct StoredBytes {
    pub tenant: String,
    /// After compression. Data that several snapshots share counts once.
    pub stored_bytes: u64,
    pub measured_at: Timestamp,
}

impl From<cluster::UsagePage> for UsageReport {
    fn from(page: cluster::UsagePage) -> Self {
        Self {
            from: Timestamp::from_unix_ms(page.from_unix_ms),
            to: Timestamp::from_unix_ms(page.to_unix_ms),
            items: page.items.into_iter().map(Into::into).collect(),
            next_cursor: page.next_cursor,
            stored: page.stored.into_iter().map(Into::into).collect(),
        }
    }
}

impl From<cluster::UsageItem> for UsageItem {
    fn from(item: cluster::UsageItem) -> Self {
        Self {
            tenant: item.tenant,
            group: item.group,
            vcpu_s: item.vcpu_s,
            memory_mib_s: item.memory_mib_s,
            cpu_used_s: item.cpu_used_s,
            egress_bytes: item.egress_bytes,
            uploaded_bytes: item.uploaded_bytes,
        }
    }
}

impl From<cluster::StoredBytes> for StoredBytes {
    fn from(stored: cluster::StoredBytes) -> Self {
        let measured_at = Timestamp::from_unix_ms(stored.measured_unix_ms);
        Self { tenant: stored.tenant, stored_bytes: stored.bytes, measured_at }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grouping_is_written_as_it_is_read() {
        for text in ["day", "hour", "key", "template", "sandbox", "tenant", "label:a:b"] {
            assert_eq!(text.parse::<UsageGrouping>().unwrap().to_string(), text);
        }
        for text in ["", "week", "label", "label:", "label:a=b"] {
            assert!(text.parse::<UsageGrouping>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_date_stands_for_its_start() {
        let parse = |text| UsageQuery::parse_time(text).map(Timestamp::unix_ms).ok();
        assert_eq!(parse("1970-01-02"), Some(86_400_000));
        assert_eq!(parse("1970-01-01T00:00:01.5Z"), Some(1500));
        assert_eq!(parse("1970-02-30"), None);
    }
}
