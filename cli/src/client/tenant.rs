//! `tenant` and its subcommands.

use anyhow::Result;
use clap::{Args, Subcommand};
use coppice_client::{
    Client, Code,
    api::{SetQuota, Tenant},
};

use crate::{
    output::{Format, or_dash},
    units::{self, Limit, show_mebibytes},
};

#[derive(Subcommand)]
pub enum Command {
    /// List tenants, with their quotas and usage
    Ls(Format),
    /// Create a tenant, or change the given settings. Each limit may be `none`
    Set(Set),
}

#[derive(Args)]
pub struct Set {
    name: String,
    /// The limit on sandboxes, including suspended ones
    #[arg(long, value_name = "N", value_parser = count)]
    sandboxes: Option<Limit>,
    /// The limit on the total vCPUs of sandboxes that are on a worker
    #[arg(long, value_name = "N", value_parser = count)]
    vcpus: Option<Limit>,
    /// The limit on the total memory of sandboxes that are on a worker, such as 64G
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory: Option<Limit>,
    /// The limit on snapshots taken by users
    #[arg(long, value_name = "N", value_parser = count)]
    snapshots: Option<Limit>,
    /// The limit on requests per second, at each gateway
    #[arg(long, value_name = "N", value_parser = count)]
    rate: Option<Limit>,
    /// The checkpoint interval for new sandboxes that set none: a time, `never`, or `default` for
    /// the cluster's
    #[arg(long, value_name = "TIME", value_parser = checkpoint)]
    checkpoint: Option<Checkpoint>,
}

/// A tenant's `checkpoint_s`. `None` stands for the cluster's default.
#[derive(Clone, Copy)]
struct Checkpoint(Option<Option<u32>>);

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Ls(format) => {
                let header =
                    ["NAME", "SANDBOXES", "VCPUS", "MEMORY", "SNAPSHOTS", "RATE", "CHECKPOINT"];
                format.table(&client.tenants().await?, header, row)
            }
            Self::Set(flags) => {
                let quota = match client.tenant(&flags.name).await {
                    Err(error) if error.code() == Some(Code::NotFound) => SetQuota::default(),
                    tenant => tenant?.into(),
                };
                client.set_tenant(&flags.name, &flags.apply_to(quota)).await?;
                Ok(())
            }
        }
    }
}

impl Set {
    fn apply_to(&self, mut quota: SetQuota) -> SetQuota {
        let given = |flag: Option<Limit>, old| flag.map_or(old, |limit| limit.0.map(u64::from));
        quota.sandboxes = given(self.sandboxes, quota.sandboxes);
        quota.vcpus = given(self.vcpus, quota.vcpus);
        quota.memory_mib = given(self.memory, quota.memory_mib);
        quota.snapshots = given(self.snapshots, quota.snapshots);
        quota.requests_per_second = self.rate.map_or(quota.requests_per_second, |limit| limit.0);
        quota.checkpoint_s = self.checkpoint.map_or(quota.checkpoint_s, |given| given.0);
        quota
    }
}

fn checkpoint(text: &str) -> Result<Checkpoint, String> {
    (text != "default").then(|| Ok(units::limit(text)?.0)).transpose().map(Checkpoint)
}

fn count(text: &str) -> Result<Limit, String> {
    or_none(text, |text| text.parse().map_err(|_| "expected a whole number, or none".into()))
}

fn size(text: &str) -> Result<Limit, String> {
    or_none(text, units::mebibytes)
}

fn or_none(text: &str, parse: fn(&str) -> Result<u32, String>) -> Result<Limit, String> {
    (text != "none").then(|| parse(text)).transpose().map(Limit)
}

fn row(Tenant { name, quota, usage, checkpoint_s, .. }: &Tenant) -> [String; 7] {
    let share = |used, limit: Option<u64>, show: fn(u64) -> String| match limit {
        Some(limit) => format!("{}/{}", show(used), show(limit)),
        None => show(used),
    };
    let plain = |number: u64| number.to_string();
    [
        name.clone(),
        share(usage.sandboxes, quota.sandboxes, plain),
        share(usage.vcpus, quota.vcpus, plain),
        share(usage.memory_mib, quota.memory_mib, show_mebibytes),
        share(usage.snapshots, quota.snapshots, plain),
        or_dash(quota.requests_per_second.map(|rate| format!("{rate}/s"))),
        match checkpoint_s {
            None => "default".into(),
            Some(None) => "never".into(),
            Some(Some(seconds)) => format!("{seconds}s"),
        },
    ]
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        set: Set,
    }

    #[test]
    fn limits_that_are_not_named_stay_as_they_are() {
        let flags = Line::parse_from("set acme --memory 2G --vcpus none".split(' ')).set;
        let kept = SetQuota::default().sandboxes(5).requests_per_second(9).checkpoint_s(60);
        assert_eq!(flags.apply_to(kept.vcpus(3)), kept.memory_mib(2048));
    }

    #[test]
    fn the_default_for_checkpoints_is_a_time_or_never_or_the_clusters() {
        let set = |value| {
            let flags = Line::parse_from(["set", "acme", "--checkpoint", value]).set;
            flags.apply_to(SetQuota::default().checkpoint_s(60)).checkpoint_s
        };
        assert_eq!(["2m", "never", "default"].map(set), [Some(Some(120)), Some(None), None]);
    }
}
