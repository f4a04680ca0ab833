//! `file` and its subcommands.

use anyhow::Result;
use clap::{Args, Subcommand};
use coppice_client::{
    Client,
    api::{Entry, GuestPath, MoveFile},
};
use futures::TryStreamExt;

use crate::{
    output::{self, Format},
    units,
};

#[derive(Subcommand)]
pub enum Command {
    /// List a directory
    Ls {
        #[command(flatten)]
        location: PathArgs,
        /// How many levels to list
        #[arg(long, default_value_t = 1)]
        depth: u32,
        #[command(flatten)]
        format: Format,
    },
    /// Describe a file, a directory or a symlink
    Stat {
        #[command(flatten)]
        location: PathArgs,
        #[command(flatten)]
        format: Format,
    },
    /// Print a file, or a part of it
    Cat {
        #[command(flatten)]
        location: PathArgs,
        /// Skip this many bytes
        #[arg(long, default_value_t = 0)]
        offset: u64,
        /// Print at most this many bytes
        #[arg(long)]
        length: Option<u64>,
    },
    /// Create a directory and any missing parents
    Mkdir(PathArgs),
    /// Move or rename a file or a directory
    Mv {
        #[command(flatten)]
        location: PathArgs,
        destination: String,
        /// Overwrite an existing file at the destination
        #[arg(long)]
        overwrite: bool,
    },
    /// Remove a file, or a directory and its contents
    Rm(PathArgs),
    /// Print the changes to a directory as they happen
    Watch {
        #[command(flatten)]
        location: PathArgs,
        /// Also watch subdirectories
        #[arg(short, long)]
        recursive: bool,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Args)]
pub struct PathArgs {
    sandbox: String,
    path: String,
    /// The guest user. Relative paths start in its home directory, and it owns new files
    #[arg(short, long)]
    user: Option<String>,
}

impl PathArgs {
    fn at(&self) -> GuestPath {
        let mut at = GuestPath::new(&self.path);
        at.user.clone_from(&self.user);
        at
    }
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Ls { location, depth, format } => {
                let entries = client.list_folder(&location.sandbox, location.at(), depth).await?;
                format.table(&entries, ["KIND", "MODE", "OWNER", "SIZE", "AGE", "PATH"], row)?;
            }
            Self::Stat { location, format } => {
                format.record(&client.stat(&location.sandbox, location.at()).await?)?;
            }
            Self::Cat { location, offset, length } => {
                let mut content =
                    client.read_range(&location.sandbox, location.at(), offset, length).await?;
                while let Some(chunk) = content.try_next().await? {
                    output::write(&chunk)?;
                }
            }
            Self::Mkdir(location) => {
                drop(client.make_folder(&location.sandbox, location.at()).await?)
            }
            Self::Mv { location, destination, overwrite } => {
                let mut request = MoveFile::new(location.path, destination).overwrite(overwrite);
                request.user = location.user;
                client.move_file(&location.sandbox, &request).await?;
            }
            Self::Rm(location) => client.remove_file(&location.sandbox, location.at()).await?,
            Self::Watch { location, recursive, format } => {
                let mut changes = client.watch(&location.sandbox, location.at(), recursive).await?;
                output::note(format_args!("watching {}", location.path));
                while let Some(change) = changes.try_next().await? {
                    if format.json {
                        output::json_line(&change)?;
                    } else {
                        output::line(format_args!("{:8}  {}", change.kind, change.path))?;
                    }
                }
            }
        }
        Ok(())
    }
}

fn row(entry: &Entry) -> [String; 6] {
    let target = entry.target.as_ref().map(|target| format!(" -> {target}"));
    [
        entry.kind.to_string(),
        entry.mode.clone(),
        entry.owner.clone(),
        units::show_bytes(entry.size_bytes),
        units::show_age(entry.modified_at),
        format!("{}{}", entry.path, target.unwrap_or_default()),
    ]
}
