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
    /// List a folder
    Ls {
        #[command(flatten)]
        place: Place,
        /// How many levels to list
        #[arg(long, default_value_t = 1)]
        depth: u32,
        #[command(flatten)]
        format: Format,
    },
    /// Describe a file, a folder or a symlink
    Stat {
        #[command(flatten)]
        place: Place,
        #[command(flatten)]
        format: Format,
    },
    /// Print a file, or a part of it
    Cat {
        #[command(flatten)]
        place: Place,
        /// Skip this many bytes
        #[arg(long, default_value_t = 0)]
        offset: u64,
        /// Print at most this many bytes
        #[arg(long)]
        length: Option<u64>,
    },
    /// Make a folder, and those above it
    Mkdir(Place),
    /// Give a file or a folder a new path
    Mv {
        #[command(flatten)]
        place: Place,
        destination: String,
        /// Replace a file that is in the way
        #[arg(long)]
        overwrite: bool,
    },
    /// Remove a file, or a folder with all that it holds
    Rm(Place),
    /// Print the changes to a folder as they happen
    Watch {
        #[command(flatten)]
        place: Place,
        /// Also the folders below it
        #[arg(short, long)]
        recursive: bool,
        #[command(flatten)]
        format: Format,
    },
}

#[derive(Args)]
pub struct Place {
    sandbox: String,
    path: String,
    /// Whose home a relative path starts in, and who owns what is made
    #[arg(short, long)]
    user: Option<String>,
}

impl Place {
    fn at(&self) -> GuestPath {
        let mut at = GuestPath::new(&self.path);
        at.user.clone_from(&self.user);
        at
    }
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Ls { place, depth, format } => {
                let entries = client.list_folder(&place.sandbox, place.at(), depth).await?;
                format.table(&entries, ["KIND", "MODE", "OWNER", "SIZE", "AGE", "PATH"], row)?;
            }
            Self::Stat { place, format } => {
                format.record(&client.stat(&place.sandbox, place.at()).await?)?;
            }
            Self::Cat { place, offset, length } => {
                let mut content =
                    client.read_range(&place.sandbox, place.at(), offset, length).await?;
                while let Some(piece) = content.try_next().await? {
                    output::write(&piece)?;
                }
            }
            Self::Mkdir(place) => drop(client.make_folder(&place.sandbox, place.at()).await?),
            Self::Mv { place, destination, overwrite } => {
                let mut request = MoveFile::new(place.path, destination).overwrite(overwrite);
                request.user = place.user;
                client.move_file(&place.sandbox, &request).await?;
            }
            Self::Rm(place) => client.remove_file(&place.sandbox, place.at()).await?,
            Self::Watch { place, recursive, format } => {
                let mut changes = client.watch(&place.sandbox, place.at(), recursive).await?;
                output::note(format_args!("watching {}", place.path));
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
