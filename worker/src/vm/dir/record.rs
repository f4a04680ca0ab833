//! The scheduler's signed record of a sandbox, kept in its VM's directory for the day that the
//! cluster is restored from a backup.

use std::{fs, path::Path};

use anyhow::Result;
use coppice_proto::cluster::Assignment;
use prost::Message;

use crate::sys::files::write_atomic;

pub const NAME: &str = "record";

/// Stores only what a reclaim needs, and so none of the assignment's keys or secrets.
pub fn write(dir: &Path, assignment: Assignment) -> Result<()> {
    let Assignment { sandbox, epoch, head, record, incarnation, .. } = assignment;
    let kept = Assignment { sandbox, epoch, head, record, incarnation, ..Assignment::default() };
    Ok(write_atomic(dir, NAME, &kept.encode_to_vec())?)
}

pub fn read(dir: &Path) -> Option<Assignment> {
    Assignment::decode(&*fs::read(dir.join(NAME)).ok()?).ok()
}
