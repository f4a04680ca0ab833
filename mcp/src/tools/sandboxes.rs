//! Making, listing and deleting sandboxes.

use std::time::Duration;

use coppice_client::api::{KeyScope, Network, Rule, Sandbox};
use humantime::format_duration;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Effect, Tool, check_range, timeline};
use crate::{
    access::{Access, PURPOSE_LABEL},
    error::{Result, ToolError},
    text,
};

const MAX_BRANCHES: u32 = 20;
/// The limit on each list of hosts, volumes or templates, and on a purpose.
const DETAIL_BYTES: usize = 1 << 10;

/// Create a Linux sandbox, and get its id for the other tools. It keeps its files and processes
/// between calls, so reuse it. The reply says what it may reach on the network.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateSandbox {
    /// A few words on what it is for, which list_sandboxes shows.
    purpose: Option<String>,
    /// The image to start from, if not the default. list_sandboxes names the choices.
    template: Option<String>,
}

impl Tool for CreateSandbox {
    const NAME: &str = "create_sandbox";
    const EFFECT: Effect = Effect::Additive;
    const SCOPE: KeyScope = KeyScope::Manage;
    const CHANGES_SANDBOX_COUNT: bool = true;

    async fn call(self, access: &Access) -> Result<String> {
        let sandbox = access.create(self.template, &self.purpose.unwrap_or_default()).await?;
        Ok(format!("Created sandbox {}.\n{}", sandbox.id, details(&sandbox)))
    }
}

/// List the sandboxes that you can use, and the templates that a new one can start from. A suspended
/// sandbox wakes when you use it.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListSandboxes {}

impl Tool for ListSandboxes {
    const NAME: &str = "list_sandboxes";
    const EFFECT: Effect = Effect::ReadOnly;
    const SCOPE: KeyScope = KeyScope::Read;

    async fn call(self, access: &Access) -> Result<String> {
        let mut sandboxes = access.shared_sandboxes().await?;
        sandboxes.extend(access.own_sandboxes().await?.into_iter().rev());
        let mut templates = access.settings.templates.clone();
        if templates.is_empty() {
            templates.extend(access.client.templates().await?.into_iter().map(|it| it.name));
        }
        let line = |sandbox: &Sandbox| {
            let Sandbox { id, state, template, name, labels, .. } = sandbox;
            let note = name.as_ref().or(labels.get(PURPOSE_LABEL)).map_or("", String::as_str);
            let note = text::one_line(note, DETAIL_BYTES);
            let shared = if access.is_shared(sandbox) { "  (the user's)" } else { "" };
            format!("{id}  {state}  {template}  {note}{shared}")
        };
        let list = if sandboxes.is_empty() {
            "You have no sandboxes.\n".into()
        } else {
            text::list(sandboxes.iter().map(line), false, "The rest are older.")
        };
        Ok(format!("{list}Templates: {}", text::cut(&templates.join(", "), DETAIL_BYTES)))
    }
}

/// Make running copies of a sandbox, with its files, memory and processes. Use them to try several
/// approaches side by side, or to do something risky. The original is unchanged. Nothing is merged
/// back: carry on in the copy that worked, and delete the others.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BranchSandbox {
    /// The id of the sandbox to copy.
    sandbox: String,
    /// How many copies to make. The default is 1.
    #[schemars(range(min = 1, max = MAX_BRANCHES))]
    count: Option<u32>,
    /// Copy the sandbox as it was after this step of list_steps, and not as it is now.
    step: Option<u64>,
    /// A few words on what the copies are for, which list_sandboxes shows.
    purpose: Option<String>,
}

impl Tool for BranchSandbox {
    const NAME: &str = "branch_sandbox";
    const EFFECT: Effect = Effect::Additive;
    const SCOPE: KeyScope = KeyScope::Manage;
    const CHANGES_SANDBOX_COUNT: bool = true;

    async fn call(self, access: &Access) -> Result<String> {
        let count = check_range("count", self.count.unwrap_or(1), 1..=MAX_BRANCHES)?;
        let source = access.sandbox(&self.sandbox).await?;
        let snapshot = match self.step {
            Some(number) => Some(timeline::saved_step(access, &source, number).await?.after),
            None => None,
        };
        let purpose = self.purpose.unwrap_or_else(|| format!("a branch of {}", source.id));
        let copies = access.branch(&source, snapshot, count, &purpose).await?;
        let ids = Vec::from_iter(copies.iter().map(|it| it.id.as_str())).join("\n");
        let details = copies.first().map(details).unwrap_or_default();
        Ok(format!("Created these branches:\n{ids}\n{details}"))
    }
}

/// Delete a sandbox that you created, with its files, processes and steps. This cannot be undone.
/// Its branches are not affected.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DeleteSandbox {
    /// The sandbox's id.
    sandbox: String,
}

impl Tool for DeleteSandbox {
    const NAME: &str = "delete_sandbox";
    const EFFECT: Effect = Effect::Destructive;
    const SCOPE: KeyScope = KeyScope::Manage;
    const CHANGES_SANDBOX_COUNT: bool = true;

    async fn call(self, access: &Access) -> Result<String> {
        let sandbox = access.sandbox(&self.sandbox).await?;
        if access.is_shared(&sandbox) {
            return Err(ToolError::new("That sandbox is the user's. Leave it to them to delete."));
        }
        access.client.delete_sandbox(&sandbox.id).await?;
        Ok(format!("Deleted sandbox {}.", sandbox.id))
    }
}

/// What a model needs to know before it works in a new sandbox.
fn details(sandbox: &Sandbox) -> String {
    let Sandbox { template, vcpus, memory_mib, disk_mib, .. } = sandbox;
    let mut text = format!(
        "Template {template}, {vcpus} vCPU, {memory_mib} MiB of memory, {disk_mib} MiB of disk.\n\
         Network: {}.\n",
        describe_network(&sandbox.network)
    );
    if !sandbox.volumes.is_empty() {
        let paths = Vec::from_iter(sandbox.volumes.iter().map(|it| it.path.as_str())).join(", ");
        let paths = text::one_line(&paths, DETAIL_BYTES);
        text += &format!("Volumes, which diff and undo do not cover: {paths}.\n");
    }
    if let Some(retain_s) = sandbox.retain_s {
        let unused = format_duration(Duration::from_secs(retain_s.into()));
        text += &format!("A sandbox that stays unused for {unused} is deleted.\n");
    }
    text
}

fn describe_network(network: &Network) -> String {
    let host = |rule: &Rule| match rule {
        Rule::Text(text) => Some(text.clone()),
        Rule::Host(rule) => Some(rule.host.clone()),
        _ => None,
    };
    let hosts = Vec::from_iter(network.allow.iter().chain(&network.allow_udp).filter_map(host));
    if hosts.is_empty() {
        return "none, so nothing can be downloaded".into();
    }
    format!("only {}", text::cut(&hosts.join(", "), DETAIL_BYTES))
}
