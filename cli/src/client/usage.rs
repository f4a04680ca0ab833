//! `usage`.

use anyhow::Result;
use clap::Args;
use coppice_client::{
    Client,
    api::{StoredBytes, Timestamp, UsageGrouping, UsageItem, UsageQuery, UsageReport},
};

use crate::{
    output::{self, Format},
    units::{show_age, show_bytes},
};

#[derive(Args)]
pub struct Usage {
    /// A date such as 2030-01-31, or a time such as 2030-01-31T18:30:00Z [default: the month's start]
    #[arg(long, value_name = "TIME", value_parser = UsageQuery::parse_time)]
    from: Option<Timestamp>,
    /// The first moment to leave out [default: now]
    #[arg(long, value_name = "TIME", value_parser = UsageQuery::parse_time)]
    to: Option<Timestamp>,
    /// Group by day, hour, key, template, sandbox, tenant or label:NAME
    #[arg(long, value_name = "GROUP", default_value = "day")]
    by: UsageGrouping,
    /// Show only this tenant. Without it, an admin key sees all
    #[arg(long)]
    tenant: Option<String>,
    /// Show only the bytes that each tenant stores now
    #[arg(long, conflicts_with_all = ["from", "to", "by"])]
    stored: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    format: Format,
}

impl Usage {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut query = UsageQuery::default().by(self.by.clone());
        (query.from, query.to, query.tenant) = (self.from, self.to, self.tenant.clone());
        if self.stored {
            // An empty range has nothing to sum.
            let now = Timestamp::now();
            return self.print_stored(&client.usage(&query.from(now).to(now)).await?.stored);
        }
        let report = client.usage(&query).await?;
        if self.format.json {
            output::json(&report)
        } else if self.csv {
            output::write(items_as_csv(&report.items, &self.by).as_bytes())
        } else {
            self.print_tables(&report)
        }
    }

    fn print_tables(&self, report: &UsageReport) -> Result<()> {
        let group = match &self.by {
            UsageGrouping::Label(name) => name.to_uppercase(),
            UsageGrouping::Tenant => "GROUP".into(),
            by => by.to_string().to_uppercase(),
        };
        let header =
            ["TENANT", &group, "VCPU-S", "MEMORY-MIB-S", "CPU-USED-S", "EGRESS", "UPLOADED"];
        output::line(format_args!("From {} to {}", report.from, report.to))?;
        self.format.table(&report.items, header, |it| {
            [
                it.tenant.clone(),
                output::or_dash(it.group.as_ref()),
                format!("{:.1}", it.vcpu_s),
                format!("{:.0}", it.memory_mib_s),
                format!("{:.1}", it.cpu_used_s),
                show_bytes(it.egress_bytes),
                show_bytes(it.uploaded_bytes),
            ]
        })?;
        if report.stored.is_empty() {
            return Ok(());
        }
        output::line("")?;
        self.print_stored(&report.stored)
    }

    fn print_stored(&self, stored: &[StoredBytes]) -> Result<()> {
        if stored.is_empty() {
            output::note("stored bytes are measured by garbage collection, which has not run yet");
        }
        if self.csv {
            let row = |it: &StoredBytes| {
                format!("{},{},{}\r\n", csv_text(&it.tenant), it.stored_bytes, it.measured_at)
            };
            let rows = String::from_iter(stored.iter().map(row));
            return output::write(format!("tenant,stored_bytes,measured_at\r\n{rows}").as_bytes());
        }
        self.format.table(stored, ["TENANT", "STORED", "MEASURED"], |it| {
            let age = format!("{} ago", show_age(it.measured_at));
            [it.tenant.clone(), show_bytes(it.stored_bytes), age]
        })
    }
}

fn items_as_csv(items: &[UsageItem], by: &UsageGrouping) -> String {
    use UsageGrouping::{Day, Hour, Key, Sandbox};
    // No user chooses a time or an id.
    let field = if matches!(by, Day | Hour | Key | Sandbox) { output::escape } else { csv_text };
    let header = "tenant,group,vcpu_s,memory_mib_s,cpu_used_s,egress_bytes,uploaded_bytes\r\n";
    let row = |it: &UsageItem| {
        let (tenant, group) = (csv_text(&it.tenant), it.group.as_deref().map(field));
        let UsageItem { vcpu_s, memory_mib_s, cpu_used_s, egress_bytes, uploaded_bytes, .. } = it;
        let group = group.unwrap_or_default();
        format!(
            "{tenant},{group},{vcpu_s},{memory_mib_s},{cpu_used_s},{egress_bytes},{uploaded_bytes}\r\n"
        )
    };
    [header.to_owned()].into_iter().chain(items.iter().map(row)).collect()
}

/// A CSV field that a spreadsheet shows as text, and never evaluates.
///
/// Spreadsheets take more than formulas for something else: `007` becomes a number, `MARCH1` a date
/// and `true` a boolean. So all text gets an apostrophe but a word that can be none of those. Where
/// the separator is a semicolon, one can begin a cell even inside these quotes, so what follows gets
/// one too.
fn csv_text(text: &str) -> String {
    let guard = |part: &str| {
        let is_plain = part.chars().next().is_none_or(char::is_alphabetic)
            && !part.contains(char::is_numeric)
            && !["true", "false"].iter().any(|it| part.trim_end().eq_ignore_ascii_case(it));
        format!("{}{part}", if is_plain { "" } else { "'" })
    };
    // A backslash is escaped too, so that no two labels are written the same.
    let escaped = output::escape(&text.replace('\\', "\\\\"));
    let guarded = Vec::from_iter(escaped.split(';').map(guard)).join(";");
    format!("\"{}\"", guarded.replace('"', "\"\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_stays_text_in_a_spreadsheet() {
        for (label, field) in [
            ("acme, \"inc\"", r#""acme, ""inc""""#),
            ("2030-01-31", r#""'2030-01-31""#),
            ("MARCH1", r#""'MARCH1""#),
            ("True", r#""'True""#),
            ("=1+1", r#""'=1+1""#),
            (" @SUM(A1)", r#""' @SUM(A1)""#),
            ("-2", r#""'-2""#),
            ("007", r#""'007""#),
            ("'x", r#""''x""#),
            ("a;=1", r#""a;'=1""#),
            ("\t=1\n=2\\n", r#""'\t=1\n=2\\n""#),
            ("", r#""""#),
        ] {
            assert_eq!(csv_text(label), field);
        }
    }
}
