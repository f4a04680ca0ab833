//! Flags that several commands share.

use clap::{Args, ValueEnum};
use coppice_client::api::{Map, OnTtl, SandboxFilter, SandboxState};

use crate::units::{self, Limit};

#[derive(Args)]
pub struct Labels {
    /// A label; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = units::pair)]
    label: Vec<(String, String)>,
}

impl Labels {
    pub fn into_map(self) -> Map {
        self.label.into_iter().collect()
    }
}

#[derive(Args)]
pub struct Env {
    /// An environment variable; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = units::pair)]
    env: Vec<(String, String)>,
}

impl Env {
    pub fn into_map(self) -> Map {
        self.env.into_iter().collect()
    }
}

#[derive(Args)]
pub struct Ports {
    /// A port that anyone may reach without a token; may be repeated
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    public_port: Vec<u16>,
    /// Show servers each request to a port as one for localhost, as dev servers such as Vite require
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub rewrite_host: Option<bool>,
}

impl Ports {
    pub fn into_public(self) -> Option<Vec<u16>> {
        Some(self.public_port).filter(|ports| !ports.is_empty())
    }
}

#[derive(Args)]
pub struct Filter {
    /// Only sandboxes in this state
    #[arg(long)]
    state: Option<SandboxState>,
    #[command(flatten)]
    labels: Labels,
}

impl From<Filter> for SandboxFilter {
    fn from(flags: Filter) -> Self {
        let mut filter = Self::default();
        (filter.state, filter.labels) = (flags.state, flags.labels.into_map());
        filter
    }
}

#[derive(Args)]
pub struct Size {
    /// How many vCPUs
    #[arg(long, value_name = "N")]
    pub vcpus: Option<u32>,
    /// Memory, such as 512 (MiB) or 2G
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    pub memory: Option<u32>,
    /// Disk, such as 10G
    #[arg(long, value_name = "SIZE", value_parser = units::mebibytes)]
    pub disk: Option<u32>,
}

#[derive(Args)]
pub struct Lifetime {
    /// How long until --on-ttl happens, such as 90, 5m or never
    #[arg(long, value_name = "TIME", value_parser = units::limit)]
    pub ttl: Option<Limit>,
    /// What happens at the end of --ttl
    #[arg(long, value_name = "ACTION")]
    pub on_ttl: Option<Expiry>,
    /// Suspend after being idle this long
    #[arg(long, value_name = "TIME", value_parser = units::limit)]
    pub idle_suspend: Option<Limit>,
    /// Whether a request wakes a sandbox that a timer suspended
    #[arg(long, value_name = "BOOL")]
    pub auto_resume: Option<bool>,
    /// Delete after being suspended this long
    #[arg(long, value_name = "TIME", value_parser = units::limit)]
    pub retain: Option<Limit>,
    /// Checkpoint the sandbox's changes at least this often, or `never` [default: the tenant's]
    #[arg(long, value_name = "TIME", value_parser = units::limit)]
    pub checkpoint: Option<Limit>,
    /// If the sandbox's worker stops responding, restore its last checkpoint on another worker
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub failover: Option<bool>,
    #[command(flatten)]
    pub recording: Recording,
}

/// What is kept of a sandbox's past.
#[derive(Args)]
pub struct Recording {
    /// Make each command a step that can be read, compared and undone, and keep this many; or `off`
    #[arg(long, value_name = "STEPS", value_parser = units::steps_or_off)]
    pub timeline: Option<Limit>,
    /// Keep the sandbox's steps, history and last disk this long after it is deleted; or `off`
    #[arg(long, value_name = "TIME", value_parser = units::seconds_or_off)]
    pub history: Option<Limit>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Expiry {
    Delete,
    Suspend,
}

impl From<Expiry> for OnTtl {
    fn from(expiry: Expiry) -> Self {
        match expiry {
            Expiry::Delete => Self::Delete,
            Expiry::Suspend => Self::Suspend,
        }
    }
}

/// Three requests have the lifetime fields, and share no type for them.
macro_rules! set_lifetime {
    ($request:ident, $lifetime:expr) => {
        let lifetime = $lifetime;
        $request.ttl_s = lifetime.ttl.map(|limit| limit.0);
        $request.on_ttl = lifetime.on_ttl.map(Into::into);
        $request.idle_suspend_s = lifetime.idle_suspend.map(|limit| limit.0);
        $request.auto_resume = lifetime.auto_resume;
        $request.retain_s = lifetime.retain.map(|limit| limit.0);
        $request.checkpoint_s = lifetime.checkpoint.map(|limit| limit.0);
        $request.failover = lifetime.failover;
        $request.timeline = lifetime.recording.timeline.map(|limit| limit.0);
        $request.history_s = lifetime.recording.history.map(|limit| limit.0);
    };
}
pub(super) use set_lifetime;
