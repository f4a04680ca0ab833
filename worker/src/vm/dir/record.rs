//! The scheduler's signed record of a sandbox, kept in its VM's folder for the day that the cluster
//! is restored from a backup.

use std::{fs, io::Write, path::Path};

use anyhow::Result;
use coppice_proto::cluster::Assignment;
use prost::Message;
use tempfile::NamedTempFile;

pub const NAME: &str = "record";

/// Stores only what a reclaim needs, and so none of the order's keys or secrets.
pub fn write(folder: &Path, order: Assignment) -> Result<()> {
    let Assignment { sandbox, epoch, head, record, incarnation, .. } = order;
    let kept = Assignment { sandbox, epoch, head, record, incarnation, ..Assignment::default() };
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(&kept.encode_to_vec())?;
    file.as_file().sync_data()?;
    file.persist(folder.join(NAME))?;
    Ok(())
}

pub fn read(folder: &Path) -> Option<Assignment> {
    Assignment::decode(&*fs::read(folder.join(NAME)).ok()?).ok()
}
