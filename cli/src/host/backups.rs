//! A scheduler's backups: their schedule, and the subcommands that list, take and restore them.

use std::{num::NonZero, path::PathBuf, time::Duration};

use anyhow::Result;
use coppice_proto::api::Backup;
use coppice_scheduler::{Config, backup};

use super::data_dir::read_cluster_key;
use crate::{
    client::cluster::{show_backup, show_backups},
    output::{self, Format},
};

#[derive(clap::Args)]
pub struct Schedule {
    /// The interval between backups to the store; 0 disables them
    #[arg(long, value_name = "SECONDS", env = "COPPICE_BACKUP_EVERY_S", default_value_t = 3600)]
    backup_every_s: u32,
    /// How many backups to keep in the store, along with the objects that they refer to
    #[arg(long, value_name = "COUNT", env = "COPPICE_BACKUPS_KEPT", default_value = "24")]
    backups_kept: NonZero<usize>,
}

impl Schedule {
    pub fn apply(&self, config: Config) -> Config {
        let every = Duration::from_secs(self.backup_every_s.into());
        let backup_every = (!every.is_zero()).then_some(every);
        Config { backup_every, backups_kept: self.backups_kept, ..config }
    }
}

#[derive(clap::Subcommand)]
pub enum BackupCommand {
    /// List the backups in the store. This works with no scheduler running
    Backups(Format),
    /// Back up this scheduler's data directory. The scheduler must be stopped
    Backup(Format),
    /// Restore a backup into the first founder's empty data directory
    Restore {
        /// The backup to restore [default: the newest]
        #[arg(long, value_name = "ID")]
        backup: Option<String>,
        /// The cluster key that the backup was made with, if you are changing to a new key
        #[arg(long, value_name = "FILE")]
        former_key_file: Option<PathBuf>,
    },
}

impl BackupCommand {
    pub fn needs_data_dir(&self) -> bool {
        !matches!(self, Self::Backups(_))
    }

    pub async fn run(&self, config: &Config) -> Result<()> {
        match self {
            Self::Backups(format) => {
                let backups = backup::list(&config.store, &config.cluster_key).await?;
                show_backups(&Vec::from_iter(backups.into_iter().map(Backup::from)), *format)
            }
            Self::Backup(format) => show_backup(&backup::salvage(config).await?.into(), *format),
            Self::Restore { backup: id, former_key_file } => {
                let former_key = former_key_file.as_deref().map(read_cluster_key).transpose()?;
                let restored = backup::restore(config, id.as_deref(), former_key.as_ref()).await?;
                let Backup { id, created_at, sandboxes, snapshots, .. } = restored.backup.into();
                if restored.missing_chunks > 0 {
                    output::note(format_args!(
                        "{} of its chunks are not in the store; `coppice cluster verify` will \
                         name the snapshots that lack them",
                        restored.missing_chunks
                    ));
                }
                if restored.recovered_volumes > 0 {
                    output::note(format_args!(
                        "volumes with later writes, which are kept: {}; the version {id} of each \
                         that existed then is what the backup had",
                        restored.recovered_volumes
                    ));
                }
                output::line(format_args!(
                    "restored {id} of {created_at} (sandboxes: {sandboxes}, snapshots: {snapshots}); \
                     now start every founder"
                ))
            }
        }
    }
}
