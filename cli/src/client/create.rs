//! Makes a sandbox, and shows what a slow create is waiting for.

use std::{
    convert::Infallible,
    io::{self, IsTerminal},
};

use anyhow::Result;
use clap::Args;
use coppice_client::{
    Client,
    api::{CreateSandbox, Sandbox, VolumeMount},
};
use tokio::time::sleep;

use super::{
    network::Policy,
    options::{Env, Labels, Lifetime, Ports, Size, set_lifetime},
    reference::Reference,
    volume,
};
use crate::{output, progress, units};

/// The flags for a new sandbox, which `create` and `run` share.
#[derive(Args)]
pub struct SandboxOptions {
    /// The template to start from [default: base]
    #[arg(long, conflicts_with = "snapshot")]
    template: Option<String>,
    /// The snapshot to start from, or a step such as box@7
    #[arg(long)]
    snapshot: Option<Reference>,
    /// Cold-boot from the template's or snapshot's disk, without restoring its memory
    #[arg(long)]
    disk_only: bool,
    /// A name that can be used instead of the id
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    size: Size,
    #[command(flatten)]
    labels: Labels,
    /// Mount a volume, or a version as NAME@VERSION; may be repeated. Add :ro for read-only, and
    /// :copy to give each branch a copy of its own
    #[arg(short, long, value_name = "NAME:PATH[:ro][:copy]", value_parser = volume::mount)]
    volume: Vec<VolumeMount>,
    #[command(flatten)]
    policy: Policy,
    /// Place the sandbox only on workers that have this label; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = units::pair)]
    worker_label: Vec<(String, String)>,
    #[command(flatten)]
    ports: Ports,
}

impl SandboxOptions {
    pub async fn into_request(self, client: &Client) -> Result<CreateSandbox> {
        let mut request = CreateSandbox::default();
        request.template = self.template;
        if let Some(snapshot) = self.snapshot {
            request.snapshot = Some(snapshot.resolve(client).await?);
        }
        request.disk_only = self.disk_only.then_some(true);
        request.name = self.name;
        request.vcpus = self.size.vcpus;
        request.memory_mib = self.size.memory;
        request.disk_mib = self.size.disk;
        request.labels = self.labels.into_map();
        request.volumes = self.volume;
        request.network = self.policy.into_network()?;
        request.worker_labels = self.worker_label.into_iter().collect();
        request.rewrite_host = self.ports.rewrite_host;
        request.public_ports = self.ports.into_public();
        Ok(request)
    }
}

#[derive(Args)]
pub struct Create {
    #[command(flatten)]
    sandbox: SandboxOptions,
    #[command(flatten)]
    env: Env,
    #[command(flatten)]
    lifetime: Lifetime,
}

impl Create {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut request = self.sandbox.into_request(client).await?;
        request.env = self.env.into_map();
        set_lifetime!(request, self.lifetime);
        output::line(create(client, &request).await?.id)
    }
}

pub async fn create(client: &Client, request: &CreateSandbox) -> coppice_client::Result<Sandbox> {
    let template = request.template.as_deref().unwrap_or("base");
    let sandbox = tokio::select! {
        created = client.create_sandbox(request) => created?,
        never = show_progress(client, request.snapshot.is_none().then_some(template)) => match never {},
    };
    if sandbox.vmm.as_deref() == Some("qemu") && io::stderr().is_terminal() {
        output::note("this sandbox is emulated by QEMU, and much slower than one on Firecracker");
    }
    Ok(sandbox)
}

async fn show_progress(client: &Client, template: Option<&str>) -> Infallible {
    const CREATING: &str = "creating the sandbox";
    sleep(progress::MOMENT).await;
    let spinner = progress::spinner(CREATING);
    let mut shown = None;
    loop {
        // A failed poll is ignored: the create itself reports any error.
        if let Some(name) = template
            && let Ok(template) = client.template(name).await
        {
            let step = template.progress.map(|step| format!("template {name}: {step}"));
            match &step {
                Some(text) if spinner.is_hidden() && step != shown => output::note(text),
                _ => spinner.set_message(output::escape(step.as_deref().unwrap_or(CREATING))),
            }
            shown = step;
        }
        sleep(progress::MOMENT).await;
    }
}
