//! `tenant` and its subcommands.

use anyhow::Result;
use clap::{Args, Subcommand};
use coppice_client::{
    Client, Code,
    api::{SetDefaults, SetMaxima, SetQuota, Tenant},
};

use super::{
    network::Policy,
    options::{Expiry, Recording},
};
use crate::{
    output::{Format, or_dash},
    units::{self, Limit, show_mebibytes},
};

#[derive(Subcommand)]
pub enum Command {
    /// List tenants, with their quotas and usage
    Ls(Format),
    /// Show a tenant's quota, defaults and maxima
    Get {
        /// The tenant [default: your key's]
        name: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Create a tenant, or change the given limits. Each may be `none`
    Set(Set),
    /// Change the given defaults of a tenant's new sandboxes. `never` or `off` removes one
    Defaults(Defaults),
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
    /// The limit on what the tenant's volumes hold together, such as 100G
    #[arg(long, value_name = "SIZE", value_parser = size)]
    volume_bytes: Option<Limit>,
    /// The limit on requests per second, at each gateway
    #[arg(long, value_name = "N", value_parser = count)]
    rate: Option<Limit>,
    /// The checkpoint interval for new sandboxes that set none: a time, `never`, or `default` for
    /// the cluster's
    #[arg(long, value_name = "TIME", value_parser = checkpoint)]
    checkpoint: Option<Checkpoint>,
    #[command(flatten)]
    maxima: Maxima,
}

#[derive(Args, Default, PartialEq)]
struct Maxima {
    /// The longest --ttl of a sandbox. One that would have none gets this
    #[arg(long, value_name = "TIME", value_parser = time)]
    max_ttl: Option<Limit>,
    /// The longest --retain of a sandbox. One that would have none gets this
    #[arg(long, value_name = "TIME", value_parser = time)]
    max_retain: Option<Limit>,
    /// The longest --history of a sandbox
    #[arg(long, value_name = "TIME", value_parser = time)]
    max_history: Option<Limit>,
    /// The most vCPUs of one sandbox
    #[arg(long, value_name = "N", value_parser = count)]
    max_vcpus: Option<Limit>,
    /// The most memory of one sandbox
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_memory: Option<Limit>,
    /// The largest disk of one sandbox
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_disk: Option<Limit>,
}

#[derive(Args)]
pub struct Defaults {
    /// The tenant [default: your key's]
    name: Option<String>,
    /// Remove all the defaults that are not given here
    #[arg(long)]
    clear: bool,
    /// How long until --on-ttl happens
    #[arg(long, value_name = "TIME", value_parser = units::limit)]
    ttl: Option<Limit>,
    /// What happens at the end of --ttl
    #[arg(long, value_name = "ACTION")]
    on_ttl: Option<Expiry>,
    /// Suspend after being idle this long
    #[arg(long, value_name = "TIME", value_parser = units::limit)]
    idle_suspend: Option<Limit>,
    /// Whether a request wakes a sandbox that a timer suspended
    #[arg(long, value_name = "BOOL")]
    auto_resume: Option<bool>,
    /// Delete after being suspended this long
    #[arg(long, value_name = "TIME", value_parser = units::limit)]
    retain: Option<Limit>,
    #[command(flatten)]
    recording: Recording,
    #[command(flatten)]
    policy: Policy,
}

/// A tenant's `checkpoint_s`. `None` stands for the cluster's default.
#[derive(Clone, Copy)]
struct Checkpoint(Option<Option<u32>>);

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Ls(format) => {
                let header = [
                    "NAME",
                    "SANDBOXES",
                    "VCPUS",
                    "MEMORY",
                    "SNAPSHOTS",
                    "RATE",
                    "CHECKPOINT",
                    "VOLUMES",
                ];
                format.table(&client.tenants().await?, header, row)
            }
            Self::Set(flags) => {
                let quota = match client.tenant(&flags.name).await {
                    Err(error) if error.code() == Some(Code::NotFound) => SetQuota::default(),
                    tenant => tenant?.into(),
                };
                let tenant = client.set_tenant(&flags.name, &flags.apply_to(quota)).await?;
                if flags.maxima != Maxima::default() {
                    let maxima = flags.maxima.apply_to(tenant.maxima.into());
                    client.set_maxima(&flags.name, &maxima).await?;
                }
                Ok(())
            }
            Self::Get { name, format } => format.record(&get(client, name.as_deref()).await?),
            Self::Defaults(mut flags) => {
                let name = flags.name.take();
                let defaults =
                    flags.apply_to(get(client, name.as_deref()).await?.defaults.into())?;
                match name {
                    Some(name) => client.set_defaults(&name, &defaults).await?,
                    None => client.set_own_defaults(&defaults).await?,
                };
                Ok(())
            }
        }
    }
}

/// Naming a tenant needs an admin key.
async fn get(client: &Client, name: Option<&str>) -> coppice_client::Result<Tenant> {
    match name {
        Some(name) => client.tenant(name).await,
        None => client.own_tenant().await,
    }
}

/// The value of a setting after a flag that may not have been given.
fn changed(old: Option<u32>, flag: Option<Limit>) -> Option<u32> {
    flag.map_or(old, |limit| limit.0)
}

impl Maxima {
    fn apply_to(&self, mut maxima: SetMaxima) -> SetMaxima {
        maxima.ttl_s = changed(maxima.ttl_s, self.max_ttl);
        maxima.retain_s = changed(maxima.retain_s, self.max_retain);
        maxima.history_s = changed(maxima.history_s, self.max_history);
        maxima.vcpus = changed(maxima.vcpus, self.max_vcpus);
        maxima.memory_mib = changed(maxima.memory_mib, self.max_memory);
        maxima.disk_mib = changed(maxima.disk_mib, self.max_disk);
        maxima
    }
}

impl Defaults {
    fn apply_to(self, old: SetDefaults) -> Result<SetDefaults> {
        let mut defaults = if self.clear { SetDefaults::default() } else { old };
        defaults.ttl_s = changed(defaults.ttl_s, self.ttl);
        defaults.on_ttl = self.on_ttl.map(Into::into).or(defaults.on_ttl);
        defaults.idle_suspend_s = changed(defaults.idle_suspend_s, self.idle_suspend);
        defaults.auto_resume = self.auto_resume.or(defaults.auto_resume);
        defaults.retain_s = changed(defaults.retain_s, self.retain);
        defaults.timeline = changed(defaults.timeline, self.recording.timeline);
        defaults.history_s = changed(defaults.history_s, self.recording.history);
        defaults.network = self.policy.into_network()?.or(defaults.network);
        Ok(defaults)
    }
}

impl Set {
    fn apply_to(&self, mut quota: SetQuota) -> SetQuota {
        let given = |flag: Option<Limit>, old| flag.map_or(old, |limit| limit.0.map(u64::from));
        quota.sandboxes = given(self.sandboxes, quota.sandboxes);
        quota.vcpus = given(self.vcpus, quota.vcpus);
        quota.memory_mib = given(self.memory, quota.memory_mib);
        quota.snapshots = given(self.snapshots, quota.snapshots);
        let in_bytes = |limit: Limit| limit.0.map(|mib| u64::from(mib) << 20);
        quota.volume_bytes = self.volume_bytes.map_or(quota.volume_bytes, in_bytes);
        quota.requests_per_second = changed(quota.requests_per_second, self.rate);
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

fn time(text: &str) -> Result<Limit, String> {
    or_none(text, units::seconds)
}

fn size(text: &str) -> Result<Limit, String> {
    or_none(text, units::mebibytes)
}

fn or_none(text: &str, parse: fn(&str) -> Result<u32, String>) -> Result<Limit, String> {
    (text != "none").then(|| parse(text)).transpose().map(Limit)
}

fn row(Tenant { name, quota, usage, checkpoint_s, .. }: &Tenant) -> [String; 8] {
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
        share(usage.volume_bytes, quota.volume_bytes, |bytes| {
            show_mebibytes(bytes.div_ceil(1 << 20))
        }),
    ]
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use coppice_client::api::Network;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        set: Set,
    }

    #[derive(Parser)]
    struct DefaultsLine {
        #[command(flatten)]
        defaults: Defaults,
    }

    #[test]
    fn maxima_that_are_not_named_stay_as_they_are() {
        let flags = Line::parse_from("set acme --max-ttl 1h --max-disk none".split(' ')).set;
        let kept = SetMaxima::default().vcpus(2);
        assert_eq!(flags.maxima.apply_to(kept.clone().disk_mib(2048)), kept.ttl_s(3600));
    }

    #[test]
    fn defaults_that_are_not_named_stay_unless_they_are_cleared() {
        let kept = SetDefaults::default().network(Network::default().allow("a.test"));
        let set = |line: &str| {
            let flags = DefaultsLine::parse_from(line.split(' ')).defaults;
            flags.apply_to(kept.clone().ttl_s(60)).unwrap()
        };
        assert_eq!(set("defaults --ttl never --timeline 5"), kept.clone().timeline(5));
        assert_eq!(set("defaults --clear --retain 1m"), SetDefaults::default().retain_s(60));
    }

    #[test]
    fn limits_that_are_not_named_stay_as_they_are() {
        let flags =
            Line::parse_from("set acme --memory 2G --vcpus none --volume-bytes 8G".split(' ')).set;
        let kept = SetQuota::default().sandboxes(5).requests_per_second(9).checkpoint_s(60);
        assert_eq!(flags.apply_to(kept.vcpus(3)), kept.memory_mib(2048).volume_bytes(8 << 30));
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
