//! `secret` and its subcommands.

use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use coppice_client::{Client, api::SetSecret};
use coppice_proto::network::MAX_VALUE_BYTES;

use super::sandbox::delete_each;
use crate::{output::Format, units};

#[derive(Subcommand)]
pub enum Command {
    /// Create or replace a secret. Its value is read from stdin, and can never be read back
    Set {
        name: String,
        /// A host name or *.name that the secret may be sent to; may be repeated
        #[arg(long, required = true)]
        host: Vec<String>,
        /// Read the value from this file instead
        #[arg(long)]
        file: Option<PathBuf>,
    },
    /// List secrets
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Delete secrets
    Rm {
        #[arg(required = true)]
        names: Vec<String>,
    },
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Set { name, host, file } => {
                let value = read_value(file.as_deref()).context("cannot read the value")?;
                Ok(client.set_secret(&name, &SetSecret::new(value, host)).await?)
            }
            Self::Ls { format } => {
                format.table(&client.secrets().await?, ["NAME", "HOSTS", "AGE"], |it| {
                    [it.name.clone(), it.hosts.join(","), units::show_age(it.updated_at)]
                })
            }
            Self::Rm { names } => delete_each(&names, |name| client.delete_secret(name)).await,
        }
    }
}

/// Strips the byte-order mark and the line ending that an editor or `echo` adds.
pub fn read_value(file: Option<&Path>) -> Result<String> {
    let source: Box<dyn Read> = match file {
        Some(path) => Box::new(File::open(path).with_context(|| path.display().to_string())?),
        None => {
            ensure!(
                !io::stdin().is_terminal(),
                "a terminal would show it; pipe it in, or use --file"
            );
            Box::new(io::stdin())
        }
    };
    // Enough for the server to see that it is too long.
    let text = io::read_to_string(source.take(2 * MAX_VALUE_BYTES as u64))?;
    Ok(coppice_proto::text::strip_bom(&text).trim_end_matches(['\r', '\n']).to_owned())
}
