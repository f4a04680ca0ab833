//! `mcp`: serves sandboxes to the model of the program that started it.

use anyhow::Result;
use clap::{Args, builder::PossibleValuesParser};
use coppice_client::{
    Client,
    api::{CreateSandbox, OnBranch, VolumeMount},
};
use coppice_mcp::Settings;

use super::{
    network::Policy,
    options::{Env, Labels, Size},
    volume,
};
use crate::mcp_limits::{MAX_SANDBOXES, RETAIN, TTL, sandbox_count, seconds};

#[derive(Args)]
pub struct Mcp {
    /// Let the model use this existing sandbox, but not delete it; may be repeated
    #[arg(long, value_name = "SANDBOX")]
    sandbox: Vec<String>,
    /// Keep this tool from the model; may be repeated
    #[arg(long, value_name = "TOOL", value_parser = PossibleValuesParser::new(coppice_mcp::tool_names()))]
    disable_tool: Vec<String>,
    /// How many sandboxes the model may have, suspended ones included
    #[arg(long, value_name = "N", default_value_t = MAX_SANDBOXES, value_parser = sandbox_count())]
    max_sandboxes: u32,
    /// Suspend a sandbox after it has run this long. The model's next call wakes it
    #[arg(long, value_name = "TIME", default_value = TTL, value_parser = seconds)]
    ttl: u32,
    /// Delete a sandbox after it has been suspended this long
    #[arg(long, value_name = "TIME", default_value = RETAIN, value_parser = seconds)]
    retain: u32,
    /// A template that the model may use; may be repeated, and the first is the default
    /// [default: any, and base unless it chooses]
    #[arg(long, value_name = "NAME")]
    template: Vec<String>,
    #[command(flatten)]
    size: Size,
    #[command(flatten)]
    labels: Labels,
    #[command(flatten)]
    env: Env,
    /// Mount a volume in each new sandbox; may be repeated
    #[arg(short, long, value_name = "NAME:PATH[:ro]", value_parser = shared_mount)]
    volume: Vec<VolumeMount>,
    #[command(flatten)]
    policy: Policy,
}

impl Mcp {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut new_sandbox = CreateSandbox::default();
        new_sandbox.vcpus = self.size.vcpus;
        new_sandbox.memory_mib = self.size.memory;
        new_sandbox.disk_mib = self.size.disk;
        new_sandbox.labels = self.labels.into_map();
        new_sandbox.env = self.env.into_map();
        new_sandbox.volumes = self.volume;
        new_sandbox.network = self.policy.into_network()?;
        let settings = Settings {
            new_sandbox,
            templates: self.template,
            shared_sandboxes: self.sandbox,
            ttl_s: self.ttl,
            retain_s: self.retain,
            max_sandboxes: self.max_sandboxes,
            disabled_tools: self.disable_tool,
        };
        coppice_mcp::serve_stdio(client.clone(), settings).await
    }
}

fn shared_mount(text: &str) -> Result<VolumeMount, String> {
    let mount = volume::mount(text)?;
    if mount.on_branch == Some(OnBranch::Copy) {
        return Err(
            "a model cannot have :copy, since its branches' copies would never expire".into()
        );
    }
    Ok(mount)
}
