//! `template` and its subcommands.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Subcommand;
use coppice_client::{Client, api::Template};
use coppice_proto::cluster::{DEFAULT_TAG, template_build, template_name};

use super::{build, sandbox::delete_each};
use crate::{
    output::{Format, or_dash},
    units,
};

#[derive(Subcommand)]
pub enum Command {
    /// Build a version of a template, and print it as NAME@BUILD
    Build(Box<build::Build>),
    /// List templates
    Ls(Format),
    /// List a template's builds, newest first
    Builds {
        template: String,
        #[command(flatten)]
        format: Format,
    },
    /// Print a build's log, and follow it to its end
    Logs { build: String },
    /// Stop a build
    Cancel { build: String },
    /// Point a tag at a version, as in `tag app@BUILD latest`
    Tag {
        #[arg(value_name = "NAME[:TAG|@BUILD]")]
        version: String,
        tag: String,
    },
    /// Delete templates, or only tags if given as NAME:TAG. Sandboxes and snapshots are unaffected
    Rm {
        #[arg(required = true)]
        templates: Vec<String>,
    },
    /// Clear the build cache of uploaded files and step results
    Prune,
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<ExitCode> {
        match self {
            Self::Build(build) => return build.run(client).await,
            Self::Ls(format) => {
                let header = ["NAME", "TAGS", "VCPUS", "MEMORY", "DISK", "STATE"];
                format.table(&client.templates().await?, header, row)?;
            }
            Self::Builds { template, format } => {
                let header = ["ID", "TAGS", "AGE", "STATE", "ERROR"];
                format.table(&client.builds(&template).await?, header, |it| {
                    let error = it.error.as_ref().and_then(|error| error.message.lines().next());
                    let (age, state) = (units::show_age(it.created_at), it.state.to_string());
                    [it.id.clone(), list(&it.tags), age, state, or_dash(error)]
                })?;
            }
            Self::Logs { build } => {
                build::follow(client, id(&build), &mut std::io::stdout()).await?
            }
            Self::Cancel { build } => _ = client.cancel_build(id(&build)).await?,
            Self::Tag { version, tag } => {
                let target = version.split_once([':', '@']).map_or(DEFAULT_TAG, |(_, it)| it);
                let tagged = client.set_tag(template_name(&version), &tag, target).await;
                tagged.with_context(|| format!("cannot tag {version}"))?;
            }
            Self::Rm { templates } => {
                let delete = async |name: &str| match name.split_once(':') {
                    Some((template, tag)) => client.delete_tag(template, tag).await,
                    None => client.delete_template(name).await,
                };
                delete_each(&templates, delete).await?;
            }
            Self::Prune => client.clear_build_cache().await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// A build may be named as `build` printed it.
fn id(build: &str) -> &str {
    template_build(build).unwrap_or(build)
}

fn row(template: &Template) -> [String; 6] {
    let at_rest = if template.built { "built" } else { "not built" };
    [
        template.name.clone(),
        list(template.tags.keys()),
        template.vcpus.to_string(),
        units::show_mebibytes(template.memory_mib),
        units::show_mebibytes(template.disk_mib),
        template.progress.as_deref().unwrap_or(at_rest).into(),
    ]
}

fn list<'a>(tags: impl IntoIterator<Item = &'a String>) -> String {
    or_dash(tags.into_iter().cloned().reduce(|all, tag| all + "," + &tag))
}
