//! `file` and its subcommands.

use std::{ffi::OsString, os::unix::ffi::OsStrExt};

use anyhow::{Context, Result, bail};
use base64::{Engine, engine::general_purpose::URL_SAFE};
use clap::{Args, Subcommand};
use coppice_client::{
    Client, Source,
    api::{Entry, GuestPath, MoveFile},
};
use futures::TryStreamExt;

use super::{
    location::Location,
    paging::{self, LARGEST_PAGE},
};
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
    /// A sandbox, or volume/NAME. `ls`, `stat` and `cat` also take a snapshot, a step such as box@7,
    /// or volume/NAME@VERSION
    #[arg(value_name = "SANDBOX")]
    within: Location,
    path: OsString,
    /// The guest user. Relative paths start in its home directory, and it owns new files. For a
    /// volume, give UID[:GID]
    #[arg(short, long)]
    user: Option<String>,
}

impl PathArgs {
    fn at(&self) -> GuestPath {
        let mut at = GuestPath::new(self.path.to_string_lossy());
        if self.path.to_str().is_none() {
            at.path_base64 = Some(URL_SAFE.encode(self.path.as_bytes()));
        }
        at.user.clone_from(&self.user);
        at
    }

    /// The sandbox or volume, and the path, for the commands that no stored disk can serve.
    fn live(&self) -> Result<(Source, GuestPath)> {
        self.path
            .to_str()
            .context("a path that is not UTF-8 can only be read, from a stored disk")?;
        Ok((self.within.writable()?, self.at()))
    }
}

impl Command {
    pub async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Ls { location, depth, format } => {
                let list = async |from: &Source| {
                    let page = async |paging| {
                        client.list_folder_page(from, location.at(), depth, &paging).await
                    };
                    Ok(paging::join(Some(LARGEST_PAGE), page).await?)
                };
                let listing = location.within.read(client, list).await?;
                warn_if_behind(listing.may_be_behind);
                format.table(
                    &listing.items,
                    ["KIND", "MODE", "OWNER", "SIZE", "AGE", "PATH"],
                    row,
                )?;
            }
            Self::Stat { location, format } => {
                let stat = async |from: &Source| Ok(client.stat(from, location.at()).await?);
                let entry = location.within.read(client, stat).await?;
                warn_if_behind(entry.may_be_behind);
                format.record(&entry)?;
            }
            Self::Cat { location, offset, length } => {
                let open = async |from: &Source| {
                    Ok(client.read_range(from, location.at(), offset, length).await?)
                };
                let mut content = location.within.read(client, open).await?;
                warn_if_behind(content.may_be_behind());
                while let Some(chunk) = content.try_next().await? {
                    output::write(&chunk)?;
                }
            }
            Self::Mkdir(location) => {
                let (target, at) = location.live()?;
                client.make_folder(target, at).await?;
            }
            Self::Mv { location, destination, overwrite } => {
                let (target, at) = location.live()?;
                let mut request = MoveFile::new(at.path, destination).overwrite(overwrite);
                request.user = at.user;
                client.move_file(target, &request).await?;
            }
            Self::Rm(location) => {
                let (target, at) = location.live()?;
                client.remove_file(target, at).await?;
            }
            Self::Watch { location, recursive, format } => {
                let (Source::Sandbox(sandbox), at) = location.live()? else {
                    bail!("only a sandbox's directories can be watched");
                };
                let mut changes = client.watch(&sandbox, at, recursive).await?;
                output::note(format_args!("watching {}", location.path.display()));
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

pub fn warn_if_behind(may_be_behind: bool) {
    if may_be_behind {
        output::note("warning: this disk was not synced, so it may lack the guest's last writes");
    }
}

/// A path as text. If it is not UTF-8 its exact bytes are shown, as `\xff`.
pub fn show_path(path: &str, path_base64: Option<&str>) -> String {
    let exact = path_base64.and_then(|exact| URL_SAFE.decode(exact).ok());
    exact.map_or_else(|| path.into(), |bytes| output::decode(&bytes))
}

fn row(entry: &Entry) -> [String; 6] {
    let target = entry.target.as_ref().map(|target| format!(" -> {target}"));
    [
        entry.kind.to_string(),
        entry.mode.clone(),
        entry.owner.clone(),
        units::show_bytes(entry.size_bytes),
        units::show_age(entry.modified_at),
        format!(
            "{}{}",
            show_path(&entry.path, entry.path_base64.as_deref()),
            target.unwrap_or_default()
        ),
    ]
}
