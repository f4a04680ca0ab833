//! Commands on sandboxes that exist.

use std::time::SystemTime;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};
use coppice_client::{
    Client, Error,
    api::{
        BranchSandbox, OnTtl, Reason, ResumeSandbox, Sandbox, SandboxFilter, SandboxState,
        UpdateSandbox,
    },
};

use super::network::Policy;
use super::options::{Env, Filter, Labels, Lifetime, Ports, Size, set_lifetime};
use super::reference::Reference;
use crate::{
    output::{self, Format, or_dash},
    progress, units,
};

/// The most of a failure's message that `ls` shows. `get` shows all of it.
const REASON_BYTES: usize = 80;

#[derive(Args)]
pub struct List {
    #[command(flatten)]
    filter: Filter,
    /// Only those with this text in their id, name, template or a label's NAME=VALUE
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl List {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut filter = SandboxFilter::from(self.filter);
        filter.search = self.search;
        let sandboxes = client.sandboxes(&filter).await?;
        let header = [
            "ID", "NAME", "STATE", "TEMPLATE", "VCPUS", "MEMORY", "AGE", "IDLE", "EXPIRES",
            "LABELS", "REASON",
        ];
        self.format.table(&sandboxes, header, |sandbox| {
            [
                sandbox.id.clone(),
                or_dash(sandbox.name.as_ref()),
                match sandbox.checkpoint_error {
                    Some(_) => format!("{} (checkpoints fail)", sandbox.state),
                    None => sandbox.state.to_string(),
                },
                sandbox.template.clone(),
                sandbox.vcpus.to_string(),
                units::show_mebibytes(sandbox.memory_mib),
                units::show_age(sandbox.created_at),
                or_dash(sandbox.idle_since.map(units::show_age)),
                or_dash(expiry(sandbox, SystemTime::now())),
                or_dash(Some(units::show_pairs(&sandbox.labels)).filter(|it| !it.is_empty())),
                or_dash(reason(sandbox)),
            ]
        })
    }
}

/// What the sandbox's timers will do to it next, and when.
fn expiry(sandbox: &Sandbox, now: SystemTime) -> Option<String> {
    let on_ttl = match sandbox.on_ttl {
        OnTtl::Delete => "delete",
        OnTtl::Suspend => "suspend",
    };
    let timers = [
        (on_ttl, sandbox.expires_at),
        ("delete", sandbox.retained_until),
        ("drop history", sandbox.history_until),
    ];
    let (action, at) = timers.into_iter().find_map(|(action, at)| Some((action, at?)))?;
    let left = SystemTime::from(at).duration_since(now).unwrap_or_default();
    Some(format!("{action} in {}", units::show_span(left)))
}

/// The reason's code, and for a failure the start of its message, which may go on to quote a console.
fn reason(sandbox: &Sandbox) -> Option<String> {
    let Reason { code, message, .. } = sandbox.reason.as_ref()?;
    if sandbox.state != SandboxState::Failed {
        return Some(code.clone());
    }
    let first_line = message.lines().next().unwrap_or_default();
    let shown = &first_line[..first_line.floor_char_boundary(REASON_BYTES)];
    let cut = if shown == message { "" } else { "…" };
    Some(format!("{code}: {shown}{cut}"))
}

#[derive(Args)]
pub struct Get {
    /// The sandbox's id or name
    sandbox: String,
    #[command(flatten)]
    format: Format,
}

impl Get {
    pub async fn run(self, client: &Client) -> Result<()> {
        self.format.record(&client.sandbox(&self.sandbox).await?)
    }
}

#[derive(Args)]
pub struct Update {
    /// The sandbox's id or name
    sandbox: String,
    /// A new name
    #[arg(long)]
    name: Option<String>,
    /// Remove the sandbox's name
    #[arg(long, conflicts_with = "name")]
    remove_name: bool,
    #[command(flatten)]
    labels: Labels,
    /// Remove a label; may be repeated
    #[arg(long, value_name = "NAME")]
    remove_label: Vec<String>,
    #[command(flatten)]
    env: Env,
    /// Remove an environment variable; may be repeated
    #[arg(long, value_name = "NAME")]
    remove_env: Vec<String>,
    #[command(flatten)]
    ports: Ports,
    /// Require a token for every port
    #[arg(long, conflicts_with = "public_port")]
    no_public_ports: bool,
    #[command(flatten)]
    lifetime: Lifetime,
}

impl Update {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut patch = UpdateSandbox::default();
        patch.name = if self.remove_name { Some(None) } else { self.name.map(Some) };
        patch = self.remove_label.into_iter().fold(patch, UpdateSandbox::remove_label);
        patch = self.remove_env.into_iter().fold(patch, UpdateSandbox::remove_env);
        for (name, value) in self.labels.into_map() {
            patch = patch.label(name, value);
        }
        for (name, value) in self.env.into_map() {
            patch = patch.env(name, value);
        }
        patch.rewrite_host = self.ports.rewrite_host;
        patch.public_ports =
            if self.no_public_ports { Some(None) } else { self.ports.into_public().map(Some) };
        set_lifetime!(patch, self.lifetime);
        ensure!(patch != UpdateSandbox::default(), "nothing to change; see `coppice update -h`");
        client.update_sandbox(&self.sandbox, &patch).await?;
        Ok(())
    }
}

#[derive(Args)]
#[command(group(ArgGroup::new("which").args(["sandboxes", "state", "label"]).required(true).multiple(true)))]
pub struct Remove {
    /// The sandboxes' ids or names
    #[arg(conflicts_with_all = ["state", "label"])]
    sandboxes: Vec<String>,
    #[command(flatten)]
    filter: Filter,
}

impl Remove {
    pub async fn run(self, client: &Client) -> Result<()> {
        if !self.sandboxes.is_empty() {
            return delete_each(&self.sandboxes, |id| client.delete_sandbox(id)).await;
        }
        let filter = self.filter.into();
        let deleted = progress::during("deleting", client.delete_sandboxes(&filter)).await?;
        deleted.iter().try_for_each(|sandbox| output::line(&sandbox.id))
    }
}

/// Like `rm`, carries on past one that is refused.
pub async fn delete_each<'a, F>(ids: &'a [String], delete: impl Fn(&'a str) -> F) -> Result<()>
where
    F: Future<Output = coppice_client::Result<()>>,
{
    let mut refused = 0;
    for id in ids {
        match progress::during("deleting", delete(id)).await {
            Err(error @ (Error::Api(_) | Error::Invalid(_))) if ids.len() > 1 => {
                output::note(format_args!("{id}: {error}"));
                refused += 1;
            }
            other => other?,
        }
    }
    ensure!(refused == 0, "{refused} of {} were not deleted", ids.len());
    Ok(())
}

#[derive(Args)]
#[command(group(ArgGroup::new("resize").args(["vcpus", "memory", "disk"]).multiple(true).requires("disk_only")))]
pub struct Resume {
    /// The sandbox's id or name
    sandbox: String,
    /// Cold-boot from the sandbox's disk. This recovers a failed sandbox, and allows resizing
    #[arg(long)]
    disk_only: bool,
    #[command(flatten)]
    size: Size,
}

impl Resume {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut request = ResumeSandbox::default();
        request.disk_only = self.disk_only.then_some(true);
        request.vcpus = self.size.vcpus;
        request.memory_mib = self.size.memory;
        request.disk_mib = self.size.disk;
        progress::during("resuming", client.resume_with(&self.sandbox, &request)).await?;
        Ok(())
    }
}

#[derive(Args)]
pub struct Branch {
    /// The id or name of the sandbox to copy, or one of its steps, such as box@7
    sandbox: Reference,
    /// How many copies
    #[arg(short = 'n', long, value_name = "N", default_value_t = 1)]
    count: u32,
    #[command(flatten)]
    labels: Labels,
    #[command(flatten)]
    env: Env,
    #[command(flatten)]
    lifetime: Lifetime,
    #[command(flatten)]
    policy: Policy,
}

impl Branch {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut request = BranchSandbox::default().count(self.count);
        request.labels = self.labels.into_map();
        request.env = self.env.into_map();
        request.network = self.policy.into_network()?;
        set_lifetime!(request, self.lifetime);
        let sandbox = match &self.sandbox {
            Reference::Name(sandbox) => sandbox,
            Reference::Step(step) => {
                request.snapshot = Some(self.sandbox.resolve(client).await?);
                &step.sandbox
            }
        };
        let copies = progress::during("branching", client.branch(sandbox, &request)).await?;
        copies.items.iter().try_for_each(|sandbox| output::line(&sandbox.id))
    }
}

#[cfg(test)]
mod tests {
    use coppice_client::api::Timestamp;
    use coppice_proto::cluster::{self, Lifetime, State};

    use super::*;

    #[test]
    fn a_list_says_what_the_next_timer_does_and_when() {
        let now = Timestamp::from_unix_ms(60_000).into();
        let shown = |record: cluster::Sandbox| expiry(&record.into(), now);
        let expiring = cluster::Sandbox { expires_unix_ms: Some(360_000), ..Default::default() };
        let lifetime = Some(Lifetime { suspend_on_ttl: true, ..Lifetime::default() });
        assert_eq!(shown(cluster::Sandbox::default()), None);
        assert_eq!(shown(expiring.clone()).unwrap(), "delete in 5m");
        assert_eq!(shown(cluster::Sandbox { lifetime, ..expiring }).unwrap(), "suspend in 5m");
        let overdue =
            cluster::Sandbox { lifetime, retained_until_unix_ms: Some(0), ..Default::default() };
        assert_eq!(shown(overdue).unwrap(), "delete in 0s");
    }

    #[test]
    fn a_list_shows_one_short_line_of_why_a_sandbox_failed() {
        let shown = |state: State, message: &str| {
            let why = Some(cluster::Reason::new("why", message));
            let record =
                cluster::Sandbox { state: state.into(), reason: why, ..Default::default() };
            reason(&record.into()).unwrap()
        };
        assert_eq!(shown(State::Suspended, "it was idle"), "why");
        assert_eq!(shown(State::Failed, "it panicked"), "why: it panicked");
        assert_eq!(shown(State::Failed, "it panicked\nconsole"), "why: it panicked…");
        assert_eq!(shown(State::Failed, &"€".repeat(99)), format!("why: {}…", "€".repeat(26)));
    }
}
